//! Batched matrix products over strided memory.
//!
//! This file checks that a [`Product`] stays within its slices. `split` shares it among threads,
//! `block` picks a path and cuts it into cache-sized blocks, and `tiles` and `loops` do the arithmetic in the
//! vectors of `simd`, compiled per type and level by `table`. Operands are read where they lie or
//! packed a block at a time, never copied whole. Half types are summed in f32 and rounded once.

mod arrays;
mod block;
mod loops;
#[cfg(target_arch = "aarch64")]
mod neon;
mod pairs;
mod split;
#[cfg(any(test, target_arch = "aarch64"))]
mod squares;
mod table;
#[cfg(test)]
pub(super) mod tests;
mod tiler;
mod tiles;
mod view;
#[cfg(target_arch = "x86_64")]
mod x86;

use super::copy::Grid;
use crate::dtype::level::Level;
use crate::error::Result;
pub use arrays::{Factor, MULTIPLIERS, Multiplier};
use block::Task;
pub(super) use block::{Buffer, Scratch, block_bytes, even_step, run_tiles, steps};
pub(super) use loops::{Finish, Pack};
pub(super) use pairs::{LEAST_DEPTH, Pairing};
use smallvec::SmallVec;
use split::Axis;
use std::mem::MaybeUninit;
pub use table::Scalar;
pub(super) use table::{Kernels, TileLoop};
pub use tiler::Tiler;
pub(super) use tiles::{LANEWISE_ROWS, Prefetch, Tiles, lanewise};
pub(super) use view::View;

/// A matrix within a slice: element (i, j) is `data[offset + i * row_stride + j * col_stride]`.
#[derive(Clone, Copy)]
pub struct Matrix<'a, T> {
    pub data: &'a [T],
    pub offset: usize,
    pub row_stride: isize,
    pub col_stride: isize,
}

impl<'a, T> Matrix<'a, T> {
    /// Rows of adjacent elements that begin `row_stride` apart. With 0, every row is `data`: a bias per column.
    pub fn rows(data: &'a [T], row_stride: usize) -> Self {
        Matrix { data, offset: 0, row_stride: row_stride as isize, col_stride: 1 }
    }

    /// The transpose, over the same memory.
    pub fn transposed(self) -> Self {
        Matrix { row_stride: self.col_stride, col_stride: self.row_stride, ..self }
    }

    fn erase(&self) -> Span {
        let &Matrix { data, offset, row_stride, col_stride } = self;
        Span { data: data.as_ptr().cast_mut().cast(), len: data.len(), offset, strides: [row_stride, col_stride] }
    }
}

/// An axis of a batch: its length, and the elements from one matrix to the next in each operand.
#[derive(Clone, Copy, Default)]
pub struct BatchAxis {
    pub len: usize,
    pub a: isize,
    pub b: isize,
    pub bias: isize,
}

/// `a · b + bias` for each index of `batch`. The result is contiguous, of shape `[batch.., m, n]`.
///
/// Its methods panic if an operand reaches outside its slice or the output has the wrong length. They fail
/// if working memory is refused.
#[derive(Clone, Copy)]
pub struct Product<'a, T> {
    pub m: usize,
    pub k: usize,
    pub n: usize,
    /// `m × k`.
    pub a: Matrix<'a, T>,
    /// `k × n`.
    pub b: Matrix<'a, T>,
    /// `m × n`, usually with a stride of zero. It is added before the result is rounded.
    pub bias: Option<Matrix<'a, T>>,
    pub batch: &'a [BatchAxis],
}

impl<'a, T: Scalar> Product<'a, T> {
    /// One product of an `m × k` and a `k × n` matrix, with no bias.
    pub fn new([m, k, n]: [usize; 3], a: Matrix<'a, T>, b: Matrix<'a, T>) -> Self {
        Product { m, k, n, a, b, bias: None, batch: &[] }
    }

