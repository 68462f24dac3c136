//! Blocks and branches.

use super::names::Bound;
use super::{ALLOWED, Lowering};
use crate::ops::ir::{Statement, Variable};
use syn::{Block, ExprIf, Stmt, parse_quote};

impl Lowering<'_> {
    pub fn block(&mut self, block: &Block, count: usize) -> Vec<Variable> {
        let outer = self.names.len();
        let results = self.statements(block, count);
        self.names.truncate(outer);
        results
    }

    /// Like [`block`](Self::block), but its names stay in scope.
    pub fn statements(&mut self, block: &Block, count: usize) -> Vec<Variable> {
        let before = self.errors.0.len();
        for (i, statement) in block.stmts.iter().enumerate() {
            match statement {
                Stmt::Local(local) => self.local(local),
                Stmt::Expr(expr, None) if i + 1 == block.stmts.len() && count > 0 => return self.values(expr, count),
                Stmt::Expr(expr, _) => {
                    let before = self.errors.0.len();
                    if !self.values(expr, 0).is_empty() && self.errors.0.len() == before {
                        self.errors.on(statement, "this value is not used; bind it with `let`, or remove the `;`");
                    }
                }
                _ => self.errors.on(statement, ALLOWED),
            }
        }
        let span = block.brace_token.span.join();
        if self.errors.0.len() == before && count > 0 {
            self.errors.at(span, "this block needs a value as its last expression");
        }
        vec![self.stand_in(span); count]
    }

    /// A value that must be a bool.
    pub fn condition(&mut self, from: Variable) -> Variable {
        let to = self.fresh(from.span, self.formula.sources[from.id], self.facts[from.id]);
        self.formula.statements.push(Statement::Typed { to, from, ty: parse_quote!(::core::primitive::bool) });
        to
    }

    pub fn branch(&mut self, branch: &ExprIf, count: usize) -> Vec<Variable> {
        let (span, taken) = (branch.if_token.span, self.value(&branch.cond));
        let (taken, before) = (self.condition(taken), self.names.clone());
        let then = self.arm(taken, |this| this.block(&branch.then_branch, count));
        let after_then = std::mem::replace(&mut self.names, before);
        let otherwise = match &branch.else_branch {
            Some((_, otherwise)) => {
                let skipped = self.builtin("bitwise_not", span, vec![taken]);
                let otherwise = self.arm(skipped, |this| this.values(otherwise, then.len()));
                self.exactly(otherwise, then.len(), span)
            }
            None if count == 0 => Vec::new(),
            None => {
                return self.refuse(branch.if_token, "this `if` needs an `else`: every element needs a value", count);
            }
        };
        let choose = |this: &mut Self, a: Variable, b| Variable {
            parts: a.parts,
            ..this.builtin("if_else", span, vec![taken, a, b])
        };
        let select = |this: &mut Self, then: &[Variable], otherwise: &[Variable]| -> Vec<Variable> {
            let one = |(&a, &b): (&Variable, &Variable)| {
                if a.id == b.id { a } else { choose(this, a, b) }
            };
            then.iter().zip(otherwise).map(one).collect()
        };
        for (place, binding) in after_then.iter().enumerate() {
            if let (Bound::Values(a), Bound::Values(b)) = (&binding.bound, self.names[place].bound.clone()) {
                self.names[place].bound = Bound::Values(select(self, a, &b));
            }
        }
        then.into_iter().zip(otherwise).map(|(a, b)| choose(self, a, b)).collect()
    }

    /// Lowers code that counts only where `condition` holds.
    pub fn arm<R>(&mut self, condition: Variable, lower: impl FnOnce(&mut Self) -> R) -> R {
        self.scopes += 1;
        let parent = std::mem::replace(&mut self.scope, self.scopes);
        self.formula.statements.push(Statement::Branch { id: self.scope, parent, condition });
        let lowered = lower(self);
        self.scope = parent;
        lowered
    }
}
