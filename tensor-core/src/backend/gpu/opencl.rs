//! The OpenCL driver.

use super::disk::Entry;
use super::driver::{Argument, Driver, Fence, GROUP, Grid, Handle, Traits};
use super::lock;
use crate::backend::DeviceLibrary;
use crate::backend::profile::Timer;
use crate::error::{Error, ErrorKind, Result, bail};
use opencl3::command_queue::{self as queue, CommandQueue};
use opencl3::context::Context;
use opencl3::device::{self, CL_DEVICE_TYPE_ALL, CL_DEVICE_TYPE_CPU, CL_DEVICE_TYPE_GPU, Device};
use opencl3::error_codes::{self as codes, ClError};
use opencl3::event::{CL_COMPLETE, Event};
use opencl3::kernel::{self, Kernel};
use opencl3::memory::{self, CL_MEM_COPY_HOST_PTR, CL_MEM_READ_WRITE};
use opencl3::platform::get_platforms;
use opencl3::program::Program;
use opencl3::types::{CL_BLOCKING, cl_command_queue, cl_event};
use std::cell::RefCell;
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::{null, null_mut, with_exposed_provenance_mut};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

struct OpenCl {
    context: Context,
    queue: Arc<CommandQueue>,
    /// Takes large uploads, which so pass the queued work.
    uploads: CommandQueue,
    /// Takes the work that a profile times, since a queue that keeps times is slower.
    timed_queue: OnceLock<Result<CommandQueue, i32>>,
    options: &'static str,
    is_processor: bool,
    /// A kernel holds its arguments, so one thread at a time sets them and queues it.
    launching: Mutex<()>,
}

/// A runtime on the host's processor compiles in threads of its own, which crash if the process ends under them.
/// So a thread that has queued work there waits for it as it ends.
struct Unfinished(Arc<CommandQueue>);

impl Drop for Unfinished {
    fn drop(&mut self) {
        _ = self.0.finish();
    }
}

thread_local! {
    static UNFINISHED: RefCell<Vec<Unfinished>> = const { RefCell::new(Vec::new()) };
    /// While this thread's work is timed: the queue that it goes into, and its events so far.
    static TIMED: RefCell<Option<(cl_command_queue, Vec<Event>)>> = const { RefCell::new(None) };
}

fn failed(code: impl Into<ClError>) -> Error {
    let error = code.into();
    let no_memory = [codes::CL_MEM_OBJECT_ALLOCATION_FAILURE, codes::CL_OUT_OF_RESOURCES, codes::CL_OUT_OF_HOST_MEMORY];
    let kind = if no_memory.contains(&error.0) { ErrorKind::Memory } else { ErrorKind::Device };
    Error::new(kind, format!("OpenCL reports {error}"))
}

fn pointer(handle: Handle) -> *mut c_void {
    with_exposed_provenance_mut(handle)
}

fn queued(event: Result<cl_event, i32>) -> Result<()> {
    let event = Event::new(event.map_err(failed)?);
    _ = TIMED.try_with(|timed| timed.borrow_mut().as_mut().map(|(_, events)| events.push(event)));
    Ok(())
}

/// Those of all platforms, with GPUs first.
fn devices() -> Result<Vec<Device>> {
    const DRIVER: &str = "install your GPU vendor's OpenCL driver, or PoCL (`pocl-opencl-icd`) to run on the processor";
    let platforms = match get_platforms() {
        Ok(platforms) => platforms,
        Err(ClError(codes::DLOPEN_RUNTIME_LOAD_FAILED)) => {
            bail!(Device, "the OpenCL library (libOpenCL) was not found; {DRIVER}")
        }
        Err(error) => bail!(Device, "OpenCL has no driver ({error}); {DRIVER}"),
    };
    let all = platforms.iter().flat_map(|platform| platform.get_devices(CL_DEVICE_TYPE_ALL).unwrap_or_default());
    let (last, first): (Vec<_>, Vec<_>) = all.map(Device::new).partition(is_processor);
    Ok([first, last].concat())
}

/// Intel's emulator of an FPGA calls itself an accelerator, and Oclgrind every kind at once.
fn is_processor(device: &Device) -> bool {
    !device.dev_type().is_ok_and(|class| class & (CL_DEVICE_TYPE_GPU | CL_DEVICE_TYPE_CPU) == CL_DEVICE_TYPE_GPU)
}

/// The compiler's options.
fn options(device: &Device) -> Result<&'static str, ClError> {
    let exact = device.single_fp_config()? & device::CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT != 0;
    Ok(if exact { "-w -cl-fp32-correctly-rounded-divide-sqrt" } else { "-w" })
}

pub fn count() -> Result<usize> {
    Ok(devices()?.len())
}

