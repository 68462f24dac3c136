//! What it takes to share a card's memory with another library. Only CUDA does.

use super::Gpu;
use crate::backend::Array;
use crate::error::Result;

/// A driver whose queue is a stream that other libraries can name.
pub trait Streams {
    /// Our own stream.
    fn stream(&self) -> usize;

    /// Holds later work of the other stream back until ours has done what it has now. With none, the host waits.
    ///
    /// # Safety
    /// The stream is live, and of this device.
    unsafe fn precede(&self, other: Option<usize>) -> Result<()>;

    /// The reverse. With no stream, the other library has put a wait into ours by itself.
    ///
    /// # Safety
    /// As for `precede`.
    unsafe fn follow(&self, other: Option<usize>) -> Result<()>;
}

impl Gpu {
    pub fn streams(&self) -> &dyn Streams {
        self.driver.streams().expect("only CUDA's memory is shared")
    }

    /// The address of an array's first element, once all ops that write it are queued.
    pub fn shared_address(&self, array: &Array) -> usize {
        self.address(array)
    }
}
