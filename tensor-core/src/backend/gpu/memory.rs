//! A device's memory. Freed blocks are kept for reuse, which is safe at once since the queue runs in order.

use super::driver::{Fence, Handle};
use super::faults::{self, Stamp};
use super::{Gpu, lock};
use crate::backend::hash::FastMap;
use crate::error::{ErrorKind, Result, bail};
use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

/// Kept blocks are given back once they are this much more than twice the most that was ever in use.
const SLACK: usize = 256 << 20;

/// Up to this size an upload joins the queue. CUDA's driver may wait for the queue before a larger one.
const QUEUED_UPLOAD: usize = 64 << 10;

#[derive(Default)]
pub struct Pool {
    /// Without it each block has its exact size and is freed at once, so that a checker sees stray accesses.
    caches: bool,
    /// By size and in the order in which they were freed, each with the number of fences that were made before that.
    free: FastMap<usize, Vec<(Handle, usize)>>,
    /// The fences that the queue has not been seen to pass, and the number of those before them.
    fences: VecDeque<Fence>,
    passed: usize,
    /// In bytes: what the driver has given, what is kept of that, what tensors hold, and the most that they held.
    reserved: usize,
    cached: usize,
    pub used: usize,
    pub peak: usize,
    /// The peak that no reset lowers.
    all_time_peak: usize,
}

impl Pool {
    pub fn new(caches: bool) -> Pool {
        Pool { caches, ..Pool::default() }
    }

    /// A kept block. One that `is_idle` was freed before a fence that the queue has passed.
    fn take(&mut self, size: usize, is_idle: bool) -> Option<Handle> {
        let blocks = self.free.get_mut(&size)?;
        let usable = if is_idle { blocks.partition_point(|&(_, fences)| fences < self.passed) } else { blocks.len() };
        let (handle, _) = blocks.remove(usable.checked_sub(1)?);
        self.cached -= size;
        Some(handle)
    }

    /// Adds a fence, and finds out how far the queue has come.
    fn advance(&mut self, fence: Fence) -> Result<()> {
        self.fences.push_back(fence);
        while self.fences.front().map_or(Ok(false), |has_passed| has_passed())? {
            self.fences.pop_front();
            self.passed += 1;
        }
        Ok(())
    }
}

/// A block of a device's memory.
pub struct Memory {
    pub gpu: &'static Gpu,
    pub(super) handle: Handle,
    /// The bytes that count as in use, and those of the block.
    counted: usize,
    size: usize,
    /// Whether it is another library's, and no part of the pool.
    is_borrowed: bool,
    /// The checks that its contents depend on, and whose answers nobody has read.
    pub(super) stamp: Stamp,
}

impl Gpu {
    /// Its contents are undefined.
    pub fn allocate(&'static self, bytes: usize) -> Result<Memory> {
        self.block(bytes, bytes)
    }

    /// New memory that holds these bytes. It does not wait for the queue, and may copy with this many threads.
    pub fn upload(&'static self, bytes: &[u8], threads: usize) -> Result<Memory> {
        needs_driver!();
        if bytes.len() <= QUEUED_UPLOAD {
            let mut memory = self.allocate(bytes.len())?;
            return memory.upload(bytes).map(|()| memory);
        }
        let memory = self.new_memory(bytes.len(), bytes.len(), true)?;
        // SAFETY: the block is live, large enough and idle.
        self.queue(&"upload", 0, bytes.len(), || unsafe { self.driver.upload_aside(memory.handle, bytes, threads) })?;
        Ok(memory)
    }

    /// Of its bytes, only those that are `counted` show in the statistics.
    pub(super) fn block(&'static self, bytes: usize, counted: usize) -> Result<Memory> {
        self.new_memory(bytes, counted, false)
    }

    /// No queued work uses a block that `is_idle`.
    fn new_memory(&'static self, bytes: usize, counted: usize, is_idle: bool) -> Result<Memory> {
        needs_driver!();
        let (mut pool, largest) = (lock(&self.pool), self.traits.largest.min(self.traits.memory));
        // Eight sizes to each doubling, so that a block fits again when a shape changes a little.
        let step = if pool.caches { (1 << bytes.max(1).ilog2() >> 3).max(512) } else { 1 };
        let size = bytes.checked_next_multiple_of(step).filter(|&size| size <= largest).unwrap_or(bytes);
        if is_idle {
            self.driver.fence().and_then(|fence| pool.advance(fence)).map_err(|error| error.within(self.device))?;
        }
        let handle = match pool.take(size, is_idle) {
            _ if size == 0 => 0,
            Some(handle) => handle,
            None => match self.reserve(&mut pool, size) {
                Err(error) if error.kind() == ErrorKind::Memory => bail!(
                    Memory,
                    "can't allocate {bytes} bytes on {}, where tensors hold {} of {}: {error}",
                    self.device,
                    pool.used,
                    self.traits.memory
                ),
                outcome => outcome?,
            },
        };
        pool.used += counted;
        (pool.peak, pool.all_time_peak) = (pool.peak.max(pool.used), pool.all_time_peak.max(pool.used));
        Ok(Memory { gpu: self, handle, counted, size, is_borrowed: false, stamp: Stamp::default() })
    }

