//! The parts of a row. They are values in a list, as those of a tuple are, and the first says how many belong together.

use super::Lowering;
use super::names::inner;
use crate::ops::ir::Variable;
use crate::ops::parse::{Port, count_of_parts};
use proc_macro2::Span;
use syn::spanned::Spanned;
use syn::{Expr, ExprArray, ExprIndex, ExprRepeat, parse_quote};

/// Marks the values of these ports that belong together.
pub fn bracketed<'a>(mut values: Vec<Variable>, ports: impl IntoIterator<Item = &'a Port>) -> Vec<Variable> {
    let marks = ports.into_iter().flat_map(|port| (0..port.width()).map(|k| if k == 0 { port.parts } else { 0 }));
    values.iter_mut().zip(marks).for_each(|(value, parts)| value.parts = parts);
    values
}

fn in_brackets(mut values: Vec<Variable>) -> Vec<Variable> {
    let count = values.len();
    values.iter_mut().take(1).for_each(|first| first.parts = count);
    values
}

/// The items of a tuple, each one value or the parts of a row.
pub fn items(mut values: &[Variable]) -> Vec<&[Variable]> {
    std::iter::from_fn(|| values.split_off(..values.first()?.parts.clamp(1, values.len()))).collect()
}

pub fn are_parts(values: &[Variable]) -> bool {
    values.first().is_some_and(|first| first.parts == values.len())
}

pub fn counted(count: usize) -> String {
    match count {
        0 => "no value".to_owned(),
        1 => "one value".to_owned(),
        _ => format!("a tuple of {count} values"),
    }
}

pub fn described(values: &[Variable]) -> String {
    if are_parts(values) { format!("{} parts", values.len()) } else { counted(items(values).len()) }
}

impl Lowering<'_> {
    /// An item of a tuple, or an argument of a call.
    pub fn item(&mut self, expr: &Expr) -> Vec<Variable> {
        let values = self.values(expr, 1);
        if are_parts(&values) { values } else { self.exactly(values, 1, expr.span()) }
    }

    pub fn array(&mut self, array: &ExprArray) -> Vec<Variable> {
        in_brackets(array.elems.iter().map(|part| self.value(part)).collect())
    }

    /// `[x; N]`.
    pub fn copies(&mut self, repeat: &ExprRepeat) -> Vec<Variable> {
        match count_of_parts(&repeat.len) {
            Ok(count) => in_brackets(vec![self.value(&repeat.expr); count]),
            Err(error) => {
                self.errors.0.push(error);
                vec![self.stand_in(repeat.span())]
            }
        }
    }

    /// The values of `let [a, b] = ..`.
    pub fn taken_apart(&mut self, values: Vec<Variable>, count: usize, span: Span) -> Vec<Variable> {
        if values.len() == count {
            return values.into_iter().map(|value| Variable { parts: 0, ..value }).collect();
        }
        let fix =
            format!("; an input has parts if it is declared so, as in `x: [[T]; {count}]` or `x: [[T; {count}]]`");
        self.mismatch(&values, count, span, (&format!("{count} parts"), if values.len() == 1 { &fix } else { "" }))
    }

    /// A value for each of the ports, or for each of its parts.
    pub fn for_ports(&mut self, values: Vec<Variable>, ports: &[Port], span: Span) -> Vec<Variable> {
        let count = ports.iter().map(Port::width).sum();
        if values.len() > 1 && count == 1 && are_parts(&values) {
            let fix = format!("; declare them, as `[[T]; {0}]` or `[[T; {0}]]`", values.len());
            return self.mismatch(&values, count, span, ("one value", &fix));
        }
        if values.len() == count || ports.iter().all(|port| port.parts == 0) {
            return self.exactly(values, count, span);
        }
        let form =
            |port: &Port| if port.parts == 0 { "_".into() } else { format!("[{}]", vec!["_"; port.parts].join(", ")) };
        let form = Vec::from_iter(ports.iter().map(form)).join(", ");
        let words = if ports.len() == 1 { format!("`{form}`") } else { format!("`({form})`") };
        self.mismatch(&values, count, span, (&words, ""))
    }

    /// The stated gradient of each part of an input. One value serves for all.
    pub fn stated(&mut self, formula: &Expr, port: &Port) -> Vec<Variable> {
        match self.values(formula, if matches!(inner(formula), Expr::Call(_)) { port.width() } else { 1 })[..] {
            [one] => vec![one; port.width()],
            ref values => self.for_ports(values.to_vec(), std::slice::from_ref(port), formula.span()),
        }
    }

    /// Which of `count` parts `x[k]` is.
    pub fn part_at(&mut self, index: &ExprIndex, count: usize) -> Option<usize> {
        let at = self.position(&index.index).and_then(|at| usize::try_from(at).ok()).filter(|&at| at < count);
        if at.is_none() {
            let last = count - 1;
            let message = format!(
                "there are {count} parts; choose one by a literal from 0 to {last}, or in a loop over literals"
            );
            self.errors.on(&index.index, message);
        }
        at
    }

    /// `x[k] = ..`.
    pub fn assign_part(&mut self, index: &ExprIndex, values: Vec<Variable>) {
        let (whole, new) = (&index.expr, self.exactly(values, 1, index.span())[0]);
        let mut all = self.values(whole, 1);
        if let Some(at) = self.part_at(index, all.len()) {
            all[at] = Variable { parts: all[at].parts, ..new };
            self.assign(&if self.reference(whole).is_some() { parse_quote!(*#whole) } else { (**whole).clone() }, all);
        }
    }
}
