//! The CUDA driver. All work goes into the default stream of the device's primary context.

use super::cublas::Cublas;
use super::driver::{Argument, Driver, GROUP, Gemm, Handle, Traits};
use crate::dtype::DType;
use crate::error::{Error, ErrorKind, Result, bail};
use cudarc::driver::sys::{CUdevice_attribute as Attribute, CUresult};
use cudarc::driver::{DriverError, result as cu, sys};
use cudarc::nvrtc::{result as nvrtc, sys as nvrtc_sys};
use smallvec::SmallVec;
use std::ffi::{CStr, CString, c_void};
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::OnceLock;

/// A fused product and sum would round otherwise than the CPU does.
const OPTIONS: [&str; 2] = ["--fmad=false", "--std=c++17"];

struct Cuda {
    context: usize,
    /// As in `sm_90`.
    architecture: i32,
    cublas: OnceLock<Option<Cublas>>,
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
    // SAFETY: the device is the driver's own.
    let describe = || unsafe {
        let device = cu::device::get(index as i32)?;
        let architecture = 10
            * cu::device::get_attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + cu::device::get_attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        Ok((
            cu::device::get_name(device)?,
            architecture,
            cu::device::total_mem(device)?,
            cu::primary_ctx::retain(device)?,
        ))
    };
    let (name, architecture, memory, context) = describe().map_err(failed)?;
    let compiler = format!("NVRTC {major}.{minor} sm_{architecture} {}", OPTIONS.join(" "));
    let traits = Traits { name, compiler, has_f64: true, is_processor: false, memory, largest: memory, arguments: 512 };
    Ok((Box::new(Cuda { context: context.expose_provenance(), architecture, cublas: OnceLock::new() }), traits))
}

impl Cuda {
    /// Makes a call of the driver with the device current, whatever this thread used last.
    fn current<R>(&self, call: impl FnOnce() -> Result<R, DriverError>) -> Result<R> {
        // SAFETY: the context is retained for good.
        unsafe { cu::ctx::set_current(with_exposed_provenance_mut(self.context)) }.and_then(|()| call()).map_err(failed)
    }

    /// Machine code, so that the driver may be older than NVRTC.
    ///
    /// # Safety
    /// The program is live.
    unsafe fn cubin(&self, program: nvrtc_sys::nvrtcProgram) -> Result<Vec<u8>> {
        let target = format!("--gpu-architecture=sm_{}", self.architecture);
        // SAFETY: the caller's. The log ends in a zero, and the binary has the size that was asked for.
        unsafe {
            if let Err(error) = nvrtc::compile_program(program, &[target.as_str(), OPTIONS[0], OPTIONS[1]]) {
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
        self.cublas.get_or_init(|| self.current(|| Ok(Cublas::new())).ok()?).as_ref()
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
        self.current(|| unsafe { cu::memcpy_htod_async(memory as u64, bytes, null_mut()) })
    }

    unsafe fn download(&self, memory: Handle, offset: usize, to: *mut u8, len: usize) -> Result<()> {
        // SAFETY: the caller's, and the copy is over before this returns.
        self.current(|| {
            unsafe { sys::cuMemcpyDtoHAsync_v2(to.cast(), (memory + offset) as u64, len, null_mut()) }.result()
        })?;
        self.synchronize()
    }

    fn compile(&self, name: &str, text: &str, _: bool) -> Result<(Handle, Vec<u8>)> {
        let text = CString::new(text).expect("a kernel holds no zero");
        let program = nvrtc::create_program(&text, None).map_err(nvrtc_failed)?;
        // SAFETY: the program is live until it is destroyed, and the binary is its own.
        unsafe {
            let binary = self.cubin(program);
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

    unsafe fn launch(&self, kernel: Handle, groups: usize, arguments: &[Argument]) -> Result<()> {
        let word = |argument: &Argument| match *argument {
            Argument::Memory(handle) => handle as u64,
            Argument::Word(word) => word,
            // The driver reads the low half.
            Argument::HalfWord(half) => half.into(),
        };
        let mut words: SmallVec<[u64; 64]> = arguments.iter().map(word).collect();
        let mut places: SmallVec<[*mut c_void; 64]> =
            words.iter_mut().map(|word| std::ptr::from_mut(word).cast()).collect();
        let (kernel, grid, group) = (with_exposed_provenance_mut(kernel), (groups as u32, 1, 1), (GROUP as u32, 1, 1));
        // SAFETY: the caller's. The driver copies the arguments.
        self.current(|| unsafe { cu::launch_kernel(kernel, grid, group, 0, null_mut(), &mut places) })
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the default stream is always there.
        self.current(|| unsafe { cu::stream::synchronize(null_mut()) })
    }

    fn has_gemm(&self, dtype: DType) -> bool {
        // cuBLAS multiplies bf16 from sm_80 on.
        Cublas::takes(dtype) && (dtype != DType::BFloat16 || self.architecture >= 80) && self.cublas().is_some()
    }

    unsafe fn gemm(&self, gemm: &Gemm) -> Result<()> {
        // SAFETY: the caller's.
        self.current(|| Ok(unsafe { self.cublas().expect("it has a library").gemm(gemm, self.architecture >= 80) }))?
    }
}
