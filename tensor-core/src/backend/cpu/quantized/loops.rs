//! The two inner loops of a product: one unpacks a panel of weights, and one multiplies inputs by it.

use super::formats::{Block, Codes, Format, Group};
use super::inputs::{Input, SPAN};
use super::lanes::{Dot, Lanes};
use crate::backend::cpu::memory::{LINE, prefetch};
use std::mem::MaybeUninit;

/// The vectors of weight rows in a panel.
pub const VECTORS: usize = 2;

/// 32 elements of a vector of rows, each of which is `step * code + shift`.
pub struct Column<V: Lanes> {
    codes: [[V; 4]; 2],
    /// The step and the shift. The second half has its own only if it is summed by itself.
    scales: [MaybeUninit<[V::Floats; 2]>; 2],
}

pub type Span<V> = [Column<V>; VECTORS];
/// The results for one row of inputs.
pub type Sums<V> = [<V as Lanes>::Floats; VECTORS];

pub type Unpack<V> = unsafe fn(&[u8], usize, *mut Column<V>, *const u8);
pub type Multiply<V> = unsafe fn(&[Span<V>], &[Input], usize, &mut [Sums<V>]);

#[inline(always)]
fn scales<F: Format, V: Lanes>(group: &Group<V>) -> MaybeUninit<[V::Floats; 2]> {
    // An instruction that needs unsigned codes adds 128 to signed ones.
    let zero = if const { matches!(F::CODES, Codes::Signed) } { 128.0 } else { F::ZERO };
    let shift = match group.least {
        Some(least) => least,
        None => V::times(group.step, V::floats(-zero)),
    };
    MaybeUninit::new([group.step, shift])
}

/// Unpacks `V::COUNT` runs of blocks that lie `stride` apart, and meanwhile asks for as many bytes from `ahead` on.
///
/// # Safety
/// `blocks` ends with the last run, and `to` is a column of the first of as many spans as a run has.
#[inline(always)]
pub unsafe fn unpack<F: Format, V: Lanes>(blocks: &[u8], stride: usize, mut to: *mut Column<V>, mut ahead: *const u8) {
    let (size, len) = const { (F::KIND.block_size(), F::KIND.block_len()) };
    let mut at = blocks.as_ptr();
    for _ in 0..(blocks.len() - (V::COUNT - 1) * stride) / size {
        for span in 0..len / SPAN {
            let bytes = size * V::COUNT / (len / SPAN);
            for line in 0..bytes.div_ceil(LINE) {
                prefetch(ahead.wrapping_add(line * LINE));
            }
            // SAFETY: the caller's.
            unsafe {
                let block = Block::new(at, stride);
                let (low, high) = (F::group::<V>(block, span * SPAN), F::group::<V>(block, span * SPAN + 16));
                let second = if const { F::CODES.by_halves() } { scales::<F, V>(&high) } else { MaybeUninit::uninit() };
                to.write(Column { codes: [low.codes, high.codes], scales: [scales::<F, V>(&low), second] });
            }
            (to, ahead) = (to.wrapping_add(VECTORS), ahead.wrapping_add(bytes));
        }
        at = at.wrapping_add(size);
    }
}

/// Adds to each of `sums` the product of the panel and a row of inputs. The rows lie `stride` apart.
///
/// # Safety
/// The panel has codes that `D` takes, and was unpacked `HALVES` at a time or not. Each row has an input for each span.
#[inline(always)]
pub unsafe fn multiply<V: Lanes, D: Dot<V>, const HALVES: bool>(
    panel: &[Span<V>],
    inputs: &[Input],
    stride: usize,
    sums: &mut [Sums<V>],
) {
    let (mut inputs, (tiles, rest)) = (inputs.as_ptr(), sums.as_chunks_mut::<4>());
    // SAFETY: the caller's.
    unsafe {
        for sums in tiles {
            tile::<V, D, HALVES, 4>(panel, inputs, stride, sums);
            inputs = inputs.wrapping_add(4 * stride);
        }
        for sums in rest {
            tile::<V, D, HALVES, 1>(panel, inputs, stride, std::array::from_mut(sums));
            inputs = inputs.wrapping_add(stride);
        }
    }
}

/// Each row's steps are the same for any `ROWS`, so its result does not depend on the rows beside it.
///
/// # Safety
/// As for [`multiply`].
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "the loops are unrolled, and the arrays become registers")]
unsafe fn tile<V: Lanes, D: Dot<V>, const HALVES: bool, const ROWS: usize>(
    panel: &[Span<V>],
    mut inputs: *const Input,
    stride: usize,
    sums: &mut [Sums<V>; ROWS],
) {
    let (parts, words) = if HALVES { (2, 4) } else { (1, 8) };
    let mut totals = [[V::floats(0.0); VECTORS]; ROWS];
    for span in panel {
        for part in 0..parts {
            let mut dots = [[V::splat(0); VECTORS]; ROWS];
            for word in part * words..(part + 1) * words {
                for row in 0..ROWS {
                    // SAFETY: the caller's.
                    let four = V::splat(unsafe { Input::word(inputs.wrapping_add(row.wrapping_mul(stride)), word) });
                    for (dot, column) in dots[row].iter_mut().zip(span) {
                        *dot = D::add(*dot, column.codes[word / 4][word % 4], four);
                    }
                }
            }
            for row in 0..ROWS {
                // SAFETY: the caller's.
                let (scale, sum) = unsafe {
                    Input::scale_and_sum(inputs.wrapping_add(row.wrapping_mul(stride)), if HALVES { part } else { 2 })
                };
                for (at, total) in totals[row].iter_mut().enumerate() {
                    // SAFETY: the caller's.
                    let [step, shift] = unsafe { span[at].scales[part].assume_init() };
                    *total = V::mul_add(D::finish(dots[row][at]).float(), V::times(step, V::floats(scale)), *total);
                    if D::SHIFTED {
                        *total = V::mul_add(shift, V::floats(sum), *total);
                    }
                }
            }
        }
        inputs = inputs.wrapping_add(1);
    }
    for (sum, total) in sums.as_flattened_mut().iter_mut().zip(totals.as_flattened()) {
        *sum = V::mul_add(*total, V::floats(1.0), *sum);
    }
}

/// Writes `$name(codes)`, which gives the product's loop with some dots, compiled with some CPU features.
macro_rules! multiplier {
    ($(#[$features:meta])? fn $name:ident<$V:ty>: $nibbles:ty, $small:ty, $large:ty, $signed:ty) => {
        pub fn $name(codes: $crate::backend::cpu::quantized::formats::Codes) -> loops::Multiply<$V> {
            use $crate::backend::cpu::quantized::{formats::Codes, inputs::Input, lanes::Dot};
            $(#[$features])?
            unsafe fn run<D: Dot<$V>, const HALVES: bool>(
                panel: &[loops::Span<$V>],
                inputs: &[Input],
                stride: usize,
                sums: &mut [loops::Sums<$V>],
            ) {
                // SAFETY: the caller's.
                unsafe { loops::multiply::<$V, D, HALVES>(panel, inputs, stride, sums) }
            }
            match codes {
                Codes::Nibbles => run::<$nibbles, false>,
                Codes::Small => run::<$small, true>,
                Codes::Large => run::<$large, true>,
                Codes::Signed => run::<$signed, false>,
            }
        }
    };
}
pub(super) use multiplier;
