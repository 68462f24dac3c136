//! Any parameter or gradient as f32 or f64 numbers, and back.

use crate::backend::Array;
use crate::dtype::Kind;
use crate::error::Result;
use crate::layout::Dims;

/// The dtype and shape that [`widen`] gives.
pub fn form(array: &Array) -> (&'static Kind, Dims) {
    let mut shape = Dims::from_slice(array.shape());
    shape.extend(array.dtype().is_complex().then_some(2));
    (Kind::of(array.dtype().part().compute()), shape)
}

/// A half type as f32, and a complex number as a last axis of two parts.
pub fn widen(array: &Array) -> Result<Array> {
    let (kind, shape) = form(array);
    if array.dtype().is_complex() { array.view_parts_as(kind, &shape) } else { array.cast(kind.dtype) }
}

/// Undoes [`widen`].
pub fn narrow(wide: &Array, kind: &'static Kind) -> Result<Array> {
    if kind.dtype.is_complex() {
        wide.view_parts_as(kind, &wide.shape()[..wide.shape().len() - 1])
    } else {
        wide.cast(kind.dtype)
    }
}

/// Copies the array unless an op can reuse its buffer. An op on it then needs no memory.
pub fn make_reusable(array: &mut Array) -> Result<()> {
    if !(array.fills_buffer() && array.is_writable()) {
        *array = array.copied()?;
    }
    Ok(())
}
