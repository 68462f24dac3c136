//! Large copies between the host and a card, through pinned buffers and on a stream of their own.
//!
//! The driver stages pageable memory on one thread, which is what limits it. Here each thread fills or empties one buffer
//! while its other one is in flight.

use super::api::{Event, Opaque, Stream};
use crate::backend::gpu::lock;
use crate::error::{ErrorKind, Result};
use std::ptr::with_exposed_provenance_mut;
use std::sync::Mutex;

const CHUNK: usize = 4 << 20;
const MOST_THREADS: usize = 8;
/// With fewer threads, a download is no faster than the driver's own.
const LEAST_DOWNLOADERS: usize = 4;

/// One thread's two pinned buffers, which are kept for good, and the event after each one's last copy.
struct Buffers([(Opaque, Event); 2]);

impl Buffers {
    fn new(stream: &Stream) -> Result<Buffers> {
        let (api, [first, second]) = (stream.enter()?, [stream.event(false)?, stream.event(false)?]);
        // SAFETY: it writes the one pointer.
        let start = api.made(|start| unsafe { api.cuMemHostAlloc(start, 2 * CHUNK, 0) })?;
        Ok(Buffers([(start, first), (start + CHUNK, second)]))
    }

    /// The buffer of a chunk, once its last copy is over.
    fn ready(&self, chunk: usize) -> Result<(*mut u8, &Event)> {
        let (start, event) = &self.0[chunk % 2];
        event.synchronize().map(|()| (with_exposed_provenance_mut(*start), event))
    }
}

pub struct Staging {
    stream: Stream,
    spare: Mutex<Vec<Buffers>>,
}

/// Copies `len` bytes from `start` on, through the buffers if the system has pinned any.
type Part<'a> = &'a (dyn Fn(Option<&Buffers>, usize, usize) -> Result<()> + Sync);

impl Staging {
    pub fn new(stream: Stream) -> Staging {
        Staging { stream, spare: Mutex::default() }
    }

    /// Shares `len` bytes among threads, and waits until all have arrived.
    fn share(&self, len: usize, threads: usize, part: Part) -> Result<()> {
        let share = len.div_ceil(CHUNK).div_ceil(threads.clamp(1, MOST_THREADS)) * CHUNK;
        let run = |start: usize| {
            let spare = lock(&self.spare).pop();
            let buffers = match spare.map_or_else(|| Buffers::new(&self.stream), Ok) {
                Err(error) if error.kind() == ErrorKind::Memory => None,
                outcome => Some(outcome?),
            };
            let outcome = part(buffers.as_ref(), start, share.min(len - start));
            lock(&self.spare).extend(buffers);
            outcome
        };
        let outcome = std::thread::scope(|scope| {
            let spawn = |start| (start, std::thread::Builder::new().spawn_scoped(scope, move || run(start)));
            let others = Vec::from_iter((share..len).step_by(share).map(spawn));
            others.into_iter().fold(run(0), |outcome, (start, thread)| match thread {
                Ok(thread) => outcome.and(thread.join().expect("a copy does not panic")),
                Err(_) => outcome.and(run(start)),
            })
        });
        outcome.and(self.stream.synchronize())
    }

    /// # Safety
    /// As for `Driver::upload_aside`.
    pub unsafe fn upload(&self, to: Opaque, bytes: &[u8], threads: usize) -> Result<()> {
        let stream = &self.stream;
        // SAFETY: the caller's. A pinned buffer is not written again before its event, and the driver has staged other
        // memory when it returns.
        let queue = |at: usize, from, len| {
            stream.call(|api| unsafe { api.cuMemcpyHtoDAsync_v2(to + at, from, len, stream.id) })
        };
        self.share(bytes.len(), threads, &|buffers, start, len| {
            let part = &bytes[start..][..len];
            let Some(buffers) = buffers else { return queue(start, part.as_ptr(), len) };
            part.chunks(CHUNK).enumerate().try_for_each(|(index, chunk)| {
                let (buffer, event) = buffers.ready(index)?;
                // SAFETY: the buffer holds a chunk, and only this thread has it.
                unsafe { buffer.copy_from_nonoverlapping(chunk.as_ptr(), chunk.len()) };
                queue(start + index * CHUNK, buffer, chunk.len()).and_then(|()| event.record())
            })
        })
    }

    pub fn speeds_up_download(len: usize, threads: usize) -> bool {
        threads.min(len / CHUNK) >= LEAST_DOWNLOADERS
    }

    /// # Safety
    /// The device's range is live and no queued work writes it, and `to` has room for it.
    pub unsafe fn download(&self, from: Opaque, to: *mut u8, len: usize, threads: usize) -> Result<()> {
        let (stream, to) = (&self.stream, to.expose_provenance());
        let host = |at: usize| with_exposed_provenance_mut::<u8>(to + at);
        // SAFETY: the caller's, and `share` waits for every copy.
        let queue =
            |at: usize, to, len| stream.call(|api| unsafe { api.cuMemcpyDtoHAsync_v2(to, from + at, len, stream.id) });
        self.share(len, threads, &|buffers, start, len| {
            let Some(buffers) = buffers else { return queue(start, host(start), len) };
            let (chunks, size) = (len.div_ceil(CHUNK), |index: usize| CHUNK.min(len - index * CHUNK));
            let request = |index: usize| {
                let (buffer, event) = buffers.ready(index)?;
                queue(start + index * CHUNK, buffer, size(index)).and_then(|()| event.record())
            };
            request(0)?;
            for index in 0..chunks {
                if index + 1 < chunks {
                    request(index + 1)?;
                }
                // SAFETY: the chunk has arrived, and only this thread writes that part of `to`.
                unsafe { host(start + index * CHUNK).copy_from_nonoverlapping(buffers.ready(index)?.0, size(index)) };
            }
            Ok(())
        })
    }
}
