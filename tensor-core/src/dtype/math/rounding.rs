//! Rounding to whole numbers by addition, for levels that have no instruction for it.

use super::real::Real;

/// Ties go to even.
#[inline(always)]
pub fn round<F: Real>(x: F) -> F {
    let a = x.abs();
    (if a < F::WHOLE { a + F::WHOLE - F::WHOLE } else { a }).copysign(x)
}

#[inline(always)]
pub fn floor<F: Real>(x: F) -> F {
    let nearest = round(x);
    if nearest > x { nearest - F::ONE } else { nearest }
}

#[inline(always)]
pub fn ceil<F: Real>(x: F) -> F {
    -floor(-x)
}

#[inline(always)]
pub fn trunc<F: Real>(x: F) -> F {
    floor(x.abs()).copysign(x)
}
