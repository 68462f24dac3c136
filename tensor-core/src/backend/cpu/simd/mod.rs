//! Explicit vectors, for loops that keep several sums in registers. The compiler does not find those reliably.
//!
//! [`Vector`] is the one trait for a register, and [`Simd`] is its safe form, which works on slices.

#[cfg(target_arch = "aarch64")]
mod neon;
mod vector;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use vector::{Access, FloatVector, Lane, MAX_LANES, Portable, Vector, gather};

use std::ops::{Add, Mul, Sub};

/// Invariant: the CPU has the instructions of `V`, because `V` is only ever chosen by the CPU's level. Every `unsafe`
/// block here rests on that, and on the length of its slice.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Simd<V>(pub V);

impl<V: FloatVector> Simd<V> {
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

    /// `self * factor + sum`, fused where that is one instruction.
    #[inline(always)]
    pub fn mul_add(self, factor: Self, sum: Self) -> Self {
        Simd(unsafe { self.0.mul_add(factor.0, sum.0) })
    }

    #[inline(always)]
    pub fn sum(self) -> V::Lane {
        unsafe { self.0.sum() }
    }

    /// The least and the greatest magnitude in each lane. A NaN may be passed over.
    #[inline(always)]
    pub fn magnitudes(all: &[Self]) -> [Self; 2] {
        let [mut least, mut greatest] = [unsafe { all[0].0.abs() }; 2];
        for next in &all[1..] {
            (least, greatest) = unsafe { (least.min_max(next.0.abs())[0], greatest.min_max(next.0.abs())[1]) };
        }
        [Simd(least), Simd(greatest)]
    }

    /// `then` where this is greater than `other` or is NaN, and `otherwise` elsewhere.
    #[inline(always)]
    pub fn if_above(self, other: Self, then: Self, otherwise: Self) -> Self {
        Simd(unsafe { self.0.if_above(other.0, then.0, otherwise.0) })
    }
}

impl<V: FloatVector> Add for Simd<V> {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Simd(unsafe { self.0.add(other.0) })
    }
}

impl<V: FloatVector> Mul for Simd<V> {
    type Output = Self;

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        Simd(unsafe { self.0.mul(other.0) })
    }
}

impl<V: FloatVector<Lane: From<i8>>> Sub for Simd<V> {
    type Output = Self;

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        other.mul_add(Simd::splat((-1).into()), self)
    }
}
