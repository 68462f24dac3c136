//! Explicit vectors, for loops that keep several sums in registers. The compiler does not find those reliably.
//!
//! [`Vector`] is the one trait for a register, and [`Simd`] is its safe form, which works on slices.

#[cfg(target_arch = "aarch64")]
mod neon;
mod vector;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use vector::{Access, FloatVector, Lane, MAX_LANES, Portable, Vector, gather};

use std::hint::black_box;
use std::mem::MaybeUninit;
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

    #[inline(always)]
    pub fn init(self, to: &mut [MaybeUninit<V::Lane>]) {
        unsafe { self.0.store(to[..V::LANES].as_mut_ptr().cast()) }
    }

    /// Reads `LANES` runs that are `apart`, and gives a vector for each place in them.
    #[inline(always)]
    pub fn across(from: &[V::Lane], apart: usize) -> [Self; MAX_LANES] {
        let (from, mut rows) = (from[..reach::<V>(V::LANES, apart)].as_ptr(), [unsafe { V::zero() }; MAX_LANES]);
        for (i, row) in rows[..V::LANES].iter_mut().enumerate() {
            *row = unsafe { V::load(from.add(i * apart)) };
        }
        unsafe { V::transpose(&mut rows) };
        let mut all = [Simd(rows[0]); MAX_LANES];
        for i in 0..V::LANES {
            all[i].0 = rows[i];
        }
        all
    }

    /// Writes the lanes of both by turns.
    #[inline(always)]
    pub fn store_zipped(self, other: Self, to: &mut [V::Lane]) {
        let (mut both, mut zipped) = ([[V::Lane::default(); MAX_LANES]; 2], [V::Lane::default(); 2 * MAX_LANES]);
        self.store(&mut both[0], 0);
        other.store(&mut both[1], 0);
        for i in 0..2 * V::LANES {
            zipped[i] = both[i % 2][i / 2];
        }
        Self::load(&zipped, 0).store(to, 0);
        Self::load(&zipped, V::LANES).store(to, V::LANES);
    }

    /// `N` vectors that are `apart`, for the price of one check.
    #[inline(always)]
    pub fn spaced<const N: usize>(from: &[V::Lane], apart: usize) -> [Self; N] {
        // Without `black_box`, the compiler keeps a pointer for each vector, and those don't fit the registers.
        let (mut from, mut all) = (black_box(from[..reach::<V>(N, apart)].as_ptr()), [Simd(unsafe { V::zero() }); N]);
        for vector in &mut all {
            (vector.0, from) = (unsafe { V::load(from) }, from.wrapping_add(apart));
        }
        all
    }

    /// The reverse of [`spaced`](Self::spaced).
    #[inline(always)]
    pub fn store_spaced(all: &[Self], to: &mut [V::Lane], apart: usize) {
        let mut to = black_box(to[..reach::<V>(all.len(), apart)].as_mut_ptr());
        for vector in all {
            unsafe { vector.0.store(to) };
            to = to.wrapping_add(apart);
        }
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

/// The elements from the start of `count` vectors that are `apart` to their end.
#[inline(always)]
fn reach<V: FloatVector>(count: usize, apart: usize) -> usize {
    (count - 1).saturating_mul(apart).saturating_add(V::LANES)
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
