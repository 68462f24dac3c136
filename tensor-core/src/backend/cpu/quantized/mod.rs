//! Products with block-quantized weights, by integer dot products.
//!
//! The inputs are rounded to 8 bits. Then each thread unpacks a panel of a few weight rows into its cache, in one form
//! for all kinds, and multiplies every row of inputs by it; a single row takes the blocks as they come. So the
//! weights are read once, and stay as GGUF has them.

mod formats;
mod inputs;
mod lanes;
mod loops;
#[cfg(target_arch = "aarch64")]
mod neon;
mod values;
#[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
mod wasm;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use inputs::SPAN;
pub use values::{Encoder, decode, encoder};

use super::threads::{Shared, for_parts, for_ranges, num_threads};
use super::vectorize::vectorize;
use crate::backend::Array;
use crate::dtype::level::Level;
use crate::dtype::{Quantization, kind};
use crate::error::Result;
use formats::{Codes, Format, with_format};
use inputs::{Input, Round};
use lanes::{ByBytes, WordVector};
use loops::{Column, Loops, Runs, Span, Sums, VECTORS, compile};
use std::mem::MaybeUninit;
use std::ops::Range;

/// The spans of a panel: whole blocks of every kind, which leave room in the first cache for the inputs.
const DEPTH: usize = 24;
/// The rows of inputs that a panel is unpacked for, which stay in the second cache.
const BATCH: usize = 128;
/// The elements of a thread's least share, of inputs or of weights.
const GRAIN: usize = 1 << 14;
/// The bytes of weights that a thread takes at least for one row, if there are enough for all. Memory bounds that
/// product, and the start of a share is not fetched ahead.
const STREAM: usize = 1 << 17;

compile!(mod portable<u32>: loops::unpack, [ByBytes<true>, ByBytes<true>, ByBytes<true>, ByBytes<false>]);

/// `x · weightᵀ`, where `x` is `[m, k]` in f32 and `blocks` has the `n` rows of the weight. No size is 0.
pub fn linear(of: Quantization, x: &[f32], blocks: &[u8], [m, k, n]: [usize; 3]) -> Result<Array> {
    let row_size = k / of.block_len() * of.block_size();
    assert!(k.is_multiple_of(of.block_len()) && x.len() == m * k && blocks.len() == n * row_size);
    let x = x.as_chunks::<SPAN>().0;
    let zero = with_format!(of, |F| if matches!(F::CODES, Codes::Signed) { Some(128) } else { F::ZERO });
    // SAFETY: an `Input` is as aligned as an f32. `Round` writes each of them, and the product each result.
    unsafe {
        let room = Array::uninit(kind::<f32>(), &[x.len(), size_of::<Input>() / size_of::<f32>()])?;
        let inputs = std::slice::from_raw_parts_mut(room.as_mut_ptr().cast::<MaybeUninit<Input>>(), x.len());
        for_parts(inputs, 1, GRAIN / SPAN, &|first, inputs| vectorize(Round { from: &x[first..], to: inputs, zero }));

        let out = Array::uninit(kind::<f32>(), &[m, n])?;
        let (inputs, results) = (inputs.assume_init_ref(), Shared(out.as_mut_ptr().cast()));
        let product = Product { kind: of, inputs, blocks, row_size, results, m, spans: k / SPAN, n };
        match Level::current() {
            #[cfg(target_arch = "x86_64")]
            level @ (Level::Avx2 | Level::Avx512) => product.run(x86::loops(level, of)),
            #[cfg(target_arch = "aarch64")]
            Level::Neon => product.run(neon::loops(of)),
            #[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
            Level::Baseline => product.run(wasm::simd128::loops(of)),
            _ => product.run(portable::loops(of)),
        }?;
        Ok(out)
    }
}

