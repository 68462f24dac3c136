//! Any parameter or gradient as f32 or f64 numbers, and back.

use crate::dtype::DType;
use crate::error::Result;
use crate::kernel::{Array, Kind};
use crate::layout::Dims;
use crate::tensor::Raw;

/// The dtype and shape that [`widen`] gives.
pub fn form(array: &Array) -> (&'static Kind, Dims) {
    let mut shape = Dims::from_slice(array.shape());
    shape.extend(array.dtype().is_complex().then_some(2));
    let dtype =
        if matches!(array.dtype(), DType::Float64 | DType::Complex128) { DType::Float64 } else { DType::Float32 };
    (Kind::of(dtype), shape)
}

/// A half type as f32, and a complex number as a last axis of two parts.
pub fn widen(array: &Array) -> Result<Array> {
    let (kind, shape) = form(array);
    if array.dtype().is_complex() { same_bytes(array, kind, &shape) } else { cast(array, kind.dtype) }
}

/// Undoes [`widen`].
pub fn narrow(wide: &Array, kind: &'static Kind) -> Result<Array> {
    if kind.dtype.is_complex() {
        same_bytes(wide, kind, &wide.shape()[..wide.shape().len() - 1])
    } else {
        cast(wide, kind.dtype)
    }
}

fn cast(array: &Array, dtype: DType) -> Result<Array> {
    Ok(Raw::from(array.clone()).cast(dtype)?.array)
}

fn same_bytes(array: &Array, kind: &'static Kind, shape: &[usize]) -> Result<Array> {
    let array = array.contiguous()?;
    Array::from_bytes_with(kind, shape, |bytes| {
        bytes.copy_from_slice(array.bytes().expect("it is contiguous"));
        Ok(())
    })
}

/// Copies the array unless an op can reuse its buffer. An op on it then needs no memory, and can't fail.
pub fn make_reusable(array: &mut Array) -> Result<()> {
    if !(array.fills_buffer() && array.is_writable()) {
        *array = array.copied()?;
    }
    Ok(())
}
