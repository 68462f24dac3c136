//! Eight rows in an AVX2 vector, with dot products by AVX2 or by either encoding of VNNI.

use super::formats::Format;
use super::lanes::{Dot, Floats, WordVector, inlined};
use super::loops::{self, Column, Loops, Runs, compile};
use crate::backend::cpu::memory::load;
use crate::backend::cpu::simd::Simd;
use crate::dtype::Quantization;
use crate::dtype::level::Level;
use std::arch::is_x86_feature_detected as has;
use std::arch::x86_64::*;

type V = __m256i;

/// The 16 bytes of a row, and those of the fourth row after it.
#[inline(always)]
unsafe fn two_rows(first: *const u8, stride: usize, row: usize) -> V {
    let low = first.wrapping_add(row.wrapping_mul(stride));
    // SAFETY: as for `WordVector::words`.
    unsafe { _mm256_set_m128i(load(low.wrapping_add(stride.wrapping_mul(4))), load(low)) }
}

impl WordVector for V {
    type Float = __m256;

    inlined! { unsafe:
        @unsafe fn words(first: *const u8, stride: usize) -> [V; 4] {
            let (a, b) = (two_rows(first, stride, 0), two_rows(first, stride, 1));
            let (c, d) = (two_rows(first, stride, 2), two_rows(first, stride, 3));
            let (ab, cd) = (_mm256_unpacklo_epi32(a, b), _mm256_unpacklo_epi32(c, d));
            let (ba, dc) = (_mm256_unpackhi_epi32(a, b), _mm256_unpackhi_epi32(c, d));
            let (first, second) = (_mm256_unpacklo_epi64(ab, cd), _mm256_unpackhi_epi64(ab, cd));
            [first, second, _mm256_unpacklo_epi64(ba, dc), _mm256_unpackhi_epi64(ba, dc)]
        }
        @unsafe fn halves(first: *const u8, stride: usize) -> Floats<V> {
            let at = |row: usize| load::<i16>(first.wrapping_add(row.wrapping_mul(stride)));
            Simd(_mm256_cvtph_ps(_mm_setr_epi16(at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7))))
        }
        fn splat(word: u32) -> V { _mm256_set1_epi32(word as i32) }
        fn add(self, other: V) -> V { _mm256_add_epi32(self, other) }
        fn and(self, mask: u32) -> V { _mm256_and_si256(self, V::splat(mask)) }
        fn or(self, other: V) -> V { _mm256_or_si256(self, other) }
        fn left(self, bits: usize) -> V { _mm256_sll_epi32(self, _mm_cvtsi32_si128(bits as i32)) }
        fn right(self, bits: usize) -> V { _mm256_srl_epi32(self, _mm_cvtsi32_si128(bits as i32)) }
        fn float(self) -> Floats<V> { Simd(_mm256_cvtepi32_ps(self)) }
    }
}

/// Sums in 16 bits, which hold 16 products with codes below 16, or 8 with codes below 32.
struct Sums16;

impl Dot<V> for Sums16 {
    inlined! { unsafe:
        fn add(sums: V, codes: V, inputs: V) -> V { _mm256_add_epi16(sums, _mm256_maddubs_epi16(codes, inputs)) }
        fn finish(sums: V) -> V { _mm256_madd_epi16(sums, _mm256_set1_epi16(1)) }
    }
}

/// Widens each pair of products, which fits 16 bits for codes up to 128.
struct Sums32;

impl Dot<V> for Sums32 {
    inlined! { unsafe:
        fn add(sums: V, codes: V, inputs: V) -> V {
            _mm256_add_epi32(sums, Sums16::finish(_mm256_maddubs_epi16(codes, inputs)))
        }
    }
}

/// Moves each code's sign to its input.
struct Signed;

impl Dot<V> for Signed {
    const SHIFTED: bool = false;

    inlined! { unsafe:
        fn add(sums: V, codes: V, inputs: V) -> V {
            Sums32::add(sums, _mm256_abs_epi8(codes), _mm256_sign_epi8(inputs, codes))
        }
    }
}

/// `FLIP` adds 128 to signed codes.
struct Vnni<const AVX512: bool, const FLIP: u32>;

impl<const AVX512: bool, const FLIP: u32> Dot<V> for Vnni<AVX512, FLIP> {
    inlined! { unsafe:
        fn add(sums: V, codes: V, inputs: V) -> V {
            let codes = _mm256_xor_si256(codes, V::splat(FLIP));
            if AVX512 { _mm256_dpbusd_epi32(sums, codes, inputs) } else { _mm256_dpbusd_avx_epi32(sums, codes, inputs) }
        }
    }
}

const SIGNS: u32 = 0x8080_8080;

compile!(#[target_feature(enable = "avx2,fma,f16c")] mod avx2<V>: unpack, [Sums16, Sums16, Sums32, Signed]);
compile!(#[target_feature(enable = "avx2,fma,f16c,avxvnni")]
    mod avx_vnni<V>: unpack, [Vnni<false, 0>, Vnni<false, 0>, Vnni<false, 0>, Vnni<false, SIGNS>]);
compile!(#[target_feature(enable = "avx2,fma,f16c,avx512vl,avx512vnni")]
    mod avx512_vnni<V>: unpack, [Vnni<true, 0>, Vnni<true, 0>, Vnni<true, 0>, Vnni<true, SIGNS>]);

#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn unpack<F: Format, V: WordVector>(blocks: &[u8], runs: Runs, to: *mut Column<V>) {
    // SAFETY: the caller's.
    unsafe { loops::unpack::<F, V>(blocks, runs, to) }
}

/// The fastest loops that the CPU has, at a level of AVX2 or above.
pub fn loops(level: Level, kind: Quantization) -> Loops<V> {
    match level {
        Level::Avx512 if has!("avx512vnni") => avx512_vnni::loops(kind),
        _ if has!("avxvnni") => avx_vnni::loops(kind),
        _ => avx2::loops(kind),
    }
}
