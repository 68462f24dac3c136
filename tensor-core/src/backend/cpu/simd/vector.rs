//! The few vector operations that the inner loops are written in, and their portable form.
//!
//! Every method is `unsafe` for the same reason: the CPU must have the type's instructions, and a
//! pointer must be valid for the lanes that the method touches. No pointer need be vector-aligned.

use crate::backend::cpu::memory::{load, store};
use half::{bf16, f16};
use num_complex::Complex;
use std::hint::select_unpredictable;
use std::ops::{Add, Mul, Neg};

/// No vector has more lanes.
pub const MAX_LANES: usize = 16;

/// A register of numbers. Every other trait for vectors adds to this one.
pub trait Vector: Copy {
    /// The type of each number.
    type Lane: Lane;
    /// A power of two, up to [`MAX_LANES`].
    const LANES: usize;
    /// Whether it is an array, and not a register. Loops on those are slow to compile, so they are unrolled less.
    const PORTABLE: bool = false;

    unsafe fn splat(value: Self::Lane) -> Self;
    unsafe fn add(self, other: Self) -> Self;
    unsafe fn mul(self, other: Self) -> Self;
    /// `self * factor + sum`, fused where that is one instruction.
    unsafe fn mul_add(self, factor: Self, sum: Self) -> Self;
    /// The sum of the lanes.
    unsafe fn sum(self) -> Self::Lane;
    /// Transposes the first `LANES` vectors.
    unsafe fn transpose(rows: &mut [Self; MAX_LANES]);

    #[inline(always)]
    unsafe fn zero() -> Self {
        // SAFETY: the caller's.
        unsafe { Self::splat(Self::Lane::default()) }
    }

    /// Zero in place of each negative lane. NaN stays.
    #[inline(always)]
    unsafe fn relu(mut self) -> Self {
        // SAFETY: a vector is its lanes.
        for lane in unsafe { std::slice::from_raw_parts_mut((&raw mut self).cast::<Self::Lane>(), Self::LANES) } {
            *lane = lane.relu();
        }
        self
    }
}

/// A vector that is read from memory of type `T` by widening, and written to it by rounding.
pub trait Access<T: Copy + Default>: Vector {
    unsafe fn load(from: *const T) -> Self;
    unsafe fn store(self, to: *mut T);

    /// Reads `count <= LANES` elements, and fills the other lanes with zero.
    #[inline(always)]
    unsafe fn load_first(from: *const T, count: usize) -> Self {
        // SAFETY: the caller's; the array holds a whole vector.
        unsafe { if count == Self::LANES { Self::load(from) } else { Self::load(gather(from, 1, count).as_ptr()) } }
    }

    /// Writes the first `count <= LANES` lanes.
    #[inline(always)]
    unsafe fn store_first(self, to: *mut T, count: usize) {
        // SAFETY: the caller's; the array holds a whole vector.
        unsafe {
            if count == Self::LANES {
                return self.store(to);
            }
            let mut lanes = [T::default(); MAX_LANES];
            self.store(lanes.as_mut_ptr());
            to.copy_from_nonoverlapping(lanes.as_ptr(), count);
        }
    }
}

/// A vector of floats.
pub trait FloatVector: Vector + Access<<Self as Vector>::Lane> {
    /// `then` where this is greater than `other` or is NaN, and `otherwise` elsewhere.
    unsafe fn if_above(self, other: Self, then: Self, otherwise: Self) -> Self;
    /// A zero or a NaN may keep its sign.
    unsafe fn abs(self) -> Self;
    /// The lesser and the greater of each pair of lanes. Beside a NaN, each may be either of the two.
    unsafe fn min_max(self, other: Self) -> [Self; 2];
}

impl<L: Lane + PartialOrd + Neg<Output = L>, const N: usize> FloatVector for Portable<L, N> {
    #[inline(always)]
    #[allow(clippy::eq_op)]
    unsafe fn if_above(self, other: Self, then: Self, mut otherwise: Self) -> Self {
        for i in 0..N {
            let is_above = (self.0[i] > other.0[i]) | (self.0[i] != self.0[i]);
            otherwise.0[i] = select_unpredictable(is_above, then.0[i], otherwise.0[i]);
        }
        otherwise
    }
    #[inline(always)]
    unsafe fn abs(mut self) -> Self {
        for lane in &mut self.0 {
            *lane = select_unpredictable(*lane < L::default(), -*lane, *lane);
        }
        self
    }
    #[inline(always)]
    unsafe fn min_max(mut self, mut other: Self) -> [Self; 2] {
        for (a, b) in self.0.iter_mut().zip(&mut other.0) {
            (*a, *b) = (select_unpredictable(*a < *b, *a, *b), select_unpredictable(*a > *b, *a, *b));
        }
        [self, other]
    }
}

