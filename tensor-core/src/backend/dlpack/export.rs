//! Arrays as DLPack tensors.

use super::ffi::{DLDataType, DLDevice, DLTensor, IS_COPIED, READ_ONLY};
use super::{ManagedTensor, Stream};
use crate::backend::{Array, settle};
use crate::error::Result;
use std::ptr::{null_mut, with_exposed_provenance_mut};

/// What a consumer holds.
struct Export {
    array: Array,
    stream: Option<Stream>,
    /// The shape, and then the strides.
    _axes: Vec<i64>,
}

impl Drop for Export {
    fn drop(&mut self) {
        // The consumer's work may still be queued, and the memory is about to be reused. A device that has failed says
        // so at its next use.
        if let Some((gpu, stream)) = self.array.gpu().zip(self.stream) {
            // SAFETY: the contract of `Stream::from_raw`.
            _ = unsafe { gpu.streams().follow(Some(stream.0)) };
        }
    }
}

/// The array's own memory, to be read.
pub fn lend(array: Array, stream: Option<Stream>) -> Result<ManagedTensor> {
    export(array, READ_ONLY, stream)
}

/// Memory that the consumer may write: the array's own if nothing else holds it, and else a copy.
pub fn give(mut array: Array, stream: Option<Stream>) -> Result<ManagedTensor> {
    DLDevice::of(array.device())?;
    let flags = if array.is_writable() { 0 } else { IS_COPIED };
    array.make_writable()?;
    export(array, flags, stream)
}

fn export(array: Array, flags: u64, stream: Option<Stream>) -> Result<ManagedTensor> {
    let device = DLDevice::of(array.device())?;
    let first = match array.gpu() {
        None => array.as_mut_ptr(),
        Some(gpu) => {
            let address = gpu.shared_address(&array);
            // The consumer would never hear of an error in the data.
            settle(gpu.device)?;
            // SAFETY: the contract of `Stream::from_raw`.
            unsafe { gpu.streams().precede(stream.map(|stream| stream.0)) }?;
            with_exposed_provenance_mut(address)
        }
    };
    let (rank, layout) = (array.shape().len(), array.layout());
    // Only an axis of one element can have a stride beyond the range, and there it means nothing.
    let mut axes =
        Vec::from_iter(layout.shape().iter().chain(layout.strides()).map(|&n| i64::try_from(n).unwrap_or(1)));
    let shape = axes.as_mut_ptr();
    let view = DLTensor {
        data: if array.numel() == 0 { null_mut() } else { first.cast() },
        device,
        ndim: rank as i32,
        dtype: DLDataType::of(array.dtype()),
        shape,
        strides: shape.wrapping_add(rank),
        byte_offset: 0,
    };
    // SAFETY: the export keeps the array and the axes, and an array that is held twice is not written.
    Ok(unsafe { ManagedTensor::new(view, flags, Export { array, stream, _axes: axes }) })
}