pub fn describe(index: usize) -> Result<Traits> {
    let device = devices()?[index];
    let describe = || -> Result<_, ClError> {
        let options = options(&device)?;
        let traits = Traits {
            name: device.name()?,
            compiler: format!("{} {} {} {options}", device.name()?, device.version()?, device.driver_version()?),
            architecture: 0,
            has_f64: device.extensions()?.contains("cl_khr_fp64"),
            is_processor: is_processor(&device),
            memory: device.global_mem_size()?.try_into().unwrap_or(usize::MAX),
            largest: device.max_mem_alloc_size()?.try_into().unwrap_or(usize::MAX),
            arguments: device.max_parameter_size()? / 8,
        };
        Ok((traits, device.max_work_group_size()?))
    };
    let (traits, threads) = describe().map_err(failed)?;
    if threads < GROUP {
        bail!(Device, "{} runs groups of {threads} threads, and {GROUP} are needed", traits.name);
    }
    Ok(traits)
}

pub fn libraries(index: usize) -> Result<Vec<DeviceLibrary>> {
    let device = devices()?[index];
    let describe = || -> Result<_, ClError> {
        let flushes = device.single_fp_config()? & device::CL_FP_DENORM == 0;
        let note = if flushes { ", which takes subnormal f32 for zero" } else { "" };
        Ok(format!("{} ({}){note}", device.driver_version()?, device.version()?.trim()))
    };
    Ok(vec![DeviceLibrary { name: "OpenCL driver", found: describe().map_err(failed) }])
}

pub fn open(index: usize) -> Result<(Box<dyn Driver>, Traits)> {
    let (device, traits) = (devices()?[index], describe(index)?);
    let (context, options) = (Context::from_device(&device).map_err(failed)?, options(&device).map_err(failed)?);
    let new_queue = || CommandQueue::create_default(&context, 0).map_err(failed);
    let (queue, uploads) = (Arc::new(new_queue()?), new_queue()?);
    let (is_processor, (timed_queue, launching)) = (traits.is_processor, Default::default());
    Ok((Box::new(OpenCl { context, queue, uploads, timed_queue, options, is_processor, launching }), traits))
}

impl OpenCl {
    /// Where this thread's work goes, which is `usual` unless it is being timed.
    fn queue_or(usual: &CommandQueue) -> cl_command_queue {
        let timed = TIMED.try_with(|timed| timed.borrow().as_ref().map(|(queue, _)| *queue));
        timed.ok().flatten().unwrap_or(usual.get())
    }

    fn queue(&self) -> cl_command_queue {
        OpenCl::queue_or(&self.queue)
    }

    /// The most threads that a group of this kernel can have, which may be fewer than the device's.
    fn most_threads(&self, name: &str, program: &Program) -> Result<usize> {
        Kernel::create(program, name)
            .and_then(|kernel| kernel.get_work_group_size(self.context.default_device()))
            .map_err(failed)
    }
}

/// The kernel is never released, and keeps its program alive.
fn kernel_of(name: &str, program: &Program) -> Result<Handle> {
    Ok(std::mem::ManuallyDrop::new(Kernel::create(program, name).map_err(failed)?).get().expose_provenance())
}

impl Driver for OpenCl {
    fn allocate(&self, bytes: usize) -> Result<Handle> {
        // SAFETY: the context is live, and no host memory is named.
        let buffer = unsafe { memory::create_buffer(self.context.get(), CL_MEM_READ_WRITE, bytes, null_mut()) };
        Ok(buffer.map_err(failed)?.expose_provenance())
    }

    unsafe fn free(&self, memory: Handle) {
        // SAFETY: the caller's.
        _ = unsafe { memory::release_mem_object(pointer(memory)) };
    }

    unsafe fn upload(&self, memory: Handle, bytes: &[u8]) -> Result<()> {
        let (queue, to, from, len) = (self.queue(), pointer(memory), bytes.as_ptr().cast::<c_void>(), bytes.len());
        // SAFETY: the caller's. The stage has read the bytes when it is made, and outlives its copy though it is released.
        unsafe {
            let stage = memory::create_buffer(self.context.get(), CL_MEM_COPY_HOST_PTR, len, from.cast_mut());
            let stage = stage.map_err(failed)?;
            let outcome = queued(queue::enqueue_copy_buffer(queue, stage, to, 0, 0, len, 0, null()));
            _ = memory::release_mem_object(stage);
            outcome
        }
    }

    unsafe fn upload_aside(&self, memory: Handle, bytes: &[u8], _: usize) -> Result<()> {
        let (queue, to, from) = (OpenCl::queue_or(&self.uploads), pointer(memory), bytes.as_ptr().cast());
        // SAFETY: the caller's, and it has read the bytes when it returns.
        queued(unsafe { queue::enqueue_write_buffer(queue, to, CL_BLOCKING, 0, bytes.len(), from, 0, null()) })?;
        self.uploads.finish().map_err(failed)
    }

