//! Half types to and from f32, with instructions that the compiler does not find by itself.

use super::cast::PerElement;
use super::loops::Body;
#[cfg(target_arch = "x86_64")]
use super::memory::{load, store};
use crate::dtype::level::Isa;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use crate::dtype::level::Level;
use crate::formula::Flags;
#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::*;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

/// Converts whole vectors with the level's instructions, and the rest with the portable code.
macro_rules! conversion {
    ($name:ident, $From:ty => $To:ty, |$from:ident, $to:ident| $(#[$only:meta] $level:ident, $lanes:literal: $vector:expr;)*) => {
        pub struct $name;

        impl Body for $name {
            #[inline(always)]
            #[allow(unused_mut, reason = "a target may have no instructions for it")]
            unsafe fn run<I: Isa>(operands: *const *mut u8, len: usize) -> Flags {
                // SAFETY: there are two operands of `len` elements, each vector ends within them, and the
                // CPU has the level `I`.
                unsafe {
                    let (mut $from, mut $to) = (operands.read().cast::<$From>(), operands.add(1).read().cast::<$To>());
                    let mut left = len;
                    $(#[$only]
                    while matches!(I::LEVEL, Level::$level) && left >= $lanes {
                        $vector;
                        ($from, $to, left) = ($from.add($lanes), $to.add($lanes), left.wrapping_sub($lanes));
                    })*
                    PerElement::<$From, $To>::run::<I>([$from.cast(), $to.cast()].as_ptr(), left)
                }
            }
        }
    };
}

conversion! { Widen, half::f16 => f32, |from, to|
    #[cfg(target_arch = "x86_64")] Avx512, 16: store(to, _mm512_cvtph_ps(load(from)));
    #[cfg(target_arch = "x86_64")] Avx2, 8: store(to, _mm256_cvtph_ps(load(from)));
    #[cfg(target_arch = "aarch64")] Neon, 4: {
        let wide: float32x4_t;
        std::arch::asm!("fcvtl {0:v}.4s, {1:v}.4h", out(vreg) wide, in(vreg) vld1_u16(from.cast()), options(pure, nomem, nostack));
        vst1q_f32(to, wide);
    };
}

conversion! { Narrow, f32 => half::f16, |from, to|
    #[cfg(target_arch = "x86_64")] Avx512, 16:
        store(to, _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(load(from)));
    #[cfg(target_arch = "x86_64")] Avx2, 8:
        store(to, _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(load(from)));
    #[cfg(target_arch = "aarch64")] Neon, 4: {
        let narrow: uint16x4_t;
        std::arch::asm!("fcvtn {0:v}.4h, {1:v}.4s", out(vreg) narrow, in(vreg) vld1q_f32(from), options(pure, nomem, nostack));
        vst1_u16(to.cast(), narrow);
    };
}

conversion! { Shorten, f32 => half::bf16, |from, to|
    #[cfg(target_arch = "x86_64")] Avx2, 16: {
        let packed = _mm256_packus_epi32(rounded_to_bf16(load(from)), rounded_to_bf16(load(from.add(8))));
        store(to, _mm256_permute4x64_epi64::<0b11_01_10_00>(packed));
    };
}

/// In the lower half of each word. Ties go to even, and each NaN becomes the default one.
#[cfg(target_arch = "x86_64")]
#[inline]
#[target_feature(enable = "avx2")]
pub fn rounded_to_bf16(x: __m256) -> __m256i {
    let bits = _mm256_castps_si256(_mm256_blendv_ps(
        x,
        _mm256_set1_ps(f32::from_bits(0x7fc0_0000)),
        _mm256_cmp_ps::<_CMP_UNORD_Q>(x, x),
    ));
    let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
    _mm256_srli_epi32::<16>(_mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd))
}
