//! The machine with AVX2.

use super::machine::{Bound, FIRSTS, Instruction, Op, PAIRS, SECONDS, VECTORS, op_of};
use crate::backend::cpu::simd::Vector;
use std::arch::x86_64::*;

/// What the machine needs of a vector, besides sums and products.
trait MachineOps: Vector {
    unsafe fn sub(self, other: Self) -> Self;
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

macro_rules! machine_ops {
    ($vector:ty, |$a:ident, $b:ident, $at:ident| [$($two:ident: $of_two:expr),*], [$($one:ident: $of_one:expr),*], $select:expr) => {
        // SAFETY, of all these: the CPU has the level, and a pointer has a byte for each lane.
        #[allow(unused_unsafe, clippy::eq_op)]
        impl MachineOps for $vector {
            $(#[inline(always)]
            unsafe fn $two(self, $b: Self) -> Self { let $a = self; unsafe { $of_two } })*
            $(#[inline(always)]
            unsafe fn $one(self) -> Self { let $a = self; unsafe { $of_one } })*
            #[inline(always)]
            unsafe fn or_else(self, $b: Self, $at: *const u8) -> Self { let $a = self; unsafe { $select } }
        }
    };
}

machine_ops!(__m256, |a, b, at|
    [sub: _mm256_sub_ps(a, b), div: _mm256_div_ps(a, b),
        max: _mm256_blendv_ps(_mm256_max_ps(b, a), b, _mm256_cmp_ps::<_CMP_UNORD_Q>(b, b)),
        min: _mm256_blendv_ps(_mm256_min_ps(b, a), b, _mm256_cmp_ps::<_CMP_UNORD_Q>(b, b))],
    [negate: _mm256_xor_ps(a, _mm256_set1_ps(-0.0)), abs: _mm256_andnot_ps(_mm256_set1_ps(-0.0), a), sqrt: _mm256_sqrt_ps(a)],
    _mm256_blendv_ps(b, a, _mm256_castsi256_ps(_mm256_slli_epi32::<31>(_mm256_cvtepu8_epi32(_mm_loadl_epi64(at.cast()))))));
machine_ops!(__m256d, |a, b, at|
    [sub: _mm256_sub_pd(a, b), div: _mm256_div_pd(a, b),
        max: _mm256_blendv_pd(_mm256_max_pd(b, a), b, _mm256_cmp_pd::<_CMP_UNORD_Q>(b, b)),
        min: _mm256_blendv_pd(_mm256_min_pd(b, a), b, _mm256_cmp_pd::<_CMP_UNORD_Q>(b, b))],
    [negate: _mm256_xor_pd(a, _mm256_set1_pd(-0.0)), abs: _mm256_andnot_pd(_mm256_set1_pd(-0.0), a), sqrt: _mm256_sqrt_pd(a)],
    _mm256_blendv_pd(b, a, _mm256_castsi256_pd(_mm256_slli_epi64::<63>(_mm256_cvtepu8_epi64(_mm_loadu_si32(at))))));

#[target_feature(enable = "avx2")]
pub unsafe fn run(is_f64: bool, code: &mut [Bound], rows: usize, columns: usize) {
    // SAFETY: the caller's.
    unsafe { if is_f64 { execute::<__m256d>(code, rows, columns) } else { execute::<__m256>(code, rows, columns) } }
}

/// Applies an op to the running value. It is inlined where the op is a constant, so only that arm stays.
#[inline(always)]
unsafe fn apply<V: MachineOps, const OP: u8>(value: &mut [V; VECTORS], at: *mut u8, mask: *const u8) {
    macro_rules! all {
        (|$a:pat_param, $k:pat_param| $new:expr) => { all!(@ $a, $k, $new, 0 1 2 3 4 5 6 7 8 9 10 11) };
        (@ $a:pat_param, $k:pat_param, $new:expr, $($i:literal)*) => {{ $(value[$i] = { let ($a, $k) = (value[$i], $i); $new };)* }};
    }
    macro_rules! cases {
        ($($op:ident $splat:ident: |$a:pat_param, $b:ident, $k:ident| $new:expr;)* _ => $($lone:ident: $step:expr;)*) => {
            $(if const { OP == Op::$op as u8 } {
                all!(|$a, $k| { let $b = at.cast::<V>().add($k).read_unaligned(); $new })
            } else if const { OP == Op::$splat as u8 } {
                let $b = V::splat(at.cast::<V::Lane>().read());
                all!(|$a, $k| $new)
            })*
            $(if const { OP == Op::$lone as u8 } { $step })*
        };
    }
    // SAFETY: the caller's.
    unsafe {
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
            _ =>
            Store: all!(|a, k| { at.cast::<V>().add(k).write_unaligned(a); a });
            Square: all!(|a, _| a.mul(a));
            Negate: all!(|a, _| a.negate());
            Abs: all!(|a, _| a.abs());
            Sqrt: all!(|a, _| a.sqrt());
        }
    }
}

#[inline(always)]
unsafe fn execute<V: MachineOps>(code: &mut [Bound], rows: usize, columns: usize) {
    // The last chunk overlaps the one before it.
    let lanes = VECTORS * V::LANES;
    let last = columns.saturating_sub(lanes);
    // SAFETY: the caller's, and `assemble` makes no other codes.
    unsafe {
        let mut value = [V::zero(); VECTORS];
        for _ in 0..rows {
            let mut column = 0;
            loop {
                for Instruction { code, operands: [a, b] } in &*code {
                    let (a, b) = (
                        a.start.wrapping_add(a.step.wrapping_mul(column)),
                        b.start.wrapping_add(b.step.wrapping_mul(column)),
                    );
                    macro_rules! dispatch {
                        ($($code:literal)*) => {
                            match *code {
                                $($code => {
                                    apply::<V, { op_of($code, false) }>(&mut value, a, b);
                                    apply::<V, { op_of($code, true) }>(&mut value, b, b);
                                })*
                                _ => std::hint::unreachable_unchecked(),
                            }
                        };
                    }
                    const _: () = assert!(PAIRS as usize + FIRSTS.len() * SECONDS.len() == 77);
                    dispatch!(
                        0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25
                        26 27 28 29 30 31 32 33 34 35 36 37 38 39 40 41 42 43 44 45 46 47 48 49 50 51
                        52 53 54 55 56 57 58 59 60 61 62 63 64 65 66 67 68 69 70 71 72 73 74 75 76
                    );
                }
                if column == last {
                    break;
                }
                column = last.min(column.wrapping_add(lanes));
            }
            for Instruction { operands: [a, b], .. } in &mut *code {
                (a.start, b.start) = (a.start.wrapping_add(a.row), b.start.wrapping_add(b.row));
            }
        }
    }
}
