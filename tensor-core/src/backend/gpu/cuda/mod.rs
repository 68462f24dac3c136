//! The CUDA driver. All kernels go into one stream of our own, in the device's primary context.

mod api;
mod cublas;
pub mod cudnn;
mod nvrtc;
mod open;
mod staging;

pub use open::{count, describe, libraries, open};

use super::driver::{Argument, Driver, Fence, Gemm, GemmAddresses, Grid, Handle};
use super::lock;
use crate::backend::profile::{self, Timer};
use crate::dtype::DType;
use crate::error::Result;
use api::Stream;
use cublas::Cublas;
use cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
use cudnn::Cudnn;
use nvrtc::Compiler;
use smallvec::SmallVec;
use staging::Staging;
use std::any::Any;
use std::collections::HashMap;
use std::ffi::{CString, c_int, c_void};
use std::ptr::null_mut;
use std::sync::{Mutex, OnceLock};

struct Cuda {
    stream: Stream,
    staging: Staging,
    compiler: Compiler,
    /// As in `sm_90`.
    architecture: usize,
    /// The newest major version of CUDA that both the driver and the card run.
    version: u32,
    /// The dynamic shared memory that each kernel has asked for so far.
    shared_limits: Mutex<HashMap<Handle, usize>>,
    cublas: OnceLock<Result<Cublas>>,
    cudnn: OnceLock<Result<Cudnn>>,
}

/// The arguments as the driver reads them, and the word at which each of the kernel's parameters starts.
fn packed(arguments: &[Argument]) -> (SmallVec<[u64; 64]>, SmallVec<[usize; 64]>) {
    let (mut words, mut starts) = (SmallVec::<[u64; 64]>::new(), SmallVec::new());
    // The fields left in the current struct, and whether the upper half of the last word is free for one.
    let (mut fields, mut has_room) = (0, false);
    for argument in arguments {
        if fields == 0 {
            starts.push(words.len());
            (fields, has_room) = (1, false);
        }
        fields -= 1;
        match *argument {
            Argument::Struct(count) => fields += count,
            Argument::Memory(handle) => words.push(handle as u64),
            Argument::Word(word) => words.push(word),
            Argument::HalfWord(half) => match words.last_mut().filter(|_| has_room) {
                Some(word) => *word |= u64::from(half) << 32,
                None => words.push(half.into()),
            },
        }
        has_room = !has_room && matches!(argument, Argument::HalfWord(_));
    }
    (words, starts)
}

impl Cuda {
    /// Lets a kernel have this much dynamic shared memory. Unasked, it gets 48 KB less its static shared memory.
    ///
    /// # Safety
    /// The kernel is loaded.
    unsafe fn allow_shared(&self, kernel: Handle, bytes: usize) -> Result<()> {
        let mut limits = lock(&self.shared_limits);
        let limit = limits.entry(kernel).or_default();
        if bytes > *limit {
            let attribute = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES as c_int;
            // SAFETY: the caller's.
            self.stream.call(|api| unsafe { api.cuFuncSetAttribute(kernel, attribute, bytes as c_int) })?;
            *limit = bytes;
        }
        Ok(())
    }

    /// If it is missing, a profile says what to install.
    fn cublas(&self) -> Option<&Cublas> {
        let found = self.cublas.get_or_init(|| Cublas::find(self.version, self.architecture));
        found.as_ref().inspect_err(|error| profile::advise(error)).ok()
    }
}

impl Driver for Cuda {
    fn allocate(&self, bytes: usize) -> Result<Handle> {
        let api = self.stream.enter()?;
        // SAFETY: it writes the one address.
        api.made(|block| unsafe { api.cuMemAlloc_v2(block, bytes) })
    }

    unsafe fn free(&self, memory: Handle) {
        // SAFETY: the caller's.
        _ = self.stream.call(|api| unsafe { api.cuMemFree_v2(memory) });
    }

    unsafe fn upload(&self, memory: Handle, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller's. The driver has staged pageable memory when the call returns.
        self.stream.call(|api| unsafe { api.cuMemcpyHtoDAsync_v2(memory, bytes.as_ptr(), bytes.len(), self.stream.id) })
    }

