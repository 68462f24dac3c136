//! Runs a chain of float arithmetic with its running value in registers.
//!
//! Each instruction works on eight vectors, so that finding the next one takes less time than the work does.

use crate::dtype::level::Level;

/// The bytes that an instruction works on.
pub const CHUNK: usize = 256;
/// The most elements in a chunk. A shorter run needs operands that are this long all the same.
pub const LANES: usize = CHUNK / 4;

macro_rules! ops {
    ($($op:ident $splat:ident),*) => {
        /// What is done to the running value. The second of each pair takes one number as its operand, not a run.
        #[derive(Clone, Copy, PartialEq)]
        pub enum Op {
            $($op, $splat,)*
            Store,
            Square,
            Negate,
            Abs,
            Sqrt,
            /// Names the bools for the `Then` or `Else` that follows.
            Mask,
        }

        impl Op {
            pub fn takes_number(self) -> bool {
                matches!(self, $(Op::$splat)|*)
            }

            pub fn with_number(self) -> Op {
                match self {
                    $(Op::$op => Op::$splat,)*
                    other => other,
                }
            }
        }
    };
}
ops!(Load LoadNumber, Add AddNumber, Sub SubNumber, SubFrom SubFromNumber, Mul MulNumber, Div DivNumber,
    DivInto DivIntoNumber, Max MaxNumber, Min MinNumber, Then ThenNumber, Else ElseNumber);

/// An instruction, with its operand at `start + row * self.row + column * self.step`.
#[derive(Clone, Copy)]
pub struct Bound {
    pub op: Op,
    pub start: *mut u8,
    pub row: usize,
    pub step: usize,
}

/// An eighth of a chunk.
trait Vector: Copy {
    const LANES: usize;
    unsafe fn splat(from: *const u8) -> Self;
    unsafe fn add(self, other: Self) -> Self;
    unsafe fn sub(self, other: Self) -> Self;
    unsafe fn mul(self, other: Self) -> Self;
    unsafe fn div(self, other: Self) -> Self;
    /// These two have the primitives' rules for NaN and for zeros.
    unsafe fn max(self, other: Self) -> Self;
    unsafe fn min(self, other: Self) -> Self;
    unsafe fn negate(self) -> Self;
    unsafe fn abs(self) -> Self;
    unsafe fn sqrt(self) -> Self;
    /// `self` where a byte is not zero.
    unsafe fn or_else(self, other: Self, bytes: *const u8) -> Self;
}

macro_rules! vector {
    ($vector:ty, $lanes:literal, |$a:ident, $b:ident, $at:ident| $splat:expr, [$($two:ident: $of_two:expr),*], [$($one:ident: $of_one:expr),*], $select:expr) => {
        // SAFETY, of all these: the CPU has the level, and a pointer has a number or a byte for each lane.
        #[allow(unused_unsafe, clippy::eq_op)]
        impl Vector for $vector {
            const LANES: usize = $lanes;

            #[inline(always)]
            unsafe fn splat($at: *const u8) -> Self { unsafe { $splat } }
            $(#[inline(always)]
            unsafe fn $two(self, $b: Self) -> Self { let $a = self; unsafe { $of_two } })*
            $(#[inline(always)]
            unsafe fn $one(self) -> Self { let $a = self; unsafe { $of_one } })*
            #[inline(always)]
            unsafe fn or_else(self, $b: Self, $at: *const u8) -> Self { let $a = self; unsafe { $select } }
        }
    };
}

macro_rules! portable {
    ($($float:ty: $lanes:literal),*) => {$(
        vector!([$float; $lanes], $lanes, |a, b, at| [at.cast::<$float>().read(); $lanes],
            [add: each(|l| a[l] + b[l]), sub: each(|l| a[l] - b[l]), mul: each(|l| a[l] * b[l]), div: each(|l| a[l] / b[l]),
                max: each(|l| if a[l] < b[l] || b[l].is_nan() { b[l] } else { a[l] }),
                min: each(|l| if a[l] > b[l] || b[l].is_nan() { b[l] } else { a[l] })],
            [negate: each(|l| -a[l]), abs: each(|l| a[l].abs()), sqrt: each(|l| a[l].sqrt())],
            each(|l| if at.add(l).read() != 0 { a[l] } else { b[l] }));
    )*};
}
portable!(f32: 8, f64: 4);