    /// Some drivers promise memory that they don't have, so the count is kept here too.
    fn reserve(&self, pool: &mut Pool, size: usize) -> Result<Handle> {
        if size > self.traits.largest {
            bail!(Memory, "a block there has {} bytes at most", self.traits.largest);
        }
        if pool.cached > 2 * pool.all_time_peak + SLACK {
            self.release(pool)?;
        }
        let attempt = |pool: &Pool| match size > self.traits.memory - pool.reserved {
            true => bail!(Memory, "out of memory"),
            false => self.driver.allocate(size),
        };
        let handle = match attempt(pool) {
            Err(error) if error.kind() == ErrorKind::Memory => self.release(pool).and_then(|()| attempt(pool)),
            outcome => outcome,
        }?;
        pool.reserved += size;
        Ok(handle)
    }

    fn release(&self, pool: &mut Pool) -> Result<()> {
        self.driver.synchronize()?;
        // SAFETY: the queue is done with the kept blocks, and nothing else names them.
        pool.free.drain().flat_map(|(_, blocks)| blocks).for_each(|(handle, _)| unsafe { self.driver.free(handle) });
        pool.reserved -= std::mem::take(&mut pool.cached);
        Ok(())
    }

    /// Gives the kept blocks back to the driver.
    pub fn empty_cache(&self) -> Result<()> {
        self.release(&mut lock(&self.pool))
    }

    pub fn reset_peak(&self) {
        let mut pool = lock(&self.pool);
        pool.peak = pool.used;
    }

    /// Runs a call of the driver, and once more with the kept blocks freed if it finds no memory.
    pub(super) fn retrying<R>(&self, mut call: impl FnMut() -> Result<R>) -> Result<R> {
        match call() {
            Err(error) if error.kind() == ErrorKind::Memory => self.empty_cache().and_then(|()| call()),
            outcome => outcome,
        }
        .map_err(|error| error.within(self.device))
    }
}

impl Memory {
    /// # Safety
    /// These bytes of the device stay allocated until it is dropped and the queue is done with them.
    #[cfg(feature = "dlpack")]
    pub unsafe fn borrowed(gpu: &'static Gpu, address: usize, size: usize) -> Memory {
        Memory { gpu, handle: address, counted: 0, size, is_borrowed: true, stamp: Stamp::default() }
    }

    /// Fills the start of a block that nothing else has seen, through the queue.
    pub(super) fn upload(&mut self, bytes: &[u8]) -> Result<()> {
        assert!(bytes.len() <= self.size);
        if bytes.is_empty() {
            return Ok(());
        }
        // SAFETY: the block is live, and large enough.
        self.gpu.queue(&"upload", 0, bytes.len(), || unsafe { self.gpu.driver.upload(self.handle, bytes) })
    }

    /// A copy of a range on another device, or `None` if the two can only meet through the host. It does not wait, so
    /// an error in the data follows the copy there.
    pub fn sent(&self, offset: usize, len: usize, peer: &'static Gpu) -> Result<Option<Memory>> {
        needs_driver!();
        assert!(offset.checked_add(len).is_some_and(|end| len == 0 || end <= self.size));
        let (own, other) = (&*self.gpu.driver, &*peer.driver);
        if !own.reaches(other) {
            return Ok(None);
        }
        faults::adopt(self);
        let copy = peer.allocate(len)?;
        if len > 0 {
            // SAFETY: as checked above.
            self.gpu.queue(&"send", 0, len, || unsafe { own.send(self.handle + offset, other, copy.handle, len) })?;
        }
        faults::stamp(&copy);
        Ok(Some(copy))
    }

    /// Waits for the queue, and raises an error in the data that came before.
    ///
    /// # Safety
    /// `to` has room for `len` bytes.
    pub unsafe fn download(&self, offset: usize, to: *mut u8, len: usize, threads: usize) -> Result<()> {
        needs_driver!();
        faults::adopt(self);
        faults::read_reports(None)?;
        self.gpu.downloads.fetch_add(1, Relaxed);
        // SAFETY: the caller's.
        unsafe { self.read_by(threads, offset, to, len) }
    }

    /// # Safety
    /// As for [`download`](Self::download).
    pub(super) unsafe fn read(&self, offset: usize, to: *mut u8, len: usize) -> Result<()> {
        // SAFETY: the caller's.
        unsafe { self.read_by(1, offset, to, len) }
    }

    /// # Safety
    /// As for [`download`](Self::download).
    unsafe fn read_by(&self, threads: usize, offset: usize, to: *mut u8, len: usize) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        assert!(offset.checked_add(len).is_some_and(|end| end <= self.size));
        // SAFETY: the caller's, and the check above.
        self.gpu
            .queue(&"download", 0, len, || unsafe { self.gpu.driver.download(self.handle, offset, to, len, threads) })
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if self.size == 0 || self.is_borrowed {
            return;
        }
        let mut pool = lock(&self.gpu.pool);
        (pool.used, pool.cached) = (pool.used - self.counted, pool.cached + self.size);
        let fences = pool.passed + pool.fences.len();
        pool.free.entry(self.size).or_default().push((self.handle, fences));
        if !pool.caches {
            // A device that has failed says so at its next use.
            _ = self.gpu.release(&mut pool);
        }
    }
}
