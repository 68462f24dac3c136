//! The inner loops of a product. One unpacks a panel of weights and one multiplies inputs by it; a third does both at
//! once for a single row of inputs. All take the same steps, so a row's result does not depend on the rows beside it.

use super::formats::{BlockRows, Format};
use super::inputs::{Input, SPAN};
use super::lanes::{Dot, Floats, WordVector};
use crate::backend::cpu::memory::{LINE, prefetch};
use crate::backend::cpu::simd::Simd;
use std::mem::MaybeUninit;

/// The vectors of weight rows in a panel.
pub const VECTORS: usize = 2;

/// Two groups of a vector of rows.
pub struct Column<V: WordVector> {
    codes: [[V; 4]; 2],
    /// The second group has its own only if it is summed by itself.
    steps: [MaybeUninit<Floats<V>>; 2],
    leasts: [MaybeUninit<Floats<V>>; 2],
}

pub type Span<V> = [Column<V>; VECTORS];
/// The results for one row of inputs.
pub type Sums<V> = [Floats<V>; VECTORS];

/// As many blocks from each row of a vector.
#[derive(Clone, Copy)]
pub struct Runs {
    pub count: usize,
    /// The bytes from one row to the next.
    pub stride: usize,
    /// As many bytes as the runs have are asked for from here on, to be in the cache when their turn comes.
    pub ahead: *const u8,
}

/// The loops of one format on one CPU.
pub struct Loops<V: WordVector> {
    pub unpack: Unpack<V>,
    pub multiply: Multiply<V>,
    pub stream: unsafe fn(&[u8], Runs, &[Input], &mut Floats<V>),
}

pub type Unpack<V> = unsafe fn(&[u8], Runs, *mut Column<V>);
pub type Multiply<V> = unsafe fn(&[Span<V>], &[Input], usize, &mut [Sums<V>]);

#[inline(always)]
fn kept<T>(value: Option<T>, is_read: bool) -> MaybeUninit<T> {
    match value {
        Some(value) if is_read => MaybeUninit::new(value),
        _ => MaybeUninit::uninit(),
    }
}

/// One `span` of the runs' `block`.
///
/// # Safety
/// `blocks` starts with the runs, which are of this format.
#[inline(always)]
unsafe fn column<F: Format, V: WordVector>(blocks: &[u8], runs: Runs, block: usize, span: usize) -> Column<V> {
    let (size, spans) = const { (F::KIND.block_size(), F::KIND.block_len() / SPAN) };
    let ahead =
        runs.ahead.wrapping_add(block.wrapping_mul(size * V::COUNT).wrapping_add(span * (size * V::COUNT / spans)));
    for line in 0..(size * V::COUNT / spans).div_ceil(LINE) {
        prefetch(ahead.wrapping_add(line * LINE));
    }
    // SAFETY: the caller's.
    let block = unsafe { BlockRows::new(blocks.as_ptr().wrapping_add(block.wrapping_mul(size)), runs.stride) };
    let (low, high) = (F::group::<V>(block, span * SPAN), F::group::<V>(block, span * SPAN + 16));
    let halves = const { F::CODES.by_halves() };
    debug_assert_eq!(low.least.is_some(), F::ZERO.is_none());
    Column {
        codes: [low.codes, high.codes],
        steps: [MaybeUninit::new(low.step), kept(Some(high.step), halves)],
        leasts: [kept(low.least, true), kept(high.least, halves)],
    }
}

/// # Safety
/// As for [`column`], and `to` is a column of the first of as many spans as a run has.
#[inline(always)]
pub unsafe fn unpack<F: Format, V: WordVector>(blocks: &[u8], runs: Runs, mut to: *mut Column<V>) {
    for block in 0..runs.count {
        for span in 0..const { F::KIND.block_len() / SPAN } {
            // SAFETY: the caller's.
            unsafe { to.write(column::<F, V>(blocks, runs, block, span)) };
            to = to.wrapping_add(VECTORS);
        }
    }
}

/// Adds the product of the runs and one row of inputs to `sum`.
///
/// # Safety
/// As for [`column`] and [`add_span`], with an input for each span of a run.
#[inline(always)]
pub unsafe fn stream<F: Format, V: WordVector, D: Dot<V>, const HALVES: bool, const LEAST: bool>(
    blocks: &[u8],
    runs: Runs,
    inputs: &[Input],
    sum: &mut Floats<V>,
) {
    let (mut inputs, mut total) = (inputs.as_ptr(), [[Simd::splat(0.0)]]);
    for block in 0..runs.count {
        for span in 0..const { F::KIND.block_len() / SPAN } {
            // SAFETY: the caller's.
            unsafe {
                add_span::<V, D, HALVES, LEAST, 1, 1>(
                    &[column::<F, V>(blocks, runs, block, span)],
                    inputs,
                    0,
                    &mut total,
                )
            };
            inputs = inputs.wrapping_add(1);
        }
    }
    *sum = total[0][0] + *sum;
}

/// Adds to each of `sums` the product of the panel and a row of inputs.
///
/// # Safety
/// As for [`add_span`], with an input in each row for each span.
#[inline(always)]
pub unsafe fn multiply<V: WordVector, D: Dot<V>, const HALVES: bool, const LEAST: bool>(
    panel: &[Span<V>],
    inputs: &[Input],
    stride: usize,
    sums: &mut [Sums<V>],
) {
    let (mut inputs, (tiles, rest)) = (inputs.as_ptr(), sums.as_chunks_mut::<4>());
    // SAFETY: the caller's.
    unsafe {
        for sums in tiles {
            tile::<V, D, HALVES, LEAST, 4>(panel, inputs, stride, sums);
            inputs = inputs.wrapping_add(4 * stride);
        }
        for sums in rest {
            tile::<V, D, HALVES, LEAST, 1>(panel, inputs, stride, std::array::from_mut(sums));
            inputs = inputs.wrapping_add(stride);
        }
    }
}

