//! Walks a function, checks each captured construct and lowers it to a [`Construct`].

use super::capture::{Condition, for_each_exit, is_captured, ungrouped};
use super::changes::{assigned_in, assigns, root, variable, written_places};
use super::emit::{self, Construct, Form};
use super::refusal::Refusal;
use super::scope::{Scope, Walk};
use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, format_ident, quote};
use syn::{BinOp, Block, Expr, FnArg, Ident, ItemFn, Label, Lifetime, parse_quote, parse_quote_spanned};

pub(super) fn function(function: &mut ItemFn) -> Result<(), Vec<syn::Error>> {
    let mut rewriter = Rewriter::default();
    for input in &function.sig.inputs {
        match input {
            FnArg::Receiver(receiver) => rewriter.scope.declare(&receiver.self_token.into()),
            FnArg::Typed(typed) => rewriter.scope.bind(&typed.pat),
        }
    }
    rewriter.block(&mut function.block);
    if rewriter.errors.is_empty() { Ok(()) } else { Err(rewriter.errors) }
}

/// Something that encloses the expression being rewritten.
struct Context {
    kind: Kind,
    label: Option<Lifetime>,
    /// How many variables were in scope on entry.
    outer: usize,
    /// Whether a jump leaves it for a loop further out.
    left: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    CapturedLoop,
    CapturedBranch,
    /// The right side of `&&` or `||` in a captured condition.
    CapturedCondition,
    PlainLoop,
    Block,
    Closure,
}

impl Kind {
    fn is_captured(self) -> bool {
        matches!(self, Self::CapturedLoop | Self::CapturedBranch | Self::CapturedCondition)
    }
}

#[derive(Default)]
struct Rewriter {
    scope: Scope,
    contexts: Vec<Context>,
    errors: Vec<syn::Error>,
}

impl Walk for Rewriter {
    fn scope(&mut self) -> &mut Scope {
        &mut self.scope
    }

    fn scrutinee(&mut self, expr: &mut Expr) {
        self.place(expr);
    }

    fn expr(&mut self, expr: &mut Expr) {
        if is_captured(expr) {
            let traced = self.construct(expr.clone());
            *expr = Expr::Verbatim(if self.in_trace() { traced } else { emit::both_modes(expr, &traced) });
            return;
        }
        self.check_exit(expr);
        let assigned = self.check_writes(expr);
        match expr {
            Expr::Path(_) | Expr::Field(_) => {
                self.place(expr);
                // Every branch runs in a trace, and a loop's body may run twice, so none may move.
                if self.is_outer(expr) {
                    *expr = Expr::Verbatim(emit::reuse(expr));
                }
            }
            Expr::Index(_) => self.place(expr),
            Expr::Unary(unary) if matches!(unary.op, syn::UnOp::Deref(_)) => self.place(expr),
            Expr::Reference(syn::ExprReference { expr, .. }) | Expr::RawAddr(syn::ExprRawAddr { expr, .. }) => {
                self.place(expr);
            }
            Expr::Assign(assign) => self.expr(&mut assign.right),
            Expr::Binary(binary) if assigns(binary.op) => {
                self.place(&mut binary.left);
                self.expr(&mut binary.right);
            }
            Expr::Binary(binary) if compares(binary.op) => {
                self.place(&mut binary.left);
                self.place(&mut binary.right);
            }
            Expr::Call(call) => {
                self.place(&mut call.func);
                call.args.iter_mut().for_each(|argument| self.expr(argument));
            }
            Expr::MethodCall(call) => {
                let name = call.method.to_string();
                if name == "into" || name.starts_with("into_") {
                    self.expr(&mut call.receiver);
                } else {
                    self.place(&mut call.receiver);
                }
                call.args.iter_mut().for_each(|argument| self.expr(argument));
            }
            Expr::Break(_) | Expr::Continue(_) => {
                self.children(expr);
                self.jump(expr);
            }
            Expr::Loop(syn::ExprLoop { label, .. })
            | Expr::While(syn::ExprWhile { label, .. })
            | Expr::ForLoop(syn::ExprForLoop { label, .. }) => {
                self.within(Kind::PlainLoop, label.clone(), |this| this.children(expr));
            }
            Expr::Block(block) => _ = self.within(Kind::Block, block.label.clone(), |this| this.children(expr)),
            Expr::Closure(_) | Expr::Async(_) => _ = self.within(Kind::Closure, None, |this| this.children(expr)),
            Expr::Const(_) => {}
            _ => self.children(expr),
        }
        assigned.iter().for_each(|name| self.scope.mark_set(name));
    }
}