/// Invariant: there are `m` rows of `spans` inputs, `n` rows of as many weights, and room for `[m, n]` results.
struct Product<'a> {
    kind: Quantization,
    inputs: &'a [Input],
    blocks: &'a [u8],
    /// In bytes.
    row_size: usize,
    results: Shared<f32>,
    m: usize,
    spans: usize,
    n: usize,
}

impl Product<'_> {
    /// # Safety
    /// The CPU has the loops, and they are those of the kind.
    unsafe fn run<V: WordVector>(&self, loops: Loops<V>) -> Result<()> {
        let width = VECTORS * V::COUNT;
        let (size, rest) = (width * self.row_size, &self.blocks[self.n / width * width * self.row_size..]);
        let pad = |bytes: &mut [u8]| {
            bytes[..rest.len()].copy_from_slice(rest);
            Ok(())
        };
        let last = (!rest.is_empty()).then(|| Array::from_bytes_with(kind::<u8>(), &[size], pad)).transpose()?;
        let last = last.as_ref().map_or(rest, Array::data);
        let panels = self.n.div_ceil(width);
        let least = (GRAIN / (width * self.spans * SPAN * self.m.min(BATCH).div_ceil(4))).max(1);
        let grain = least.max((panels / num_threads()).min(STREAM / (width * self.row_size * self.m)));
        for_ranges(self.m.div_ceil(BATCH) * panels, grain, &|tasks| {
            for task in tasks {
                let (row, column) = (task / panels * BATCH, task % panels * width);
                let blocks = self.blocks[column * self.row_size..].get(..size).unwrap_or(last);
                // SAFETY: the caller's, and each task has results of its own.
                unsafe { self.part(&loops, blocks, row..self.m.min(row + BATCH), column..self.n.min(column + width)) };
            }
        });
        Ok(())
    }

    /// Writes the results of a batch of input `rows` and the `blocks` of a panel, whose rows are the results' `columns`.
    ///
    /// # Safety
    /// As for `run`, and nothing else uses those results.
    unsafe fn part<V: WordVector>(&self, loops: &Loops<V>, blocks: &[u8], rows: Range<usize>, columns: Range<usize>) {
        let stride = self.row_size;
        let mut ahead = blocks.as_ptr_range().end;
        let (size, spans) = (self.kind.block_size(), self.kind.block_len() / SPAN);
        let (mut panel, mut sums) =
            (MaybeUninit::<[Span<V>; DEPTH]>::uninit(), MaybeUninit::<[Sums<V>; BATCH]>::uninit());
        // SAFETY: the invariant and the caller's word. Zero bits are floats, and `unpack` fills each span that is used.
        unsafe {
            let (panel, sums) = (panel.as_mut_ptr().cast::<Span<V>>(), sums.as_mut_ptr().cast::<Sums<V>>());
            sums.write_bytes(0, rows.len());
            let sums = std::slice::from_raw_parts_mut(sums, rows.len());
            for first in (0..self.spans).step_by(DEPTH) {
                let (depth, inputs) = (DEPTH.min(self.spans - first), &self.inputs[rows.start * self.spans + first..]);
                let (start, count) = (first / spans * size, depth / spans);
                for vector in 0..VECTORS {
                    let blocks =
                        &blocks[vector * V::COUNT * stride + start..][..(V::COUNT - 1) * stride + count * size];
                    let runs = Runs { count, stride, ahead };
                    match sums {
                        [only] => (loops.stream)(blocks, runs, inputs, &mut only[vector]),
                        _ => (loops.unpack)(blocks, runs, panel.cast::<Column<V>>().add(vector)),
                    }
                    ahead = ahead.wrapping_add(V::COUNT * count * size);
                }
                if sums.len() > 1 {
                    (loops.multiply)(std::slice::from_raw_parts(panel, depth), inputs, self.spans, sums);
                }
            }
            for (row, sums) in rows.zip(sums) {
                let to = self.results.get().add(row * self.n + columns.start);
                to.copy_from_nonoverlapping(sums.as_ptr().cast(), columns.len());
            }
        }
    }
}