/// # Safety
/// As for [`multiply`].
#[inline(always)]
unsafe fn tile<V: WordVector, D: Dot<V>, const HALVES: bool, const LEAST: bool, const ROWS: usize>(
    panel: &[Span<V>],
    mut inputs: *const Input,
    stride: usize,
    sums: &mut [Sums<V>; ROWS],
) {
    let mut totals = [[Simd::splat(0.0); VECTORS]; ROWS];
    for span in panel {
        // SAFETY: the caller's.
        unsafe { add_span::<V, D, HALVES, LEAST, ROWS, VECTORS>(span, inputs, stride, &mut totals) };
        inputs = inputs.wrapping_add(1);
    }
    for (sum, total) in sums.as_flattened_mut().iter_mut().zip(totals.as_flattened()) {
        *sum = *total + *sum;
    }
}

/// # Safety
/// `ROWS` inputs lie `stride` apart. `D` takes the columns' codes, and `HALVES` and `LEAST` are what their format says.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "the loops are unrolled, and the arrays become registers")]
unsafe fn add_span<
    V: WordVector,
    D: Dot<V>,
    const HALVES: bool,
    const LEAST: bool,
    const ROWS: usize,
    const COLUMNS: usize,
>(
    columns: &[Column<V>; COLUMNS],
    inputs: *const Input,
    stride: usize,
    totals: &mut [[Floats<V>; COLUMNS]; ROWS],
) {
    let (parts, words) = if HALVES { (2, 4) } else { (1, 8) };
    for part in 0..parts {
        let mut dots = [[V::splat(0); COLUMNS]; ROWS];
        for word in part * words..(part + 1) * words {
            for row in 0..ROWS {
                // SAFETY: the caller's.
                let four = V::splat(unsafe { Input::word(inputs.wrapping_add(row.wrapping_mul(stride)), word) });
                for at in 0..COLUMNS {
                    dots[row][at] = D::add(dots[row][at], columns[at].codes[word / 4][word % 4], four);
                }
            }
        }
        for row in 0..ROWS {
            let input = inputs.wrapping_add(row.wrapping_mul(stride));
            // SAFETY: the caller's.
            let (scale, offset) = unsafe { Input::scale_and_offset(input, if HALVES { part } else { 2 }) };
            for at in 0..COLUMNS {
                let (column, dot, total) = (&columns[at], D::finish(dots[row][at]), &mut totals[row][at]);
                let dot = if D::SHIFTED && !LEAST { dot.add(V::splat(offset)) } else { dot };
                // SAFETY: the caller's.
                unsafe {
                    *total = dot.float().mul_add(column.steps[part].assume_init() * Simd::splat(scale), *total);
                    if LEAST {
                        *total = column.leasts[part].assume_init().mul_add(Simd::splat(f32::from_bits(offset)), *total);
                    }
                }
            }
        }
    }
}

/// Writes a module whose `loops(kind)` are compiled with some CPU features. They use one of four dot products by their
/// [`Codes`], and the given function to unpack.
macro_rules! compile {
    ($(#[$features:meta])? mod $name:ident<$V:ty>: $($unpack:ident)::+, [$nibbles:ty, $small:ty, $large:ty, $signed:ty]) => {
        pub mod $name {
            use super::*;
            use $crate::backend::cpu::quantized::formats::{Codes, Format, with_format};
            use $crate::backend::cpu::quantized::loops::{self, Loops, Runs, Span, Sums};
            use $crate::backend::cpu::quantized::{inputs::Input, lanes::{Dot, Floats}};

            $(#[$features])?
            unsafe fn multiply<D: Dot<$V>, const HALVES: bool, const LEAST: bool>(
                panel: &[Span<$V>],
                inputs: &[Input],
                stride: usize,
                sums: &mut [Sums<$V>],
            ) {
                // SAFETY: the caller's.
                unsafe { loops::multiply::<$V, D, HALVES, LEAST>(panel, inputs, stride, sums) }
            }

            $(#[$features])?
            unsafe fn stream<F: Format, D: Dot<$V>, const HALVES: bool, const LEAST: bool>(
                blocks: &[u8],
                runs: Runs,
                inputs: &[Input],
                sum: &mut Floats<$V>,
            ) {
                // SAFETY: the caller's.
                unsafe { loops::stream::<F, $V, D, HALVES, LEAST>(blocks, runs, inputs, sum) }
            }

            const fn with<F: Format, D: Dot<$V>, const HALVES: bool, const LEAST: bool>() -> Loops<$V> {
                assert!(HALVES == F::CODES.by_halves() && LEAST == F::ZERO.is_none());
                let (multiply, stream) = (multiply::<D, HALVES, LEAST>, stream::<F, D, HALVES, LEAST>);
                Loops { unpack: $($unpack)::+::<F, $V>, multiply, stream }
            }

            /// Chosen at compile time, so only the loops that are used are compiled.
            pub fn loops(kind: Quantization) -> Loops<$V> {
                with_format!(kind, |F| const {
                    match (F::CODES, F::ZERO) {
                        (Codes::Nibbles, Some(_)) => with::<F, $nibbles, false, false>(),
                        (Codes::Nibbles, None) => with::<F, $nibbles, false, true>(),
                        (Codes::Small, Some(_)) => with::<F, $small, true, false>(),
                        (Codes::Small, None) => with::<F, $small, true, true>(),
                        (Codes::Large, _) => with::<F, $large, true, false>(),
                        (Codes::Signed, _) => with::<F, $signed, false, false>(),
                    }
                })
            }
        }
    };
}
pub(super) use compile;