fn compares(op: BinOp) -> bool {
    matches!(op, BinOp::Eq(_) | BinOp::Ne(_) | BinOp::Lt(_) | BinOp::Le(_) | BinOp::Gt(_) | BinOp::Ge(_))
}

impl Rewriter {
    fn in_trace(&self) -> bool {
        self.contexts.iter().any(|context| context.kind.is_captured())
    }

    /// Whether the place belongs to a variable from outside the innermost captured body.
    fn is_outer(&self, place: &Expr) -> bool {
        let body = self.contexts.iter().rfind(|context| context.kind.is_captured());
        let declared = root(place).and_then(|name| self.scope.position(name));
        body.zip(declared).is_some_and(|(body, declared)| declared < body.outer)
    }

    /// Walks an expression whose value is borrowed or written, not moved.
    fn place(&mut self, expr: &mut Expr) {
        match expr {
            Expr::Path(_) => {}
            Expr::Field(syn::ExprField { base: inner, .. })
            | Expr::Paren(syn::ExprParen { expr: inner, .. })
            | Expr::Group(syn::ExprGroup { expr: inner, .. })
            | Expr::Unary(syn::ExprUnary { op: syn::UnOp::Deref(_), expr: inner, .. }) => self.place(inner),
            Expr::Index(index) => {
                self.place(&mut index.expr);
                self.expr(&mut index.index);
            }
            _ => self.expr(expr),
        }
    }

    /// Returns whether a jump leaves the context for a loop further out.
    fn within(&mut self, kind: Kind, label: Option<Label>, walk: impl FnOnce(&mut Self)) -> bool {
        let outer = self.scope.len();
        self.contexts.push(Context { kind, label: label.map(|label| label.name), outer, left: false });
        walk(self);
        self.scope.truncate(outer);
        self.contexts.pop().is_some_and(|context| context.left)
    }

    fn check_exit(&mut self, expr: &Expr) {
        let mut in_function = self.contexts.iter().rev().take_while(|context| context.kind != Kind::Closure);
        if in_function.any(|context| context.kind.is_captured()) {
            self.errors.extend(match expr {
                Expr::Return(exit) => Some(Refusal::Return.at(exit.return_token)),
                Expr::Try(exit) => Some(Refusal::Question.at(exit.question_token)),
                Expr::Await(exit) => Some(Refusal::Await.at(exit.await_token)),
                _ => None,
            });
        }
    }

    /// Returns the whole variables that the expression writes.
    fn check_writes(&mut self, expr: &Expr) -> Vec<Ident> {
        let places = written_places(expr);
        for place in &places {
            if variable(place).is_none() && self.is_outer(place) {
                self.errors.push(Refusal::PartialWrite.at(place));
            }
        }
        places.into_iter().filter_map(variable).cloned().collect()
    }

    /// Turns a `break` or `continue` that leaves a captured body into a return from its closure.
    fn jump(&mut self, expr: &mut Expr) {
        let (label, is_break) = match expr {
            Expr::Break(jump) => (jump.label.as_ref(), true),
            Expr::Continue(jump) => (jump.label.as_ref(), false),
            _ => return,
        };
        let target = self.contexts.iter().rposition(|context| match label {
            Some(_) => context.label.as_ref() == label,
            None => matches!(context.kind, Kind::CapturedLoop | Kind::PlainLoop),
        });
        // A jump with no target is the compiler's to report.
        let Some((target, crossed)) = target.and_then(|at| self.contexts[at..].split_first_mut()) else { return };
        let crosses = |kind| crossed.iter().any(|context| context.kind == kind);
        if crosses(Kind::Closure) || !(target.kind.is_captured() || crossed.iter().any(|c| c.kind.is_captured())) {
            return;
        }
        match target.kind {
            _ if crosses(Kind::CapturedCondition) => self.errors.push(Refusal::JumpInCondition.at(expr)),
            Kind::CapturedLoop => {
                let loops = crossed.iter().filter(|context| context.kind == Kind::CapturedLoop).count();
                crossed.iter_mut().for_each(|context| context.left = true);
                *expr = Expr::Verbatim(emit::jump(loops, is_break));
            }
            Kind::Block => self.errors.push(Refusal::LeavesBlock.at(expr)),
            _ => self.errors.push(Refusal::LeavesPlainWhile.at(expr)),
        }
    }

