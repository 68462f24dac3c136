//! pow and hypot.
//!
//! `exp(y ln x)` multiplies the error of the logarithm by up to 745, so pow works in more precision than
//! it returns. Its error before the last rounding is under half an ULP: a power that is representable is exact.

use super::FloatMath;
use super::logarithm::{split, with_limits};
use super::polynomials::{Polynomials, long_log_polynomial, short_exp2_polynomial, short_log2_polynomial};
use super::real::{Real, exact_product, exact_sum};
use crate::dtype::level::Isa;
use std::f64::consts::LOG2_E;

/// `x^y` from `magnitude = |x|^y`, with the special cases of C99.
#[inline(always)]
fn signed_power<I: Isa, F: Real + FloatMath>(x: F, y: F, magnitude: F) -> F {
    let whole = y.trunc::<I>() == y;
    let half = y * F::HALF;
    let odd = whole & (half.trunc::<I>() != half);
    let power = if odd { magnitude.times_sign(x) } else { magnitude };
    let power = if !whole & (x < F::ZERO) & (x > -F::INFINITY) { F::NAN } else { power };
    let one = (y == F::ZERO) | (x == F::ONE) | ((x == -F::ONE) & (y.abs() == F::INFINITY));
    if one { F::ONE } else { power }
}

#[inline(always)]
pub fn pow_f32<I: Isa>(x: f32, y: f32) -> f32 {
    let (n, f) = split(x.abs());
    let (n, f) = (f64::from(with_limits(x.abs(), n)), f64::from(f));
    let s = f / (f + 2.0);
    let log2 = s.mad::<I>(short_log2_polynomial::<I>(s * s), n);
    let exponent = (log2 * f64::from(y)).at_least(-200.0).at_most(200.0);
    let rounded = exponent + f64::ROUNDER;
    let magnitude = short_exp2_polynomial::<I>(exponent - (rounded - f64::ROUNDER)) * rounded.low_bits_as_exponent();
    let power = signed_power::<I, f32>(x, y, magnitude as f32);
    if y == 2.0 { x * x } else { power }
}

#[inline(always)]
pub fn pow_f64<I: Isa>(x: f64, y: f64) -> f64 {
    let (log, log_low) = long_log::<I>(x.abs());
    let (exponent, low) = long_product::<I>(y, with_limits(x.abs(), log));
    let power = signed_power::<I, f64>(x, y, long_exp::<I>(exponent, y.mad::<I>(log_low, low)));
    if y == 2.0 { x * x } else { power }
}

/// `ln x` to about 64 bits, as a sum.
#[inline(always)]
fn long_log<I: Isa>(x: f64) -> (f64, f64) {
    const TWO_THIRDS: (f64, f64) = (2.0 / 3.0, f64::EPSILON / 6.0);
    let (n, f) = split(x);
    let reciprocal = 1.0 / (f + 2.0);
    let s = f * reciprocal;
    let (product, product_low) = long_product::<I>(s, f);
    let s_low = (s.mad::<I>(-2.0, f) - product - product_low) * reciprocal;

    // 2 atanh(s) = 2s + s³ (2/3 + s² P(s²)), and its slope 2 / (1 - s²) carries `s_low`.
    let (square, square_low) = long_product::<I>(s, s);
    let (cube, cube_low) = long_product::<I>(square, s);
    let cube_low = square_low.mad::<I>(s, cube_low);
    let series = long_log_polynomial::<I>(square);
    let factor = square.mad::<I>(series, TWO_THIRDS.0);
    let factor_low = square.mad::<I>(series, TWO_THIRDS.0 - factor) + TWO_THIRDS.1;
    let (tail, low) = long_product::<I>(cube, factor);
    let low = cube.mad::<I>(factor_low, cube_low.mad::<I>(factor, low));
    let low = (s_low + s_low).mad::<I>(square.mad::<I>(square, square) + 1.0, low);

    let (head, head_low) = ordered_sum(n * f64::LN_2.0, s + s);
    let (log, log_low) = ordered_sum(head, tail);
    ordered_sum(log, n.mad::<I>(f64::LN_2.1, low + head_low + log_low))
}

/// The rounded product and its rounding error, to at least 100 bits in all.
#[inline(always)]
fn long_product<I: Isa>(a: f64, b: f64) -> (f64, f64) {
    if I::FMA {
        return exact_product(a, b);
    }
    // Dekker's product. Its halves are cut with a mask, which can't overflow.
    const HIGH_HALF: u64 = u64::MAX << 27;
    let (a_high, b_high) = (f64::from_bits(a.to_bits() & HIGH_HALF), f64::from_bits(b.to_bits() & HIGH_HALF));
    let (a_low, b_low, product) = (a - a_high, b - b_high, a * b);
    (product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low)
}

/// [`exact_sum`] where `large` is zero or the larger of the two.
#[inline(always)]
fn ordered_sum(large: f64, small: f64) -> (f64, f64) {
    let sum = large + small;
    (sum, small - (sum - large))
}

/// `exp(x + low)`.
#[inline(always)]
fn long_exp<I: Isa>(x: f64, low: f64) -> f64 {
    const LIMIT: f64 = 800.0;
    let low = if x.abs() < LIMIT { low } else { 0.0 };
    let x = x.at_least(-LIMIT).at_most(LIMIT);
    let n = x.mad::<I>(LOG2_E, f64::ROUNDER) - f64::ROUNDER;
    let (r, r_low) = exact_sum(n.mad::<I>(-f64::LN_2.0, x), n.mad::<I>(-f64::LN_2.1, low));
    let (head, head_low) = ordered_sum(1.0, r);
    let p = head + (r * r).mad::<I>(f64::expm1_polynomial::<I>(r), r_low.mad::<I>(head, head_low));
    // 2^n in two factors, each of which is in range.
    let first = n.mad::<I>(0.5, f64::ROUNDER);
    let second = n - (first - f64::ROUNDER) + f64::ROUNDER;
    p * first.low_bits_as_exponent() * second.low_bits_as_exponent()
}

/// An infinite side wins over a NaN.
#[inline(always)]
fn or_infinite<F: Real>(x: F, y: F, length: F) -> F {
    if (x.abs() == F::INFINITY) | (y.abs() == F::INFINITY) { F::INFINITY } else { length }
}

#[inline(always)]
pub fn hypot_f32<I: Isa>(x: f32, y: f32) -> f32 {
    let (a, b) = (f64::from(x), f64::from(y));
    or_infinite(x, y, a.mad::<I>(a, b * b).sqrt() as f32)
}

#[inline(always)]
pub fn hypot_f64<I: Isa>(x: f64, y: f64) -> f64 {
    const UP: f64 = f64::from_bits((1023 + 600) << 52);
    const DOWN: f64 = 1.0 / UP;
    // Sorted, so that the order of the arguments can't change the rounding.
    let (short, long) = if x.abs() > y.abs() { (y.abs(), x.abs()) } else { (x.abs(), y.abs()) };
    let (scale, unscale) = if long > 1e120 { (DOWN, UP) } else { (1.0, 1.0) };
    let (scale, unscale) = if long < 1e-120 { (UP, DOWN) } else { (scale, unscale) };
    let (short, long) = (short * scale, long * scale);
    or_infinite(x, y, long.mad::<I>(long, short * short).sqrt() * unscale)
}
