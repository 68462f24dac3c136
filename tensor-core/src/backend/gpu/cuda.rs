//! The CUDA driver. All work goes into one stream of our own, in the device's primary context.

use super::cublas::Cublas;
use super::driver::{Argument, Driver, Gemm, GemmAddresses, Grid, Handle, Traits};
use super::lock;
use crate::dtype::DType;
use crate::error::{Error, ErrorKind, Result, bail};
use cudarc::driver::sys::{CUdevice_attribute as Attribute, CUfunction_attribute, CUresult};
use cudarc::driver::{DriverError, result as cu, sys};
use cudarc::nvrtc::{result as nvrtc, sys as nvrtc_sys};
use smallvec::SmallVec;
use std::collections::HashMap;
use std::ffi::{CStr, CString, c_void};
use std::ptr::with_exposed_provenance_mut;
use std::sync::{Mutex, OnceLock};

/// A fused product and sum would round otherwise than the CPU does.
const OPTIONS: [&str; 2] = ["--fmad=false", "--std=c++17"];

struct Cuda {
    context: usize,
    stream: usize,
    /// As in `sm_90`.
    architecture: usize,
    /// The dynamic shared memory that each kernel has asked for so far.
    shared_limits: Mutex<HashMap<Handle, usize>>,
    cublas: OnceLock<Result<Cublas>>,
}

fn failed(DriverError(code): DriverError) -> Error {
    let kind = if code == CUresult::CUDA_ERROR_OUT_OF_MEMORY { ErrorKind::Memory } else { ErrorKind::Device };
    Error::new(kind, format!("CUDA reports {code:?}"))
}

fn nvrtc_failed(error: nvrtc::NvrtcError) -> Error {
    Error::new(ErrorKind::Device, format!("NVRTC reports {:?}", error.0))
}

pub fn count() -> Result<usize> {
    // SAFETY: it only loads the library. Without this question, any call would panic.
    if !unsafe { sys::is_culib_present() } {
        bail!(Device, "the CUDA driver (libcuda) was not found; install NVIDIA's driver");
    }
    match cu::init().and_then(|()| cu::device::get_count()) {
        Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => Ok(0),
        outcome => Ok(outcome.map_err(failed)? as usize),
    }
}