    unsafe fn upload_aside(&self, memory: Handle, bytes: &[u8], threads: usize) -> Result<()> {
        // SAFETY: the caller's.
        unsafe { self.staging.upload(memory, bytes, threads) }
    }

    unsafe fn download(&self, memory: Handle, offset: usize, to: *mut u8, len: usize, threads: usize) -> Result<()> {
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
        let (own, other) = (&self.stream, &(peer as &dyn Any).downcast_ref::<Cuda>().expect("it is reached").stream);
        // It fails if it was done before, or if the cards have no link. The driver then finds another way by itself.
        // SAFETY: the context is live.
        _ = own.call(|api| unsafe { api.cuCtxEnablePeerAccess(other.context, 0) });
        // The peer's queue may still use the block for an older tensor, and must not read the new one too early.
        own.wait_for(&other.mark()?)?;
        // SAFETY: the caller's.
        own.call(|api| unsafe { api.cuMemcpyPeerAsync(to, other.context, from, own.context, len, own.id) })?;
        other.wait_for(&own.mark()?)
    }

    fn compile(&self, name: &str, text: &str, options: &[&str], _: bool) -> Result<(Handle, Vec<u8>)> {
        let binary = self.compiler.compile(text, options)?;
        // SAFETY: the compiler made it.
        Ok((unsafe { self.load(name, &binary) }?, binary))
    }

    unsafe fn load(&self, name: &str, binary: &[u8]) -> Result<Handle> {
        let (api, name) = (self.stream.enter()?, CString::new(name).expect("a name holds no zero"));
        // SAFETY: the caller's. The module is never unloaded.
        unsafe {
            let module = api.made(|module| api.cuModuleLoadData(module, binary.as_ptr()))?;
            api.made(|kernel| api.cuModuleGetFunction(kernel, module, name.as_ptr()))
        }
    }

    unsafe fn launch(&self, kernel: Handle, grid: Grid, arguments: &[Argument]) -> Result<()> {
        if grid.shared > 0 {
            // SAFETY: the caller's.
            unsafe { self.allow_shared(kernel, grid.shared) }?;
        }
        let (mut words, starts) = packed(arguments);
        let first = words.as_mut_ptr();
        let mut places: SmallVec<[*mut c_void; 64]> = starts.iter().map(|&at| first.wrapping_add(at).cast()).collect();
        let [groups, threads, shared] = [grid.groups, grid.threads, grid.shared].map(|count| count as u32);
        // SAFETY: the caller's. The driver copies the arguments.
        self.stream.call(|api| unsafe {
            api.cuLaunchKernel(
                kernel,
                groups,
                1,
                1,
                threads,
                1,
                1,
                shared,
                self.stream.id,
                places.as_mut_ptr(),
                null_mut(),
            )
        })
    }

    fn timed(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Timer> {
        let (start, end) = (self.stream.event(true)?, self.stream.event(true)?);
        start.record().and_then(|()| work()).and_then(|()| end.record())?;
        Ok(Box::new(move || end.since(&start)))
    }

    fn fence(&self) -> Result<Fence> {
        if self.stream.is_idle()? {
            return Ok(Box::new(|| Ok(true)));
        }
        let event = self.stream.mark()?;
        Ok(Box::new(move || event.has_passed()))
    }

    fn synchronize(&self) -> Result<()> {
        self.stream.synchronize()
    }

    fn cudnn(&self) -> Option<&Cudnn> {
        // A device that has failed says so at the launch that follows.
        self.stream.enter().ok()?;
        let found = self.cudnn.get_or_init(|| Cudnn::find(self.version, self.stream.id));
        found.as_ref().inspect_err(|error| profile::advise(error)).ok()
    }

    fn has_gemm(&self, dtype: DType) -> bool {
        Cublas::takes(dtype, self.architecture) && self.cublas().is_some()
    }

    fn plan_gemm(&self, gemm: &Gemm, at: &GemmAddresses) -> Result<Option<usize>> {
        self.stream.enter()?;
        self.cublas().map_or(Ok(None), |cublas| cublas.plan(gemm, at))
    }

    unsafe fn gemm(&self, gemm: &Gemm, at: &GemmAddresses) -> Result<()> {
        self.stream.enter()?;
        // SAFETY: the caller's.
        unsafe { self.cublas().expect("it has planned").run(gemm, at, self.stream.id) }
    }
}
