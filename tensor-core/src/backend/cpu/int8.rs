//! Exact products of i8 matrices by AVX-512 VNNI, which adds four products of bytes to each i32 of a vector.
//!
//! The instruction takes its left bytes as unsigned. So 128 is added to those, and the sums start from minus what that
//! adds. They may wrap on the way, and still end right.

use super::memory::load;
use super::simd::Vector;
use super::threads::{self, Shared};
use crate::backend::{Array, with_room};
use crate::dtype::kind;
use crate::dtype::level::Level;
use crate::error::Result;
use std::arch::x86_64::*;
use std::ops::Range;

/// A sum of fewer products than this fits an i32.
const MOST_TERMS: usize = 1 << 17;
const LANES: usize = 16;
/// A tile of sums fills the registers with these rows of these vectors.
const ROWS: usize = 6;
const VECTORS: usize = 4;
const PANEL: usize = VECTORS * LANES;
/// The least multiplications that are worth handing to a thread.
const GRAIN: usize = 2 << 20;

/// Four terms that follow each other, for each column of a panel.
type Step = [__m512i; VECTORS];

/// `a · b` as i32, or `None` if the CPU lacks the instruction, a matrix is empty, or the sums might not fit.
pub fn product(a: &Array, b: &Array) -> Result<Option<Array>> {
    let [m, k, n] = [a.shape()[0], a.shape()[1], b.shape()[1]];
    let has_vnni = Level::current() == Level::Avx512 && is_x86_feature_detected!("avx512vnni");
    if !has_vnni || [m, k, n].contains(&0) || k >= MOST_TERMS {
        return Ok(None);
    }
    let (rows, columns) = (unsigned_rows(&a.contiguous()?)?, b.transposed().contiguous()?);
    // SAFETY: the tasks below write all of it.
    let result = unsafe { Array::uninit(kind::<i32>(), &[m, n])? };
    let (out, panels) = (Shared(result.as_mut_ptr().cast::<i32>()), n.div_ceil(PANEL));
    // With fewer panels than threads, each is packed by several, for a part of the rows.
    let height = m.div_ceil(threads::num_threads().div_ceil(panels)).next_multiple_of(ROWS);
    let parts = m.div_ceil(height);
    threads::try_ranges(panels * parts, GRAIN.div_ceil(height * k * PANEL), &|tasks| {
        let mut panel = with_room(k.div_ceil(4).next_multiple_of(LANES))?;
        for task in tasks {
            let (first, top) = (task / parts * PANEL, task % parts * height);
            let (width, own) = (PANEL.min(n - first), top..m.min(top + height));
            // SAFETY: the CPU has the instructions, and this task alone has these rows and columns of the result.
            unsafe {
                let start = pack(&columns.data()[first * k..][..width * k], k, &mut panel);
                multiply(rows.data(), own, &panel, start, (out.get().add(first), n, width));
            }
        }
        Ok(())
    })?;
    Ok(Some(result))
}

/// The elements plus 128, in rows that are padded to a multiple of four.
fn unsigned_rows(a: &Array) -> Result<Array> {
    let (k, padded) = (a.shape()[1], a.shape()[1].next_multiple_of(4));
    // SAFETY: the parts below write all of it.
    let rows = unsafe { Array::uninit(kind::<u8>(), &[a.shape()[0], padded])? };
    let (from, to) = (a.data::<i8>(), Shared(rows.as_mut_ptr()));
    threads::for_ranges(a.shape()[0], (64usize << 10).div_ceil(k), &|range| {
        for row in range {
            // SAFETY: the row lies in the array, and one thread has it.
            unsafe {
                let to = to.get().add(row * padded);
                to.add(padded - 4).cast::<[u8; 4]>().write([0; 4]);
                from[row * k..][..k].iter().enumerate().for_each(|(i, &x)| to.add(i).write(x as u8 ^ 0x80));
            }
        }
    });
    Ok(rows)
}

/// Turns up to `PANEL` columns of `k` terms each into steps, padded with zeros. Gives what their sums start from.
#[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
fn pack(columns: &[i8], k: usize, panel: &mut Vec<Step>) -> Step {
    let (zero, mut added) = (_mm512_setzero_si512(), [_mm512_setzero_si512(); VECTORS]);
    panel.resize(k.div_ceil(4).next_multiple_of(LANES), [zero; VECTORS]);
    for (vector, added) in added.iter_mut().enumerate() {
        for (steps, first) in panel.as_chunks_mut::<LANES>().0.iter_mut().zip((0..k).step_by(4 * LANES)) {
            let (mut words, mask) = ([_mm512_setzero_ps(); LANES], u64::MAX >> (4 * LANES).saturating_sub(k - first));
            for (lane, words) in words.iter_mut().enumerate() {
                let at = (vector * LANES + lane) * k + first;
                let mask = if at < columns.len() { mask } else { 0 };
                // SAFETY: the mask leaves out all that is past the column's end.
                *words =
                    _mm512_castsi512_ps(unsafe { _mm512_maskz_loadu_epi8(mask, columns.as_ptr().wrapping_add(at)) });
            }
            // SAFETY: the CPU has the instructions. It only moves bits.
            unsafe { Vector::transpose(&mut words) };
            let mut sums = [zero; 4];
            for (i, (step, words)) in steps.iter_mut().zip(words).enumerate() {
                step[vector] = _mm512_castps_si512(words);
                sums[i % 4] = _mm512_dpbusd_epi32(sums[i % 4], _mm512_set1_epi8(i8::MIN), step[vector]);
            }
            for sum in sums {
                *added = _mm512_sub_epi32(*added, sum);
            }
        }
    }
    panel.truncate(k.div_ceil(4));
    added
}

/// Multiplies some of the `rows` by a panel.
///
/// # Safety
/// The CPU has the instructions. `out` has `width` elements to write in each of the `own` rows, which are `apart`.
#[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
unsafe fn multiply(
    rows: &[u8],
    own: Range<usize>,
    panel: &[Step],
    start: Step,
    (out, apart, width): (*mut i32, usize, usize),
) {
    let (len, mask) = (4 * panel.len(), u64::MAX >> (PANEL - width));
    for top in own.clone().step_by(ROWS) {
        // A short tile repeats its last row.
        let from: [&[u8]; ROWS] = std::array::from_fn(|row| &rows[(top + row).min(own.end - 1) * len..][..len]);
        let mut sums = [start; ROWS];
        for (depth, step) in panel.iter().enumerate() {
            for row in 0..ROWS {
                // SAFETY: a row has four bytes for each step.
                let terms = _mm512_set1_epi32(unsafe { load(from[row].as_ptr().add(4 * depth)) });
                for vector in 0..VECTORS {
                    sums[row][vector] = _mm512_dpbusd_epi32(sums[row][vector], terms, step[vector]);
                }
            }
        }
        for (row, sums) in sums.into_iter().enumerate() {
            let to = out.wrapping_add((top + row).min(own.end - 1) * apart);
            for (vector, sum) in sums.into_iter().enumerate() {
                // SAFETY: the caller's; the mask leaves out what is past the width.
                unsafe {
                    _mm512_mask_storeu_epi32(to.wrapping_add(vector * LANES), (mask >> (vector * LANES)) as u16, sum)
                };
            }
        }
    }
}
