//! Chooses the NVRTC that suits a driver and a card, and compiles with it.

use super::api::{Opaque, Status};
use crate::backend::gpu::loader::{Loaded, NVRTC, functions};
use crate::error::{Result, bail};
use std::ffi::{CString, c_char, c_int};
use std::path::PathBuf;
use std::ptr::null;

/// A fused product and sum would round otherwise than the CPU does.
const OPTIONS: [&str; 2] = ["--fmad=false", "--std=c++17"];

/// Holds a kernel back until the one before it has ended and its writes can be seen. Cards have it from sm_90 on.
const WAIT: &str = r#"asm volatile("griddepcontrol.wait;" ::: "memory");"#;

/// Puts [`WAIT`] first in the body of each kernel, so that no kernel's author can forget it.
fn waiting_first(text: &str) -> String {
    let (mut result, mut is_in_head) = (String::new(), false);
    for line in text.split_inclusive('\n') {
        is_in_head |= line.contains("KERNEL(") && !line.starts_with('#');
        match line.split_once('{').filter(|_| is_in_head) {
            Some((head, body)) => {
                result.extend([head, "{", WAIT, body]);
                is_in_head = false;
            }
            None => result += line,
        }
    }
    result
}

functions! {
    struct Functions {
        fn nvrtcVersion(major: *mut c_int, minor: *mut c_int) -> Status;
        fn nvrtcGetNumSupportedArchs(count: *mut c_int) -> Status;
        fn nvrtcGetSupportedArchs(architectures: *mut c_int) -> Status;
        fn nvrtcCreateProgram(
            program: *mut Opaque, text: *const c_char, name: *const c_char,
            header_count: c_int, headers: *const *const c_char, header_names: *const *const c_char,
        ) -> Status;
        fn nvrtcDestroyProgram(program: *mut Opaque) -> Status;
        fn nvrtcCompileProgram(program: Opaque, count: c_int, options: *const *const c_char) -> Status;
        fn nvrtcGetProgramLogSize(program: Opaque, size: *mut usize) -> Status;
        fn nvrtcGetProgramLog(program: Opaque, log: *mut u8) -> Status;
        fn nvrtcGetCUBINSize(program: Opaque, size: *mut usize) -> Status;
        fn nvrtcGetCUBIN(program: Opaque, binary: *mut u8) -> Status;
        fn nvrtcGetPTXSize(program: Opaque, size: *mut usize) -> Status;
        fn nvrtcGetPTX(program: Opaque, text: *mut u8) -> Status;
    }
}

fn checked(status: Status) -> Result<()> {
    if status == 0 { Ok(()) } else { bail!(Device, "NVRTC reports error {status}") }
}

pub struct Compiler {
    functions: Functions,
    pub path: PathBuf,
    pub version: [u32; 2],
    /// Machine code, as in `sm_90`, so that the driver may be older than NVRTC. For a card that NVRTC does not know it is
    /// PTX, as in `compute_90`, which the driver finishes.
    pub target: String,
    /// Whether its kernels start with [`WAIT`], and so may be launched before the one before them has ended.
    pub waits: bool,
}

impl Compiler {
    /// The first of this major version of CUDA or an older one that knows the card, or else the first whose PTX serves.
    pub fn find(cuda: u32, driver: [u32; 2], architecture: usize) -> Result<Compiler> {
        let find = |takes_ptx: bool| {
            NVRTC.find_up_to(cuda, |loaded| Compiler::accept(loaded, cuda, takes_ptx.then_some(driver), architecture))
        };
        find(false).or_else(|_| find(true))
    }