pub fn open(index: usize) -> Result<(Box<dyn Driver>, Traits)> {
    // SAFETY: as in `count`.
    if !unsafe { nvrtc_sys::is_culib_present() } {
        bail!(
            Device,
            "NVRTC (libnvrtc), which compiles the kernels, was not found; install the CUDA toolkit, version 12 or 13, \
            or the package `nvidia-cuda-nvrtc`, and put its folder on the library path"
        );
    }
    let (mut major, mut minor) = (0, 0);
    // SAFETY: it writes the two numbers.
    unsafe { nvrtc_sys::nvrtcVersion(&mut major, &mut minor) }.result().map_err(nvrtc_failed)?;
    if major < 12 {
        bail!(Device, "NVRTC has version {major}.{minor}; install version 12 or 13");
    }
    // SAFETY: the device and its context are the driver's own.
    let describe = || unsafe {
        let device = cu::device::get(index as i32)?;
        let number = |attribute| cu::device::get_attribute(device, attribute).map(|value| value as usize);
        let architecture = 10 * number(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + number(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let memory = cu::device::total_mem(device)?;
        let traits = Traits {
            name: cu::device::get_name(device)?,
            compiler: format!("NVRTC {major}.{minor} sm_{architecture} {}", OPTIONS.join(" ")),
            architecture,
            multiprocessors: number(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_memory: number(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            has_f64: true,
            is_processor: false,
            memory,
            largest: memory,
            arguments: 512,
        };
        let context = cu::primary_ctx::retain(device)?;
        cu::ctx::set_current(context)?;
        // It neither waits for what other libraries in the process put into the default stream, nor holds that up.
        let stream = cu::stream::create(cu::stream::StreamKind::NonBlocking)?;
        Ok((traits, context.expose_provenance(), stream.expose_provenance()))
    };
    let (traits, context, stream) = describe().map_err(failed)?;
    let (architecture, shared_limits) = (traits.architecture, Mutex::default());
    Ok((Box::new(Cuda { context, stream, architecture, shared_limits, cublas: OnceLock::new() }), traits))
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
    /// Makes a call of the driver with the device current, whatever this thread used last.
    fn current<R>(&self, call: impl FnOnce() -> Result<R, DriverError>) -> Result<R> {
        // SAFETY: the context is retained for good.
        unsafe { cu::ctx::set_current(with_exposed_provenance_mut(self.context)) }.and_then(|()| call()).map_err(failed)
    }

    fn stream(&self) -> sys::CUstream {
        with_exposed_provenance_mut(self.stream)
    }

    /// Lets a kernel have this much dynamic shared memory. Unasked, it gets 48 KB less its static shared memory.
    ///
    /// # Safety
    /// The kernel is loaded.
    unsafe fn allow_shared(&self, kernel: Handle, bytes: usize) -> Result<()> {
        let mut limits = lock(&self.shared_limits);
        let limit = limits.entry(kernel).or_default();
        if bytes > *limit {
            let attribute = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            let kernel = with_exposed_provenance_mut(kernel);
            // SAFETY: the caller's.
            self.current(|| unsafe { cu::function::set_function_attribute(kernel, attribute, bytes as i32) })?;
            *limit = bytes;
        }
        Ok(())
    }

    /// Machine code, so that the driver may be older than NVRTC.
    ///
    /// # Safety
    /// The program is live.
    unsafe fn cubin(&self, program: nvrtc_sys::nvrtcProgram, own: &[&str]) -> Result<Vec<u8>> {
        let target = format!("--gpu-architecture=sm_{}", self.architecture);
        let is_kept = |usual: &&str| own.iter().all(|option| option.split('=').next() != usual.split('=').next());
        let usual = OPTIONS.into_iter().chain([target.as_str()]);
        let options: Vec<&str> = usual.filter(is_kept).chain(own.iter().copied()).collect();
        // SAFETY: the caller's. The log ends in a zero, and the binary has the size that was asked for.
        unsafe {
            if let Err(error) = nvrtc::compile_program(program, &options) {
                let log = nvrtc::get_program_log(program).map_err(nvrtc_failed)?;
                let log = CStr::from_ptr(log.as_ptr()).to_string_lossy();
                let hint = match error.0 {
                    nvrtc_sys::nvrtcResult::NVRTC_ERROR_INVALID_OPTION => {
                        "; install a version that knows this card: 12 for one older than sm_75, else the newest"
                    }
                    _ => "",
                };
                bail!(Device, "NVRTC can't compile a kernel for sm_{}: {}{hint}", self.architecture, log.trim());
            }
            let mut size = 0;
            nvrtc_sys::nvrtcGetCUBINSize(program, &mut size).result().map_err(nvrtc_failed)?;
            let mut binary = vec![0u8; size];
            nvrtc_sys::nvrtcGetCUBIN(program, binary.as_mut_ptr().cast()).result().map_err(nvrtc_failed)?;
            Ok(binary)
        }
    }

    fn cublas(&self) -> Option<&Cublas> {
        let cuda = super::loader::driver_version().map_or(13, |version| version / 1000);
        self.cublas
            .get_or_init(|| Cublas::find(cuda, self.architecture))
            .as_ref()
            .inspect_err(|error| crate::backend::profile::advise(error))
            .ok()
    }
}

impl Driver for Cuda {
    fn allocate(&self, bytes: usize) -> Result<Handle> {
        // SAFETY: nothing reads the block before it is written.
        Ok(self.current(|| unsafe { cu::malloc_sync(bytes) })? as Handle)
    }

    unsafe fn free(&self, memory: Handle) {
        // SAFETY: the caller's.
        _ = self.current(|| unsafe { cu::free_sync(memory as u64) });
    }

    unsafe fn upload(&self, memory: Handle, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller's. The driver has staged pageable memory when the call returns.
        self.current(|| unsafe { cu::memcpy_htod_async(memory as u64, bytes, self.stream()) })
    }

    unsafe fn download(&self, memory: Handle, offset: usize, to: *mut u8, len: usize) -> Result<()> {
        // SAFETY: the caller's, and the copy is over before this returns.
        self.current(|| {
            unsafe { sys::cuMemcpyDtoHAsync_v2(to.cast(), (memory + offset) as u64, len, self.stream()) }.result()
        })?;
        self.synchronize()
    }

    fn compile(&self, name: &str, text: &str, options: &[&str], _: bool) -> Result<(Handle, Vec<u8>)> {
        let text = CString::new(text).expect("a kernel holds no zero");
        let program = nvrtc::create_program(&text, None).map_err(nvrtc_failed)?;
        // SAFETY: the program is live until it is destroyed, and the binary is its own.
        unsafe {
            let binary = self.cubin(program, options);
            _ = nvrtc::destroy_program(program);
            binary.and_then(|binary| Ok((self.load(name, &binary)?, binary)))
        }
    }

    unsafe fn load(&self, name: &str, binary: &[u8]) -> Result<Handle> {
        let name = CString::new(name).expect("a name holds no zero");
        // SAFETY: the caller's. The module is never unloaded.
        let load = || unsafe { cu::module::get_function(cu::module::load_data(binary.as_ptr().cast())?, name) };
        Ok(self.current(load)?.expose_provenance())
    }

    unsafe fn launch(&self, kernel: Handle, grid: Grid, arguments: &[Argument]) -> Result<()> {
        if grid.shared > 0 {
            // SAFETY: the caller's.
            unsafe { self.allow_shared(kernel, grid.shared) }?;
        }
        let (mut words, starts) = packed(arguments);
        let first = words.as_mut_ptr();
        let mut places: SmallVec<[*mut c_void; 64]> = starts.iter().map(|&at| first.wrapping_add(at).cast()).collect();
        let [groups, threads] = [grid.groups, grid.threads].map(|count| (count as u32, 1, 1));
        let (kernel, shared) = (with_exposed_provenance_mut(kernel), grid.shared as u32);
        // SAFETY: the caller's. The driver copies the arguments.
        self.current(|| unsafe { cu::launch_kernel(kernel, groups, threads, shared, self.stream(), &mut places) })
    }

    fn timed(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<crate::backend::profile::Timer> {
        // SAFETY: the stream is the context's, and neither is ever released.
        unsafe { super::events::timed(self.context, self.stream, work) }
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is never destroyed.
        self.current(|| unsafe { cu::stream::synchronize(self.stream()) })
    }

    fn has_gemm(&self, dtype: DType) -> bool {
        Cublas::takes(dtype, self.architecture) && self.cublas().is_some()
    }

    fn plan_gemm(&self, gemm: &Gemm, at: &GemmAddresses) -> Result<Option<usize>> {
        self.current(|| Ok(self.cublas().map_or(Ok(None), |cublas| cublas.plan(gemm, at))))?
    }

    unsafe fn gemm(&self, gemm: &Gemm, at: &GemmAddresses) -> Result<()> {
        // SAFETY: the caller's.
        self.current(|| Ok(unsafe { self.cublas().expect("it has planned").run(gemm, at, self.stream) }))?
    }
}
