//! The AVX2 and AVX-512 vectors.

use super::vector::{Access, MAX_LANES, Vector, access, float_vectors, transpose_by, vector};
use crate::backend::cpu::memory::{load, store};
use half::{bf16, f16};
use std::arch::x86_64::*;

const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT;

vector!(__m512 = [f32; 16], _mm512_set1_ps, _mm512_add_ps, _mm512_mul_ps, relu by _mm512_max_ps,
    mul_add: |a, b, c| _mm512_fmadd_ps(a, b, c),
    sum: |v| _mm512_reduce_add_ps(v),
    // Shuffles within 128 bits are the fastest, so transpose the squares of four and then the square of those.
    transpose: |rows| {
        let mut squares = *rows;
        for i in [0, 4, 8, 12] {
            let (a, b) = (_mm512_unpacklo_ps(rows[i], rows[i + 2]), _mm512_unpackhi_ps(rows[i], rows[i + 2]));
            let (c, d) = (_mm512_unpacklo_ps(rows[i + 1], rows[i + 3]), _mm512_unpackhi_ps(rows[i + 1], rows[i + 3]));
            (squares[i], squares[i + 1]) = (_mm512_unpacklo_ps(a, c), _mm512_unpackhi_ps(a, c));
            (squares[i + 2], squares[i + 3]) = (_mm512_unpacklo_ps(b, d), _mm512_unpackhi_ps(b, d));
        }
        for i in 0..4 {
            let ((a, b), (c, d)) = (unzip(squares[i], squares[i + 4]), unzip(squares[i + 8], squares[i + 12]));
            ((rows[i], rows[i + 8]), (rows[i + 4], rows[i + 12])) = (unzip(a, c), unzip(b, d));
        }
    },
);

vector!(__m512d = [f64; 8], _mm512_set1_pd, _mm512_add_pd, _mm512_mul_pd, relu by _mm512_max_pd,
    mul_add: |a, b, c| _mm512_fmadd_pd(a, b, c),
    sum: |v| _mm512_reduce_add_pd(v),
    transpose: |rows| {
        let low = _mm512_setr_epi64(0, 8, 1, 9, 2, 10, 3, 11);
        let high = _mm512_add_epi64(low, _mm512_set1_epi64(4));
        transpose_by!(rows, |a, b| (_mm512_permutex2var_pd(a, low, b), _mm512_permutex2var_pd(a, high, b)))
    },
);

vector!(__m256 = [f32; 8], _mm256_set1_ps, _mm256_add_ps, _mm256_mul_ps, relu by _mm256_max_ps,
    mul_add: |a, b, c| _mm256_fmadd_ps(a, b, c),
    sum: |v| {
        let four = _mm_add_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps::<1>(v));
        let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
    },
    // Shuffles stay within a 128-bit half, so transpose the four quarters and then swap two of them.
    transpose: |rows| {
        let mut quarters = *rows;
        for i in [0, 4] {
            let (a, b) = (_mm256_unpacklo_ps(rows[i], rows[i + 2]), _mm256_unpackhi_ps(rows[i], rows[i + 2]));
            let (c, d) = (_mm256_unpacklo_ps(rows[i + 1], rows[i + 3]), _mm256_unpackhi_ps(rows[i + 1], rows[i + 3]));
            (quarters[i], quarters[i + 1]) = (_mm256_unpacklo_ps(a, c), _mm256_unpackhi_ps(a, c));
            (quarters[i + 2], quarters[i + 3]) = (_mm256_unpacklo_ps(b, d), _mm256_unpackhi_ps(b, d));
        }
        for i in 0..4 {
            rows[i] = _mm256_permute2f128_ps::<0x20>(quarters[i], quarters[i + 4]);
            rows[i + 4] = _mm256_permute2f128_ps::<0x31>(quarters[i], quarters[i + 4]);
        }
    },
);

vector!(__m256d = [f64; 4], _mm256_set1_pd, _mm256_add_pd, _mm256_mul_pd, relu by _mm256_max_pd,
    mul_add: |a, b, c| _mm256_fmadd_pd(a, b, c),
    sum: |v| {
        let two = _mm_add_pd(_mm256_castpd256_pd128(v), _mm256_extractf128_pd::<1>(v));
        _mm_cvtsd_f64(_mm_add_sd(two, _mm_unpackhi_pd(two, two)))
    },
    transpose: |rows| {
        let (a, b) = (_mm256_unpacklo_pd(rows[0], rows[1]), _mm256_unpackhi_pd(rows[0], rows[1]));
        let (c, d) = (_mm256_unpacklo_pd(rows[2], rows[3]), _mm256_unpackhi_pd(rows[2], rows[3]));
        (rows[0], rows[1]) = (_mm256_permute2f128_pd::<0x20>(a, c), _mm256_permute2f128_pd::<0x20>(b, d));
        (rows[2], rows[3]) = (_mm256_permute2f128_pd::<0x31>(a, c), _mm256_permute2f128_pd::<0x31>(b, d));
    },
);