    /// PTX serves only if the version of the driver that would read it is given.
    fn accept(loaded: &Loaded, cuda: u32, ptx_driver: Option<[u32; 2]>, architecture: usize) -> Result<Compiler> {
        let (nvrtc, mut major, mut minor, mut count) = (Functions::bind(loaded)?, 0, 0, 0);
        // SAFETY: each call writes its numbers, and the list has the length that was asked for.
        let known = unsafe {
            checked(nvrtc.nvrtcVersion(&mut major, &mut minor))?;
            checked(nvrtc.nvrtcGetNumSupportedArchs(&mut count))?;
            let mut known = vec![0; count as usize];
            checked(nvrtc.nvrtcGetSupportedArchs(known.as_mut_ptr())).map(|()| known)?
        };
        let version = [major as u32, minor as u32];
        if !(12..=cuda).contains(&version[0]) {
            bail!(Device, "its version is {major}.{minor}");
        }
        let nearest = known.into_iter().map(|known| known as usize).filter(|&known| known <= architecture).max();
        let target = match (nearest, ptx_driver) {
            (Some(nearest), _) if nearest == architecture => format!("sm_{architecture}"),
            (Some(nearest), Some(driver)) if version <= driver => format!("compute_{nearest}"),
            (Some(_), _) => bail!(
                Device,
                "version {major}.{minor} does not know sm_{architecture}, and its PTX needs a newer driver"
            ),
            (None, _) => bail!(Device, "version {major}.{minor} no longer compiles for sm_{architecture}"),
        };
        Ok(Compiler { functions: nvrtc, path: loaded.path.clone(), version, target, waits: nearest >= Some(90) })
    }

    /// Differs wherever a compiled kernel would.
    pub fn identity(&self) -> String {
        let wait = if self.waits { WAIT } else { "" };
        format!("NVRTC {}.{} {} {}{wait}", self.version[0], self.version[1], self.target, OPTIONS.join(" "))
    }

    /// What `cuModuleLoadData` takes. Each option replaces the usual one of its name.
    pub fn compile(&self, text: &str, own: &[&str]) -> Result<Vec<u8>> {
        let target = format!("--gpu-architecture={}", self.target);
        let is_kept = |usual: &&str| own.iter().all(|option| option.split('=').next() != usual.split('=').next());
        let options = OPTIONS.into_iter().chain([target.as_str()]).filter(is_kept).chain(own.iter().copied());
        let terminated = |text: &str| CString::new(text).expect("a kernel holds no zero");
        let text = if self.waits { &waiting_first(text) } else { text };
        let (text, options) = (terminated(text), Vec::from_iter(options.map(terminated)));
        let (nvrtc, mut program) = (&self.functions, 0);
        // SAFETY: the text ends in a zero, and the program is live until it is destroyed.
        unsafe {
            checked(nvrtc.nvrtcCreateProgram(&mut program, text.as_ptr(), null(), 0, null(), null()))?;
            let binary = self.build(program, &options);
            nvrtc.nvrtcDestroyProgram(&mut program);
            binary
        }
    }

    /// # Safety
    /// The program is live.
    unsafe fn build(&self, program: Opaque, options: &[CString]) -> Result<Vec<u8>> {
        type Getter<T> = unsafe extern "C" fn(Opaque, *mut T) -> Status;
        // SAFETY: the caller's, and the bytes have the size that was asked for.
        let fetch = |get_size: Getter<usize>, get: Getter<u8>| unsafe {
            let mut size = 0;
            checked(get_size(program, &mut size))?;
            let mut bytes = vec![0; size];
            checked(get(program, bytes.as_mut_ptr())).map(|()| bytes)
        };
        let (nvrtc, options) = (&self.functions, Vec::from_iter(options.iter().map(|option| option.as_ptr())));
        // SAFETY: the caller's, and each option ends in a zero.
        if unsafe { nvrtc.nvrtcCompileProgram(program, options.len() as c_int, options.as_ptr()) } != 0 {
            let log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)?;
            let log = String::from_utf8_lossy(&log);
            bail!(Device, "NVRTC can't compile a kernel for {}: {}", self.target, log.trim_end_matches('\0').trim());
        }
        match self.target.starts_with("sm_") {
            true => fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN),
            false => fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX),
        }
    }
}