/// Implements [`FloatVector`] for register types.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! float_vectors {
    (|$a:ident, $b:ident, $then:ident, $otherwise:ident|
     $($vector:ty: $min:ident, $max:ident, $abs:expr, $if_above:expr;)*) => {$(
        // SAFETY, for every block: the caller's.
        impl super::vector::FloatVector for $vector {
            #[inline(always)]
            unsafe fn if_above(self, $b: Self, $then: Self, $otherwise: Self) -> Self {
                let $a = self;
                unsafe { $if_above }
            }
            #[inline(always)]
            unsafe fn abs(self) -> Self {
                let $a = self;
                unsafe { $abs }
            }
            #[inline(always)]
            unsafe fn min_max(self, other: Self) -> [Self; 2] {
                unsafe { [$min(self, other), $max(self, other)] }
            }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) use float_vectors;

/// Reads `count` elements that lie `step` elements apart, and pads them with zeros.
#[inline(never)]
pub unsafe fn gather<T: Copy + Default>(from: *const T, step: isize, count: usize) -> [T; MAX_LANES] {
    let mut lanes = [T::default(); MAX_LANES];
    for (i, lane) in lanes[..count].iter_mut().enumerate() {
        // SAFETY: the caller's.
        *lane = unsafe { load(from.offset(i as isize * step)) };
    }
    lanes
}

/// Transposes by perfect shuffles. `$zip` interleaves two vectors and gives both halves of the result.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! transpose_by {
    ($rows:ident, |$a:ident, $b:ident| $zip:expr) => {
        for _ in 0..Self::LANES.ilog2() {
            let old = *$rows;
            for i in 0..Self::LANES / 2 {
                let ($a, $b) = (old[i], old[i + Self::LANES / 2]);
                ($rows[2 * i], $rows[2 * i + 1]) = $zip;
            }
        }
    };
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) use transpose_by;

/// A number that products are summed in. Its default is zero, and integers wrap.
pub trait Lane: Copy + Default {
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    /// Zero in place of a negative float. The other types have no negative numbers.
    #[inline(always)]
    fn relu(self) -> Self {
        self
    }
}

macro_rules! lanes {
    ($plus:ident, $times:ident: $($lane:ty $(, below $zero:literal)?);*) => {$(
        impl Lane for $lane {
            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self.$plus(other)
            }
            #[inline(always)]
            fn times(self, other: Self) -> Self {
                self.$times(other)
            }
            $(
                #[inline(always)]
                fn relu(self) -> Self {
                    select_unpredictable(self < $zero, $zero, self)
                }
            )?
        }
    )*};
}
lanes!(add, mul: f32, below 0.0; f64, below 0.0; Complex<f32>; Complex<f64>);
lanes!(wrapping_add, wrapping_mul: u32; u64);

/// An array that the compiler is left to vectorise.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Portable<L, const N: usize>(pub [L; N]);

impl<L: Lane, const N: usize> Vector for Portable<L, N> {
    type Lane = L;
    const LANES: usize = N;
    const PORTABLE: bool = true;

    #[inline(always)]
    unsafe fn splat(value: L) -> Self {
        Portable([value; N])
    }
    #[inline(always)]
    unsafe fn add(mut self, other: Self) -> Self {
        for i in 0..N {
            self.0[i] = self.0[i].plus(other.0[i]);
        }
        self
    }
    #[inline(always)]
    unsafe fn mul(mut self, other: Self) -> Self {
        for i in 0..N {
            self.0[i] = self.0[i].times(other.0[i]);
        }
        self
    }
    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, mut sum: Self) -> Self {
        for i in 0..N {
            sum.0[i] = sum.0[i].plus(self.0[i].times(factor.0[i]));
        }
        sum
    }
    #[inline(always)]
    unsafe fn sum(self) -> L {
        self.0.into_iter().fold(L::default(), L::plus)
    }
    #[inline(always)]
    unsafe fn transpose(rows: &mut [Self; MAX_LANES]) {
        let old = *rows;
        for (i, row) in rows[..N].iter_mut().enumerate() {
            for (j, lane) in row.0.iter_mut().enumerate() {
                *lane = old[j].0[i];
            }
        }
    }
}

impl<L: Lane, const N: usize> Access<L> for Portable<L, N> {
    #[inline(always)]
    unsafe fn load(from: *const L) -> Self {
        // SAFETY: the caller's.
        Portable(unsafe { load(from) })
    }
    #[inline(always)]
    unsafe fn store(self, to: *mut L) {
        // SAFETY: the caller's.
        unsafe { store(to, self.0) }
    }
}

