//! DLPack tensors as arrays.

use super::ffi::DLTensor;
use super::{ManagedTensor, Stream};
use crate::backend::buffer::Buffer;
use crate::backend::gpu::{Gpu, Memory};
use crate::backend::{Array, flip};
use crate::dtype::{DType, Kind};
use crate::error::{Result, bail};
use crate::layout::{Dims, Layout};
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

/// The most that a kernel or a vendor's library asks for. They judge an array's alignment by its offset, so that is
/// counted from a multiple of this.
const BLOCK_ALIGNMENT: usize = 16;

/// A producer's tensor on a GPU, which goes back to it in order with our work.
struct Loan {
    tensor: ManuallyDrop<ManagedTensor>,
    gpu: &'static Gpu,
    stream: Option<Stream>,
}

impl Drop for Loan {
    fn drop(&mut self) {
        // SAFETY: the contract of `Stream::from_raw`, and the field is not used again.
        unsafe {
            // If that fails, our work may still read the memory, which is then better lost than reused.
            if self.gpu.streams().precede(self.stream.map(|stream| stream.0)).is_ok() {
                ManuallyDrop::drop(&mut self.tensor);
            }
        }
    }
}

/// The elements from the lowest address up.
struct Span {
    layout: Layout,
    /// The axes that the producer walks backwards, and the elements by which its first lies after the lowest.
    reversed: Vec<usize>,
    lead: usize,
}

impl Span {
    /// The lanes of a vector become a last axis.
    ///
    /// # Safety
    /// The view's shape and strides are null, or have a number for each axis.
    unsafe fn of(view: &DLTensor, kind: &Kind) -> Result<Span> {
        let Ok(rank) = usize::try_from(view.ndim) else { bail!(Shape, "the tensor has {} axes", view.ndim) };
        // SAFETY: the caller's.
        let read = |numbers: *mut i64| {
            NonNull::new(numbers).map(|at| unsafe { NonNull::slice_from_raw_parts(at, rank).as_ref() })
        };
        let Some(sizes) = read(view.shape).or((rank == 0).then_some(&[])) else {
            bail!(Shape, "the tensor has {rank} axes, but no shape");
        };
        let Ok(mut shape) = sizes.iter().map(|&size| usize::try_from(size)).collect::<Result<Dims, _>>() else {
            bail!(Shape, "{sizes:?} is not a shape");
        };
        let lanes = usize::from(view.dtype.lanes);
        match lanes {
            0 => bail!(DType, "the tensor's dtype has no lanes"),
            1 => {}
            _ => shape.push(lanes),
        }
        let mut span = Span { layout: Layout::contiguous(&shape)?, reversed: Vec::new(), lead: 0 };
        if let Some(given) = read(view.strides).filter(|_| span.layout.numel() > 0) {
            let mut strides = Dims::from_slice(span.layout.strides());
            // The stride of an axis with one element may be anything.
            for (axis, &stride) in given.iter().enumerate().filter(|&(axis, _)| shape[axis] > 1) {
                strides[axis] = usize::try_from(stride.unsigned_abs()).unwrap_or(usize::MAX).saturating_mul(lanes);
                if stride < 0 {
                    span.reversed.push(axis);
                    span.lead = span.lead.saturating_add(strides[axis].saturating_mul(shape[axis] - 1));
                }
            }
            span.layout = Layout::strided(shape, strides, 0)?;
        }
        if isize::try_from(span.layout.end().saturating_mul(kind.size)).is_err() {
            bail!(Shape, "with shape {sizes:?}, the tensor reaches further than memory does");
        }
        Ok(span)
    }
}

/// The producer's own memory, unless our layouts or dtypes can't describe what is there.
pub fn import(tensor: ManagedTensor, stream: Option<Stream>) -> Result<Array> {
    let view = tensor.header()?.dl_tensor;
    let (device, kind) = (view.device.device()?, Kind::of(view.dtype.dtype()?));
    // SAFETY: the contract of `ManagedTensor::from_raw`.
    let Span { layout, reversed, lead } = unsafe { Span::of(&view, kind) }?;
    if layout.numel() == 0 {
        return Array::zeros_on(device, kind, layout.shape());
    }
    let first = usize::try_from(view.byte_offset).ok().and_then(|offset| view.data.addr().checked_add(offset));
    let lowest = first.filter(|_| !view.data.is_null()).and_then(|first| first.checked_sub(lead * kind.size));
    let Some(start) = lowest.and_then(|lowest| NonNull::new(view.data.cast::<u8>().with_addr(lowest))) else {
        bail!(Value, "the tensor has {} elements, but no valid address", layout.numel());
    };
    // SAFETY: the contract of `ManagedTensor::from_raw`, and the layout covers the same elements from `start`.
    let array = unsafe {
        match device.open()? {
            None => on_host(tensor, start, kind, layout),
            Some(gpu) => on_gpu(Loan { tensor: ManuallyDrop::new(tensor), gpu, stream }, start, kind, layout),
        }
    }?;
    if reversed.is_empty() { Ok(array) } else { flip(&array, &reversed) }
}

/// # Safety
/// The tensor keeps the layout's memory alive, from `start` on.
unsafe fn on_host(tensor: ManagedTensor, start: NonNull<u8>, kind: &'static Kind, layout: Layout) -> Result<Array> {
    // SAFETY: the caller's.
    let bytes = unsafe { NonNull::slice_from_raw_parts(start, layout.end() * kind.size).as_ref() };
    let is_valid = kind.dtype != DType::Bool || bytes.iter().fold(0, |bits, byte| bits | byte) <= 1;
    if is_valid && start.addr().get().is_multiple_of(kind.align) {
        // SAFETY: the caller's.
        return Ok(Array::new(
            unsafe { Buffer::on_host(start, bytes.len()) }.borrowed(Box::new(tensor)),
            layout.into(),
            kind,
        ));
    }
    let copy = Array::from_bytes_with(kind, &[layout.end()], |copy| {
        copy.copy_from_slice(bytes);
        Ok(())
    })?;
    Ok(copy.view(layout))
}

/// # Safety
/// The loan keeps the layout's memory alive, from `start` on.
unsafe fn on_gpu(loan: Loan, start: NonNull<u8>, kind: &'static Kind, layout: Layout) -> Result<Array> {
    let (gpu, start) = (loan.gpu, start.expose_provenance().get());
    let skipped = start % BLOCK_ALIGNMENT;
    if !skipped.is_multiple_of(kind.size) {
        bail!(Value, "the tensor's address on {} is no multiple of {} bytes; copy it first", gpu.device, kind.size);
    }
    let layout = Layout::strided(layout.shape().into(), layout.strides().into(), skipped / kind.size)?;
    let len = layout.end() * kind.size;
    // SAFETY: the contract of `Stream::from_raw`, and the caller's. No kernel reads before an array's first element.
    let memory = unsafe {
        gpu.streams().follow(loan.stream.map(|stream| stream.0))?;
        Memory::borrowed(gpu, start - skipped, len)
    };
    Ok(Array::new(Buffer::remote(memory, len).borrowed(Box::new(loan)), layout.into(), kind))
}
