//! Kernels, which are compiled side by side on threads of their own, and their launch.

use super::api::{Attribute, LaunchConfig, Opaque, Stream};
use crate::backend::gpu::driver::{Argument, Grid, Handle};
use crate::backend::gpu::lock;
use crate::error::{Result, bail};
use cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
use smallvec::SmallVec;
use std::cell::RefCell;
use std::ffi::{CString, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, OnceLock};

/// NVRTC recurses deeply on long formulas.
const COMPILER_STACK: usize = 16 << 20;

/// It is never unloaded, and its address is its [`Handle`].
pub struct Kernel {
    name: String,
    /// Set once its compilation is over.
    function: OnceLock<Result<Opaque>>,
    /// The dynamic shared memory that it has asked for so far.
    shared_limit: Mutex<usize>,
}

/// # Safety
/// NVRTC made the bytes.
pub unsafe fn load(stream: &Stream, name: &str, binary: &[u8]) -> Result<Opaque> {
    let (api, name) = (stream.enter()?, CString::new(name).expect("a name holds no zero"));
    // SAFETY: the caller's. The module is never unloaded.
    unsafe {
        let module = api.made(|module| api.cuModuleLoadData(module, binary.as_ptr()))?;
        api.made(|kernel| api.cuModuleGetFunction(kernel, module, name.as_ptr()))
    }
}

impl Kernel {
    fn new(name: &str, function: OnceLock<Result<Opaque>>) -> &'static Kernel {
        Box::leak(Box::new(Kernel { name: name.into(), function, shared_limit: Mutex::default() }))
    }

    pub fn loaded(name: &str, function: Opaque) -> &'static Kernel {
        Kernel::new(name, Ok(function).into())
    }

    pub fn handle(&'static self) -> Handle {
        std::ptr::from_ref(self).expose_provenance()
    }

    /// # Safety
    /// [`handle`](Self::handle) gave it.
    pub unsafe fn from_handle(handle: Handle) -> &'static Kernel {
        // SAFETY: the caller's.
        unsafe { &*std::ptr::with_exposed_provenance(handle) }
    }

    pub fn is_compiling(&self) -> bool {
        self.function.get().is_none()
    }

    pub fn is_loaded(&self) -> bool {
        matches!(self.function.get(), Some(Ok(_)))
    }

    /// Waits for its compilation. If it `overlaps`, it is set up on the card while the kernel before it still runs.
    ///
    /// # Safety
    /// As for `Driver::launch`. One that overlaps starts by waiting for that kernel.
    pub unsafe fn launch(&self, stream: &Stream, grid: Grid, arguments: &[Argument], overlaps: bool) -> Result<()> {
        let function = match self.function.wait() {
            Ok(function) => *function,
            Err(error) => bail!(Device, "{}: {error}", self.name),
        };
        if grid.shared > 0 {
            // Unasked, it gets 48 KB less its static shared memory.
            let mut limit = lock(&self.shared_limit);
            if grid.shared > *limit {
                let attribute = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES as c_int;
                // SAFETY: the kernel is loaded.
                stream.call(|api| unsafe { api.cuFuncSetAttribute(function, attribute, grid.shared as c_int) })?;
                *limit = grid.shared;
            }
        }
        let (mut words, mut places) = (SmallVec::new(), SmallVec::new());
        pack(arguments, &mut words, &mut places);
        let config = LaunchConfig {
            groups: [grid.groups as u32, 1, 1],
            threads: [grid.threads as u32, 1, 1],
            shared: grid.shared as u32,
            stream: stream.id,
            attributes: &Attribute::OVERLAPS,
            attribute_count: overlaps.into(),
        };
        // SAFETY: the caller's. The driver copies the arguments.
        stream.call(|api| unsafe { api.cuLaunchKernelEx(&config, function, places.as_mut_ptr(), null_mut()) })
    }
}

/// Lays the arguments out in `words` as the driver reads them, with the place of each of the kernel's parameters.
fn pack(arguments: &[Argument], words: &mut SmallVec<[u64; 64]>, places: &mut SmallVec<[*mut c_void; 64]>) {
    words.resize(arguments.len(), 0);
    // The fields left in the current struct, and whether the upper half of the last word is free for one.
    let (words, mut used, mut fields, mut has_room) = (&mut words[..], 0, 0, false);
    for argument in arguments {
        if fields == 0 {
            places.push(std::ptr::without_provenance_mut(used));
            (fields, has_room) = (1, false);
        }
        fields -= 1;
        match *argument {
            Argument::Struct(count) => fields += count,
            Argument::HalfWord(half) if has_room => words[used - 1] |= u64::from(half) << 32,
            Argument::HalfWord(half) => (words[used], used) = (half.into(), used + 1),
            Argument::Memory(handle) => (words[used], used) = (handle as u64, used + 1),
            Argument::Word(word) => (words[used], used) = (word, used + 1),
        }
        has_room = !has_room && matches!(argument, Argument::HalfWord(_));
    }
    let first = words.as_mut_ptr();
    places.iter_mut().for_each(|place| *place = first.wrapping_add(place.addr()).cast());
}

/// Compiles a kernel and loads it.
pub type Build = Arc<dyn Fn() -> Result<Opaque> + Send + Sync>;

/// The kernels that a thread has started. It waits for them as it ends, since the end of a process destroys NVRTC's
/// globals under any compilation that still runs.
struct Started(Vec<&'static Kernel>);

impl Drop for Started {
    fn drop(&mut self) {
        // Windows has ended the other threads by then.
        if cfg!(unix) {
            self.0.iter().for_each(|kernel| _ = kernel.function.wait());
        }
    }
}

thread_local! {
    static STARTED: RefCell<Started> = const { RefCell::new(Started(Vec::new())) };
}

impl Kernel {
    /// Starts to build it on another thread, once fewer than `most` of this thread's kernels are being built. `None` if
    /// no thread can be had.
    pub fn start(name: &str, most: usize, build: Build) -> Option<&'static Kernel> {
        let start = |started: &RefCell<Started>| {
            let running = &mut started.borrow_mut().0;
            running.retain(|kernel| kernel.is_compiling());
            if running.len() >= most {
                running.remove(0).function.wait();
            }
            let kernel = Kernel::new(name, OnceLock::new());
            let finish = move || {
                let outcome = catch_unwind(AssertUnwindSafe(|| build()));
                _ = kernel.function.set(outcome.unwrap_or_else(|_| bail!(Device, "its compilation has panicked")));
            };
            std::thread::Builder::new().name("nvrtc".into()).stack_size(COMPILER_STACK).spawn(finish).ok()?;
            running.push(kernel);
            Some(kernel)
        };
        STARTED.try_with(start).ok()?
    }
}
