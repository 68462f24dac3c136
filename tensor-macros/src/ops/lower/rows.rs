//! The methods and the index of a row, and what to write in place of those that it lacks.

use super::Lowering;
use super::facts::{Facts, Precision, Row, Untyped};
use super::names::inner;
use super::parts::are_parts;
use crate::ops::ir::{Callee, Variable};
use crate::ops::listed;
use syn::spanned::Spanned;
use syn::{Expr, ExprIndex, ExprMethodCall, Ident, parse_quote};

const GIVE_ONE: [&str; 11] =
    ["sum", "mean", "max", "min", "argmax", "argmin", "peak", "logsumexp", "any", "all", "len"];
const GIVE_A_ROW: [&str; 5] = ["positions", "softmax", "log_softmax", "cumsum", "cumprod"];
/// They give a row too, and take its factors.
const RECURRENCES: [&str; 2] = ["recurrence", "recurrence_reverse"];

/// Methods of tensors and slices that rows lack.
const ALONG_AXES: [&str; 13] = [
    "iter",
    "var",
    "std",
    "norm",
    "prod",
    "sort",
    "topk",
    "median",
    "flip",
    "roll",
    "cummax",
    "cummin",
    "logcumsumexp",
];
const CUTS: [&str; 10] =
    ["chunk", "chunks", "split", "split_at", "split_sizes", "narrow", "slice", "unstack", "unflatten", "reshape"];

const DECLARE_PARTS: &str =
    "declare the input as `x: [[T]; 2]` for halves or `x: [[T; 2]]` for pairs, and write `let [a, b] = x`";

impl Lowering<'_> {
    pub fn index(&mut self, index: &ExprIndex) -> Variable {
        let (span, all) = (index.bracket_token.span.join(), self.values(&index.expr, 1));
        if are_parts(&all) {
            let part = self.part_at(index, all.len());
            return part.map_or_else(|| self.stand_in(span), |at| Variable { parts: 0, ..all[at] });
        }
        if let range @ Expr::Range(_) = inner(&index.index) {
            return self.refuse(range, &format!("all rows of an op have one length; {DECLARE_PARTS}"), 1)[0];
        }
        if self.counted(&index.index).is_some_and(|at| at < 0) && !self.counts(&index.index) {
            let message = "an index is not negative; count from the end as in `x[x.len() - 1]`";
            return self.refuse(&index.index, message, 1)[0];
        }
        let (row, at) = (self.exactly(all, 1, index.expr.span())[0], self.value(&index.index));
        if self.facts[at.id].untyped.is_some() {
            self.ascribe(at, parse_quote!(::core::primitive::i64));
        }
        self.expect_row(row, true, "only a row has an index; declare the input as one, as in `x: [T]`");
        self.expect_row(at, false, "an index is one integer for each row, and this is a row");
        self.call(Callee::Builtin(Ident::new("pick", span)), vec![row, at], vec![Facts::computed(Row::No)], span)[0]
    }

    /// `None` for a method that has nothing to do with rows. `renamed` is our name for Rust's method of this name.
    pub fn of_row(&mut self, row: Variable, call: &ExprMethodCall, renamed: Option<&str>) -> Option<Variable> {
        let (method, span, name) = (&call.method, call.method.span(), &*call.method.to_string());
        let (gives_one, recurs) = (GIVE_ONE.contains(&name), RECURRENCES.contains(&name));
        let is_known = gives_one || recurs || GIVE_A_ROW.contains(&name);
        let mistake = match renamed {
            _ if is_known && call.args.len() == usize::from(recurs) => None,
            _ if recurs => Some(format!("in an op, `{name}` takes its factors and no axis, as in `x.{name}(a)`")),
            Some(ours) if is_known && self.op.has_rows() => {
                Some(format!("in an op, `{name}()` reduces a row and takes no axis; of two values, write `{ours}`"))
            }
            None if is_known => Some(format!(
                "in an op, `{name}` takes no axis: write `.{name}()` on a row, `x: [T]`, which is the last axis"
            )),
            _ if ALONG_AXES.contains(&name) => Some(format!(
                "a row has no `{name}`; it has {}",
                listed(GIVE_ONE.iter().chain(&GIVE_A_ROW).chain(&RECURRENCES))
            )),
            _ if CUTS.contains(&name) => Some(format!("a row has no `{name}`; {DECLARE_PARTS}")),
            _ => return None,
        };
        if let Some(mistake) = mistake {
            return Some(self.refuse(method, &mistake, 1)[0]);
        }
        let args = Vec::from_iter([row].into_iter().chain(call.args.iter().map(|arg| self.value(arg))));
        let any_row = Facts::computed(self.any_row(&args));
        let (together, message) = (
            self.fresh(span, 0, any_row),
            format!("`{name}` needs a row, and this is one value; declare an input as a row, as in `x: [T]`"),
        );
        if !self.expect_row(together, true, &message) {
            return Some(self.stand_in(span));
        }
        let mut facts = Facts::computed((!gives_one).into());
        if name == "len" {
            (facts.precision, facts.untyped) = (Precision::Operand, Some(Untyped { counts: true, float: false }));
        } else if name == "max" || name == "min" {
            facts.precision = self.facts[row.id].precision;
        }
        Some(self.call(Callee::Builtin(method.clone()), args, vec![facts], span)[0])
    }
}
