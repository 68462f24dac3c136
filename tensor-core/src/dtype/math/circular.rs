//! The trigonometric functions and their inverses.
//!
//! sin, cos and tan need fused multiply-adds, and an angle of at most `MAX_ANGLE`.

use super::polynomials::Polynomials;
use super::real::Real;
use crate::dtype::level::Isa;
use std::f64::consts::FRAC_2_PI;

/// Splits `a` into `n π/2 + r`. Returns a number whose lowest bits are those of `n + offset`, and `r`.
#[inline(always)]
fn reduce<I: Isa, F: Real>(a: F, offset: F) -> (F, F) {
    let rounder = F::WHOLE * F::of(1.5) + offset;
    let quadrant = a.mad::<I>(F::of(FRAC_2_PI), rounder);
    let n = quadrant - rounder;
    let (high, middle, low) = F::HALF_PI;
    (quadrant, n.mad::<I>(-low, n.mad::<I>(-middle, n.mad::<I>(-high, a))))
}

/// `sin(a + offset π/2)`. Each quadrant has its own series, so that values near one are right and never above it.
#[inline(always)]
fn shifted_sin<I: Isa, F: Real + Polynomials>(a: F, offset: F) -> F {
    let (quadrant, r) = reduce::<I, F>(a, offset);
    let square = r * r;
    let sin = (r * square).mad::<I>(F::sin_polynomial::<I>(square), r);
    let cos = square.mad::<I>(F::cos_polynomial::<I>(square), F::ONE);
    (if quadrant.bit_as_sign(0).is_sign_negative() { cos } else { sin }).xor_bits(quadrant.bit_as_sign(1))
}

#[inline(always)]
pub fn sin<I: Isa, F: Real + Polynomials>(x: F) -> F {
    shifted_sin::<I, F>(x.abs(), F::ZERO).times_sign(x)
}

#[inline(always)]
pub fn cos<I: Isa, F: Real + Polynomials>(x: F) -> F {
    shifted_sin::<I, F>(x.abs(), F::ONE)
}

#[inline(always)]
pub fn tan<I: Isa, F: Real + Polynomials>(x: F) -> F {
    let (quadrant, r) = reduce::<I, F>(x.abs(), F::ZERO);
    let square = r * r;
    let tan = (r * square).mad::<I>(F::tan_polynomial::<I>(square), r);
    (if quadrant.bit_as_sign(0).is_sign_negative() { -F::ONE / tan } else { tan }).times_sign(x)
}

/// `eighths π/4 + angle`.
#[inline(always)]
fn turn<I: Isa, F: Real>(eighths: F, angle: F) -> F {
    eighths.mad::<I>(F::QUARTER_PI.0, eighths.mad::<I>(F::QUARTER_PI.1, angle))
}

/// `asin(a)` up to one half, and `acos(a)` above, where the series of asin converges too slowly.
#[inline(always)]
fn asin_or_acos<I: Isa, F: Real + Polynomials>(a: F) -> F {
    let large = a > F::HALF;
    let square = if large { a.mad::<I>(-F::HALF, F::HALF) } else { a * a };
    let sine = if large { square.sqrt() } else { a };
    let angle = (sine * square).mad::<I>(F::asin_polynomial::<I>(square), sine);
    if large { angle + angle } else { angle }
}

#[inline(always)]
pub fn asin<I: Isa, F: Real + Polynomials>(x: F) -> F {
    let angle = asin_or_acos::<I, F>(x.abs());
    (if x.abs() > F::HALF { F::HALF_PI.0 - angle + F::HALF_PI.1 } else { angle }).copysign(x)
}

#[inline(always)]
pub fn acos<I: Isa, F: Real + Polynomials>(x: F) -> F {
    let angle = asin_or_acos::<I, F>(x.abs()).copysign(x);
    let large = x.abs() > F::HALF;
    let eighths = if x < F::ZERO { F::of(4.0) } else { F::ZERO };
    turn::<I, F>(if large { eighths } else { F::TWO }, if large { angle } else { -angle })
}

#[inline(always)]
pub fn atan<I: Isa, F: Real + Polynomials>(x: F) -> F {
    atan2::<I, F>(x, F::ONE)
}

/// Measures the angle from the nearest axis or diagonal, which takes a single division.
#[inline(always)]
pub fn atan2<I: Isa, F: Real + Polynomials>(y: F, x: F) -> F {
    let steep = y.abs() > x.abs();
    let (short, long) = if steep { (x.abs(), y.abs()) } else { (y.abs(), x.abs()) };
    // Within a factor of two, the difference is exact. Halving keeps the sum finite.
    let diagonal = (short + short > long) | (short == F::INFINITY);
    let scale = if long > F::ONE { F::HALF } else { F::ONE };
    let rise = if diagonal { (short - long) * scale } else { short };
    let run = if diagonal { short.mad::<I>(scale, long * scale) } else { long };
    // Two zeros or two infinities have no quotient.
    let slope = if short == long { F::ZERO } else { rise / run };
    let square = slope * slope;
    let angle = (slope * square).mad::<I>(F::atan_polynomial::<I>(square), slope);

    let eighths = if diagonal { F::ONE } else { F::ZERO };
    let (eighths, angle) = if steep { (F::TWO - eighths, -angle) } else { (eighths, angle) };
    let (eighths, angle) = if x.is_sign_negative() { (F::of(4.0) - eighths, -angle) } else { (eighths, angle) };
    turn::<I, F>(eighths, angle).copysign(y)
}
