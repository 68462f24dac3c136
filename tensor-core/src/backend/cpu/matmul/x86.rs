//! What products need to know of an x86 CPU.

use super::pairs::PairProduct;
use std::arch::x86_64::*;
use std::mem::transmute;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

impl PairProduct for __m512 {
    #[inline(always)]
    unsafe fn add_pair_products(self, a: Self, b: Self) -> Self {
        // SAFETY: the caller's; the three types are 64 bytes of plain data.
        unsafe { _mm512_dpbf16_ps(self, transmute::<Self, __m512bh>(a), transmute::<Self, __m512bh>(b)) }
    }
}

/// Whether the CPU has AVX-512 BF16, and is AMD's. Intel's have two units for a fused multiply-add, which leave the
/// instruction nothing to gain.
pub fn use_bf16_dot() -> bool {
    static ANSWER: AtomicU8 = AtomicU8::new(0);
    if ANSWER.load(Relaxed) == 0 {
        let is_amd = __cpuid(0).ebx.to_le_bytes() == *b"Auth";
        ANSWER.store(1 + u8::from(is_amd && is_x86_feature_detected!("avx512bf16")), Relaxed);
    }
    ANSWER.load(Relaxed) == 2
}

/// The size of a core's second-level cache in bytes, or zero if the CPU does not say.
pub fn l2_bytes() -> usize {
    // Intel and AMD list their caches in one format under different leaves. The older leaf that both
    // answer understates the cache of Intel's servers.
    let leaves = [4, 0x8000_001d].into_iter().filter(|&leaf| __cpuid(leaf & 0x8000_0000).eax >= leaf);
    let mut caches = leaves.flat_map(|leaf| (0..4).map(move |index| __cpuid_count(leaf, index)));
    caches.find(|cache| cache.eax & 0x1f != 0 && cache.eax >> 5 & 7 == 2).map_or(0, |cache| {
        let (ways, partitions, line, sets) = (cache.ebx >> 22, cache.ebx >> 12 & 0x3ff, cache.ebx & 0xfff, cache.ecx);
        [ways, partitions, line, sets].into_iter().fold(1usize, |bytes, field| bytes.saturating_mul(field as usize + 1))
    })
}