    unsafe fn download(&self, memory: Handle, offset: usize, to: *mut u8, len: usize, _: usize) -> Result<()> {
        let (queue, from) = (self.queue(), pointer(memory));
        // SAFETY: the caller's, and the read is over when it returns.
        queued(unsafe { queue::enqueue_read_buffer(queue, from, CL_BLOCKING, offset, len, to.cast(), 0, null()) })
    }

    fn compile(&self, name: &str, text: &str, options: &[&str], entry: Option<Entry>) -> Result<Handle> {
        assert!(options.is_empty(), "only CUDA kernels have options");
        let build = |text: &str| {
            Program::create_and_build_from_source(&self.context, text, self.options)
                .map_err(|log| Error::new(ErrorKind::Device, format!("OpenCL can't compile a kernel: {log}")))
        };
        let mut program = build(text)?;
        if self.most_threads(name, &program)? < GROUP {
            // Told the size of a group, a compiler gives each thread fewer registers.
            program = build(&format!("#define STATES_GROUP_SIZE\n{text}"))?;
        }
        let kernel = kernel_of(name, &program)?;
        _ = entry.and_then(|entry| Some(entry.write(program.get_binaries().ok()?.first()?)));
        Ok(kernel)
    }

    unsafe fn load(&self, name: &str, binary: &[u8]) -> Result<Handle> {
        kernel_of(name, &Program::create_and_build_from_binary(&self.context, &[binary], self.options).map_err(failed)?)
    }

    unsafe fn launch(&self, kernel: Handle, grid: Grid, arguments: &[Argument]) -> Result<()> {
        assert!(grid.shared == 0, "only CUDA kernels have dynamic shared memory");
        if self.is_processor {
            _ = UNFINISHED.try_with(|queues| {
                if !queues.borrow().iter().any(|known| Arc::ptr_eq(&known.0, &self.queue)) {
                    queues.borrow_mut().push(Unfinished(self.queue.clone()));
                }
            });
        }
        let (_alone, queue, kernel) = (lock(&self.launching), self.queue(), pointer(kernel));
        // SAFETY: the caller's. Each argument is copied as it is set.
        unsafe {
            for (place, argument) in (0..).zip(arguments) {
                let (size, value) = match argument {
                    Argument::Memory(handle) => (size_of::<Handle>(), std::ptr::from_ref(handle).cast()),
                    Argument::Word(word) => (size_of::<u64>(), std::ptr::from_ref(word).cast()),
                    Argument::HalfWord(half) => (size_of::<u32>(), std::ptr::from_ref(half).cast()),
                    Argument::Struct(_) => unreachable!("only CUDA kernels take structs"),
                };
                kernel::set_kernel_arg(kernel, place, size, value).map_err(failed)?;
            }
            let threads = grid.groups * grid.threads;
            match queue::enqueue_nd_range_kernel(queue, kernel, 1, null(), &threads, &grid.threads, 0, null()) {
                Err(codes::CL_INVALID_WORK_GROUP_SIZE) => bail!(
                    Device,
                    "this device can't run the op's kernel in groups of {} threads; split the op, or run it on the CPU",
                    grid.threads
                ),
                outcome => queued(outcome)?,
            }
        }
        // Some drivers start nothing until they are told to.
        self.queue.flush().map_err(failed)
    }

    /// Each queue is finished before the other goes on, which keeps the order.
    fn timed(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Timer> {
        let create = || CommandQueue::create_default(&self.context, queue::CL_QUEUE_PROFILING_ENABLE);
        let queue = self.timed_queue.get_or_init(|| create().map_err(|error| error.0));
        let queue = queue.as_ref().map_err(|&code| failed(code))?;
        self.synchronize()?;
        TIMED.set(Some((queue.get(), Vec::new())));
        let outcome = catch_unwind(AssertUnwindSafe(work));
        let (events, finished) = (TIMED.take().map(|(_, events)| events), queue.finish());
        outcome.unwrap_or_else(|panic| resume_unwind(panic)).and(finished.map_err(failed))?;
        let time = |event: &Event| Ok(event.profiling_command_end()?.saturating_sub(event.profiling_command_start()?));
        let nanoseconds = events.iter().flatten().map(time).sum::<Result<u64, ClError>>().map_err(failed);
        Ok(Box::new(|| nanoseconds.map(Duration::from_nanos)))
    }

    fn fence(&self) -> Result<Fence> {
        // SAFETY: it names no other event.
        let marker = unsafe { self.queue.enqueue_marker_with_wait_list(&[]) }.map_err(failed)?;
        self.queue.flush().map_err(failed)?;
        Ok(Box::new(move || Ok(marker.command_execution_status().map_err(failed)?.0 <= CL_COMPLETE)))
    }

    fn synchronize(&self) -> Result<()> {
        self.queue.finish().map_err(failed)
    }
}