    /// Fills `out` with the result, and returns it as initialised.
    pub fn init<'o>(&self, out: &'o mut [MaybeUninit<T>]) -> Result<&'o mut [T]> {
        // SAFETY: `out` is borrowed mutably and not read, and `compute` writes all of it.
        unsafe {
            self.compute(Level::current(), out.as_mut_ptr().cast(), out.len(), false)?;
            Ok(out.assume_init_mut())
        }
    }

    /// Overwrites `out` with the result.
    pub fn write(&self, out: &mut [T]) -> Result<()> {
        // SAFETY: `out` is borrowed mutably.
        unsafe { self.compute(Level::current(), out.as_mut_ptr(), out.len(), false) }
    }

    /// Adds the result to `out`, rounding once.
    pub fn add_to(&self, out: &mut [T]) -> Result<()> {
        // SAFETY: `out` is borrowed mutably, and initialised.
        unsafe { self.compute(Level::current(), out.as_mut_ptr(), out.len(), true) }
    }

    /// # Safety
    /// The CPU has `level`. `out` is valid for writing `len` elements, and for reading if `accumulate`.
    unsafe fn compute(&self, level: Level, out: *mut T, len: usize, accumulate: bool) -> Result<()> {
        let operands = (self.a.erase(), self.b.erase(), self.bias.as_ref().map(Matrix::erase));
        let lens = [self.m, self.k, self.n];
        // SAFETY: the caller's; the operands are borrowed slices of the type that the kernels are for.
        unsafe { compute(T::kernels(level), lens, operands, self.batch, (out.cast(), len), accumulate) }
    }
}

impl Product<'_, half::bf16> {
    /// Whether this CPU multiplies bf16 faster than f32.
    pub fn is_paired() -> bool {
        half::bf16::kernels(Level::current()).paired.is_some()
    }

    /// Overwrites `out` with the sums, unrounded. It is one product, with no bias and no size of zero.
    pub fn write_sums(&self, out: &mut [f32]) -> Result<()> {
        let (&Product { m, k, n, .. }, kernels) = (self, half::bf16::kernels(Level::current()));
        assert!(
            self.batch.is_empty() && self.bias.is_none() && m.min(k).min(n) > 0 && m.checked_mul(n) == Some(out.len())
        );
        let [a, b] = [(self.a, [m, k]), (self.b, [k, n])].map(|(x, lens)| x.erase().view(lens, std::iter::empty(), 2));
        let out = View::rows(out.as_mut_ptr().cast(), n, size_of::<f32>());
        // SAFETY: the kernels are for the current level, and all three matrices were just checked.
        unsafe { split::run(&Task { kernels, m, n, k, a, b, out, format: &kernels.wide, addends: [None; 2] }, &mut []) }
    }
}

/// Copies a tile whose columns are runs to one whose rows are, with the loop that packs a transposed operand. That
/// only moves bits, so it serves every dtype of `size` 4 or 8. It takes whole vectors, and returns how many columns
/// that was.
///
/// # Safety
/// As for `copy_tile`, and there are several rows.
pub(super) unsafe fn transpose(size: usize, from: Grid, to: Grid, rows: usize, columns: usize) -> usize {
    // Memory bounds this, and the widest vectors would each straddle two cache lines.
    let level = match Level::current() {
        Level::Avx512 => Level::Avx2,
        level => level,
    };
    let kernels = if size == 4 { f32::kernels(level) } else { f64::kernels(level) };
    let cols = columns & !(kernels.lanes - 1);
    let view = |Grid { start, row, column }| View {
        start,
        row: row as isize * size as isize,
        col: column as isize * size as isize,
    };
    // SAFETY: the caller's. With whole vectors in one panel, nothing is padded.
    unsafe { (kernels.wide.pack)(&loops::Pack { rows, cols, width: cols, from: view(from), to: view(to) }) };
    cols
}

/// A [`Matrix`] of any type.
struct Span {
    data: *mut u8,
    len: usize,
    offset: usize,
    strides: [isize; 2],
}

