//! The CUDA driver. All kernels go into one stream of our own, in the device's primary context.

mod api;
mod backlog;
mod cublas;
pub mod cudnn;
#[cfg(feature = "fft")]
pub mod cufft;
#[cfg(feature = "linalg")]
pub mod cusolver;
#[cfg(feature = "dlpack")]
mod foreign;
mod kernel;
#[cfg(feature = "mpi")]
mod nccl;
mod nvrtc;
mod open;
mod staging;

pub use open::{count, describe, libraries, open};

use super::Gpu;
use super::disk::Entry;
use super::driver::{Argument, Driver, Fence, Gemm, GemmAddresses, Grid, Handle};
use crate::backend::profile::{self, Timer};
use crate::dtype::DType;
use crate::error::Result;
use api::Stream;
use backlog::Backlog;
use cublas::Cublas;
use cudnn::Cudnn;
use kernel::{Build, Kernel};
use nvrtc::Compiler;
use staging::Staging;
use std::any::Any;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

/// Work in the backlog can't free kept blocks and try again, so it waits there only while the card has this much room for
/// the code and the stacks of new kernels.
const HEADROOM: usize = 1 << 30;

struct Cuda {
    stream: Stream,
    staging: Staging,
    compiler: Arc<Compiler>,
    /// As in `sm_90`.
    architecture: usize,
    /// The newest major version of CUDA that both the driver and the card run.
    version: u32,
    /// The most kernels that a thread has compiled side by side. With none, it compiles them itself.
    compile_threads: usize,
    backlog: Backlog,
    /// Whether the last thing in the stream is a kernel of ours. A launch overlaps with nothing else: no copy, no event
    /// and no library's call.
    ends_in_kernel: AtomicBool,
    cublas: OnceLock<Result<Cublas>>,
    cudnn: OnceLock<Result<Cudnn>>,
    #[cfg(feature = "fft")]
    cufft: OnceLock<Result<cufft::Cufft>>,
    #[cfg(feature = "linalg")]
    cusolver: OnceLock<Result<cusolver::Cusolver>>,
    #[cfg(feature = "mpi")]
    nccl: OnceLock<Result<nccl::Nccl>>,
}

impl Gpu {
    #[allow(dead_code, reason = "only optional features use it")]
    fn cuda(&self) -> Option<&Cuda> {
        (&*self.driver as &dyn Any).downcast_ref()
    }
}

/// A library that is looked for once. If it is missing, a profile says what to install.
fn optional<T>(found: &OnceLock<Result<T>>, find: impl FnOnce() -> Result<T>) -> Option<&T> {
    found.get_or_init(find).as_ref().inspect_err(|error| profile::advise(error)).ok()
}

impl Cuda {
    /// The stream, for anything but a kernel of ours.
    fn interrupted(&self) -> &Stream {
        self.ends_in_kernel.store(false, Relaxed);
        &self.stream
    }

    fn has_headroom(&self, beside: usize) -> Result<bool> {
        let api = self.stream.enter()?;
        // SAFETY: it writes the two numbers.
        let free: usize = api.made(|free| unsafe { api.cuMemGetInfo_v2(free, &mut 0) })?;
        Ok(free.saturating_sub(beside) >= HEADROOM)
    }

    fn builder(&self, name: &str, text: &str, options: &[&str], entry: Option<Entry>) -> Build {
        let (compiler, stream, name, text) = (self.compiler.clone(), self.stream, name.to_owned(), text.to_owned());
        let options = Vec::from_iter(options.iter().copied().map(String::from));
        Arc::new(move || {
            let binary = compiler.compile(&text, &Vec::from_iter(options.iter().map(String::as_str)))?;
            // SAFETY: the compiler made it.
            let function = unsafe { kernel::load(&stream, &name, &binary) }?;
            _ = entry.as_ref().map(|entry| entry.write(&binary));
            Ok(function)
        })
    }

