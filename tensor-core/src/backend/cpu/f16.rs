//! f16 to and from f32 with the CPU's own instructions, which the compiler does not find by itself.

use super::cast::Each;
use super::loops::Body;
#[cfg(target_arch = "x86_64")]
use super::memory::{load, store};
use crate::dtype::level::{Isa, Level};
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
                    Each::<$From, $To>::run::<I>([$from.cast(), $to.cast()].as_ptr(), left)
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
