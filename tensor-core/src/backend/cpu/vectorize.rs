//! Compiles work once per vector level, and runs the version that the CPU has.
//!
//! A kernel is plain Rust that the compiler vectorises, inlined into one function per [`Level`].
//! Everything between that function and the loop must be `#[inline(always)]`: a call that stays a
//! call runs at the baseline.

use crate::dtype::level::*;

/// Work that is compiled once per level.
pub trait Vectorized {
    /// What the work returns.
    type Output;
    /// Does the work. Mark it `#[inline(always)]`.
    fn run<I: Isa>(self) -> Self::Output;
}

/// Runs `work` at the current level.
#[inline]
pub fn vectorize<W: Vectorized>(work: W) -> W::Output {
    match Level::current() {
        // SAFETY: `Level::force` stores only levels that the CPU has.
        #[cfg(target_arch = "x86_64")]
        Level::Avx512 => unsafe { with_avx512(work) },
        // SAFETY: as above.
        #[cfg(target_arch = "x86_64")]
        Level::Avx2 => unsafe { with_avx2(work) },
        #[cfg(target_arch = "aarch64")]
        Level::Neon => work.run::<Neon>(),
        _ => work.run::<Baseline>(),
    }
}

/// Like [`vectorize`], for work that AVX-512 would not speed up: it is limited by memory bandwidth, or its runs are short or unaligned.
#[inline(always)]
pub fn up_to_avx2<W: Vectorized>(work: W) -> W::Output {
    match Level::current() {
        // SAFETY: the current level is one that the CPU has.
        #[cfg(target_arch = "x86_64")]
        Level::Avx2 | Level::Avx512 => unsafe { with_avx2(work) },
        #[cfg(target_arch = "aarch64")]
        Level::Neon => work.run::<Neon>(),
        _ => work.run::<Baseline>(),
    }
}

/// Runs `work` compiled for AVX2.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma,f16c")]
pub fn with_avx2<W: Vectorized>(work: W) -> W::Output {
    work.run::<Avx2>()
}

/// Runs `work` compiled for AVX-512.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")]
pub fn with_avx512<W: Vectorized>(work: W) -> W::Output {
    work.run::<Avx512>()
}
