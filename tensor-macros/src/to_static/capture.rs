//! Which constructs are captured.

use syn::visit_mut::{self, VisitMut};
use syn::{BinOp, Block, Expr, Item, Label, Lifetime, UnOp};

/// A condition, split at `!`, `&&` and `||` as far as is needed to reach each `.item()`.
pub(super) enum Condition<'a> {
    Item(&'a syn::ExprMethodCall),
    Not(Box<Self>),
    And(Box<Self>, Box<Self>),
    Or(Box<Self>, Box<Self>),
    Plain(&'a Expr),
}

impl<'a> Condition<'a> {
    pub(super) fn of(expr: &'a Expr) -> Self {
        let part = |expr| Box::new(Self::of(expr));
        let split = match ungrouped(expr) {
            Expr::MethodCall(call) if call.method == "item" && call.args.is_empty() => Self::Item(call),
            Expr::Unary(unary) if matches!(unary.op, UnOp::Not(_)) => Self::Not(part(&unary.expr)),
            Expr::Binary(both) if matches!(both.op, BinOp::And(_)) => Self::And(part(&both.left), part(&both.right)),
            Expr::Binary(any) if matches!(any.op, BinOp::Or(_)) => Self::Or(part(&any.left), part(&any.right)),
            _ => return Self::Plain(expr),
        };
        if split.reads_tensor() && !binds(expr) { split } else { Self::Plain(expr) }
    }

    fn reads_tensor(&self) -> bool {
        match self {
            Self::Item(_) => true,
            Self::Not(inner) => inner.reads_tensor(),
            Self::And(left, right) | Self::Or(left, right) => left.reads_tensor() || right.reads_tensor(),
            Self::Plain(_) => false,
        }
    }
}

/// A `let` chain hands its bindings to the body, which a closure could not receive.
fn binds(condition: &Expr) -> bool {
    match condition {
        Expr::Let(_) => true,
        Expr::Binary(chain) => binds(&chain.left) || binds(&chain.right),
        _ => false,
    }
}

pub(super) fn ungrouped(expr: &Expr) -> &Expr {
    match expr {
        Expr::Paren(inner) => ungrouped(&inner.expr),
        Expr::Group(inner) => ungrouped(&inner.expr),
        _ => expr,
    }
}

/// An `if` or `while` is captured for its condition; `loop` and `for` when a tensor decides whether
/// their body is left early. Any other loop is plain Rust, and unrolls by running.
pub(super) fn is_captured(expr: &mut Expr) -> bool {
    match expr {
        Expr::If(syn::ExprIf { cond, .. }) | Expr::While(syn::ExprWhile { cond, .. }) => {
            Condition::of(cond).reads_tensor()
        }
        Expr::Loop(syn::ExprLoop { body, .. }) | Expr::ForLoop(syn::ExprForLoop { body, .. }) => {
            let mut captured = false;
            for_each_exit(body, &mut |_, exit| captured |= exit.depends_on_tensor);
            captured
        }
        _ => false,
    }
}

/// A `break` or `continue` that leaves the block being searched.
pub(super) struct Exit {
    label: Option<Lifetime>,
    depends_on_tensor: bool,
}

impl Exit {
    /// Whether it is aimed at the loop whose body was searched, not at one further out.
    pub(super) fn is_for(&self, label: Option<&Label>) -> bool {
        self.label.is_none() || self.label.as_ref() == label.map(|label| &label.name)
    }
}

pub(super) fn for_each_exit(body: &mut Block, found: &mut dyn FnMut(&mut Expr, Exit)) {
    Exits { labels: Vec::new(), loops: 0, captured: 0, found }.visit_block_mut(body);
}

struct Exits<'a> {
    labels: Vec<Lifetime>,
    loops: usize,
    captured: usize,
    found: &'a mut dyn FnMut(&mut Expr, Exit),
}

impl VisitMut for Exits<'_> {
    fn visit_item_mut(&mut self, _: &mut Item) {}

    fn visit_expr_mut(&mut self, expr: &mut Expr) {
        let (label, is_loop) = match expr {
            Expr::Closure(_) | Expr::Async(_) => return,
            Expr::Loop(syn::ExprLoop { label, .. })
            | Expr::While(syn::ExprWhile { label, .. })
            | Expr::ForLoop(syn::ExprForLoop { label, .. }) => (label.clone(), true),
            Expr::Block(block) => (block.label.clone(), false),
            _ => (None, false),
        };
        let before = (self.labels.len(), self.loops, self.captured);
        self.labels.extend(label.map(|label| label.name));
        self.loops += usize::from(is_loop);
        self.captured += usize::from(is_captured(expr));
        visit_mut::visit_expr_mut(self, expr);
        self.labels.truncate(before.0);
        (self.loops, self.captured) = (before.1, before.2);

        if let Expr::Break(syn::ExprBreak { label, .. }) | Expr::Continue(syn::ExprContinue { label, .. }) = expr
            && label.as_ref().map_or(self.loops == 0, |label| !self.labels.contains(label))
        {
            let exit = Exit { label: label.clone(), depends_on_tensor: self.captured > 0 };
            (self.found)(expr, exit);
        }
    }
}
