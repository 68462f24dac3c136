//! What `f32` and `f64` have in common, so that each function is written once.

use crate::dtype::level::Isa;
use std::f64::consts::LN_2;
use std::ops::{Add, Div, Mul, Neg, Sub};

/// An IEEE 754 binary number.
pub trait Real:
    Copy
    + PartialOrd
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
{
    const ZERO: Self;
    const HALF: Self;
    const ONE: Self;
    const TWO: Self;
    const INFINITY: Self;
    const NAN: Self;
    const MIN_POSITIVE: Self;
    /// The number of stored fraction bits.
    const FRACTION_BITS: Self;
    /// The bias of the exponent field.
    const BIAS: Self;
    /// `2^FRACTION_BITS`, from which on every number is whole.
    const WHOLE: Self;
    /// Adding this rounds to an integer `n` and leaves `n + BIAS` in the lowest bits.
    const ROUNDER: Self;

    /// `ln 2` as a sum. The first term is short enough for its product with any exponent to be exact.
    const LN_2: (Self, Self);
    /// `log10 2`, split likewise.
    const LOG10_2: (Self, Self);
    /// `π/4`, split likewise.
    const QUARTER_PI: (Self, Self);
    /// `π/2` as a sum of three full-length terms.
    const HALF_PI: (Self, Self, Self);
    /// The largest angle that those three terms reduce accurately.
    const MAX_ANGLE: Self;
    /// The end of the range of the erf polynomial, by which erf has rounded to one.
    const ERF_LIMIT: Self;

    /// Rounds a constant.
    fn of(value: f64) -> Self;
    fn abs(self) -> Self;
    fn sqrt(self) -> Self;
    fn copysign(self, sign: Self) -> Self;
    fn is_sign_negative(self) -> bool;
    /// `self * factor + addend`, fused where that is an instruction.
    fn mad<I: Isa>(self, factor: Self, addend: Self) -> Self;

    /// Adds the bit patterns as integers.
    fn add_bits(self, other: Self) -> Self;
    /// Subtracts the bit patterns as integers.
    fn sub_bits(self, other: Self) -> Self;
    fn and_bits(self, other: Self) -> Self;
    fn xor_bits(self, other: Self) -> Self;
    /// Moves the lowest bits into the exponent field: `n + ROUNDER` becomes `2^n`.
    fn low_bits_as_exponent(self) -> Self;
    /// The biased exponent of a positive number.
    fn exponent_field(self) -> Self;
    /// Bit `index` as a sign: `0.0` if it is clear, `-0.0` if it is set.
    fn bit_as_sign(self, index: u32) -> Self;

    /// The lesser of the two, or NaN if `self` is. One instruction, which `min` is not.
    #[inline(always)]
    fn at_most(self, limit: Self) -> Self {
        if limit < self { limit } else { self }
    }

    /// The greater of the two, or NaN if `self` is.
    #[inline(always)]
    fn at_least(self, limit: Self) -> Self {
        if limit > self { limit } else { self }
    }

    /// Negates `self` if the sign bit of `sign` is set.
    #[inline(always)]
    fn times_sign(self, sign: Self) -> Self {
        self.xor_bits(sign.and_bits(-Self::ZERO))
    }
}