    fn construct(&mut self, mut expr: Expr) -> TokenStream {
        if let Some(result) = self.store_break_values(&mut expr) {
            self.scope.declare(&result);
            return emit::loop_with_value(&result, &self.construct(expr));
        }
        let (unset, carried): (Vec<_>, Vec<_>) =
            assigned_in(&mut expr).into_iter().partition(|name| self.scope.is_unset(name));
        if !matches!(expr, Expr::If(_)) {
            self.errors.extend(unset.iter().map(|name| Refusal::Unset(name.to_string()).at(name)));
        }
        let (span, form, left) = match expr {
            Expr::If(branch) => {
                let condition = self.condition(&Condition::of(&branch.cond));
                let otherwise = branch.else_branch.map_or(parse_quote!({}), |(_, expr)| parse_quote!({ #expr }));
                let before = self.scope.clone();
                let (then, then_left) = self.body(Kind::CapturedBranch, None, None, branch.then_branch);
                self.scope = before;
                let (otherwise, else_left) = self.body(Kind::CapturedBranch, None, None, otherwise);
                (branch.if_token.span, Form::If { condition, then, otherwise }, then_left || else_left)
            }
            Expr::While(syn::ExprWhile { label, while_token, cond, body, .. }) => {
                let body = parse_quote_spanned!(while_token.span=> { if #cond #body else { break } });
                let (body, left) = self.body(Kind::CapturedLoop, label, None, body);
                (while_token.span, Form::Loop { body }, left)
            }
            Expr::Loop(repeat) => {
                let (body, left) = self.body(Kind::CapturedLoop, repeat.label, None, repeat.body);
                (repeat.loop_token.span, Form::Loop { body }, left)
            }
            Expr::ForLoop(syn::ExprForLoop { label, for_token, pat, expr: mut items, body, .. }) => {
                if matches!(ungrouped(&items), Expr::Range(range) if range.end.is_none()) {
                    self.errors.push(Refusal::EndlessRange.at(&items));
                }
                self.expr(&mut items);
                let (body, left) = self.body(Kind::CapturedLoop, label, Some(&pat), body);
                (for_token.span, Form::For { pattern: pat, items, body }, left)
            }
            other => return other.into_token_stream(),
        };
        unset.iter().for_each(|name| self.scope.mark_set(name));
        Construct { span, form, carried, unset, left }.into_token_stream()
    }

    fn body(&mut self, kind: Kind, label: Option<Label>, item: Option<&syn::Pat>, mut body: Block) -> (Block, bool) {
        let left = self.within(kind, label, |this| {
            item.into_iter().for_each(|pattern| this.scope.bind(pattern));
            this.block(&mut body);
        });
        (body, left)
    }

    /// Makes each `break value` of a `loop` assign a new variable, which is then carried like any other.
    fn store_break_values(&self, expr: &mut Expr) -> Option<Ident> {
        let Expr::Loop(syn::ExprLoop { label, body, .. }) = expr else { return None };
        let result = format_ident!("loop_result_{}", self.contexts.len(), span = Span::mixed_site());
        let mut found = false;
        for_each_exit(body, &mut |jump, exit| {
            if exit.is_for(label.as_ref())
                && let Expr::Break(syn::ExprBreak { expr: value @ Some(_), .. }) = jump
            {
                let store = emit::store_break_value(&result, &quote!(#value));
                *value = None;
                *jump = parse_quote!({ #store; #jump });
                found = true;
            }
        });
        found.then_some(result)
    }

    fn condition(&mut self, condition: &Condition) -> TokenStream {
        match condition {
            Condition::Item(call) => {
                let mut tensor = (*call.receiver).clone();
                self.place(&mut tensor);
                emit::tensor_condition(&tensor, call.method.span())
            }
            Condition::Plain(test) => {
                let mut test = (*test).clone();
                self.expr(&mut test);
                emit::plain_condition(&test)
            }
            Condition::Not(inner) => {
                let inner = self.condition(inner);
                quote!(#inner.negated())
            }
            Condition::And(left, right) | Condition::Or(left, right) => {
                let first = self.condition(left);
                let mut second = TokenStream::new();
                self.within(Kind::CapturedCondition, None, |this| second = this.condition(right));
                match condition {
                    Condition::And(..) => quote!(#first.and(&|| #second)),
                    _ => quote!(#first.or(&|| #second)),
                }
            }
        }
    }
}