macro_rules! widen {
    ($($stored:ty => $lane:ty: $widen:expr, $narrow:expr;)*) => {$(
        impl<const N: usize> Access<$stored> for Portable<$lane, N> {
            #[inline(always)]
            unsafe fn load(from: *const $stored) -> Self {
                // SAFETY: the caller's.
                Portable(unsafe { from.cast::<[$stored; N]>().read() }.map($widen))
            }
            #[inline(always)]
            unsafe fn store(self, to: *mut $stored) {
                // SAFETY: the caller's.
                unsafe { to.cast::<[$stored; N]>().write(self.0.map($narrow)) }
            }
        }
    )*};
}
// The low bits of a wrapping sum of products depend only on the low bits of its terms.
widen! {
    f16 => f32: widen_f16, f16::from_f32_const;
    bf16 => f32: |x| f32::from_bits(u32::from(x.to_bits()) << 16), bf16::from_f32;
    u8 => u32: u32::from, |x| x as u8;
    u16 => u32: u32::from, |x| x as u16;
}

/// Exact, and free of branches so that it vectorises.
#[inline(always)]
fn widen_f16(x: f16) -> f32 {
    let bits = u32::from(x.to_bits());
    let magnitude = bits & 0x7fff;
    let widened = match magnitude {
        0..0x400 => (magnitude as i32 as f32 / 16_777_216.0).to_bits(),
        0x400..0x7c00 => (magnitude << 13) + (112 << 23),
        _ => (magnitude << 13) | 0x7f80_0000,
    };
    f32::from_bits(widened | (bits & 0x8000) << 16)
}

/// Implements [`Vector`] for a register type, from an intrinsic or an expression per method.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! vector {
    ($vector:ty = [$lane:ty; $lanes:literal], $splat:ident, $add:ident, $mul:ident, $(relu by $max:ident,)?
     mul_add: |$a:ident, $b:ident, $c:ident| $mul_add:expr,
     sum: |$v:ident| $sum:expr,
     transpose: |$rows:ident| $transpose:expr $(,)?) => {
        impl Vector for $vector {
            type Lane = $lane;
            const LANES: usize = $lanes;

            #[inline(always)]
            unsafe fn splat(value: $lane) -> Self {
                // SAFETY: the caller's.
                unsafe { $splat(value) }
            }
            #[inline(always)]
            unsafe fn add(self, other: Self) -> Self {
                // SAFETY: the caller's.
                unsafe { $add(self, other) }
            }
            #[inline(always)]
            unsafe fn mul(self, other: Self) -> Self {
                // SAFETY: the caller's.
                unsafe { $mul(self, other) }
            }
            #[inline(always)]
            unsafe fn mul_add(self, $b: Self, $c: Self) -> Self {
                let $a = self;
                // SAFETY: the caller's.
                unsafe { $mul_add }
            }
            #[inline(always)]
            unsafe fn sum(self) -> $lane {
                let $v = self;
                // SAFETY: the caller's.
                unsafe { $sum }
            }
            #[inline(always)]
            unsafe fn transpose($rows: &mut [Self; MAX_LANES]) {
                // SAFETY: the caller's.
                unsafe { $transpose }
            }
            $(
                #[inline(always)]
                unsafe fn relu(self) -> Self {
                    // SAFETY: the caller's.
                    unsafe { $max(Self::zero(), self) }
                }
            )?
        }
    };
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) use vector;

/// Implements [`Access`] for a register type. The second pair of expressions is for masked access.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! access {
    ($vector:ty, $stored:ty, |$v:ident, $p:ident| $load:expr, $store:expr
     $(, |$count:ident| $load_first:expr, $store_first:expr)? $(,)?) => {
        impl Access<$stored> for $vector {
            #[inline(always)]
            unsafe fn load($p: *const $stored) -> Self {
                // SAFETY: the caller's.
                unsafe { $load }
            }
            #[inline(always)]
            unsafe fn store(self, $p: *mut $stored) {
                let $v = self;
                // SAFETY: the caller's.
                unsafe { $store }
            }
            $(
                #[inline(always)]
                unsafe fn load_first($p: *const $stored, $count: usize) -> Self {
                    // SAFETY: the caller's; lanes that are masked off touch no memory.
                    unsafe { $load_first }
                }
                #[inline(always)]
                unsafe fn store_first(self, $p: *mut $stored, $count: usize) {
                    let $v = self;
                    // SAFETY: the caller's; lanes that are masked off touch no memory.
                    unsafe { $store_first }
                }
            )?
        }
    };
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) use access;