macro_rules! real {
    ($float:ty, $bits:ty; $($constants:item)*) => {
        impl Real for $float {
            const ZERO: Self = 0.0;
            const HALF: Self = 0.5;
            const ONE: Self = 1.0;
            const TWO: Self = 2.0;
            const INFINITY: Self = <$float>::INFINITY;
            const NAN: Self = <$float>::NAN;
            const MIN_POSITIVE: Self = <$float>::MIN_POSITIVE;
            const FRACTION_BITS: Self = (Self::MANTISSA_DIGITS - 1) as Self;
            const BIAS: Self = (Self::MAX_EXP - 1) as Self;
            const WHOLE: Self = 1.0 / Self::EPSILON;
            const ROUNDER: Self = 1.5 * Self::WHOLE + Self::BIAS;
            $($constants)*

            #[inline(always)]
            fn of(value: f64) -> Self {
                value as Self
            }
            #[inline(always)]
            fn abs(self) -> Self {
                self.abs()
            }
            #[inline(always)]
            fn sqrt(self) -> Self {
                self.sqrt()
            }
            #[inline(always)]
            fn copysign(self, sign: Self) -> Self {
                self.copysign(sign)
            }
            #[inline(always)]
            fn is_sign_negative(self) -> bool {
                self.is_sign_negative()
            }
            #[inline(always)]
            fn mad<I: Isa>(self, factor: Self, addend: Self) -> Self {
                if I::FMA { self.mul_add(factor, addend) } else { self * factor + addend }
            }
            #[inline(always)]
            fn add_bits(self, other: Self) -> Self {
                Self::from_bits(self.to_bits().wrapping_add(other.to_bits()))
            }
            #[inline(always)]
            fn sub_bits(self, other: Self) -> Self {
                Self::from_bits(self.to_bits().wrapping_sub(other.to_bits()))
            }
            #[inline(always)]
            fn and_bits(self, other: Self) -> Self {
                Self::from_bits(self.to_bits() & other.to_bits())
            }
            #[inline(always)]
            fn xor_bits(self, other: Self) -> Self {
                Self::from_bits(self.to_bits() ^ other.to_bits())
            }
            #[inline(always)]
            fn low_bits_as_exponent(self) -> Self {
                Self::from_bits(self.to_bits() << const { Self::MANTISSA_DIGITS - 1 })
            }
            #[inline(always)]
            fn exponent_field(self) -> Self {
                // Not a cast: AVX2 can't convert 64-bit integers.
                let field = self.to_bits() >> const { Self::MANTISSA_DIGITS - 1 };
                Self::from_bits(field | Self::WHOLE.to_bits()) - Self::WHOLE
            }
            #[inline(always)]
            fn bit_as_sign(self, index: u32) -> Self {
                Self::from_bits(self.to_bits().wrapping_shr(index) << const { <$bits>::BITS - 1 })
            }
        }
    };
}

real!(f32, u32;
    const LN_2: (f32, f32) = (0.69314575, 1.4286068e-6);
    const LOG10_2: (f32, f32) = (0.3010254, 4.605039e-6);
    const QUARTER_PI: (f32, f32) = (0.7853699, 2.8290351e-5);
    const HALF_PI: (f32, f32, f32) = (std::f32::consts::FRAC_PI_2, -4.371139e-8, -1.7151245e-15);
    const MAX_ANGLE: f32 = (1 << 20) as f32;
    const ERF_LIMIT: f32 = 4.0;
);
real!(f64, u64;
    const LN_2: (f64, f64) = (0.693147180559663, 2.8235290563031577e-13);
    const LOG10_2: (f64, f64) = (0.30102999566361177, 3.694239077158931e-13);
    const QUARTER_PI: (f64, f64) = (0.7853981633970761, 3.7217737402433116e-13);
    const HALF_PI: (f64, f64, f64) = (std::f64::consts::FRAC_PI_2, 6.123233995736766e-17, -1.4973849048591698e-33);
    const MAX_ANGLE: f64 = (1u64 << 40) as f64;
    const ERF_LIMIT: f64 = 6.0;
);

/// Splits `x` into `n * step * ln 2 + r`, for the nearest integer `n`, and returns `(2^n, r)`.
///
/// `step` is a power of two, and `|n|` is at most `BIAS`. At `-BIAS` the power is zero.
#[inline(always)]
pub fn reduce_by_ln2<I: Isa, F: Real>(x: F, step: f64) -> (F, F) {
    let rounded = x.mad::<I>(F::of(1.0 / (step * LN_2)), F::ROUNDER);
    let n = rounded - F::ROUNDER;
    let r = n.mad::<I>(F::LN_2.0 * F::of(-step), x);
    (rounded.low_bits_as_exponent(), n.mad::<I>(F::LN_2.1 * F::of(-step), r))
}

/// The rounded sum and its rounding error.
#[inline(always)]
pub fn exact_sum(a: f64, b: f64) -> (f64, f64) {
    let sum = a + b;
    let from_b = sum - a;
    (sum, (a - (sum - from_b)) + (b - from_b))
}

/// The rounded product and its rounding error. Slow without an FMA instruction.
#[inline(always)]
pub fn exact_product(a: f64, b: f64) -> (f64, f64) {
    let product = a * b;
    (product, a.mul_add(b, -product))
}