    /// # Safety
    /// As for [`Driver::launch`].
    unsafe fn launch_now(&self, kernel: &Kernel, grid: Grid, arguments: &[Argument]) -> Result<()> {
        let overlaps = self.ends_in_kernel.load(Relaxed);
        self.ends_in_kernel.store(self.compiler.waits, Relaxed);
        // SAFETY: the caller's, and it overlaps only if the compiler makes kernels wait.
        unsafe { kernel.launch(&self.stream, grid, arguments, overlaps) }
    }

    /// # Safety
    /// As for [`Driver::upload`].
    unsafe fn upload_now(&self, memory: Handle, bytes: &[u8]) -> Result<()> {
        let stream = self.interrupted();
        // SAFETY: the caller's. The driver has staged pageable memory when the call returns.
        stream.call(|api| unsafe { api.cuMemcpyHtoDAsync_v2(memory, bytes.as_ptr(), bytes.len(), stream.id) })
    }

    /// # Safety
    /// As for [`Driver::gemm`].
    unsafe fn gemm_now(&self, gemm: &Gemm, at: &GemmAddresses) -> Result<()> {
        self.interrupted().enter()?;
        // SAFETY: the caller's.
        unsafe { self.cublas().expect("it has planned").run(gemm, at, self.stream.id) }
    }

    fn cublas(&self) -> Option<&Cublas> {
        optional(&self.cublas, || Cublas::find(self.version, self.architecture))
    }
}

impl Driver for Cuda {
    fn allocate(&self, bytes: usize) -> Result<Handle> {
        if self.backlog.is_open() && !self.has_headroom(bytes)? {
            self.flush()?;
        }
        let api = self.stream.enter()?;
        // SAFETY: it writes the one address.
        api.made(|block| unsafe { api.cuMemAlloc_v2(block, bytes) })
    }

    unsafe fn free(&self, memory: Handle) {
        // SAFETY: the caller's.
        _ = self.stream.call(|api| unsafe { api.cuMemFree_v2(memory) });
    }

    unsafe fn upload(&self, memory: Handle, bytes: &[u8]) -> Result<()> {
        if self.backlog.is_open() {
            let bytes = bytes.to_vec();
            // SAFETY: the caller's. No block is freed before the backlog has run.
            return self.backlog.push(self, None, Box::new(move |cuda| unsafe { cuda.upload_now(memory, &bytes) }));
        }
        // SAFETY: the caller's.
        unsafe { self.upload_now(memory, bytes) }
    }

    unsafe fn upload_aside(&self, memory: Handle, bytes: &[u8], threads: usize) -> Result<()> {
        // SAFETY: the caller's.
        unsafe { self.staging.upload(memory, bytes, threads) }
    }

    unsafe fn download(&self, memory: Handle, offset: usize, to: *mut u8, len: usize, threads: usize) -> Result<()> {
        self.flush()?;
        if Staging::speeds_up_download(len, threads) {
            self.synchronize()?;
            // SAFETY: the caller's, and the queue is done.
            return unsafe { self.staging.download(memory + offset, to, len, threads) };
        }
        // SAFETY: the caller's, and the copy is over before this returns.
        self.stream.call(|api| unsafe { api.cuMemcpyDtoHAsync_v2(to, memory + offset, len, self.stream.id) })?;
        self.synchronize()
    }

    fn reaches(&self, peer: &dyn Driver) -> bool {
        (peer as &dyn Any).is::<Cuda>()
    }

    unsafe fn send(&self, from: usize, peer: &dyn Driver, to: Handle, len: usize) -> Result<()> {
        let peer = (peer as &dyn Any).downcast_ref::<Cuda>().expect("it is reached");
        self.flush().and_then(|()| peer.flush())?;
        let (own, other) = (&self.stream, &peer.stream);
        // It fails if it was done before, or if the cards have no link. The driver then finds another way by itself.
        // SAFETY: the context is live.
        _ = own.call(|api| unsafe { api.cuCtxEnablePeerAccess(other.context, 0) });
        // The peer's queue may still use the block for an older tensor, and must not read the new one too early.
        own.wait_for(&other.mark()?)?;
        // SAFETY: the caller's.
        own.call(|api| unsafe { api.cuMemcpyPeerAsync(to, other.context, from, own.context, len, own.id) })?;
        other.wait_for(&own.mark()?)
    }

