//! Tolerances, and the comparison with what was recorded.

use crate::fixture::{Case, Expected, Mark};
use crate::harness::Outcome;
use crate::values::{Value, Values};
use std::sync::Arc;
use tensor_core::prelude::*;

/// An element may be off by `ulps * epsilon * max(|expected|, floor)`. Integers and bool are always exact.
#[derive(Clone, Copy)]
pub struct Bound {
    ulps: f64,
    /// For complex dtypes, where the error is measured against the magnitude.
    complex_ulps: f64,
    /// For half types, which compute in f32, so that only their own roundings count.
    half_ulps: f64,
    /// The size of the terms, where the result is what is left after they cancel.
    floor: f64,
    signed_zeros: bool,
}

/// What a row allows.
#[derive(Clone, Copy)]
pub struct Tolerance {
    pub values: Bound,
    pub gradients: Bound,
}

pub const EXACT: Tolerance = ulps(0, 0);

/// A half result is rounded once. Its gradient may read that rounded result, up to three times.
pub const fn ulps(values: u32, gradients: u32) -> Tolerance {
    const fn bound(ulps: u32, half_ulps: f64, signed_zeros: bool) -> Bound {
        let ulps = ulps as f64;
        Bound { ulps, complex_ulps: ulps, half_ulps: ulps.min(half_ulps), floor: 0.0, signed_zeros }
    }
    // The sign of a zero gradient depends on the order of its factors and terms.
    Tolerance { values: bound(values, 1.0, true), gradients: bound(gradients, 3.0, false) }
}

impl Tolerance {
    pub const fn complex(mut self, values: u32, gradients: u32) -> Tolerance {
        (self.values.complex_ulps, self.gradients.complex_ulps) = (values as f64, gradients as f64);
        self
    }

    /// The gradient is a sum or difference of terms near 1.
    pub const fn gradient_cancels(mut self) -> Tolerance {
        self.gradients.floor = 1.0;
        self
    }

    /// So are the values.
    pub const fn cancels(mut self) -> Tolerance {
        self.values.floor = 1.0;
        self.gradient_cancels()
    }

    /// The gradient of a broadcast input is a sum, in an order of our own.
    pub const fn summed(mut self) -> Tolerance {
        self.gradients.ulps += 4.0;
        self.gradients.complex_ulps += 4.0;
        self.gradients.half_ulps = 3.0;
        self.gradient_cancels()
    }
}

impl Bound {
    fn allows(&self, dtype: DType, got: Value, want: Value, mark: Mark) -> bool {
        let (ulps, epsilon, least_normal) = match dtype {
            DType::Float16 => (self.half_ulps, f16::EPSILON.into(), f16::MIN_POSITIVE.into()),
            DType::BFloat16 => (self.half_ulps, bf16::EPSILON.into(), bf16::MIN_POSITIVE.into()),
            DType::Float32 => (self.ulps, f32::EPSILON.into(), f32::MIN_POSITIVE.into()),
            DType::Complex64 => (self.complex_ulps, f32::EPSILON.into(), f32::MIN_POSITIVE.into()),
            DType::Complex128 => (self.complex_ulps, f64::EPSILON, f64::MIN_POSITIVE),
            _ => (self.ulps, f64::EPSILON, f64::MIN_POSITIVE),
        };
        let finite = |x: f64| if x.is_finite() { x } else { 0.0 };
        let near = |got: f64, want: f64, size: f64| {
            got == want
                || got.is_nan() && want.is_nan()
                || (got - want).abs() <= ulps * epsilon * size.max(self.floor).max(least_normal)
        };
        match (got, want) {
            (Value::Integer(got), Value::Integer(want)) => got == want,
            (Value::Float(got), Value::Float(want)) if got == 0.0 && want == 0.0 => {
                got.to_bits() == want.to_bits() || !self.signed_zeros || mark == Mark::AnyZero
            }
            (Value::Float(got), Value::Float(want)) => near(got, want, finite(want).abs()),
            (Value::Complex(re, im), Value::Complex(want_re, want_im)) => {
                let size = finite(want_re).hypot(finite(want_im));
                near(re, want_re, size) && near(im, want_im, size)
            }
            _ => false,
        }
    }

    /// Compares the outputs or the gradients of `case`, which `what` names.
    pub fn check(&self, what: &str, case: &Case, got: &[AnyTensor], expected: &[Expected]) -> Outcome {
        if got.len() != expected.len() {
            return Err(format!("{} of {what}, not {}", got.len(), expected.len()));
        }
        let check = |(k, (got, expected))| {
            self.check_one(case, &Values::of(got), expected).map_err(|error| format!("{what} {k}: {error}"))
        };
        got.iter().zip(expected).enumerate().try_for_each(check)
    }

    fn check_one(&self, case: &Case, got: &Values, expected: &Expected) -> Outcome {
        let want = &expected.values;
        if (got.dtype, &got.shape) != (want.dtype, &want.shape) {
            return Err(format!("{} {:?}, not {} {:?}", got.dtype, got.shape, want.dtype, want.shape));
        }
        // A real result of complex arithmetic, such as a magnitude, has the complex bound.
        let bound = if case.dtype.is_complex() { Bound { ulps: self.complex_ulps, ..*self } } else { *self };
        let mut wrong = Vec::new();
        for at in 0..want.elements.len() {
            let (got, want) = (got.elements[at], want.elements[at]);
            let mark = if expected.marks.is_empty() { Mark::Compare } else { expected.marks[at] };
            if mark != Mark::Skip && !got.is(want) && !bound.allows(expected.values.dtype, got, want, mark) {
                let operand = |input: &Arc<Values>| input.elements[at].to_string();
                let place = match case.pointwise {
                    true => case.inputs.iter().map(operand).collect::<Vec<_>>().join(", "),
                    false => format!("#{at}"),
                };
                wrong.push(format!("at ({place}) {got}, not {want}"));
            }
        }
        match wrong.len() {
            0 => Ok(()),
            count => Err(format!("{count} wrong: {}", wrong[..count.min(4)].join("; "))),
        }
    }
}

#[test]
fn a_bound_refuses_what_it_should() {
    let allows = |tolerance: Tolerance, got: f64, want: f64| {
        tolerance.values.allows(DType::Float64, Value::Float(got), Value::Float(want), Mark::Compare)
    };
    assert!(allows(ulps(2, 0), 1.0 + 2.0 * f64::EPSILON, 1.0) && !allows(ulps(2, 0), 1.0 + 3.0 * f64::EPSILON, 1.0));
    assert!(!allows(EXACT, 1.0 + f64::EPSILON, 1.0) && allows(EXACT, f64::NAN, f64::NAN));
    for (got, want) in [(1e-300, 0.0), (-0.0, 0.0), (f64::NAN, 1.0), (1.0, f64::NAN), (f64::MAX, f64::INFINITY)] {
        assert!(!allows(ulps(8, 8), got, want), "{got} passed for {want}");
    }
}
