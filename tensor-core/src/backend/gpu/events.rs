//! Times work on a CUDA stream by the device's own clock.

use super::loader::{self, functions};
use crate::backend::profile::Timer;
use crate::error::{Result, bail};
use std::ffi::{c_int, c_uint};
use std::sync::LazyLock;
use std::time::Duration;

functions! {
    struct Events {
        fn cuCtxSetCurrent(context: usize) -> c_int;
        fn cuEventCreate(event: *mut usize, flags: c_uint) -> c_int;
        fn cuEventRecord(event: usize, stream: usize) -> c_int;
        fn cuEventSynchronize(event: usize) -> c_int;
        fn cuEventElapsedTime(milliseconds: *mut f32, start: usize, end: usize) -> c_int;
        fn cuEventDestroy_v2(event: usize) -> c_int;
    }
}

/// A point in a stream.
struct Event {
    events: &'static Events,
    handle: usize,
}

fn checked(code: c_int) -> Result<()> {
    if code == 0 { Ok(()) } else { bail!(Device, "CUDA reports error {code} for an event") }
}

impl Event {
    /// # Safety
    /// The context is current.
    unsafe fn new(events: &'static Events) -> Result<Event> {
        let mut handle = 0;
        // SAFETY: it writes the handle.
        checked(unsafe { events.cuEventCreate(&mut handle, 0) }).map(|()| Event { events, handle })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is live, and is not named again.
        unsafe { self.events.cuEventDestroy_v2(self.handle) };
    }
}

/// As `Driver::timed`.
///
/// # Safety
/// The stream belongs to the context, and both live for good.
pub unsafe fn timed(context: usize, stream: usize, work: &mut dyn FnMut() -> Result<()>) -> Result<Timer> {
    static EVENTS: LazyLock<Result<Events, String>> =
        LazyLock::new(|| loader::find_driver(Events::bind).map_err(|error| error.to_string()));
    let events = match &*EVENTS {
        Ok(events) => events,
        Err(error) => bail!(Device, "{error}"),
    };
    // SAFETY: the caller's, and the events are live until the timer is dropped.
    unsafe {
        checked(events.cuCtxSetCurrent(context))?;
        let (start, end) = (Event::new(events)?, Event::new(events)?);
        checked(events.cuEventRecord(start.handle, stream))?;
        work()?;
        checked(events.cuEventRecord(end.handle, stream))?;
        Ok(Box::new(move || {
            let (start, end, mut milliseconds) = (start, end, 0.0);
            checked(events.cuCtxSetCurrent(context))?;
            checked(events.cuEventSynchronize(end.handle))?;
            checked(events.cuEventElapsedTime(&mut milliseconds, start.handle, end.handle))?;
            Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
        }))
    }
}
