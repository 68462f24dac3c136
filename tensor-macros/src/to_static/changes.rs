//! What an expression writes to.

use super::capture::ungrouped;
use super::scope::{Scope, Walk};
use syn::{BinOp, Expr, Ident};

/// The variables declared outside `construct` that it assigns, in order of appearance.
pub(super) fn assigned_in(construct: &mut Expr) -> Vec<Ident> {
    let mut search = Search::default();
    search.expr(construct);
    search.found
}

#[derive(Default)]
struct Search {
    scope: Scope,
    found: Vec<Ident>,
}

impl Walk for Search {
    fn scope(&mut self) -> &mut Scope {
        &mut self.scope
    }

    fn expr(&mut self, expr: &mut Expr) {
        for name in written_places(expr).into_iter().filter_map(variable) {
            if self.scope.position(name).is_none() && !self.found.contains(name) {
                self.found.push(name.clone());
            }
        }
        self.children(expr);
    }
}

/// The places that this one node assigns or borrows mutably.
pub(super) fn written_places(expr: &Expr) -> Vec<&Expr> {
    match expr {
        Expr::Assign(assign) => destructured(&assign.left),
        Expr::Binary(binary) if assigns(binary.op) => vec![&binary.left],
        Expr::Reference(borrow) if borrow.mutability.is_some() => vec![&borrow.expr],
        Expr::MethodCall(call) if call.method.to_string().ends_with("_assign") || call.method == "clone_from" => {
            vec![&call.receiver]
        }
        _ => Vec::new(),
    }
}

fn destructured(left: &Expr) -> Vec<&Expr> {
    match ungrouped(left) {
        Expr::Tuple(syn::ExprTuple { elems, .. })
        | Expr::Array(syn::ExprArray { elems, .. })
        | Expr::Call(syn::ExprCall { args: elems, .. }) => elems.iter().flat_map(destructured).collect(),
        Expr::Struct(fields) => fields.fields.iter().flat_map(|field| destructured(&field.expr)).collect(),
        place => vec![place],
    }
}

pub(super) fn assigns(op: BinOp) -> bool {
    use BinOp::*;
    matches!(op, AddAssign(_) | SubAssign(_) | MulAssign(_) | DivAssign(_) | RemAssign(_))
        || matches!(op, BitXorAssign(_) | BitAndAssign(_) | BitOrAssign(_) | ShlAssign(_) | ShrAssign(_))
}

/// The name, if the place is a whole variable other than `self`, which can't be bound again.
pub(super) fn variable(place: &Expr) -> Option<&Ident> {
    match ungrouped(place) {
        Expr::Path(path) => path.path.get_ident().filter(|name| *name != "self"),
        _ => None,
    }
}

/// The variable that a place is, or is part of.
pub(super) fn root(place: &Expr) -> Option<&Ident> {
    match ungrouped(place) {
        Expr::Path(path) => path.path.get_ident(),
        Expr::Field(field) => root(&field.base),
        Expr::Index(index) => root(&index.expr),
        Expr::Unary(unary) if matches!(unary.op, syn::UnOp::Deref(_)) => root(&unary.expr),
        _ => None,
    }
}