    fn compile(&self, name: &str, text: &str, options: &[&str], entry: Option<Entry>) -> Result<Handle> {
        let build = self.builder(name, text, options, entry);
        // A profile would count the wait for the compiler as the kernel's time.
        if self.compile_threads > 0
            && !profile::is_recording()
            && self.has_headroom(0)?
            && let Some(kernel) = Kernel::start(name, self.compile_threads, build.clone())
        {
            return Ok(kernel.handle());
        }
        Ok(Kernel::loaded(name, build()?).handle())
    }

    unsafe fn load(&self, name: &str, binary: &[u8]) -> Result<Handle> {
        // SAFETY: the caller's.
        Ok(Kernel::loaded(name, unsafe { kernel::load(&self.stream, name, binary) }?).handle())
    }

    unsafe fn launch(&self, kernel: Handle, grid: Grid, arguments: &[Argument]) -> Result<()> {
        // SAFETY: the caller's. No block is freed before the backlog has run.
        unsafe {
            let kernel = Kernel::from_handle(kernel);
            if self.backlog.is_open() || !kernel.is_loaded() {
                let arguments = arguments.to_vec();
                let work = move |cuda: &Cuda| cuda.launch_now(kernel, grid, &arguments);
                return self.backlog.push(self, Some(kernel), Box::new(work));
            }
            self.launch_now(kernel, grid, arguments)
        }
    }

    fn flush(&self) -> Result<()> {
        self.backlog.flush(self).map(|()| _ = self.interrupted())
    }

    fn timed(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Timer> {
        let (start, end) = (self.stream.event(true)?, self.stream.event(true)?);
        self.flush().and_then(|()| start.record())?;
        work()?;
        self.flush().and_then(|()| end.record())?;
        Ok(Box::new(move || end.since(&start)))
    }

    fn fence(&self) -> Result<Fence> {
        if self.backlog.is_open() {
            let event = Arc::new(OnceLock::new());
            let slot = event.clone();
            let mark = move |cuda: &Cuda| cuda.interrupted().mark().map(|event| _ = slot.set(event));
            self.backlog.push(self, None, Box::new(mark))?;
            return Ok(Box::new(move || event.get().map_or(Ok(false), api::Event::has_passed)));
        }
        if self.stream.is_idle()? {
            return Ok(Box::new(|| Ok(true)));
        }
        let event = self.interrupted().mark()?;
        Ok(Box::new(move || event.has_passed()))
    }

    fn synchronize(&self) -> Result<()> {
        self.flush().and_then(|()| self.stream.synchronize())
    }

    fn cudnn(&self) -> Option<&Cudnn> {
        // A device that has failed says so at the launch that follows.
        self.stream.enter().ok()?;
        optional(&self.cudnn, || Cudnn::find(self.version, self.stream.id))
    }

    #[cfg(feature = "dlpack")]
    fn streams(&self) -> Option<&dyn super::foreign::Streams> {
        Some(self)
    }

    fn has_gemm(&self, dtype: DType) -> bool {
        Cublas::takes(dtype, self.architecture) && self.cublas().is_some()
    }

    fn plan_gemm(&self, gemm: &Gemm, at: &GemmAddresses) -> Result<Option<usize>> {
        self.stream.enter()?;
        self.cublas().map_or(Ok(None), |cublas| cublas.plan(gemm, at))
    }

    unsafe fn gemm(&self, &gemm: &Gemm, &at: &GemmAddresses) -> Result<()> {
        // SAFETY: the caller's. No block is freed before the backlog has run.
        let work = move |cuda: &Cuda| unsafe { cuda.gemm_now(&gemm, &at) };
        if self.backlog.is_open() { self.backlog.push(self, None, Box::new(work)) } else { work(self) }
    }
}
