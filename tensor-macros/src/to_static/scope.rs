//! A walk over expressions that knows which local variables are in scope.

use syn::visit::Visit;
use syn::visit_mut::{self, VisitMut};
use syn::{Block, Expr, Ident, Item, Pat};

#[derive(Clone)]
struct Binding {
    name: Ident,
    /// Declared by `let name;` and not yet assigned.
    unset: bool,
}

/// The variables in scope, oldest first.
#[derive(Clone, Default)]
pub(super) struct Scope(Vec<Binding>);

impl Scope {
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn truncate(&mut self, len: usize) {
        self.0.truncate(len);
    }

    /// How many variables were in scope when `name` was declared.
    pub(super) fn position(&self, name: &Ident) -> Option<usize> {
        self.0.iter().rposition(|binding| binding.name == *name)
    }

    pub(super) fn is_unset(&self, name: &Ident) -> bool {
        self.position(name).is_some_and(|at| self.0[at].unset)
    }

    pub(super) fn mark_set(&mut self, name: &Ident) {
        if let Some(at) = self.position(name) {
            self.0[at].unset = false;
        }
    }

    pub(super) fn declare(&mut self, name: &Ident) {
        self.0.push(Binding { name: name.clone(), unset: false });
    }

    pub(super) fn bind(&mut self, pattern: &Pat) {
        self.visit_pat(pattern);
    }

    /// Takes over the assignments that another arm of the same `if` or `match` made.
    fn join(&mut self, arm: &Self) {
        self.0.iter_mut().zip(&arm.0).for_each(|(mine, theirs)| mine.unset &= theirs.unset);
    }
}

impl Visit<'_> for Scope {
    fn visit_expr(&mut self, _: &Expr) {}

    fn visit_pat_ident(&mut self, pattern: &syn::PatIdent) {
        // `None` and constants parse as bindings too.
        if !pattern.ident.to_string().starts_with(char::is_uppercase) {
            self.declare(&pattern.ident);
        }
        syn::visit::visit_pat_ident(self, pattern);
    }
}

pub(super) trait Walk: Sized {
    fn scope(&mut self) -> &mut Scope;

    /// Called on each expression; calls [`Walk::children`] to go deeper.
    fn expr(&mut self, expr: &mut Expr);

    /// Called in place of [`Walk::expr`] where a pattern decides whether the value is moved.
    fn scrutinee(&mut self, expr: &mut Expr) {
        self.expr(expr);
    }

    fn children(&mut self, expr: &mut Expr) {
        visit_mut::visit_expr_mut(&mut Walker(self), expr);
    }

    fn block(&mut self, block: &mut Block) {
        Walker(self).visit_block_mut(block);
    }
}

struct Walker<'a, W>(&'a mut W);

impl<W: Walk> Walker<'_, W> {
    fn scoped(&mut self, walk: impl FnOnce(&mut Self)) {
        let len = self.0.scope().len();
        walk(self);
        self.0.scope().truncate(len);
    }

    /// Walks one of several alternatives, each of which starts from the present scope.
    fn arm(&mut self, after: &mut Scope, walk: impl FnOnce(&mut Self)) {
        let before = self.0.scope().clone();
        walk(self);
        after.join(&std::mem::replace(self.0.scope(), before));
    }
}

impl<W: Walk> VisitMut for Walker<'_, W> {
    fn visit_item_mut(&mut self, _: &mut Item) {}
    fn visit_type_mut(&mut self, _: &mut syn::Type) {}
    fn visit_attribute_mut(&mut self, _: &mut syn::Attribute) {}

    fn visit_expr_mut(&mut self, expr: &mut Expr) {
        self.0.expr(expr);
    }

    fn visit_block_mut(&mut self, block: &mut Block) {
        self.scoped(|walker| visit_mut::visit_block_mut(walker, block));
    }

    fn visit_local_mut(&mut self, local: &mut syn::Local) {
        if let Some(init) = &mut local.init {
            match local.pat {
                Pat::Ident(_) | Pat::Type(_) | Pat::Tuple(_) => self.0.expr(&mut init.expr),
                _ => self.0.scrutinee(&mut init.expr),
            }
            if let Some((_, otherwise)) = &mut init.diverge {
                self.0.expr(otherwise);
            }
        }
        let scope = self.0.scope();
        let len = scope.len();
        scope.bind(&local.pat);
        scope.0[len..].iter_mut().for_each(|binding| binding.unset = local.init.is_none());
    }

    fn visit_expr_let_mut(&mut self, test: &mut syn::ExprLet) {
        self.0.scrutinee(&mut test.expr);
        self.0.scope().bind(&test.pat);
    }

    fn visit_expr_if_mut(&mut self, branch: &mut syn::ExprIf) {
        let mut after = self.0.scope().clone();
        self.arm(&mut after, |walker| {
            walker.0.expr(&mut branch.cond);
            walker.visit_block_mut(&mut branch.then_branch);
        });
        if let Some((_, otherwise)) = &mut branch.else_branch {
            self.arm(&mut after, |walker| walker.0.expr(otherwise));
        }
        *self.0.scope() = after;
    }

    fn visit_expr_match_mut(&mut self, choice: &mut syn::ExprMatch) {
        self.0.scrutinee(&mut choice.expr);
        let mut after = self.0.scope().clone();
        for arm in &mut choice.arms {
            self.arm(&mut after, |walker| {
                walker.0.scope().bind(&arm.pat);
                if let Some((_, guard)) = &mut arm.guard {
                    walker.0.expr(guard);
                }
                walker.0.expr(&mut arm.body);
            });
        }
        *self.0.scope() = after;
    }

    fn visit_expr_while_mut(&mut self, repeat: &mut syn::ExprWhile) {
        self.scoped(|walker| visit_mut::visit_expr_while_mut(walker, repeat));
    }

    fn visit_expr_for_loop_mut(&mut self, repeat: &mut syn::ExprForLoop) {
        self.0.expr(&mut repeat.expr);
        self.scoped(|walker| {
            walker.0.scope().bind(&repeat.pat);
            walker.visit_block_mut(&mut repeat.body);
        });
    }

    fn visit_expr_closure_mut(&mut self, closure: &mut syn::ExprClosure) {
        self.scoped(|walker| {
            closure.inputs.iter().for_each(|input| walker.0.scope().bind(input));
            walker.0.expr(&mut closure.body);
        });
    }

    fn visit_field_value_mut(&mut self, field: &mut syn::FieldValue) {
        self.0.expr(&mut field.expr);
        if !matches!(field.expr, Expr::Path(_)) {
            field.colon_token.get_or_insert_default();
        }
    }

    /// Other macros may borrow their arguments or give them a meaning of their own.
    fn visit_macro_mut(&mut self, call: &mut syn::Macro) {
        let list = syn::punctuated::Punctuated::<Expr, syn::Token![,]>::parse_terminated;
        if call.path.is_ident("vec")
            && let Ok(mut elements) = call.parse_body_with(list)
        {
            elements.iter_mut().for_each(|element| self.0.expr(element));
            call.tokens = quote::ToTokens::into_token_stream(elements);
        }
    }
}
