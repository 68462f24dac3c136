//! Recognises GELU and SiLU, in whatever order an exporter multiplied them out.

use super::rewriter::Rewriter;
use crate::ir::Id;
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

/// The coefficients of a cubic, from its constant on.
type Cubic = [f64; 4];

const TANH_SCALE: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const HALF_X: Cubic = [0.0, 0.5, 0.0, 0.0];
const X: Cubic = [0.0, 1.0, 0.0, 0.0];

const ACTIVATIONS: [(&str, Form); 3] = [
    ("gelu", Form { plain: HALF_X, gated: HALF_X, gate: Some(("erf", [0.0, FRAC_1_SQRT_2, 0.0, 0.0])) }),
    (
        "gelu_tanh",
        Form { plain: HALF_X, gated: HALF_X, gate: Some(("tanh", [0.0, TANH_SCALE, 0.0, TANH_SCALE * 0.044715])) },
    ),
    ("silu", Form { plain: [0.0; 4], gated: X, gate: Some(("sigmoid", X)) }),
];

/// `plain(x) + gated(x) * gate(inner(x))`, with the name of the gate and `inner`.
#[derive(Clone, Copy, Default)]
struct Form {
    plain: Cubic,
    gated: Cubic,
    gate: Option<(&'static str, Cubic)>,
}

impl Form {
    fn number(value: f64) -> Form {
        Form { plain: [value, 0.0, 0.0, 0.0], ..Form::default() }
    }

    /// The gate of a sum or a product, of which one side at most may have one.
    fn gate_with(self, other: Form) -> Option<Option<(&'static str, Cubic)>> {
        (self.gate.is_none() || other.gate.is_none()).then_some(self.gate.or(other.gate))
    }

    fn plus(self, other: Form) -> Option<Form> {
        Some(Form {
            plain: sum(self.plain, other.plain),
            gated: sum(self.gated, other.gated),
            gate: self.gate_with(other)?,
        })
    }

    fn times(self, other: Form) -> Option<Form> {
        let gated = sum(product(self.gated, other.plain)?, product(self.plain, other.gated)?);
        Some(Form { plain: product(self.plain, other.plain)?, gated, gate: self.gate_with(other)? })
    }

    /// Whether the coefficients differ by no more than a few roundings, of this relative size together.
    fn is(self, other: Form, tolerance: f64) -> bool {
        let close = |a: Cubic, b: Cubic| (0..4).all(|i| (a[i] - b[i]).abs() <= tolerance * b[i].abs());
        let gates = self.gate.zip(other.gate).is_some_and(|(a, b)| a.0 == b.0 && close(a.1, b.1));
        gates && close(self.plain, other.plain) && close(self.gated, other.gated)
    }
}

fn sum(a: Cubic, b: Cubic) -> Cubic {
    std::array::from_fn(|i| a[i] + b[i])
}

fn product(a: Cubic, b: Cubic) -> Option<Cubic> {
    let mut all = [0.0; 7];
    (0..16).for_each(|at| all[at / 4 + at % 4] += a[at / 4] * b[at % 4]);
    (all[4..] == [0.0; 3]).then(|| std::array::from_fn(|i| all[i]))
}

/// A value as a function of `x`, looking at no more than `budget` nodes.
fn form(r: &Rewriter, id: Id, x: Id, budget: &mut usize) -> Option<Form> {
    *budget = budget.checked_sub(1)?;
    if id == x {
        return Some(Form { plain: X, ..Form::default() });
    }
    if let Some(value) = r.number(id) {
        return Some(Form::number(value));
    }
    let mut of = |id: &Id| form(r, *id, x, budget);
    let power = |base: Form, exponent: usize| (1..exponent).try_fold(base, |power, _| power.times(base));
    match r.call(id)? {
        ("add", [a, b]) => of(a)?.plus(of(b)?),
        ("mul", [a, b]) => of(a)?.times(of(b)?),
        ("div", [a, b]) => of(a)?.times(Form::number(r.number(*b)?.recip())),
        ("square", [a]) => power(of(a)?, 2),
        ("cube", [a]) => power(of(a)?, 3),
        ("pow", [a, b]) if r.number(*b) == Some(3.0) => power(of(a)?, 3),
        (gate @ ("erf" | "tanh" | "sigmoid"), [a]) => {
            let inner = of(a).filter(|inner| inner.gate.is_none())?.plain;
            Some(Form { plain: [0.0; 4], gated: [1.0, 0.0, 0.0, 0.0], gate: Some((gate, inner)) })
        }
        _ => None,
    }
}

pub fn recognize(r: &mut Rewriter, id: Id) -> Option<Id> {
    let factors = r.args::<2>(id, "mul").or_else(|| r.args(id, "div")).filter(|_| r.is_wide(id))?;
    // The input is a factor of the last product, or of one that is among its factors.
    let inner = factors.into_iter().filter_map(|factor| r.args::<2>(factor, "mul").or_else(|| r.args(factor, "div")));
    let tolerance = if r.dtype(id) == crate::DType::Float32 { 3e-7 } else { 1e-15 };
    let (name, x) = factors.into_iter().chain(inner.flatten()).find_map(|x| {
        let found = form(r, id, x, &mut 32)?;
        Some((ACTIVATIONS.iter().find(|(_, form)| found.is(*form, tolerance))?.0, x))
    })?;
    r.add_built_in(name, &[x])
}
