//! Explicit vectors, for loops that keep several sums in registers. The compiler does not find those reliably.

use crate::backend::cpu::matmul::{Choice, Portable};
#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::{float32x4_t, float64x2_t};
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{__m256, __m256d, __m512, __m512d};
use std::mem::MaybeUninit;
use std::ops::{Add, Sub};

/// A float's vectors: at the baseline, with AVX2 or NEON, and with AVX-512.
pub trait Vectors: Copy + From<i8> {
    type Plain: Choice<Lane = Self>;
    type Usual: Choice<Lane = Self>;
    type Widest: Choice<Lane = Self>;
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
                fn body<$a, $F: Lane, $V: $crate::backend::cpu::matmul::Choice<Lane = $F>>($($arg: $ty),*) $body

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

/// No vector has more lanes.
pub const MOST_LANES: usize = 16;

/// Invariant: the CPU has the instructions of `V`, because only [`in_vectors`] chooses one. Every `unsafe` block here
/// rests on that, and on the length of its slice.
#[derive(Clone, Copy)]
pub struct Simd<V>(V);

impl<V: Choice> Simd<V> {
    #[inline(always)]
    pub fn splat(value: V::Lane) -> Self {
        Simd(unsafe { V::splat(value) })
    }

    #[inline(always)]
    pub fn load(from: &[V::Lane], at: usize) -> Self {
        Simd(unsafe { V::load(from[at..][..V::LANES].as_ptr()) })
    }

    /// All of `from` that fits, and then zeros.
    #[inline(always)]
    pub fn first(from: &[V::Lane]) -> Self {
        Simd(unsafe { V::load_first(from.as_ptr(), from.len().min(V::LANES)) })
    }

    /// `N` vectors that follow each other, for the price of one check.
    #[inline(always)]
    pub fn several<const N: usize>(from: &[V::Lane], at: usize) -> [Self; N] {
        let (from, mut all) = (from[at..at + N * V::LANES].as_ptr(), [Simd(unsafe { V::zero() }); N]);
        for (i, vector) in all.iter_mut().enumerate() {
            vector.0 = unsafe { V::load(from.add(i * V::LANES)) };
        }
        all
    }

    #[inline(always)]
    pub fn store(self, to: &mut [V::Lane], at: usize) {
        unsafe { self.0.store(to[at..][..V::LANES].as_mut_ptr()) }
    }

    #[inline(always)]
    pub fn init(self, to: &mut [MaybeUninit<V::Lane>]) {
        unsafe { self.0.store(to[..V::LANES].as_mut_ptr().cast()) }
    }

    /// `self * factor + sum`, fused where that is one instruction.
    #[inline(always)]
    pub fn times_plus(self, factor: Self, sum: Self) -> Self {
        Simd(unsafe { self.0.mul_add(factor.0, sum.0) })
    }

    #[inline(always)]
    pub fn sum(self) -> V::Lane {
        unsafe { self.0.sum() }
    }

    /// `then` where this is greater than `other` or is NaN, and `otherwise` elsewhere.
    #[inline(always)]
    pub fn if_above(self, other: Self, then: Self, otherwise: Self) -> Self {
        Simd(unsafe { self.0.if_above(other.0, then.0, otherwise.0) })
    }
}

impl<V: Choice> Add for Simd<V> {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Simd(unsafe { self.0.add(other.0) })
    }
}

impl<V: Choice<Lane: From<i8>>> Sub for Simd<V> {
    type Output = Self;

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        other.times_plus(Simd::splat((-1).into()), self)
    }
}
