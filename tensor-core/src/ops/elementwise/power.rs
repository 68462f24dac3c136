//! `pow` with a literal or a `const` for its exponent, in a formula.
#![allow(missing_docs, reason = "only generated code names it")]

use super::{conj, mul, pow, reciprocal, rsqrt, sqrt};
use crate::dtype::{Element, Number, Scalar, ToScalar};
use crate::formula::{Mode, Value, number, retyped};

/// The powers that become products. Beyond them the roundings would add up to more than those of `pow`.
const PRODUCTS: std::ops::RangeInclusive<f64> = -8.0..=16.0;

enum Form {
    Products(i32),
    /// As the tensor method takes them.
    Sqrt,
    Rsqrt,
    General,
}

/// The compiler works it out, since the exponent is a constant.
#[inline(always)]
fn form<M: Mode, T: Element>(mode: M, exponent: Value<M, T>) -> Form {
    let known = if M::SYMBOLIC { mode.constant(exponent.slot()) } else { Some(exponent.get().to_scalar()) };
    let power = match known {
        Some(Scalar::Integer(power)) => power as f64,
        Some(Scalar::Float(power) | Scalar::Complex(power, 0.0)) => power,
        _ => return Form::General,
    };
    match power {
        ..0.0 if const { !T::DTYPE.is_differentiable() } => Form::General,
        0.5 => Form::Sqrt,
        -0.5 => Form::Rsqrt,
        _ if *PRODUCTS.start() <= power && power <= *PRODUCTS.end() && f64::from(power as i32) == power => {
            Form::Products(power as i32)
        }
        _ => Form::General,
    }
}

#[inline(always)]
fn products<M: Mode, T: Number>(mode: M, x: Value<M, T>, power: i32) -> Value<M, T> {
    #[inline(always)]
    fn step<M: Mode, T: Number>(mode: M, x: Value<M, T>, so_far: Value<M, T>, bits: u32) -> Value<M, T> {
        match bits {
            0 | 1 => x,
            _ if bits & 1 == 0 => mul::forward(mode, (so_far, so_far)).0,
            _ => mul::forward(mode, (mul::forward(mode, (so_far, so_far)).0, x)).0,
        }
    }
    let (x, bits) = match power {
        0 => return number(mode, Scalar::Integer(1)),
        ..0 => (reciprocal::forward::<M, T::AsDifferentiable>(mode, (x.retyped(),)).0.retyped(), power.unsigned_abs()),
        _ => (x, power.unsigned_abs()),
    };
    step(mode, x, step(mode, x, step(mode, x, step(mode, x, x, bits >> 3), bits >> 2), bits >> 1), bits)
}

#[allow(non_camel_case_types)]
pub struct pow_by_number;

type Pair<M, T> = (Value<M, T>, Value<M, T>);
type Adjoint<M, T> = Option<Value<M, T>>;

impl pow_by_number {
    pub const READS: u128 = 1;
    pub const INPUTS: crate::formula::Count<2> = crate::formula::Count;

    #[inline(always)]
    pub fn forward<M: Mode, T: Number>(mode: M, (x, exponent): Pair<M, T>) -> (Value<M, T>,) {
        (match form(mode, exponent) {
            Form::Products(power) => products(mode, x, power),
            Form::Sqrt => sqrt::forward::<M, T::AsDifferentiable>(mode, (x.retyped(),)).0.retyped(),
            Form::Rsqrt => rsqrt::forward::<M, T::AsDifferentiable>(mode, (x.retyped(),)).0.retyped(),
            Form::General => pow::forward(mode, (x, exponent)).0,
        },)
    }

    #[inline(always)]
    pub fn backward<M: Mode, T: Number>(
        mode: M,
        (x, exponent): Pair<M, T>,
        (out,): (Value<M, T>,),
        (seed,): (Adjoint<M, T>,),
    ) -> (Adjoint<M, T>, Adjoint<M, T>) {
        let Some(grad) = seed.filter(|_| const { T::DTYPE.is_differentiable() }) else { return (None, None) };
        let (base, root, seeds) = ((x.retyped::<T::AsDifferentiable>(),), (out.retyped(),), (retyped(seed),));
        let part = match form(mode, exponent) {
            Form::Products(0) => None,
            Form::Products(power) => {
                let slope = mul::forward(mode, (exponent, products(mode, x, power - 1)));
                Some(mul::forward(mode, (grad, conj::forward(mode, slope).0)).0)
            }
            Form::Sqrt => retyped(sqrt::backward(mode, base, root, seeds).0),
            Form::Rsqrt => retyped(rsqrt::backward(mode, base, root, seeds).0),
            Form::General => pow::backward(mode, (x, exponent), (out,), (seed,)).0,
        };
        (part, None)
    }
}
