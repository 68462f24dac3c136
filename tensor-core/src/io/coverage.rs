//! The part of a storage that a view covers, so that a read of a column does not keep the whole matrix.

use crate::Result;
use crate::layout::{Dims, Layout};
use crate::sort::order_by;

/// Runs of elements that don't overlap, in ascending order.
pub(super) struct Coverage {
    start: usize,
    /// The stride and the size of each axis, the innermost first. That one has stride 1, and is a run.
    axes: Vec<(usize, usize)>,
}

impl Coverage {
    pub(super) fn first(len: usize) -> Coverage {
        Coverage { start: 0, axes: vec![(1, len)] }
    }

    /// What `layout` covers, and its layout in those runs once they follow each other. Windows still overlap there, and
    /// what was broadcast still is.
    pub(super) fn of(layout: &Layout) -> Result<(Coverage, Layout)> {
        if layout.numel() == 0 {
            return Ok((Coverage::first(0), layout.clone()));
        }
        let (shape, strides) = (layout.shape(), layout.strides());
        let (mut axes, mut packed, mut reach) = (vec![(1, 1)], Dims::from_elem(0, shape.len()), 0);
        for axis in order_by(strides, |&stride| stride as u64).filter(|&axis| shape[axis] > 1) {
            let (size, stride, inner) = (shape[axis], strides[axis], axes.len() - 1);
            let (last, before) = (axes[inner], axes[..inner].iter().map(|&(_, size)| size).product::<usize>());
            if stride.is_multiple_of(last.0) && stride / last.0 <= last.1 {
                (packed[axis], axes[inner].1) = (stride / last.0 * before, last.1 + stride / last.0 * (size - 1));
            } else if stride > reach {
                packed[axis] = before * last.1;
                axes.push((stride, size));
            } else {
                // Axes that interleave have no such runs.
                let whole = Coverage { start: layout.offset(), axes: vec![(1, layout.end() - layout.offset())] };
                return Ok((whole, Layout::strided(shape.into(), strides.into(), 0)?));
            }
            reach += stride * (size - 1);
        }
        Ok((Coverage { start: layout.offset(), axes }, Layout::strided(shape.into(), packed, 0)?))
    }

    /// The number of elements.
    pub(super) fn len(&self) -> usize {
        self.axes.iter().map(|&(_, size)| size).product()
    }

    pub(super) fn run_len(&self) -> usize {
        self.axes[0].1
    }

    /// The first element of each run.
    pub(super) fn starts(&self) -> impl DoubleEndedIterator<Item = usize> + ExactSizeIterator {
        let outer = &self.axes[1..];
        let step =
            |(at, rest): (usize, usize), &(stride, size): &(usize, usize)| (at + rest % size * stride, rest / size);
        (0..outer.iter().map(|&(_, size)| size).product()).map(move |run| outer.iter().fold((self.start, run), step).0)
    }
}
