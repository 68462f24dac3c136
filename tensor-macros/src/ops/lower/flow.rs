//! Blocks, branches and loops.

use super::names::{Access, Binding, Bound, inner};
use super::{ALLOWED, Lowering};
use crate::ops::ir::{Statement, Variable};
use syn::{BinOp, Block, Expr, ExprForLoop, ExprIf, Lit, Pat, RangeLimits, Stmt, UnOp, parse_quote};

/// The most turns of all the loops in one formula.
const MOST_TURNS: usize = 256;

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
        let select = |this: &mut Self, then: &[Variable], otherwise: &[Variable]| -> Vec<Variable> {
            let one = |(&a, &b): (&Variable, &Variable)| {
                if a.id == b.id { a } else { this.builtin("if_else", span, vec![taken, a, b]) }
            };
            then.iter().zip(otherwise).map(one).collect()
        };
        for (place, binding) in after_then.iter().enumerate() {
            if let (Bound::Values(a), Bound::Values(b)) = (&binding.bound, self.names[place].bound.clone()) {
                self.names[place].bound = Bound::Values(select(self, a, &b));
            }
        }
        then.into_iter().zip(otherwise).map(|(a, b)| self.builtin("if_else", span, vec![taken, a, b])).collect()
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

    pub fn repeat(&mut self, repeat: &ExprForLoop) -> Vec<Variable> {
        let Some((turns, backwards)) = self.range(&repeat.expr) else {
            let message = "a loop in an op runs over a range of integer literals, as in `0..8`; a row is used whole, as in `x.sum()`";
            return self.refuse(&repeat.expr, message, 0);
        };
        let name = match &*repeat.pat {
            Pat::Ident(name) => Some(&name.ident),
            Pat::Wild(_) => None,
            pattern => return self.refuse(pattern, "a loop's counter is a name, or `_`", 0),
        };
        let count = turns.end.saturating_sub(turns.start).clamp(0, MOST_TURNS as i128 + 1);
        self.turns += count as usize;
        if self.turns > MOST_TURNS {
            let message = format!(
                "an op's loops are unrolled, and may have {MOST_TURNS} turns in all; loop over calls of the op"
            );
            return self.refuse(&repeat.expr, &message, 0);
        }
        let (outer, before) = (self.names.len(), self.errors.0.len());
        for turn in 0..count {
            let bound = Bound::Counter(if backwards { turns.end - 1 - turn } else { turns.start + turn });
            self.names.extend(name.map(|name| Binding { name: name.clone(), bound, access: Access::Fixed }));
            self.block(&repeat.body, 0);
            self.names.truncate(outer);
            if self.errors.0.len() > before {
                break;
            }
        }
        Vec::new()
    }

    /// With whether it is reversed.
    fn range(&self, expr: &Expr) -> Option<(std::ops::Range<i128>, bool)> {
        match inner(expr) {
            Expr::MethodCall(call) if call.method == "rev" => {
                self.range(&call.receiver).map(|(all, back)| (all, !back))
            }
            Expr::Range(range) => {
                let (start, end) = (self.counted(range.start.as_ref()?)?, self.counted(range.end.as_ref()?)?);
                Some((start..end.checked_add(matches!(range.limits, RangeLimits::Closed(_)).into())?, false))
            }
            _ => None,
        }
    }

    /// The value of sums and products of counters and plain integer literals.
    pub fn counted(&self, expr: &Expr) -> Option<i128> {
        match inner(expr) {
            Expr::Lit(literal) => match &literal.lit {
                Lit::Int(int) if int.suffix().is_empty() => int.base10_parse().ok(),
                _ => None,
            },
            Expr::Unary(unary) if matches!(unary.op, UnOp::Neg(_)) => self.counted(&unary.expr)?.checked_neg(),
            Expr::Binary(binary) => {
                let (right, left) = (self.counted(&binary.right)?, self.counted(&binary.left)?);
                match binary.op {
                    BinOp::Add(_) => left.checked_add(right),
                    BinOp::Sub(_) => left.checked_sub(right),
                    BinOp::Mul(_) => left.checked_mul(right),
                    _ => None,
                }
            }
            name => match self.names[self.find(name)?].bound {
                Bound::Counter(value) => Some(value),
                _ => None,
            },
        }
    }

    /// Whether a counter is part of what is [`counted`](Self::counted).
    pub fn counts(&self, expr: &Expr) -> bool {
        match inner(expr) {
            Expr::Unary(unary) => self.counts(&unary.expr),
            Expr::Binary(binary) => self.counts(&binary.left) || self.counts(&binary.right),
            name => self.find(name).is_some(),
        }
    }
}
