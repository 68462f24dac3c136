//! What a header says about one tensor.

use crate::DType;
use crate::io::fault::{Outcome, Quoted, refuse};
use crate::io::limits::MAX_RANK;

/// The name, dtype and shape of a tensor in a file, without its data.
///
/// A [`Reader`](super::Reader) lists these, and a [`Writer`](super::Writer) is created from them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub(super) name: String,
    pub(super) stored: Stored,
    pub(super) shape: Vec<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Stored {
    Known(DType),
    /// A safetensors dtype that we lack, such as `F8_E8M0`. Its bytes can still be copied.
    Opaque {
        dtype: Box<str>,
        bytes: u64,
    },
    /// Something in a NumPy file that is no tensor, and why.
    Unreadable {
        dtype: Box<str>,
        reason: &'static str,
    },
}

impl Entry {
    /// Describes a tensor that is going to be written.
    pub fn new(name: impl Into<String>, dtype: DType, shape: &[usize]) -> Self {
        Self { name: name.into(), stored: Stored::Known(dtype), shape: shape.to_vec() }
    }

    /// The name as it is in the file. It may hold control characters: print it with `{:?}` or `escape_debug`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The dtype, or `None` if this library lacks it, in which case the tensor can't be read.
    pub fn dtype(&self) -> Option<DType> {
        match self.stored {
            Stored::Known(dtype) => Some(dtype),
            _ => None,
        }
    }

    /// The dtype for printing: `bfloat16`, or for one that this library lacks the file's spelling, escaped.
    pub fn dtype_name(&self) -> String {
        match &self.stored {
            Stored::Known(dtype) => dtype.to_string(),
            Stored::Opaque { dtype, .. } | Stored::Unreadable { dtype, .. } => dtype.escape_debug().to_string(),
        }
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The dtype, or why the tensor can't be read.
    pub(super) fn readable_dtype(&self) -> Outcome<DType> {
        match &self.stored {
            Stored::Known(dtype) => Ok(*dtype),
            Stored::Opaque { dtype, .. } => refuse!(DType: "its dtype {} is unknown to this library", Quoted(dtype)),
            Stored::Unreadable { dtype, reason } => refuse!(DType: "its dtype is {}: {reason}", Quoted(dtype)),
        }
    }

    /// The size of the data, after checking that a tensor can have this shape.
    pub(super) fn byte_len(&self) -> Outcome<u64> {
        if self.shape.len() > MAX_RANK {
            refuse!("it has {} axes, and the limit is {MAX_RANK}", self.shape.len());
        }
        if let Stored::Opaque { bytes, .. } = self.stored {
            return Ok(bytes);
        }
        // As in NumPy, a zero does not excuse the other sizes: strides are computed from them.
        let element = self.readable_dtype()?.size();
        match self.shape.iter().try_fold(element, |bytes, &size| bytes.checked_mul(size.max(1))) {
            Some(bytes) if isize::try_from(bytes).is_ok() => Ok(if self.shape.contains(&0) { 0 } else { bytes as u64 }),
            _ => refuse!("its shape {:?} is too large: the size in bytes overflows", self.shape),
        }
    }
}
