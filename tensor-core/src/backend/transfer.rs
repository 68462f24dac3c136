//! Moves arrays between devices, and in from files.

use super::cpu::threads;
use super::{Array, Device};
use crate::dtype::{DType, Kind};
use crate::error::{Error, Result};
use crate::layout::{Dims, Layout};
use rawzip::{RangeReader, ReaderAt};
use std::io::Read;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

impl Array {
    /// This array if it is on `device`, else a copy there.
    #[inline]
    pub fn to(&self, device: Device) -> Result<Array> {
        if self.device() == device { Ok(self.clone()) } else { self.moved(device) }
    }

    /// The elements in order, where the host can read them.
    pub fn host(&self) -> Result<Array> {
        self.to(Device::Cpu)?.contiguous()
    }

    /// Whether its elements can be read where they are, with no wait for a device.
    #[inline]
    pub fn is_readable(&self) -> bool {
        self.gpu().is_none()
    }

    /// A view in which each axis that only repeats its elements has one position.
    pub fn unbroadcast(&self) -> Result<Array> {
        let layout = self.layout();
        let once = |(&size, &stride): (&usize, &usize)| if stride == 0 { size.min(1) } else { size };
        let shape: Dims = layout.shape().iter().zip(layout.strides()).map(once).collect();
        Ok(self.view(Layout::strided(shape, layout.strides().into(), layout.offset())?))
    }

    /// What is broadcast travels once, and stays broadcast.
    fn moved(&self, device: Device) -> Result<Array> {
        let (target, mut array) = (device.open()?, self.unbroadcast()?.contiguous()?);
        let (kind, layout) = (array.kind(), Layout::contiguous(array.shape())?);
        if let Some(memory) = array.memory() {
            let (offset, len) = (array.layout().offset() * kind.size, array.numel() * kind.size);
            if let Some(peer) = target
                && let Some(copy) = memory.sent(offset, len, peer)?
            {
                return Array::in_memory(copy, kind, layout).broadcast_to(self.shape());
            }
            // SAFETY: the new array has the room, and is dropped unread unless all of it is written, with valid elements.
            array = unsafe {
                let host = Array::uninit(kind, array.shape())?;
                memory.download(offset, host.as_mut_ptr(), len, threads::num_threads())?;
                host
            };
        }
        if let Some(gpu) = target {
            let memory = gpu.upload(array.bytes().expect("it is contiguous"), threads::num_threads())?;
            array = Array::in_memory(memory, kind, layout);
        }
        array.broadcast_to(self.shape())
    }

    /// Whether two arrays are the same elements of the same memory.
    pub fn is_same_view(&self, other: &Array) -> bool {
        let (a, b) = (self.layout(), other.layout());
        self.buffer_id() == other.buffer_id()
            && (a.offset(), a.shape(), a.strides()) == (b.offset(), b.shape(), b.strides())
    }

    /// Whether two arrays have the same shape and bits. It reads them only if they lie apart.
    pub fn has_same_bits(&self, other: &Array) -> Result<bool> {
        Ok(self.is_same_view(other) || self.shape() == other.shape() && self.host()?.bytes() == other.host()?.bytes())
    }

    /// Reads the elements from a range of a file, on several threads. `mend` may reorder the bytes of each.
    pub fn from_file<E: From<Error> + From<std::io::Error> + Send>(
        kind: &'static Kind,
        shape: &[usize],
        (file, range): (&(dyn ReaderAt + Sync), Range<u64>),
        mend: &(dyn Fn(&mut [u8]) + Sync),
    ) -> Result<Array, E> {
        /// A multiple of every element's size.
        const CHUNK: usize = 256 << 10;
        // SAFETY: the array is new and contiguous, and is given out only once it is filled. Any bytes are valid elements,
        // once bools are set right. The reader hands them to the system, which only writes, so they need no zeroing.
        let (array, all) = unsafe {
            let array = Array::uninit(kind, shape)?;
            let all = std::slice::from_raw_parts_mut(array.as_mut_ptr(), array.numel() * kind.size);
            (array, all)
        };
        let failure = Mutex::new(None);
        threads::for_parts(all, CHUNK, CHUNK, &|first, part| {
            for (chunk, index) in part.chunks_mut(CHUNK).zip(first..) {
                if let Err(error) =
                    RangeReader::new(file, range.start + (index * CHUNK) as u64..range.end).read_exact(chunk)
                {
                    *failure.lock().unwrap_or_else(PoisonError::into_inner) = Some(error);
                    return;
                }
                mend(chunk);
                if kind.dtype == DType::Bool {
                    chunk.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
                }
            }
        });
        failure.into_inner().unwrap_or_else(PoisonError::into_inner).map_or(Ok(array), |error| Err(error.into()))
    }
}
