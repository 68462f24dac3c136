//! NCCL's collectives. They have a stream of their own, so that kernels go on meanwhile.

use super::api::{Event, Opaque, Status, Stream};
use super::optional;
use crate::backend::Array;
use crate::backend::collective::{InFlight, Invitation, Link};
use crate::backend::gpu::driver::Driver;
use crate::backend::gpu::loader::{NCCL, functions};
use crate::backend::gpu::{Gpu, lock};
use crate::dtype::DType;
use crate::error::{Result, bail};
use std::ffi::{CStr, c_char, c_int};
use std::path::PathBuf;
use std::sync::Mutex;

/// Of `ncclDataType_t`, and `ncclAvg`. That divides each term first, so a sum overflows only if the mean does.
const BYTES: c_int = 1;
const FLOAT32: c_int = 7;
const FLOAT64: c_int = 8;
const AVERAGE: c_int = 4;

/// `ncclUniqueId`, which is passed by value.
#[repr(C)]
struct UniqueId(Invitation);

functions! {
    struct Functions {
        fn ncclGetVersion(version: *mut c_int) -> Status;
        fn ncclGetErrorString(status: Status) -> *const c_char;
        fn ncclGetUniqueId(id: *mut UniqueId) -> Status;
        fn ncclCommInitRank(communicator: *mut Opaque, ranks: c_int, id: UniqueId, rank: c_int) -> Status;
        fn ncclCommGetAsyncError(communicator: Opaque, status: *mut Status) -> Status;
        fn ncclCommDestroy(communicator: Opaque) -> Status;
        fn ncclAllReduce(
            from: Opaque, to: Opaque, count: usize, dtype: c_int, op: c_int, communicator: Opaque, stream: Opaque,
        ) -> Status;
        fn ncclBroadcast(
            from: Opaque, to: Opaque, count: usize, dtype: c_int, root: c_int, communicator: Opaque, stream: Opaque,
        ) -> Status;
    }
}

pub struct Nccl {
    functions: Functions,
    pub path: PathBuf,
    pub version: [u32; 2],
}

impl Nccl {
    /// Finds a build for this major version of CUDA or an older one, and takes nothing from the device yet.
    pub fn find(cuda: u32) -> Result<Nccl> {
        NCCL.find_up_to(cuda, |loaded| {
            let (functions, mut number) = (Functions::bind(loaded)?, 0);
            // SAFETY: it writes the one number.
            unsafe { functions.ncclGetVersion(&mut number) };
            if number < 21000 {
                bail!(Device, "it is older than 2.10");
            }
            Ok(Nccl {
                functions,
                path: loaded.path.clone(),
                version: [number as u32 / 10000, number as u32 / 100 % 100],
            })
        })
    }

    fn checked(&self, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it gives a constant text for any number.
        let text = unsafe { CStr::from_ptr(self.functions.ncclGetErrorString(status)) }.to_string_lossy();
        bail!(Device, "NCCL reports {text}; NCCL_DEBUG=WARN makes it say more")
    }
}

impl Gpu {
    fn nccl(&self) -> Option<(&Nccl, Stream)> {
        let cuda = self.cuda()?;
        Some((optional(&cuda.nccl, || Nccl::find(cuda.version))?, cuda.stream))
    }

    pub fn has_nccl(&self) -> bool {
        self.nccl().is_some()
    }

    pub fn invite(&self) -> Result<Invitation> {
        let ((nccl, queue), mut id) = (self.nccl().expect("it has the library"), UniqueId([0; 128]));
        queue.enter()?;
        // SAFETY: it writes the one id.
        nccl.checked(unsafe { nccl.functions.ncclGetUniqueId(&mut id) }).map(|()| id.0)
    }

    pub fn join(&'static self, invitation: Invitation, rank: usize, ranks: usize) -> Result<Box<dyn Link>> {
        let (nccl, queue) = self.nccl().expect("it has the library");
        // NCCL takes its buffers from the driver.
        self.empty_cache()?;
        let (stream, mut id) = (queue.urgent()?, 0);
        // SAFETY: it writes the one pointer, and the device is current.
        let status =
            unsafe { nccl.functions.ncclCommInitRank(&mut id, ranks as c_int, UniqueId(invitation), rank as c_int) };
        nccl.checked(status)?;
        Ok(Box::new(Communicator { gpu: self, nccl, id: Mutex::new(id), rank, queue, stream }))
    }
}

struct Communicator {
    gpu: &'static Gpu,
    nccl: &'static Nccl,
    id: Mutex<Opaque>,
    rank: usize,
    /// The stream of the device's kernels, and our own.
    queue: Stream,
    stream: Stream,
}

/// Keeps an array from the pool and from kernels until the queue waits for the collective that uses it.
struct Lent {
    array: Array,
    gpu: &'static Gpu,
    done: Event,
}

impl Lent {
    fn take_back(&self) -> Result<Array> {
        let cuda = self.gpu.cuda().expect("it has joined");
        // The wait is for the kernels from here on, and the first of them must not start early.
        cuda.flush().and_then(|()| cuda.stream.wait_for(&self.done)).map(|()| self.array.clone())
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        // A device that has failed says so at its next use.
        _ = self.take_back();
    }
}

impl Communicator {
    /// Starts a collective on a contiguous array, after all that is queued. `call` gets its address and the communicator.
    fn start(&self, array: Array, call: &dyn Fn(Opaque, Opaque) -> Status) -> Result<Lent> {
        let (address, id, mut status) = (self.gpu.address(&array), lock(&self.id), 0);
        // SAFETY: it writes the one number.
        self.nccl.checked(unsafe { self.nccl.functions.ncclCommGetAsyncError(*id, &mut status) })?;
        self.nccl.checked(status)?;
        self.gpu.library_call("NCCL", &[], &[&array], || {
            self.stream.wait_for(&self.queue.mark()?)?;
            self.nccl.checked(if array.numel() == 0 { 0 } else { call(address, *id) })
        })?;
        Ok(Lent { array, gpu: self.gpu, done: self.stream.mark()? })
    }
}

impl Link for Communicator {
    fn average(&self, mut own: Array) -> Result<InFlight> {
        assert!(matches!(own.dtype(), DType::Float32 | DType::Float64));
        if !(own.layout().is_contiguous() && own.is_writable()) {
            own = own.copied()?;
        }
        let (nccl, count) = (&self.nccl.functions, own.numel());
        let dtype = if own.dtype() == DType::Float32 { FLOAT32 } else { FLOAT64 };
        // SAFETY: the array has that many, and nothing else holds it.
        let lent = self
            .start(own, &|at, id| unsafe { nccl.ncclAllReduce(at, at, count, dtype, AVERAGE, id, self.stream.id) })?;
        Ok(Box::new(move || lent.take_back()))
    }

    fn broadcast(&self, own: &Array, root: usize) -> Result<Array> {
        let array =
            if self.rank == root { own.contiguous() } else { Array::on_gpu(self.gpu, own.kind(), own.shape()) }?;
        let (nccl, bytes, root) = (&self.nccl.functions, own.numel() * own.dtype().size(), root as c_int);
        // SAFETY: the array has that many. It is new, or it is the root's, which is only read.
        self.start(array, &|at, id| unsafe { nccl.ncclBroadcast(at, at, bytes, BYTES, root, id, self.stream.id) })?
            .take_back()
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if self.stream.synchronize().is_ok() {
            // SAFETY: it is live and idle, and is not named again.
            unsafe { self.nccl.functions.ncclCommDestroy(*lock(&self.id)) };
        }
    }
}
