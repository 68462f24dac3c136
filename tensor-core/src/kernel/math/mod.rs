//! Scalar math for elementwise kernels to inline.

use super::level::Isa;
use num_complex::Complex;

macro_rules! declare {
    ($($name:ident)*) => {$( fn $name<I: Isa>(self) -> Self; )*};
}

/// Functions of real and complex numbers.
pub trait Analytic: Copy {
    declare!(exp expm1 log log1p log2 log10 sqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh);
    fn pow<I: Isa>(self, exponent: Self) -> Self;
    fn divide(self, by: Self) -> Self;
    fn is_huge_angle(self) -> bool;
}

/// Functions of real numbers only.
pub trait FloatMath: Analytic {
    declare!(erf floor ceil trunc round);
    fn atan2<I: Isa>(self, x: Self) -> Self;
    fn hypot<I: Isa>(self, other: Self) -> Self;
    fn fmod(self, by: Self) -> Self;
}

macro_rules! by_libm {
    ($($name:ident)*) => {$( fn $name<I: Isa>(self) -> Self { libm::Libm::<Self>::$name(self) } )*};
}
macro_rules! by_num {
    ($($name:ident)*) => {$( fn $name<I: Isa>(self) -> Self { Complex::$name(self) } )*};
}
macro_rules! implement {
    ($($t:ty)*) => {$(
        impl Analytic for $t {
            by_libm!(exp expm1 log log1p log2 log10 sqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh);
            fn pow<I: Isa>(self, exponent: Self) -> Self { libm::Libm::<Self>::pow(self, exponent) }
            fn divide(self, by: Self) -> Self { self / by }
            fn is_huge_angle(self) -> bool { false }
        }
        impl FloatMath for $t {
            by_libm!(erf floor ceil trunc);
            fn round<I: Isa>(self) -> Self { self.round_ties_even() }
            fn atan2<I: Isa>(self, x: Self) -> Self { libm::Libm::<Self>::atan2(self, x) }
            fn hypot<I: Isa>(self, other: Self) -> Self { libm::Libm::<Self>::hypot(self, other) }
            fn fmod(self, by: Self) -> Self { self % by }
        }
        impl Analytic for Complex<$t> {
            by_num!(exp log2 log10 sqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh);
            fn expm1<I: Isa>(self) -> Self { Complex::exp(self) - 1.0 }
            fn log<I: Isa>(self) -> Self { self.ln() }
            fn log1p<I: Isa>(self) -> Self { (self + 1.0).ln() }
            fn pow<I: Isa>(self, exponent: Self) -> Self { self.powc(exponent) }
            fn divide(self, by: Self) -> Self { self / by }
            fn is_huge_angle(self) -> bool { false }
        }
    )*};
}
implement!(f32 f64);
