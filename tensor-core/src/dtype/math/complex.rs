//! Complex functions in `f64`, with the branch cuts, signed zeros and infinities of C99 Annex G.
//!
//! The inverse sines and cosines use the products of square roots in Kahan's "Branch Cuts for Complex
//! Elementary Functions".

use super::power::pow_f64;
use super::real::{exact_product, exact_sum};
use crate::dtype::level::Baseline;
use std::f64::consts::{FRAC_PI_2, LN_2, LOG2_E, LOG10_E};

type Complex = num_complex::Complex<f64>;

/// Past this, `z² ± 1` rounds to `z²`.
const LARGE: f64 = 1e9;
/// The largest whole number with a finite exp.
const EXP_LIMIT: f64 = 709.0;
/// Numbers above this can overflow when two are added.
const HUGE: f64 = f64::MAX / 4.0;
/// Numbers below this can lose digits to underflow, which scaling by `LIFT²` prevents.
const TINY: f64 = f64::MIN_POSITIVE * LIFT;
const LIFT: f64 = (1u64 << 54) as f64;

/// The larger magnitude of the parts, ignoring a NaN.
fn extent(z: Complex) -> f64 {
    z.re.abs().max(z.im.abs())
}

/// Returns `(w, s)` with `w = z s²` clear of both overflow and underflow. `s` is a power of two.
fn rescale(z: Complex) -> (Complex, f64) {
    let scale = match extent(z) {
        size if size > HUGE => 0.5,
        size if size < TINY => LIFT,
        _ => 1.0,
    };
    (z * (scale * scale), scale)
}

/// `i z`, by swapping parts: a product would turn infinities into NaN.
fn times_i(z: Complex) -> Complex {
    Complex::new(-z.im, z.re)
}

fn over_i(z: Complex) -> Complex {
    Complex::new(z.im, -z.re)
}

/// `addend + |z|²`, right to the last digits even where the two cancel.
fn plus_norm(addend: f64, z: Complex) -> f64 {
    let ((re, re_low), (im, im_low)) = (exact_product(z.re, z.re), exact_product(z.im, z.im));
    let mut terms = [re_low, im_low, addend, re, im];
    // Each pass keeps the exact total and gathers more of it in the last term.
    for _ in 0..2 {
        for i in 1..terms.len() {
            (terms[i], terms[i - 1]) = exact_sum(terms[i - 1], terms[i]);
        }
    }
    terms.iter().sum()
}

/// `ln |z|`.
fn log_abs(z: Complex) -> f64 {
    if (0.5..2.0).contains(&extent(z)) {
        return 0.5 * libm::log1p(plus_norm(-1.0, z));
    }
    let (z, scale) = rescale(z);
    let log = libm::log(libm::hypot(z.re, z.im));
    if scale == 1.0 { log } else { log - 2.0 * libm::log(scale) }
}

/// `factor exp(x) z`, for `|z| <= 1`, which can be finite though `exp(x)` is not.
fn times_exp(z: Complex, x: f64, factor: f64) -> Complex {
    if x > EXP_LIMIT {
        times_exp(z * (factor * libm::exp(EXP_LIMIT)), x.min(3.0 * EXP_LIMIT) - EXP_LIMIT, 1.0)
    } else {
        z * (factor * libm::exp(x))
    }
}

/// `cos y + i sin y`.
fn cis(y: f64) -> Complex {
    let (sin, cos) = libm::sincos(y);
    Complex::new(cos, sin)
}

/// Smith's method, as in PyTorch and NumPy, on operands that are scaled away from the ends of the range.
#[inline(never)]
pub fn divide(z: Complex, by: Complex) -> Complex {
    if by.re == 0.0 && by.im == 0.0 {
        return z / 0.0;
    }
    let ((z, z_scale), (by, by_scale)) = (rescale(z), rescale(by));
    let quotient = if by.re.abs() >= by.im.abs() {
        let ratio = by.im / by.re;
        Complex::new(z.re + z.im * ratio, z.im - z.re * ratio) / (by.re + by.im * ratio)
    } else {
        let ratio = by.re / by.im;
        Complex::new(z.re * ratio + z.im, z.im * ratio - z.re) / (by.im + by.re * ratio)
    };
    if z_scale == by_scale { quotient } else { quotient * ((by_scale * by_scale) / (z_scale * z_scale)) }
}