access! { __m512, f32,
    |v, p| load(p), store(p, v),
    |count| _mm512_maskz_loadu_ps(first(count), p), _mm512_mask_storeu_ps(p, first(count), v),
}
access! { __m512d, f64,
    |v, p| load(p), store(p, v),
    |count| _mm512_maskz_loadu_pd(first(count) as u8, p), _mm512_mask_storeu_pd(p, first(count) as u8, v),
}
access! { __m512, f16,
    |v, p| _mm512_cvtph_ps(load(p)),
    store(p, _mm512_cvtps_ph::<NEAREST>(v)),
    |count| _mm512_cvtph_ps(_mm256_maskz_loadu_epi16(first(count), p.cast())),
    _mm256_mask_storeu_epi16(p.cast(), first(count), _mm512_cvtps_ph::<NEAREST>(v)),
}
access! { __m512, bf16,
    |v, p| widen_16(load(p)),
    store(p, narrow_16(v)),
    |count| widen_16(_mm256_maskz_loadu_epi16(first(count), p.cast())),
    _mm256_mask_storeu_epi16(p.cast(), first(count), narrow_16(v)),
}

// A masked store is slow on AMD, so whole vectors avoid it.
access! { __m256, f32,
    |v, p| load(p), store(p, v),
    |count| _mm256_maskload_ps(p, first_words(count)),
    if count == 8 { store(p, v) } else { _mm256_maskstore_ps(p, first_words(count), v) },
}
access! { __m256d, f64,
    |v, p| load(p), store(p, v),
    |count| _mm256_maskload_pd(p, first_words(2 * count)),
    if count == 4 { store(p, v) } else { _mm256_maskstore_pd(p, first_words(2 * count), v) },
}
access! { __m256, f16,
    |v, p| _mm256_cvtph_ps(load(p)),
    store(p, _mm256_cvtps_ph::<NEAREST>(v)),
}
access! { __m256, bf16,
    |v, p| _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(load(p)))),
    store(p, narrow_8(v)),
}

float_vectors! { |a, b, then, otherwise|
    __m512: _mm512_min_ps, _mm512_max_ps, _mm512_abs_ps(a), _mm512_mask_blend_ps(
        _mm512_cmp_ps_mask::<_CMP_GT_OQ>(a, b) | _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(a, a), otherwise, then);
    __m512d: _mm512_min_pd, _mm512_max_pd, _mm512_abs_pd(a), _mm512_mask_blend_pd(
        _mm512_cmp_pd_mask::<_CMP_GT_OQ>(a, b) | _mm512_cmp_pd_mask::<_CMP_UNORD_Q>(a, a), otherwise, then);
    __m256: _mm256_min_ps, _mm256_max_ps, _mm256_andnot_ps(_mm256_set1_ps(-0.0), a), _mm256_blendv_ps(
        otherwise, then, _mm256_or_ps(_mm256_cmp_ps::<_CMP_GT_OQ>(a, b), _mm256_cmp_ps::<_CMP_UNORD_Q>(a, a)));
    __m256d: _mm256_min_pd, _mm256_max_pd, _mm256_andnot_pd(_mm256_set1_pd(-0.0), a), _mm256_blendv_pd(
        otherwise, then, _mm256_or_pd(_mm256_cmp_pd::<_CMP_GT_OQ>(a, b), _mm256_cmp_pd::<_CMP_UNORD_Q>(a, a)));
}

/// The even quarters of both vectors, and their odd ones.
#[inline]
#[target_feature(enable = "avx512f")]
fn unzip(a: __m512, b: __m512) -> (__m512, __m512) {
    (_mm512_shuffle_f32x4::<0x88>(a, b), _mm512_shuffle_f32x4::<0xdd>(a, b))
}

/// The mask of the first `count` lanes.
#[inline(always)]
fn first(count: usize) -> u16 {
    1u32.wrapping_shl(count as u32).wrapping_sub(1) as u16
}

/// The mask of the first `count` 32-bit words.
#[inline]
#[target_feature(enable = "avx2")]
fn first_words(count: usize) -> __m256i {
    _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
}

#[inline]
#[target_feature(enable = "avx512f")]
fn widen_16(bf16s: __m256i) -> __m512 {
    _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(bf16s)))
}

/// Rounds to bf16, ties to even. A NaN is set aside, as rounding could carry it into infinity or zero.
#[inline]
#[target_feature(enable = "avx512f")]
fn narrow_16(v: __m512) -> __m256i {
    let bits = _mm512_castps_si512(v);
    let odd = _mm512_and_si512(_mm512_srli_epi32::<16>(bits), _mm512_set1_epi32(1));
    let rounded = _mm512_add_epi32(_mm512_add_epi32(bits, _mm512_set1_epi32(0x7fff)), odd);
    let nan = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(v, v);
    let chosen = _mm512_mask_or_epi32(rounded, nan, bits, _mm512_set1_epi32(0x40_0000));
    _mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(chosen))
}

#[inline]
#[target_feature(enable = "avx2")]
fn narrow_8(v: __m256) -> __m128i {
    let words = crate::backend::cpu::halves::rounded_to_bf16(v);
    _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256::<1>(words))
}
