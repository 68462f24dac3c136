//! Chooses the vector type of a loop by the level that it is compiled for.

use crate::backend::cpu::simd::{FloatVector, Portable};
#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::{float32x4_t, float64x2_t};
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{__m256, __m256d, __m512, __m512d};

/// A float's vectors: at the baseline, with AVX2 or NEON, and with AVX-512.
pub trait Vectors: Copy + From<i8> {
    type Plain: FloatVector<Lane = Self>;
    type Usual: FloatVector<Lane = Self>;
    type Widest: FloatVector<Lane = Self>;
}

macro_rules! vectors {
    ($($float:ty: $plain:ty, $avx2:ty, $avx512:ty, $neon:ty;)*) => {$(
        impl Vectors for $float {
            type Plain = $plain;
            #[cfg(target_arch = "x86_64")]
            type Usual = $avx2;
            #[cfg(target_arch = "aarch64")]
            type Usual = $neon;
            #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
            type Usual = $plain;
            #[cfg(target_arch = "x86_64")]
            type Widest = $avx512;
            #[cfg(not(target_arch = "x86_64"))]
            type Widest = $plain;
        }
    )*};
}
vectors! {
    f32: Portable<f32, 4>, __m256, __m512, float32x4_t;
    f64: Portable<f64, 2>, __m256d, __m512d, float64x2_t;
}

/// Like `vectorized!`, for a body that is given its level's vector type, to use as `Simd<V>`.
macro_rules! in_vectors {
    ($levels:ident; $(#[$docs:meta])* fn $name:ident<$a:lifetime, $F:ident, $V:ident>($($arg:ident: $ty:ty),* $(,)?) $body:block) => {
        $crate::backend::cpu::layers::vectorized! {
            $levels;
            $(#[$docs])*
            fn $name<$a, $F, I>($($arg: $ty),*) {
                use $crate::dtype::level::Level;

                #[inline(always)]
                fn body<$a, $F: Lane, $V: $crate::backend::cpu::simd::FloatVector<Lane = $F>>($($arg: $ty),*) $body

                if const { matches!(I::LEVEL, Level::Baseline) } {
                    body::<$F, $F::Plain>($($arg),*)
                } else if const { matches!(I::LEVEL, Level::Avx512) } {
                    body::<$F, $F::Widest>($($arg),*)
                } else {
                    body::<$F, $F::Usual>($($arg),*)
                }
            }
        }
    };
    ($($function:tt)*) => { $crate::backend::cpu::layers::simd::in_vectors! { vectorize; $($function)* } };
}
pub(super) use in_vectors;
