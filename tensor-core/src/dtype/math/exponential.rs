//! exp, the hyperbolic functions and erf.

use super::polynomials::Polynomials;
use super::real::{Real, reduce_by_ln2};
use crate::dtype::level::Isa;
use std::f64::consts::{LN_2, LOG2_E};

/// Returns `(p, s)` with `exp(x) = p s²`.
///
/// Reducing by `2 ln 2` costs two more terms than reducing by `ln 2`, and saves more: `s` is always
/// in range, so overflow and subnormal results need no handling of their own.
#[inline(always)]
fn exp_factors<I: Isa, F: Real + Polynomials>(x: F) -> (F, F) {
    // At the lower limit `s` is exactly zero, so masked scores don't take the CPU's slow underflow path.
    let limit = F::BIAS * F::of(2.0 * LN_2);
    let (s, r) = reduce_by_ln2::<I, F>(x.at_least(-limit).at_most(limit), 2.0);
    let tail = F::exp_polynomial::<I>(r);
    let p = if I::FMA { r.mad::<I>(r.mad::<I>(tail, F::ONE), F::ONE) } else { r * r * tail + r + F::ONE };
    (p, s)
}

#[inline(always)]
pub fn exp<I: Isa, F: Real + Polynomials>(x: F) -> F {
    let (p, s) = exp_factors::<I, F>(x);
    p * s * s
}

/// Exact at whole numbers. The power of two comes in halves, which are always in range.
#[inline(always)]
pub fn exp2<I: Isa, F: Real + Polynomials>(x: F) -> F {
    let limit = (F::BIAS - F::ONE) * F::TWO;
    let x = x.at_least(-limit).at_most(limit);
    let (whole, half) = ((x + F::ROUNDER) - F::ROUNDER, x * F::HALF + F::ROUNDER);
    let r = (x - whole) * F::of(LN_2);
    let p = r.mad::<I>(r.mad::<I>(F::exp_polynomial::<I>(r), F::ONE), F::ONE);
    p * half.low_bits_as_exponent() * (whole - (half - F::ROUNDER) + F::ROUNDER).low_bits_as_exponent()
}

/// `exp(x) / 2`, which is finite a little longer than `exp(x)`.
#[inline(always)]
fn half_exp<I: Isa, F: Real + Polynomials>(x: F) -> F {
    let (p, s) = exp_factors::<I, F>(x);
    p * s * (s * F::HALF)
}

#[inline(always)]
pub fn expm1<I: Isa, F: Real + Polynomials>(x: F) -> F {
    let clamped = x.at_least(F::of(-40.0)).at_most((F::BIAS + F::of(1.25)) * F::of(LN_2));
    // The largest finite results have n = BIAS + 1, so this builds 2^(n-1) and doubles at the end.
    let rounded = clamped.mad::<I>(F::of(LOG2_E), F::ROUNDER - F::ONE);
    let n = rounded - (F::ROUNDER - F::ONE);
    let r = n.mad::<I>(-F::LN_2.1, n.mad::<I>(-F::LN_2.0, clamped));
    let p = (r * r).mad::<I>(F::expm1_polynomial::<I>(r), r);
    let s = rounded.low_bits_as_exponent();
    if x.abs() < F::HALF / F::WHOLE { x } else { s.mad::<I>(p, s - F::HALF) * F::TWO }
}

#[inline(always)]
pub fn sinh<I: Isa, F: Real + Polynomials>(x: F) -> F {
    let (a, square) = (x.abs(), x * x);
    let small = (a * square).mad::<I>(F::sinh_polynomial::<I>(square), a);
    let half = half_exp::<I, F>(a);
    let large = half - F::of(0.25) / half;
    (if a < F::ONE { small } else { large }).copysign(x)
}

#[inline(always)]
pub fn cosh<I: Isa, F: Real + Polynomials>(x: F) -> F {
    let half = half_exp::<I, F>(x.abs());
    half + F::of(0.25) / half
}

/// `u / (u + 1)` for `u = expm1(2|x|) / 2`, which can't exceed one and damps the error of `u`.
#[inline(always)]
pub fn tanh<I: Isa, F: Real + Polynomials>(x: F) -> F {
    let a = x.abs().at_most(F::of(20.0));
    let (s, r) = if I::FMA {
        // One term of ln 2 is enough: its error grows with n, but the quotient damps it by 2^-n.
        let rounded = a.mad::<I>(F::of(2.0 * LOG2_E), F::ROUNDER);
        (rounded.low_bits_as_exponent(), (rounded - F::ROUNDER).mad::<I>(F::of(-0.5 * LN_2), a))
    } else {
        reduce_by_ln2::<I, F>(a, 0.5)
    };
    let p = (r * r).mad::<I>(F::tanh_polynomial::<I>(r), r);
    let u = s.mad::<I>(p, s.mad::<I>(F::HALF, -F::HALF));
    (u / (u + F::ONE)).copysign(x)
}

/// `1 - (1 - u/8)^8` for a polynomial `u`: one formula for every `x`, with no exp and no division.
#[inline(always)]
pub fn erf<I: Isa, F: Real + Polynomials>(x: F) -> F {
    let a = x.abs().at_most(F::ERF_LIMIT);
    let u = a.mad::<I>(F::erf_polynomial::<I>(a), a);
    // Each step squares `1 - u/k` into `1 - u/(k/2)` without forming it, so a small `u` keeps its digits.
    let u = (u * F::of(-1.0 / 16.0)).mad::<I>(u, u);
    let u = (u * F::of(-1.0 / 8.0)).mad::<I>(u, u);
    (u * F::of(-1.0 / 4.0)).mad::<I>(u, u).copysign(x)
}