impl Span {
    /// Checks that a batch of matrices with no empty axis lies within the slice.
    #[inline]
    fn view(&self, lens: [usize; 2], batch: impl Iterator<Item = (usize, isize)>, size: usize) -> View {
        let (mut before, mut after) = (0usize, 0usize);
        for (len, stride) in lens.into_iter().zip(self.strides).chain(batch) {
            let side = if stride < 0 { &mut before } else { &mut after };
            *side = side.saturating_add((len - 1).saturating_mul(stride.unsigned_abs()));
        }
        let inside = before <= self.offset && self.offset.saturating_add(after) < self.len;
        assert!(inside, "an operand of a matrix product reaches outside its memory");
        // The stride of an axis of length one is free, and the fast paths look for adjacent elements.
        let [row, col] = [0, 1].map(|d| if lens[d] == 1 { 1 } else { self.strides[d] } * size as isize);
        View { start: self.data.wrapping_add(self.offset * size), row, col }
    }
}

/// # Safety
/// As for [`Product::compute`], with operands that are live slices of the type that `kernels` is for.
unsafe fn compute(
    kernels: &'static Kernels,
    [mut m, k, n]: [usize; 3],
    (a, b, bias): (Span, Span, Option<Span>),
    batch: &[BatchAxis],
    (out, len): (*mut u8, usize),
    accumulate: bool,
) -> Result<()> {
    let lens = || batch.iter().map(|axis| axis.len).chain([m, n]);
    let wanted = if lens().any(|len| len == 0) { Some(0) } else { lens().try_fold(1, usize::checked_mul) };
    assert_eq!(Some(len), wanted, "the output of a matrix product has the wrong length");
    if len == 0 {
        return Ok(());
    }
    let size = kernels.stored.size;
    let strides = |stride: fn(&BatchAxis) -> isize| batch.iter().map(move |axis| (axis.len, stride(axis)));
    let mut bias = bias.map(|bias| bias.view([m, n], strides(|axis| axis.bias), size));
    // An empty sum is one product of zeros, which leaves the bias and the output to the usual path.
    static ZERO: [u64; 2] = [0; 2];
    let zeros = View { start: ZERO.as_ptr().cast_mut().cast(), row: 0, col: 0 };
    let (mut a, b) = match k {
        0 => (zeros, zeros),
        _ => (a.view([m, k], strides(|axis| axis.a), size), b.view([k, n], strides(|axis| axis.b), size)),
    };

    let (mut axes, mut step) = (SmallVec::<[Axis; 4]>::new(), m * n * size);
    for axis in batch.iter().rev().filter(|axis| axis.len > 1) {
        let bytes = |stride: isize, used: bool| if used { stride * size as isize } else { 0 };
        let (a_step, b_step) = (bytes(axis.a, k > 0), bytes(axis.b, k > 0));
        let bias_step = bytes(axis.bias, bias.is_some());
        // Where `b` is shared and the rows of `a` carry on evenly, the batch is just more rows.
        let carries_on = |view: View, step: isize| m == 1 || view.row.checked_mul(m as isize) == Some(step);
        if axes.is_empty() && b_step == 0 && carries_on(a, a_step) && bias.is_none_or(|v| carries_on(v, bias_step)) {
            if m == 1 {
                (a.row, bias) = (a_step, bias.map(|view| View { row: bias_step, ..view }));
            }
            m *= axis.len;
        } else {
            axes.push(Axis { len: axis.len, a: a_step, b: b_step, bias: bias_step, out: step as isize });
        }
        step *= axis.len;
    }
    axes.reverse();

    let out = View::rows(out, n, size);
    let addends = [bias, accumulate.then_some(out)];
    let task = Task { kernels, m, n, k: k.max(1), a, b, out, format: &kernels.stored, addends };
    // SAFETY: the operands were checked above, and the output is a contiguous block of the right length.
    unsafe { split::run(&task, &mut axes) }
}
