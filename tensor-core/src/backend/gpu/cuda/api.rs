//! The functions of the CUDA driver, and its contexts, streams and events.

use crate::backend::gpu::loader::{self, Loaded, functions};
use crate::error::{Error, ErrorKind, Result, bail};
use cudarc::driver::sys;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem::offset_of;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

/// A pointer that only the driver or the device follows.
pub type Opaque = usize;
pub type Status = c_int;

const OUT_OF_MEMORY: Status = 2;
const NO_DEVICE: Status = 100;
const NOT_READY: Status = 600;

/// `CUlaunchConfig`.
#[repr(C)]
pub struct LaunchConfig {
    pub groups: [c_uint; 3],
    pub threads: [c_uint; 3],
    pub shared: c_uint,
    pub stream: Opaque,
    pub attributes: &'static Attribute,
    pub attribute_count: c_uint,
}

/// `CUlaunchAttribute`.
#[repr(C)]
pub struct Attribute {
    id: sys::CUlaunchAttributeID,
    value: [u64; 8],
}

impl Attribute {
    /// Programmatic dependent launch.
    pub const OVERLAPS: Attribute = Attribute {
        id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
        value: [1, 0, 0, 0, 0, 0, 0, 0],
    };
}

const _: () = {
    assert!(size_of::<LaunchConfig>() == size_of::<sys::CUlaunchConfig>());
    assert!(offset_of!(LaunchConfig, attributes) == offset_of!(sys::CUlaunchConfig, attrs));
    assert!(size_of::<Attribute>() == size_of::<sys::CUlaunchAttribute>());
    assert!(offset_of!(Attribute, value) == offset_of!(sys::CUlaunchAttribute, value));
};
const NON_BLOCKING: c_uint = 1;

functions! {
    pub struct Functions {
        fn cuInit(flags: c_uint) -> Status;
        fn cuDriverGetVersion(version: *mut c_int) -> Status;
        fn cuGetErrorName(status: Status, name: *mut *const c_char) -> Status;
        fn cuDeviceGetCount(count: *mut c_int) -> Status;
        fn cuDeviceGet(device: *mut c_int, index: c_int) -> Status;
        fn cuDeviceGetName(name: *mut c_char, room: c_int, device: c_int) -> Status;
        fn cuDeviceGetAttribute(value: *mut c_int, attribute: c_int, device: c_int) -> Status;
        fn cuDeviceTotalMem_v2(bytes: *mut usize, device: c_int) -> Status;
        fn cuDevicePrimaryCtxRetain(context: *mut Opaque, device: c_int) -> Status;
        fn cuCtxGetCurrent(context: *mut Opaque) -> Status;
        fn cuCtxSetCurrent(context: Opaque) -> Status;
        fn cuCtxEnablePeerAccess(peer: Opaque, flags: c_uint) -> Status;
        fn cuStreamCreate(stream: *mut Opaque, flags: c_uint) -> Status;
        fn cuStreamCreateWithPriority(stream: *mut Opaque, flags: c_uint, priority: c_int) -> Status;
        fn cuStreamQuery(stream: Opaque) -> Status;
        fn cuStreamSynchronize(stream: Opaque) -> Status;
        fn cuStreamWaitEvent(stream: Opaque, event: Opaque, flags: c_uint) -> Status;
        fn cuEventCreate(event: *mut Opaque, flags: c_uint) -> Status;
        fn cuEventRecord(event: Opaque, stream: Opaque) -> Status;
        fn cuEventQuery(event: Opaque) -> Status;
        fn cuEventSynchronize(event: Opaque) -> Status;
        fn cuEventElapsedTime(milliseconds: *mut f32, start: Opaque, end: Opaque) -> Status;
        fn cuEventDestroy_v2(event: Opaque) -> Status;
        fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize) -> Status;
        fn cuMemAlloc_v2(block: *mut Opaque, bytes: usize) -> Status;
        fn cuMemFree_v2(block: Opaque) -> Status;
        fn cuMemHostAlloc(block: *mut Opaque, bytes: usize, flags: c_uint) -> Status;
        fn cuMemcpyHtoDAsync_v2(to: Opaque, from: *const u8, len: usize, stream: Opaque) -> Status;
        fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: Opaque, len: usize, stream: Opaque) -> Status;
        fn cuMemcpyPeerAsync(
            to: Opaque, to_context: Opaque, from: Opaque, from_context: Opaque, len: usize, stream: Opaque,
        ) -> Status;
        fn cuModuleLoadData(module: *mut Opaque, image: *const u8) -> Status;
        fn cuModuleGetFunction(kernel: *mut Opaque, module: Opaque, name: *const c_char) -> Status;
        fn cuFuncSetAttribute(kernel: Opaque, attribute: c_int, value: c_int) -> Status;
        fn cuLaunchKernelEx(
            config: *const LaunchConfig, kernel: Opaque, arguments: *mut *mut c_void, extra: *mut *mut c_void,
        ) -> Status;
    }
}

/// The driver, once it has started.
pub struct Api {
    functions: Functions,
    pub path: PathBuf,
    /// The newest CUDA that it runs, as `[major, minor]`.
    pub version: [u32; 2],
    pub devices: usize,
}

impl std::ops::Deref for Api {
    type Target = Functions;

    fn deref(&self) -> &Functions {
        &self.functions
    }
}

