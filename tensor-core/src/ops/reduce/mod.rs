//! Ops along axes: reductions, softmax, scans and sorting.

mod close;
pub(super) mod compose;
mod fold;
mod methods;
pub(super) mod range;
mod ranks;
mod running;
pub mod samples;
pub(super) mod scan;
pub mod softmax;
mod sort;
mod spread;
mod statistics;
pub(super) mod variance;

pub use close::{Expected, Tolerance};
pub use running::doublings;

use crate::error::{Result, bail};
use crate::ir::Reduction;
use crate::layout::{Axes, Dims, axis_index};
use crate::tensor::Raw;

impl Reduction {
    /// Runs the op on any tensor: a wrong axis or dtype is an error.
    #[track_caller]
    pub(crate) fn apply(&self, x: &Raw) -> Result<Raw> {
        let dtype = x.dtype();
        match *self {
            Reduction::Reduce { reducer, ref axes, keep } if reducer.takes(dtype) => {
                fold::reduce(reducer, x, &Along { keep, ..Along::new(reducer.name(), &axes, x)? })
            }
            Reduction::Softmax { axis, log } if dtype.is_float() && !dtype.is_float8() => {
                softmax::softmax_along(x, axis as i128, log)
            }
            Reduction::Cumsum { axis, reverse } => scan::cumsum(x, axis as i128, reverse),
            Reduction::Cumprod { axis, reverse } => scan::cumprod(x, axis as i128, reverse),
            Reduction::Argsort { axis, descending, count } if !dtype.is_complex() => {
                sort::argsort("sort", x, axis as i128, descending, count)
            }
            _ => bail!(DType, "{self:?} can't take dtype {dtype}"),
        }
    }
}

/// The checked axes of a reduction.
#[derive(Clone)]
struct Along {
    /// Sorted, and each there once.
    axes: Dims,
    keep: bool,
}

impl Along {
    #[inline]
    fn new<A: Axes>(op: &str, axes: &A, x: &Raw) -> Result<Along> {
        Along::checked(op, axes.written_axes().as_deref(), A::KEEP, x.shape())
    }

    fn checked(op: &str, written: Option<&[i128]>, keep: bool, shape: &[usize]) -> Result<Along> {
        let Some(written) = written else { return Ok(Along { axes: (0..shape.len()).collect(), keep }) };
        let mut axes = Dims::new();
        for &axis in written {
            let axis = axis_index(op, axis, shape)?;
            match axes.binary_search(&axis) {
                Ok(_) => bail!(Shape, "{op}: axes {written:?} name axis {axis} of shape {shape:?} twice"),
                Err(place) => axes.insert(place, axis),
            }
        }
        Ok(Along { axes, keep })
    }

    /// One axis, which is kept.
    fn one(axis: usize) -> Along {
        Along { axes: Dims::from_slice(&[axis]), keep: true }
    }

    fn kept(&self) -> Along {
        Along { axes: self.axes.clone(), keep: true }
    }

    /// The result's shape.
    fn reduced(&self, shape: &[usize]) -> Dims {
        let size = |(axis, &size)| if self.axes.contains(&axis) { self.keep.then_some(1) } else { Some(size) };
        shape.iter().enumerate().filter_map(size).collect()
    }

    /// How many elements go into each result.
    fn count(&self, shape: &[usize]) -> usize {
        self.axes.iter().map(|&axis| shape[axis]).product()
    }
}
