//! Logarithms and the inverse hyperbolic functions.

use super::polynomials::Polynomials;
use super::real::Real;
use crate::dtype::level::Isa;
use std::f64::consts::{FRAC_1_SQRT_2, LOG2_E, LOG10_E};

/// The power of two that brings a positive normal `x` into `[√½, √2)`. For `2^(BIAS + 1)` it is infinity.
#[inline(always)]
fn nearest_power<F: Real>(x: F) -> F {
    x.add_bits(F::ONE.sub_bits(F::of(FRAC_1_SQRT_2))).and_bits(F::INFINITY)
}

/// Returns `(n, f)` with `x = 2^n (1 + f)` and `1 + f` in `[√½, √2)`, for a positive finite `x`.
#[inline(always)]
pub fn split<F: Real>(x: F) -> (F, F) {
    let subnormal = x < F::MIN_POSITIVE;
    let x = if subnormal { x * F::WHOLE } else { x };
    let bias = if subnormal { F::BIAS + F::FRACTION_BITS } else { F::BIAS };
    let power = nearest_power(x);
    (power.exponent_field() - bias, x.sub_bits(power).add_bits(F::ONE) - F::ONE)
}

/// [`split`] of `1 + x`, without rounding that sum.
#[inline(always)]
fn split_one_plus<I: Isa, F: Real>(x: F) -> (F, F) {
    let power = nearest_power(x + F::ONE);
    // 2^-n itself can be subnormal, which subtracting exponents can't produce.
    let offset = F::of(4.0).sub_bits(power).add_bits(F::ONE).mad::<I>(F::of(0.25), -F::ONE);
    (power.exponent_field() - F::BIAS, x.sub_bits(power).add_bits(F::ONE) + offset)
}

/// `ln(1 + f) + addend`. As `2 atanh(s)`, rearranged so that the exact `f` is the leading term.
#[inline(always)]
fn log_near_one<I: Isa, F: Real + Polynomials>(f: F, addend: F) -> F {
    let s = f / (f + F::TWO);
    let square = s * s;
    f + s.mad::<I>(square.mad::<I>(F::log_polynomial::<I>(square), -f), addend)
}

/// `ln(2^n (1 + f))`.
#[inline(always)]
fn log_of_parts<I: Isa, F: Real + Polynomials>(n: F, f: F) -> F {
    n.mad::<I>(F::LN_2.0, log_near_one::<I, F>(f, n * F::LN_2.1))
}

/// Replaces a logarithm of `x` where `x` is not positive and finite.
#[inline(always)]
pub fn with_limits<F: Real>(x: F, log: F) -> F {
    let log = if x < F::INFINITY { log } else { x };
    let log = if x == F::ZERO { -F::INFINITY } else { log };
    if x < F::ZERO { F::NAN } else { log }
}

#[inline(always)]
pub fn log<I: Isa, F: Real + Polynomials>(x: F) -> F {
    let (n, f) = split(x);
    with_limits(x, log_of_parts::<I, F>(n, f))
}

#[inline(always)]
pub fn log2<I: Isa, F: Real + Polynomials>(x: F) -> F {
    let (n, f) = split(x);
    with_limits(x, log_near_one::<I, F>(f, -F::ZERO).mad::<I>(F::of(LOG2_E), n))
}

#[inline(always)]
pub fn log10<I: Isa, F: Real + Polynomials>(x: F) -> F {
    let (n, f) = split(x);
    let low = log_near_one::<I, F>(f, -F::ZERO).mad::<I>(F::of(LOG10_E), n * F::LOG10_2.1);
    with_limits(x, n.mad::<I>(F::LOG10_2.0, low))
}

#[inline(always)]
pub fn log1p<I: Isa, F: Real + Polynomials>(x: F) -> F {
    let (n, f) = split_one_plus::<I, F>(x);
    with_limits(x + F::ONE, log_of_parts::<I, F>(n, f).copysign(x))
}

/// `ln(1 + t)`, or `ln(2x)` once `x` is so large that the two agree; `t` may have overflowed by then.
#[inline(always)]
fn log1p_or_log_of_twice<I: Isa, F: Real + Polynomials>(t: F, x: F) -> F {
    let large = x > F::WHOLE;
    let (n, f) = split_one_plus::<I, F>(if large { x - F::ONE } else { t });
    let log = log_of_parts::<I, F>(if large { n + F::ONE } else { n }, f);
    if x < F::INFINITY { log } else { x }
}

#[inline(always)]
pub fn asinh<I: Isa, F: Real + Polynomials>(x: F) -> F {
    let a = x.abs();
    let t = a + a * a / (a.mad::<I>(a, F::ONE).sqrt() + F::ONE);
    log1p_or_log_of_twice::<I, F>(t, a).copysign(x)
}

#[inline(always)]
pub fn acosh<I: Isa, F: Real + Polynomials>(x: F) -> F {
    let above = x - F::ONE;
    let log = log1p_or_log_of_twice::<I, F>(above + above.mad::<I>(above, above + above).sqrt(), x);
    if x < F::ONE { F::NAN } else { log }
}

#[inline(always)]
pub fn atanh<I: Isa, F: Real + Polynomials>(x: F) -> F {
    let a = x.abs();
    // 2a / (1 - a), with its exact leading term apart.
    let t = (a + a).mad::<I>(a / (F::ONE - a), a + a);
    let (n, f) = split_one_plus::<I, F>(t);
    let pole = if a == F::ONE { F::INFINITY } else { F::NAN };
    (if a < F::ONE { log_of_parts::<I, F>(n, f) * F::HALF } else { pole }).copysign(x)
}