impl Api {
    /// A failure is not kept, so the next call tries again.
    pub fn get() -> Result<&'static Api> {
        static API: OnceLock<Api> = OnceLock::new();
        match API.get() {
            Some(api) => Ok(api),
            None => loader::find_driver(Api::start).map(|api| API.get_or_init(|| api)),
        }
    }

    fn start(loaded: &Loaded) -> Result<Api> {
        let mut api =
            Api { functions: Functions::bind(loaded)?, path: loaded.path.clone(), version: [0; 2], devices: 0 };
        // SAFETY: each call only writes its number.
        unsafe {
            let version = api.made(|version| api.cuDriverGetVersion(version))? as u32;
            api.version = [version / 1000, version % 1000 / 10];
            if api.version[0] < 12 {
                bail!(Device, "it runs CUDA {}.{} at most, and 12 is needed", api.version[0], api.version[1]);
            }
            let status = api.cuInit(0);
            if status != NO_DEVICE {
                api.checked(status)?;
                api.devices = api.made(|count| api.cuDeviceGetCount(count))? as usize;
            }
        }
        Ok(api)
    }

    #[inline]
    pub fn checked(&self, status: Status) -> Result<()> {
        if status == 0 { Ok(()) } else { Err(self.failure(status)) }
    }

    #[cold]
    fn failure(&self, status: Status) -> Error {
        let mut name = std::ptr::null();
        // SAFETY: it writes a pointer to a static text, or else fails.
        let name =
            unsafe { (self.cuGetErrorName(status, &mut name) == 0).then(|| CStr::from_ptr(name).to_string_lossy()) };
        let kind = if status == OUT_OF_MEMORY { ErrorKind::Memory } else { ErrorKind::Device };
        Error::new(kind, format!("CUDA reports {}", name.unwrap_or_else(|| format!("error {status}").into())))
    }

    /// The value that a function writes through a pointer.
    pub fn made<T: Default>(&self, make: impl FnOnce(&mut T) -> Status) -> Result<T> {
        let mut value = T::default();
        self.checked(make(&mut value)).map(|()| value)
    }

    fn is_ready(&self, status: Status) -> Result<bool> {
        if status == NOT_READY { Ok(false) } else { self.checked(status).map(|()| true) }
    }
}

/// A stream with its context. Neither is ever released.
#[derive(Clone, Copy)]
pub struct Stream {
    pub api: &'static Api,
    pub context: Opaque,
    pub id: Opaque,
}

impl Stream {
    /// It neither waits for what other libraries in the process put into the default stream, nor holds that up.
    ///
    /// # Safety
    /// The context is retained for good.
    pub unsafe fn new(api: &'static Api, context: Opaque) -> Result<Stream> {
        let stream = Stream { api, context, id: 0 };
        stream.enter()?;
        // SAFETY: it writes the one pointer.
        Ok(Stream { id: api.made(|id| unsafe { api.cuStreamCreate(id, NON_BLOCKING) })?, ..stream })
    }

    /// Another stream of the device, whose kernels start before those that wait in this one.
    #[cfg(feature = "mpi")]
    pub fn urgent(&self) -> Result<Stream> {
        let api = self.enter()?;
        // SAFETY: it writes the one pointer.
        Ok(Stream { id: api.made(|id| unsafe { api.cuStreamCreateWithPriority(id, NON_BLOCKING, -1) })?, ..*self })
    }

    /// Makes the device current, whatever this thread used last.
    #[inline]
    pub fn enter(&self) -> Result<&'static Api> {
        // SAFETY: the context is live.
        self.api.checked(unsafe { self.api.cuCtxSetCurrent(self.context) }).map(|()| self.api)
    }

    /// Makes a call of the driver with the device current.
    #[inline]
    pub fn call(&self, call: impl FnOnce(&Api) -> Status) -> Result<()> {
        self.api.checked(call(self.enter()?))
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        self.call(|api| unsafe { api.cuStreamSynchronize(self.id) })
    }

    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is live.
        self.api.is_ready(unsafe { self.enter()?.cuStreamQuery(self.id) })
    }

    /// Holds later work of this stream back until the event has passed, which may be of another device.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        // SAFETY: both are live.
        self.call(|api| unsafe { api.cuStreamWaitEvent(self.id, event.id, 0) })
    }

    /// An event that is not recorded yet. One that keeps no time is faster.
    pub fn event(&self, keeps_time: bool) -> Result<Event> {
        const DISABLE_TIMING: c_uint = 2;
        let (api, flags) = (self.enter()?, if keeps_time { 0 } else { DISABLE_TIMING });
        // SAFETY: it writes the one pointer.
        Ok(Event { stream: *self, id: api.made(|id| unsafe { api.cuEventCreate(id, flags) })? })
    }

    /// An event after all that is queued.
    pub fn mark(&self) -> Result<Event> {
        let event = self.event(false)?;
        event.record().map(|()| event)
    }
}

/// A point in a stream.
pub struct Event {
    stream: Stream,
    id: Opaque,
}

impl Event {
    /// Moves it to the end of its stream.
    pub fn record(&self) -> Result<()> {
        // SAFETY: both are live.
        self.stream.call(|api| unsafe { api.cuEventRecord(self.id, self.stream.id) })
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: it is live.
        self.stream.call(|api| unsafe { api.cuEventSynchronize(self.id) })
    }

    pub fn has_passed(&self) -> Result<bool> {
        // SAFETY: it is live.
        self.stream.api.is_ready(unsafe { self.stream.enter()?.cuEventQuery(self.id) })
    }

    /// Waits for it, and gives the time by the device's own clock. Both must keep time.
    pub fn since(&self, start: &Event) -> Result<Duration> {
        self.synchronize()?;
        let api = self.stream.api;
        // SAFETY: both are live, and it writes the one number.
        let milliseconds: f32 = api.made(|time| unsafe { api.cuEventElapsedTime(time, start.id, self.id) })?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: it is not named again, and the driver keeps it for any stream that still waits for it.
        unsafe { self.stream.api.cuEventDestroy_v2(self.id) };
    }
}