#[inline(never)]
pub fn sqrt(z: Complex) -> Complex {
    if z.im.is_infinite() {
        return Complex::new(f64::INFINITY, z.im);
    }
    if z.re == 0.0 && z.im == 0.0 {
        return Complex::new(0.0, z.im);
    }
    let (w, scale) = rescale(z);
    let larger = (0.5 * (w.re.abs() + libm::hypot(w.re, w.im))).sqrt() / scale;
    let smaller = z.im.abs() / (2.0 * larger);
    let (re, im) = if z.re < 0.0 { (smaller, larger) } else { (larger, smaller) };
    Complex::new(re, im.copysign(z.im))
}

#[inline(never)]
pub fn exp(z: Complex) -> Complex {
    if z.im == 0.0 {
        Complex::new(libm::exp(z.re), z.im)
    } else if z.re.is_infinite() && !z.im.is_finite() {
        if z.re < 0.0 { Complex::new(0.0, 0.0f64.copysign(z.im)) } else { Complex::new(z.re, f64::NAN) }
    } else {
        times_exp(cis(z.im), z.re, 1.0)
    }
}

#[inline(never)]
pub fn expm1(z: Complex) -> Complex {
    if z.re.abs() < 1.0 {
        let (turn, half_sin) = (cis(z.im), libm::sin(0.5 * z.im));
        Complex::new(libm::expm1(z.re) * turn.re - 2.0 * half_sin * half_sin, libm::exp(z.re) * turn.im)
    } else {
        exp(z) - 1.0
    }
}

#[inline(never)]
pub fn log(z: Complex) -> Complex {
    Complex::new(log_abs(z), libm::atan2(z.im, z.re))
}

#[inline(never)]
pub fn log2(z: Complex) -> Complex {
    let log = log(z) * LOG2_E;
    if z.im == 0.0 { Complex::new(libm::log2(z.re.abs()), log.im) } else { log }
}

#[inline(never)]
pub fn log10(z: Complex) -> Complex {
    let log = log(z) * LOG10_E;
    if z.im == 0.0 { Complex::new(libm::log10(z.re.abs()), log.im) } else { log }
}

#[inline(never)]
pub fn log1p(z: Complex) -> Complex {
    if z.im == 0.0 && z.re >= -1.0 {
        Complex::new(libm::log1p(z.re), z.im)
    } else if z.re > -0.5 && extent(z) < 2.0 {
        Complex::new(0.5 * libm::log1p(plus_norm(2.0 * z.re, z)), libm::atan2(z.im, 1.0 + z.re))
    } else {
        log(z + 1.0)
    }
}

#[inline(never)]
pub fn pow(z: Complex, exponent: Complex) -> Complex {
    if exponent.im == 0.0 {
        let n = exponent.re;
        if n == 0.0 {
            return Complex::new(1.0, 0.0);
        } else if n == 1.0 {
            return z;
        } else if n == 2.0 {
            return z * z;
        } else if n == 0.5 {
            return sqrt(z);
        } else if z.im == 0.0 && z.re > 0.0 && z.re.is_finite() && n.is_finite() {
            return Complex::new(pow_f64::<Baseline>(z.re, n), z.im * n);
        } else if n.abs() <= 64.0 && n == f64::from(n as i32) {
            // Products keep the powers of whole numbers exact.
            let power = z.powu(n.abs() as u32);
            if power.is_finite() && extent(power) > TINY {
                return if n < 0.0 { divide(Complex::new(1.0, 0.0), power) } else { power };
            }
        }
    }
    exp(exponent * log(z))
}

#[inline(never)]
pub fn sinh(z: Complex) -> Complex {
    if z.im == 0.0 {
        return Complex::new(libm::sinh(z.re), z.im);
    }
    if !z.im.is_finite() && (z.re == 0.0 || z.re.is_infinite()) {
        return Complex::new(z.re, f64::NAN);
    }
    let turn = cis(z.im);
    if z.re.abs() > EXP_LIMIT {
        times_exp(Complex::new(z.re.signum() * turn.re, turn.im), z.re.abs(), 0.5)
    } else {
        Complex::new(libm::sinh(z.re) * turn.re, libm::cosh(z.re) * turn.im)
    }
}

#[inline(never)]
pub fn cosh(z: Complex) -> Complex {
    if z.im == 0.0 {
        return Complex::new(libm::cosh(z.re), z.im * 1f64.copysign(z.re));
    }
    if !z.im.is_finite() && z.re == 0.0 {
        return Complex::new(f64::NAN, 0.0);
    }
    if !z.im.is_finite() && z.re.is_infinite() {
        return Complex::new(f64::INFINITY, f64::NAN);
    }
    let turn = cis(z.im);
    if z.re.abs() > EXP_LIMIT {
        times_exp(Complex::new(turn.re, z.re.signum() * turn.im), z.re.abs(), 0.5)
    } else {
        Complex::new(libm::cosh(z.re) * turn.re, libm::sinh(z.re) * turn.im)
    }
}