#[inline(always)]
fn each<T: Copy + Default, const N: usize>(lane: impl Fn(usize) -> T) -> [T; N] {
    let mut lanes = [T::default(); N];
    for (l, value) in lanes.iter_mut().enumerate() {
        *value = lane(l);
    }
    lanes
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use super::{Bound, Vector};
    use std::arch::x86_64::*;

    vector!(__m256, 8, |a, b, at| _mm256_set1_ps(at.cast::<f32>().read()),
        [add: _mm256_add_ps(a, b), sub: _mm256_sub_ps(a, b), mul: _mm256_mul_ps(a, b), div: _mm256_div_ps(a, b),
            max: _mm256_blendv_ps(_mm256_max_ps(b, a), b, _mm256_cmp_ps::<_CMP_UNORD_Q>(b, b)),
            min: _mm256_blendv_ps(_mm256_min_ps(b, a), b, _mm256_cmp_ps::<_CMP_UNORD_Q>(b, b))],
        [negate: _mm256_xor_ps(a, _mm256_set1_ps(-0.0)), abs: _mm256_andnot_ps(_mm256_set1_ps(-0.0), a), sqrt: _mm256_sqrt_ps(a)],
        _mm256_blendv_ps(b, a, _mm256_castsi256_ps(_mm256_slli_epi32::<31>(_mm256_cvtepu8_epi32(_mm_loadl_epi64(at.cast()))))));
    vector!(__m256d, 4, |a, b, at| _mm256_set1_pd(at.cast::<f64>().read()),
        [add: _mm256_add_pd(a, b), sub: _mm256_sub_pd(a, b), mul: _mm256_mul_pd(a, b), div: _mm256_div_pd(a, b),
            max: _mm256_blendv_pd(_mm256_max_pd(b, a), b, _mm256_cmp_pd::<_CMP_UNORD_Q>(b, b)),
            min: _mm256_blendv_pd(_mm256_min_pd(b, a), b, _mm256_cmp_pd::<_CMP_UNORD_Q>(b, b))],
        [negate: _mm256_xor_pd(a, _mm256_set1_pd(-0.0)), abs: _mm256_andnot_pd(_mm256_set1_pd(-0.0), a), sqrt: _mm256_sqrt_pd(a)],
        _mm256_blendv_pd(b, a, _mm256_castsi256_pd(_mm256_slli_epi64::<63>(_mm256_cvtepu8_epi64(_mm_loadu_si32(at))))));

    #[target_feature(enable = "avx2")]
    pub unsafe fn run(is_f64: bool, code: &[Bound], rows: usize, columns: usize) {
        // SAFETY: the caller's.
        unsafe {
            if is_f64 {
                super::execute::<__m256d>(code, rows, columns)
            } else {
                super::execute::<__m256>(code, rows, columns)
            }
        }
    }
}

/// # Safety
/// Each operand has `rows` of `columns` initialised elements, or of [`LANES`] if that is more. What is stored overlaps
/// no other operand. A `Mask` comes before each `Then` and `Else`.
pub unsafe fn run(is_f64: bool, code: &[Bound], rows: usize, columns: usize) {
    // SAFETY: the caller's, and the current level is one that the CPU has.
    unsafe {
        match Level::current() {
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 | Level::Avx512 => x86::run(is_f64, code, rows, columns),
            _ if is_f64 => execute::<[f64; 4]>(code, rows, columns),
            _ => execute::<[f32; 8]>(code, rows, columns),
        }
    }
}

#[inline(always)]
unsafe fn execute<V: Vector>(code: &[Bound], rows: usize, columns: usize) {
    // The last chunk overlaps the one before it.
    let (lanes, zero) = (8 * V::LANES, 0f64);
    let last = columns.saturating_sub(lanes);
    // SAFETY: the caller's.
    unsafe {
        let (mut value, mut mask) = ([V::splat((&raw const zero).cast()); 8], std::ptr::null::<u8>());
        for row in 0..rows {
            let mut column = 0;
            loop {
                for &Bound { op, start, row: down, step } in code {
                    let at = start.wrapping_add(row.wrapping_mul(down).wrapping_add(step.wrapping_mul(column)));
                    macro_rules! all {
                        (|$a:pat_param, $k:pat_param| $new:expr) => { all!(@ $a, $k, $new, 0 1 2 3 4 5 6 7) };
                        (@ $a:pat_param, $k:pat_param, $new:expr, $($i:literal)*) => {{ $(value[$i] = { let ($a, $k) = (value[$i], $i); $new };)* }};
                    }
                    macro_rules! cases {
                        ($($op:ident $splat:ident: |$a:pat_param, $b:ident, $k:ident| $new:expr;)*) => {
                            match op {
                                $(Op::$op => all!(|$a, $k| { let $b = at.cast::<V>().add($k).read_unaligned(); $new }),
                                Op::$splat => { let $b = V::splat(at); all!(|$a, $k| $new) })*
                                Op::Store => all!(|a, k| { at.cast::<V>().add(k).write_unaligned(a); a }),
                                Op::Square => all!(|a, _| a.mul(a)),
                                Op::Negate => all!(|a, _| a.negate()),
                                Op::Abs => all!(|a, _| a.abs()),
                                Op::Sqrt => all!(|a, _| a.sqrt()),
                                Op::Mask => mask = at,
                            }
                        };
                    }
                    cases! {
                        Load LoadNumber: |_, b, _k| b;
                        Add AddNumber: |a, b, _k| a.add(b);
                        Sub SubNumber: |a, b, _k| a.sub(b);
                        SubFrom SubFromNumber: |a, b, _k| b.sub(a);
                        Mul MulNumber: |a, b, _k| a.mul(b);
                        Div DivNumber: |a, b, _k| a.div(b);
                        DivInto DivIntoNumber: |a, b, _k| b.div(a);
                        Max MaxNumber: |a, b, _k| a.max(b);
                        Min MinNumber: |a, b, _k| a.min(b);
                        Then ThenNumber: |a, b, k| a.or_else(b, mask.add(k * V::LANES));
                        Else ElseNumber: |a, b, k| b.or_else(a, mask.add(k * V::LANES));
                    }
                }
                if column == last {
                    break;
                }
                column = last.min(column.wrapping_add(lanes));
            }
        }
    }
}
