//! Keeps our stream in order with those of other libraries.

use super::Cuda;
use super::api::{Opaque, Stream};
use crate::backend::gpu::driver::Driver;
use crate::backend::gpu::foreign::Streams;
use crate::error::Result;

impl Cuda {
    /// Runs `work`, and leaves the thread on the device that it was on. A tensor may be released in the middle of
    /// another library's work, which would then go on on our card.
    fn as_guest(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let api = self.stream.api;
        // SAFETY: it writes the one pointer.
        let context = api.made(|context| unsafe { api.cuCtxGetCurrent(context) })?;
        // SAFETY: the context was current a moment ago, or is none.
        work().and(api.checked(unsafe { api.cuCtxSetCurrent(context) }))
    }
}

impl Streams for Cuda {
    fn stream(&self) -> Opaque {
        self.stream.id
    }

    /// What waits for a compiler is in no stream yet, so it is flushed first.
    unsafe fn precede(&self, other: Option<Opaque>) -> Result<()> {
        self.as_guest(|| match other {
            None => self.synchronize(),
            Some(id) => self.flush().and_then(|()| order(&self.stream, &Stream { id, ..self.stream })),
        })
    }

    /// Whoever has put the wait into our stream, the next launch may not overlap with it.
    unsafe fn follow(&self, other: Option<Opaque>) -> Result<()> {
        let own = self.interrupted();
        other.map_or(Ok(()), |id| self.as_guest(|| order(&Stream { id, ..*own }, own)))
    }
}

/// Holds later work of one stream back until the other has done what it has now.
fn order(first: &Stream, then: &Stream) -> Result<()> {
    if first.id == then.id { Ok(()) } else { then.wait_for(&first.mark()?) }
}
