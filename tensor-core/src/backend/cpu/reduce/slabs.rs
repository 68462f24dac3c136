//! Hands out an array of any strides in contiguous pieces, so that a loop along an axis needs no copy of the whole.

use super::Split;
use crate::backend::Array;
use crate::error::Result;
use crate::layout::Layout;
use std::ops::Range;

/// About the most elements of a slab.
const SLAB: usize = 512 << 10;
/// Rows are cut at multiples of this.
pub const WIDTH: usize = 2048;

/// A part of a [`Split`]: whole planes, or whole rows of one plane, or some columns of those.
pub struct Slab {
    /// Its first plane, row and column.
    pub start: [usize; 3],
    pub split: Split,
    /// Contiguous.
    pub values: Array,
}

/// Covers an array that is not empty, from its last slab to its first. Planes are cut at multiples of `step` rows.
pub fn for_slabs(array: &Array, split: Split, step: usize, visit: &mut dyn FnMut(Slab) -> Result<()>) -> Result<()> {
    let Split { outer, len, inner } = split;
    if array.numel() <= SLAB {
        return visit(Slab { start: [0; 3], split, values: array.contiguous()? });
    }
    let (most_planes, most_rows) = ((SLAB / (len * inner)).max(1), (SLAB / inner / step).max(1) * step);
    let most_rows = if len * inner <= SLAB { len } else { most_rows.min(len) };
    let width = if most_rows * inner <= SLAB { inner } else { (SLAB / most_rows / WIDTH).max(1) * WIDTH };
    let pieces = (inner / width).max(1);
    for plane in (0..outer).step_by(most_planes).rev() {
        for row in (0..len).step_by(most_rows).rev() {
            for piece in 0..pieces {
                let (planes, rows, column) = (most_planes.min(outer - plane), most_rows.min(len - row), piece * width);
                let columns = if piece + 1 == pieces { inner - column } else { width };
                let (first, count) = ((plane * len + row) * inner + column, planes * rows * columns);
                // SAFETY: the runs fill it, or else it is dropped unread.
                let mut values = unsafe { Array::uninit(array.kind(), &[count]) }?;
                let run = if pieces == 1 { count } else { columns };
                for i in 0..count / run {
                    let start = first + i * inner;
                    copy_run(array, array.layout(), 0, start..start + run, &mut values, i * run)?;
                }
                let split = Split { outer: planes, len: rows, inner: columns };
                visit(Slab { start: [plane, row, column], split, values })?;
            }
        }
    }
    Ok(())
}

/// Copies a run of the elements of `part`, counted in row-major order, to position `at`. The axes before `axis` have
/// size 1.
fn copy_run(array: &Array, part: &Layout, axis: usize, run: Range<usize>, to: &mut Array, at: usize) -> Result<()> {
    if run.is_empty() {
        return Ok(());
    }
    let each: usize = part.shape()[axis + 1..].iter().product();
    let mut within = |index: usize, from: usize, end: usize| {
        let inner = from - index * each..end - index * each;
        copy_run(array, &part.slice(axis, index, 1, 1), axis + 1, inner, to, at + from - run.start)
    };
    let (first, last) = (run.start.div_ceil(each), run.end / each);
    if first > last {
        return within(last, run.start, run.end);
    }
    if run.start < first * each {
        within(first - 1, run.start, first * each)?;
    }
    if last * each < run.end {
        within(last, last * each, run.end)?;
    }
    let whole = array.view(part.slice(axis, first, last - first, 1));
    let region = to.layout().slice(0, at + first * each - run.start, whole.numel(), 1);
    to.write(&region.reshape(whole.shape())?.expect("a run takes any shape"), &whole)
}