#[inline(never)]
pub fn tanh(z: Complex) -> Complex {
    if z.im == 0.0 {
        return Complex::new(libm::tanh(z.re), z.im);
    }
    if !z.im.is_finite() && z.re == 0.0 {
        return Complex::new(z.re, f64::NAN);
    }
    if !z.im.is_finite() && z.re.is_infinite() {
        return Complex::new(z.re.signum(), 0.0f64.copysign(z.im));
    }
    let (sin, cos) = libm::sincos(z.im);
    if z.re.abs() > 22.0 && z.im.is_finite() {
        // The real part has rounded to one, and sinh² is on its way to overflow.
        let decay = libm::exp(-z.re.abs());
        return Complex::new(z.re.signum(), 4.0 * sin * cos * decay * decay);
    }
    let sinh = libm::sinh(z.re);
    Complex::new(sinh * libm::cosh(z.re), sin * cos) / (sinh * sinh + cos * cos)
}

#[inline(never)]
pub fn sin(z: Complex) -> Complex {
    over_i(sinh(times_i(z)))
}

#[inline(never)]
pub fn cos(z: Complex) -> Complex {
    cosh(times_i(z))
}

#[inline(never)]
pub fn tan(z: Complex) -> Complex {
    over_i(tanh(times_i(z)))
}

/// The real part of asin or acos, from `(√(1 - z), √(1 + z))`, and the imaginary part of asin.
fn inverse_sine(z: Complex, real_part: impl FnOnce(Complex, Complex) -> f64) -> Complex {
    let (minus, plus) = (sqrt(Complex::new(1.0 - z.re, -z.im)), sqrt(z + 1.0));
    let im = libm::asinh(minus.re * plus.im - minus.im * plus.re);
    Complex::new(real_part(minus, plus), im.copysign(z.im))
}

#[inline(never)]
pub fn asin(z: Complex) -> Complex {
    if z.re == 0.0 {
        Complex::new(z.re, libm::asinh(z.im))
    } else if extent(z) > LARGE {
        Complex::new(libm::atan2(z.re, z.im.abs()), (log_abs(z) + LN_2).copysign(z.im))
    } else {
        inverse_sine(z, |minus, plus| libm::atan2(z.re, minus.re * plus.re - minus.im * plus.im))
    }
}

#[inline(never)]
pub fn acos(z: Complex) -> Complex {
    if z.re == 0.0 {
        Complex::new(FRAC_PI_2, -libm::asinh(z.im))
    } else if extent(z) > LARGE {
        Complex::new(libm::atan2(z.im.abs(), z.re), (log_abs(z) + LN_2).copysign(-z.im))
    } else {
        inverse_sine(z, |minus, plus| 2.0 * libm::atan2(minus.re, plus.re)).conj()
    }
}

#[inline(never)]
pub fn atan(z: Complex) -> Complex {
    over_i(atanh(times_i(z)))
}

#[inline(never)]
pub fn asinh(z: Complex) -> Complex {
    over_i(asin(times_i(z)))
}

#[inline(never)]
pub fn acosh(z: Complex) -> Complex {
    let angle = acos(z);
    Complex::new(angle.im.abs(), if z.im.is_nan() { z.im } else { angle.re.copysign(z.im) })
}

#[inline(never)]
pub fn atanh(z: Complex) -> Complex {
    let (x, y) = (z.re.abs(), z.im.abs());
    let (re, im) = if x == 0.0 {
        (0.0, libm::atan(y))
    } else if x.is_infinite() || y.is_infinite() {
        (0.0, if y.is_nan() { y } else { FRAC_PI_2 })
    } else if extent(z) > LARGE {
        let inverse = divide(Complex::new(1.0, 0.0), Complex::new(x, y));
        (inverse.re, FRAC_PI_2 + inverse.im)
    } else if x == 1.0 && y < 1.0 / LARGE {
        // At the pole, y² can underflow.
        (0.5 * (LN_2 - libm::log(y)), if y == 0.0 { 0.0 } else { 0.5 * libm::atan2(2.0, -y) })
    } else {
        let re = 0.25 * libm::log1p(4.0 * x / ((1.0 - x) * (1.0 - x) + y * y));
        (re, 0.5 * libm::atan2(2.0 * y, -plus_norm(-1.0, z)))
    };
    Complex::new(re.copysign(z.re), im.copysign(z.im))
}
