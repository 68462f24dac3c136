//! Ops along axes: reductions, softmax, scans and sorting.

mod close;
mod compose;
mod fold;
mod methods;
mod scan;
mod softmax;
mod sort;
mod statistics;

pub use close::{Expected, Tolerance};

use crate::dtype::DType;
use crate::error::{Result, bail};
use crate::layout::{Axes, Dims, axis_index};
use crate::tensor::Raw;

/// An op along axes, as a trace keeps it. Each has one input and one result.
#[derive(Clone, Debug, PartialEq)]
pub enum Reduction {
    /// The axes are sorted. With none, each element is reduced alone.
    Reduce {
        reducer: Reducer,
        axes: Vec<usize>,
        keep: bool,
    },
    Softmax {
        axis: usize,
        log: bool,
    },
    /// The input has the result's dtype, as for `Cumprod`.
    Cumsum {
        axis: usize,
        reverse: bool,
    },
    Cumprod {
        axis: usize,
        reverse: bool,
    },
    /// The i64 positions of the first `count` elements, or of all, in a stable sort where NaN is greatest.
    Argsort {
        axis: usize,
        descending: bool,
        count: Option<usize>,
    },
}

/// What a reduction computes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reducer {
    /// Integers and bool give i64, and u64 itself, as for `Prod`.
    Sum,
    Prod,
    Mean,
    Max,
    Min,
    /// The first position of the extreme, or of a NaN, counted through all the reduced axes in row-major order.
    ArgMax,
    ArgMin,
    /// The input is bool, as for `Any`.
    All,
    Any,
    LogSumExp,
}

impl Reducer {
    /// The method's name.
    pub(crate) fn name(self) -> &'static str {
        ["sum", "prod", "mean", "max", "min", "argmax", "argmin", "all", "any", "logsumexp"][self as usize]
    }

    fn takes(self, dtype: DType) -> bool {
        match self {
            Reducer::Sum | Reducer::Prod => true,
            Reducer::Mean | Reducer::LogSumExp => dtype.is_differentiable(),
            Reducer::Max | Reducer::Min | Reducer::ArgMax | Reducer::ArgMin => !dtype.is_complex(),
            Reducer::All | Reducer::Any => dtype == DType::Bool,
        }
    }
}

impl Reduction {
    /// Runs the op on any tensor: a wrong axis or dtype is an error.
    #[track_caller]
    pub(crate) fn apply(&self, x: &Raw) -> Result<Raw> {
        let dtype = x.dtype();
        match *self {
            Reduction::Reduce { reducer, ref axes, keep } if reducer.takes(dtype) => {
                fold::reduce(reducer, x, &Along { keep, ..Along::new(reducer.name(), &axes, x)? })
            }
            Reduction::Softmax { axis, log } if dtype.is_float() => softmax::softmax(x, axis as i128, log),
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
