//! Finds what a card needs, and opens it. Only opening takes a context, and with it memory of the card.

use super::Cuda;
use super::api::{Api, Stream};
use super::cublas::Cublas;
use super::cudnn::Cudnn;
use super::nvrtc::Compiler;
use super::staging::Staging;
use crate::backend::DeviceLibrary;
use crate::backend::gpu::driver::{Driver, Traits};
use crate::backend::gpu::loader::NVRTC;
use crate::backend::gpu::setting;
use crate::error::{Result, bail};
use cudarc::driver::sys::CUdevice_attribute::{self as Attribute, *};
use std::ffi::{CStr, c_int};
use std::path::Path;

/// The oldest cards that CUDA 12 and CUDA 13 run on.
const OLDEST: [usize; 2] = [50, 75];

/// Each takes a few hundred megabytes while it runs.
const MOST_COMPILE_THREADS: usize = 8;

const EMPTY_KERNEL: &str = "#define NAME check\n#define KERNEL extern \"C\" __global__ void NAME\nKERNEL() {}";

struct Card {
    api: &'static Api,
    device: c_int,
    architecture: usize,
    /// The newest major version of CUDA that both the driver and the card run.
    cuda: u32,
}

impl Card {
    fn new(index: usize) -> Result<Card> {
        let api = Api::get()?;
        // SAFETY: it writes the one number.
        let device = api.made(|device| unsafe { api.cuDeviceGet(device, index as c_int) })?;
        let mut card = Card { api, device, architecture: 0, cuda: 0 };
        card.architecture = 10 * card.number(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + card.number(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        card.cuda = api.version[0].min(if card.architecture < OLDEST[1] { 12 } else { 13 });
        Ok(card)
    }

    fn number(&self, attribute: Attribute) -> Result<usize> {
        let (api, attribute) = (self.api, attribute as c_int);
        // SAFETY: it writes the one number.
        Ok(api.made(|value| unsafe { api.cuDeviceGetAttribute(value, attribute, self.device) })? as usize)
    }

    fn compiler(&self) -> Result<Compiler> {
        let (architecture, [major, minor]) = (self.architecture, self.api.version);
        if architecture < OLDEST[0] {
            bail!(Device, "the card is sm_{architecture}, and CUDA needs sm_{} or newer; try OpenCL", OLDEST[0]);
        }
        Compiler::find(self.cuda, self.api.version, architecture)
            .map_err(|error| error.within(format_args!("for sm_{architecture} and a driver of CUDA {major}.{minor}")))
    }

    fn traits(&self, compiler: &Compiler) -> Result<Traits> {
        let (api, mut name) = (self.api, [0u8; 256]);
        // SAFETY: each call writes within the room that it has.
        let memory = unsafe {
            api.checked(api.cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int - 1, self.device))?;
            api.made(|bytes| api.cuDeviceTotalMem_v2(bytes, self.device))?
        };
        Ok(Traits {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
            compiler: compiler.identity(),
            architecture: self.architecture,
            has_f64: true,
            is_processor: false,
            memory,
            largest: memory,
            arguments: 512,
        })
    }
}

pub fn count() -> Result<usize> {
    Ok(Api::get()?.devices)
}

pub fn describe(index: usize) -> Result<Traits> {
    let card = Card::new(index)?;
    card.traits(&card.compiler()?)
}

pub fn libraries(index: usize) -> Result<Vec<DeviceLibrary>> {
    let card = Card::new(index)?;
    let found = |[major, minor]: [u32; 2], path: &Path| format!("{major}.{minor} ({})", path.display());
    let compiler = card.compiler().map(|nvrtc| format!("{}, for {}", found(nvrtc.version, &nvrtc.path), nvrtc.target));
    let cublas = Cublas::find(card.cuda, card.architecture).map(|cublas| found(cublas.version, &cublas.path));
    let cudnn = Cudnn::find(card.cuda, 0).map(|cudnn| found(cudnn.version, &cudnn.path));
    Ok(vec![
        DeviceLibrary { name: "CUDA driver", found: Ok(found(card.api.version, &card.api.path)) },
        DeviceLibrary { name: "NVRTC", found: compiler },
        DeviceLibrary { name: "cuBLASLt", found: cublas },
        DeviceLibrary { name: "cuDNN", found: cudnn },
        #[cfg(feature = "fft")]
        DeviceLibrary {
            name: "cuFFT",
            found: super::cufft::Cufft::find(card.cuda).map(|cufft| found(cufft.version, &cufft.path)),
        },
        #[cfg(feature = "linalg")]
        DeviceLibrary {
            name: "cuSOLVER",
            found: super::cusolver::Cusolver::find(card.cuda).map(|solver| found(solver.version, &solver.path)),
        },
        #[cfg(feature = "mpi")]
        DeviceLibrary {
            name: "NCCL",
            found: super::nccl::Nccl::find(card.cuda).map(|nccl| found(nccl.version, &nccl.path)),
        },
    ])
}

pub fn open(index: usize) -> Result<(Box<dyn Driver>, Traits)> {
    let card = Card::new(index)?;
    let (api, compiler) = (card.api, card.compiler()?);
    let traits = card.traits(&compiler)?;
    // SAFETY: the context is never released.
    let [stream, copies] = unsafe {
        let context = api.made(|context| api.cuDevicePrimaryCtxRetain(context, card.device))?;
        [Stream::new(api, context)?, Stream::new(api, context)?]
    };
    let cuda = Cuda {
        stream,
        staging: Staging::new(copies),
        compiler: compiler.into(),
        architecture: card.architecture,
        version: card.cuda,
        compile_threads: match setting("TENSOR_CORE_COMPILE_THREADS")? {
            Some(threads) => threads,
            None => std::thread::available_parallelism().map_or(1, usize::from).min(MOST_COMPILE_THREADS),
        },
        backlog: Default::default(),
        ends_in_kernel: false.into(),
        cublas: Default::default(),
        cudnn: Default::default(),
        #[cfg(feature = "fft")]
        cufft: Default::default(),
        #[cfg(feature = "linalg")]
        cusolver: Default::default(),
        #[cfg(feature = "mpi")]
        nccl: Default::default(),
    };
    // What the versions don't tell, such as a damaged installation, shows here and not in the first op.
    if let Err(error) = cuda.builder("check", EMPTY_KERNEL, &[], None)() {
        let (path, package) = (cuda.compiler.path.display(), NVRTC.package(card.cuda));
        let fix = format!("; update the driver, or replace {path} by `pip install --force-reinstall {package}`");
        return Err(error.within("a first kernel does not load").noting(fix));
    }
    Ok((Box::new(cuda), traits))
}
