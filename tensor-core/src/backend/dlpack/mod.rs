//! Memory that is shared with other libraries.
//!
//! Memory that we have lent is not written, since the export holds an array of its own. Nor is memory that we have
//! borrowed: see [`Buffer::borrowed`](super::buffer::Buffer::borrowed).

mod export;
pub mod ffi;
mod import;
mod managed;

pub use export::{give, lend};
pub use import::import;
pub use managed::ManagedTensor;

use super::Device;
use crate::error::Result;
use std::ffi::c_void;

/// The CUDA stream on which the other library works with a tensor. On the CPU it is ignored.
///
/// Our own stream and that one wait for each other, on the device, when the tensor changes hands and when it is
/// released. Where no stream is given, the host waits for ours instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream(usize);

impl Stream {
    /// CUDA's legacy default stream, which Python's `__dlpack__` means by `None`.
    pub const DEFAULT: Stream = Stream(1);

    /// A `cudaStream_t`, such as PyTorch's `cuda_stream`.
    ///
    /// # Safety
    /// It is a stream of the primary context of each tensor's device, and lives until those tensors are released.
    pub unsafe fn from_raw(stream: *mut c_void) -> Stream {
        // 0 and 2 may mean this thread's default stream, but a tensor can be released on any thread. The legacy stream
        // keeps order with all of those.
        if stream.addr() <= 2 { Stream::DEFAULT } else { Stream(stream.expose_provenance()) }
    }

    /// Our own stream on a CUDA device, for a producer that orders its work before a consumer's stream, as
    /// `__dlpack__(stream=..)` does. `None` for the CPU.
    pub fn of(device: Device) -> Result<Option<Stream>> {
        ffi::DLDevice::of(device)?;
        Ok(device.open()?.map(|gpu| Stream(gpu.streams().stream())))
    }

    /// The `cudaStream_t`.
    pub fn as_raw(self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.0)
    }
}
