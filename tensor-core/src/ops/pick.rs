//! Reading elements by their positions, at a cost that follows the result whatever the source's layout.
//!
//! The back ends gather from three axes. A view that has no such form is copied if it is about as small as the result.
//! Else its memory is taken as one long axis, and the positions become offsets in that.

use crate::backend::{self, Array, Index};
use crate::error::Result;
use crate::layout::{self, Dims};
use crate::tensor::{Raw, Tensor};
use std::ops::Range;

/// Offsets take more room than most elements, so a source of up to this many times the result is copied.
const COPIED: usize = 4;

/// Whether `from` is better read by offsets than as the three axes around `axes`.
pub(super) fn needs_offsets(from: &Array, axes: Range<usize>, result: &[usize]) -> Result<bool> {
    if from.layout().is_contiguous() || from.numel() / COPIED <= layout::count(result)? {
        return Ok(false);
    }
    let shape = from.shape();
    let three = [&shape[..axes.start], &shape[axes.clone()], &shape[axes.end..]].map(|run| run.iter().product());
    Ok(from.layout().reshape(&three)?.is_none())
}

/// The row-major positions among `axes` that `at` lists, with the axes of `at` in their place. They are i64, contiguous
/// and in range. Without positions, it gives zeros for an index of the shape `index`.
pub(super) fn take(from: &Array, axes: Range<usize>, index: &[usize], at: Option<&Array>) -> Result<Array> {
    let (sizes, strides) = (from.shape(), from.layout().strides());
    let around = |of: &[usize], middle: &[usize]| {
        [&of[..axes.start], middle, &of[axes.end..]].into_iter().flatten().copied().collect::<Dims>()
    };
    let shape = around(sizes, index);
    let Some(at) = at.filter(|_| !shape.contains(&0)) else {
        return Array::zeros_on(from.device(), from.kind(), &shape);
    };
    if !needs_offsets(from, axes.clone(), &shape)? {
        return backend::gather(&from.around(axes)?, Index::Rows(at), at.numel(), &shape);
    }
    let (mut rest, mut offsets) = (numbers(at.reshape(&around(&vec![1; sizes.len()], index))?), Tensor::number(0));
    for axis in axes.clone().rev() {
        if axis == axes.start {
            offsets = &rest * strides[axis] + offsets;
        } else {
            (offsets, rest) = (rest.remainder(sizes[axis]) * strides[axis] + offsets, rest.floor_divide(sizes[axis]));
        }
    }
    let offsets = offsets.raw.array.reshape(&around(&vec![1; sizes.len()], index))?;
    by_offsets(from, &offsets, &shape, &around(strides, &vec![0; index.len()]))
}

/// The elements at the positions `at` along `axis`. They are in range, have the axes of `shape`, and broadcast to it.
pub(super) fn gather_by_offsets(from: &Array, axis: usize, at: &Array, shape: &[usize]) -> Result<Array> {
    let mut strides = Dims::from_slice(from.layout().strides());
    let offsets = numbers(at.clone()) * std::mem::take(&mut strides[axis]);
    by_offsets(from, &offsets.raw.array, shape, &strides)
}

/// A view of `shape` and `strides` from the start of `from`, with each element moved on by its one of `offsets`.
fn by_offsets(from: &Array, offsets: &Array, shape: &[usize], strides: &[usize]) -> Result<Array> {
    // The last axes that only step evenly make a row, which needs one offset.
    let (mut leading, mut row, mut step) = (shape.len(), 1, 0);
    while let Some(axis) = leading.checked_sub(1).filter(|&axis| offsets.shape()[axis] == 1) {
        match (shape[axis], strides[axis]) {
            (1, _) => {}
            (size, stride) if row == 1 => (row, step) = (size, stride),
            (size, stride) if stride == step * row => row *= size,
            _ => break,
        }
        leading = axis;
    }
    let (device, mut offsets) = (from.device(), numbers(offsets.to(from.device())?));
    for axis in (0..leading).filter(|&axis| shape[axis] > 1 && strides[axis] > 0) {
        let steps = backend::iota(device, shape[axis], 0, strides[axis] as i64)?;
        offsets = numbers(steps).with_trailing_axes(shape.len() - 1 - axis) + offsets;
    }
    let rows: Dims = (0..shape.len()).map(|axis| if axis < leading { shape[axis] } else { 1 }).collect();
    let offsets = offsets.raw.array.broadcast_to(&rows)?.contiguous()?;
    backend::gather(&from.view(from.layout().rows_of_memory(row, step)?), Index::Rows(&offsets), offsets.numel(), shape)
}

fn numbers(array: Array) -> Tensor<i64> {
    Raw::from(array).typed()
}
