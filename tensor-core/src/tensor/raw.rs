//! A tensor without its type, so that what does not depend on the dtype is compiled once.

use super::steps::Use;
use super::trace::Traced;
use super::{Edge, trace};
use crate::backend::{Array, Device};
use crate::dtype::{DType, Kind, Scalar};
use crate::error::Result;

/// Elements, and the graphs that they belong to.
#[derive(Clone)]
pub struct Raw {
    pub(crate) array: Array,
    /// Where its gradient goes, if it is tracked.
    pub(crate) origin: Option<Edge>,
    /// Which value of a trace it is, if it depends on the trace's inputs.
    pub(crate) trace: Option<Traced>,
}

impl From<Array> for Raw {
    #[inline]
    fn from(array: Array) -> Raw {
        Raw { array, origin: None, trace: None }
    }
}

impl Raw {
    /// A plain number that must fit the dtype, as a tensor with no axes. It goes with any device.
    pub(crate) fn number(kind: &'static Kind, value: Scalar) -> Result<Raw> {
        let (bits, cast) = (kind.encode)(value);
        value.check(kind.dtype, cast)?;
        Ok(Array::full(kind, &[], bits)?.into())
    }

    pub(crate) fn zero(kind: &'static Kind) -> Result<Raw> {
        Raw::number(kind, Scalar::Integer(0))
    }

    /// A trace does not learn of this read. So a size from here may be checked, given to a kernel or
    /// kept for a backward pass, but never passed on to another op: that would bake in a free size.
    #[inline]
    pub(crate) fn shape(&self) -> &[usize] {
        self.array.shape()
    }

    #[inline]
    pub(crate) fn rank(&self) -> usize {
        self.shape().len()
    }

    #[inline]
    pub(crate) fn kind(&self) -> &'static Kind {
        self.array.kind()
    }

    #[inline]
    pub(crate) fn dtype(&self) -> DType {
        self.array.dtype()
    }

    #[inline]
    pub(crate) fn device(&self) -> Device {
        self.array.device()
    }

    /// The shape, for the user. This fails a trace if an axis is free.
    #[inline]
    #[track_caller]
    pub(crate) fn read_shape(&self, op: &'static str) -> &[usize] {
        trace::read_size(op, self, None);
        self.shape()
    }

    /// The elements, for the user. This fails a trace that they belong to.
    #[inline]
    #[track_caller]
    pub(crate) fn read(&self, op: &'static str) -> &Array {
        trace::read_values(op, self);
        self.note_read();
        &self.array
    }

    /// An op takes the values, whether or not it is recorded.
    #[inline]
    pub(crate) fn note_computed(&self) {
        if let Some(edge) = &self.origin {
            edge.note(Use::Computed);
        }
    }

    /// The user has taken the values out of the graph, so a step that wrote them was not in vain.
    #[inline]
    pub(crate) fn note_read(&self) {
        if let Some(edge) = &self.origin {
            edge.note(Use::Read);
        }
    }

    /// Whether an op may look at the values to take a shortcut. A GPU would have to be waited for, and the program of a
    /// trace meets other values.
    #[inline]
    pub(crate) fn is_known(&self) -> bool {
        self.trace.is_none() && self.array.is_readable()
    }

    /// The same values, untracked.
    pub(crate) fn detached(&self) -> Raw {
        Raw { array: self.array.clone(), origin: None, trace: self.trace.clone() }
    }
}
