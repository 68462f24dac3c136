//! Four rows in a NEON vector, with dot products by `sdot` where the CPU has it.

use super::lanes::{Dot, Floats, WordVector, inlined};
use super::loops::{Loops, compile};
use crate::backend::cpu::memory::load;
use crate::backend::cpu::simd::Simd;
use crate::dtype::Quantization;
use std::arch::aarch64::*;
use std::arch::asm;

type V = uint32x4_t;

impl WordVector for V {
    type Float = float32x4_t;

    inlined! { unsafe:
        @unsafe fn words(first: *const u8, stride: usize) -> [V; 4] {
            let row = |row: usize| load::<V>(first.wrapping_add(row.wrapping_mul(stride)));
            let (ac, bd) = (vzipq_u32(row(0), row(2)), vzipq_u32(row(1), row(3)));
            let (low, high) = (vzipq_u32(ac.0, bd.0), vzipq_u32(ac.1, bd.1));
            [low.0, low.1, high.0, high.1]
        }
        fn splat(word: u32) -> V { vdupq_n_u32(word) }
        fn add(self, other: V) -> V { vaddq_u32(self, other) }
        fn and(self, mask: u32) -> V { vandq_u32(self, V::splat(mask)) }
        fn or(self, other: V) -> V { vorrq_u32(self, other) }
        fn left(self, bits: usize) -> V { vshlq_u32(self, vdupq_n_s32(bits as i32)) }
        fn right(self, bits: usize) -> V { vshlq_u32(self, vdupq_n_s32((bits as i32).wrapping_neg())) }
        fn float(self) -> Floats<V> { Simd(vcvtq_f32_s32(vreinterpretq_s32_u32(self))) }
        @unsafe fn halves(first: *const u8, stride: usize) -> Floats<V> {
            let at = |row: usize| load::<u16>(first.wrapping_add(row.wrapping_mul(stride)));
            let narrow: uint16x4_t = load([at(0), at(1), at(2), at(3)].as_ptr());
            let wide;
            asm!("fcvtl {0:v}.4s, {1:v}.4h", out(vreg) wide, in(vreg) narrow, options(pure, nomem, nostack));
            Simd(wide)
        }
    }
}

/// Unsigned codes are below 128, so they read the same as signed ones. Two products fit 16 bits.
struct Widening<const SHIFTED: bool>;

impl<const SHIFTED: bool> Dot<V> for Widening<SHIFTED> {
    const SHIFTED: bool = SHIFTED;

    inlined! { unsafe:
        fn add(sums: V, codes: V, inputs: V) -> V {
            let (codes, inputs) = (vreinterpretq_s8_u32(codes), vreinterpretq_s8_u32(inputs));
            let pairs = vpaddq_s16(vmull_s8(vget_low_s8(codes), vget_low_s8(inputs)), vmull_high_s8(codes, inputs));
            vreinterpretq_u32_s32(vpadalq_s16(vreinterpretq_s32_u32(sums), pairs))
        }
    }
}

/// Its intrinsic is not stable.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut sums: V, a: V, b: V) -> V {
    // SAFETY: the instruction only computes, and this function has its feature.
    unsafe {
        asm!("sdot {0:v}.4s, {1:v}.16b, {2:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack));
    }
    sums
}

struct Sdot<const SHIFTED: bool>;

impl<const SHIFTED: bool> Dot<V> for Sdot<SHIFTED> {
    const SHIFTED: bool = SHIFTED;

    inlined! { unsafe:
        fn add(sums: V, codes: V, inputs: V) -> V { sdot(sums, codes, inputs) }
    }
}

compile!(mod widening<V>: loops::unpack, [Widening<true>, Widening<true>, Widening<true>, Widening<false>]);
compile!(#[target_feature(enable = "dotprod")] mod dotprod<V>: loops::unpack, [Sdot<true>, Sdot<true>, Sdot<true>, Sdot<false>]);

/// The fastest loops that the CPU has.
pub fn loops(kind: Quantization) -> Loops<V> {
    if std::arch::is_aarch64_feature_detected!("dotprod") { dotprod::loops(kind) } else { widening::loops(kind) }
}
