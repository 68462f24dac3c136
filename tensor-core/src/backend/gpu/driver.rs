//! What CUDA and OpenCL each provide. All work of a device goes into one queue, and is done in order.

use super::disk::Entry;
use crate::backend::profile::Timer;
use crate::dtype::DType;
use crate::error::Result;
use std::any::Any;

/// A driver's name for a block of memory, or for a loaded kernel. No memory is 0.
pub type Handle = usize;

/// The threads of a group, unless a launch states another number. `prelude.c` and the kernels know it too.
pub const GROUP: usize = 256;

/// From this many elements on, a kernel of its own is worth compiling, in which a thread takes many with wide loads.
pub const LARGE: usize = 4096;

/// An argument of a kernel.
#[derive(Clone, Copy)]
pub enum Argument {
    Memory(Handle),
    Word(u64),
    HalfWord(u32),
    /// This many of the next arguments are the fields of one struct, laid out as in C. Only CUDA takes it.
    Struct(usize),
}

/// The shape of a launch.
#[derive(Clone, Copy)]
pub struct Grid {
    pub groups: usize,
    /// Of each group.
    pub threads: usize,
    /// The bytes of dynamic shared memory of each group, which a kernel finds with `shared_memory()`. Only CUDA has it.
    pub shared: usize,
}

/// Groups of the usual size for this many threads. Past a limit the kernel loops, so no driver meets 2^31 threads.
impl From<usize> for Grid {
    fn from(threads: usize) -> Grid {
        Grid { groups: threads.div_ceil(GROUP).min(1 << 22), threads: GROUP, shared: 0 }
    }
}

pub struct Traits {
    pub name: String,
    /// Differs wherever a compiled kernel would.
    pub compiler: String,
    /// The compute capability of a CUDA device, such as 90 for `sm_90`. It is 0 on OpenCL.
    pub architecture: usize,
    pub has_f64: bool,
    /// Whether it is no GPU, but the host's own processor or an emulator on that.
    pub is_processor: bool,
    /// In bytes: all of its memory, and the largest block.
    pub memory: usize,
    pub largest: usize,
    /// The most arguments of a kernel.
    pub arguments: usize,
}

/// A batch of products `a · b` for a vendor's library: all that decides its algorithm.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Gemm {
    /// Of `a`, of `b`, and of the result and the epilogue's vector.
    pub dtypes: [DType; 3],
    pub batch: usize,
    /// `[m, k, n]`.
    pub sizes: [usize; 3],
    /// `a`, `b` and the result, which lies by rows.
    pub matrices: [Matrices; 3],
    pub epilogue: Epilogue,
    /// Whether factors of f32 may be rounded to the digits of an f16.
    pub of_halves: bool,
    /// Whether each factor has one scale.
    pub is_scaled: bool,
}

impl Gemm {
    /// Every address is a multiple of this many bytes.
    pub const ALIGNMENT: usize = 16;
}

/// Matrices of which one axis is dense, counted in elements.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Matrices {
    /// Whether that axis runs down the columns.
    pub by_columns: bool,
    /// The strides of the other axis, and of the batch.
    pub leading: usize,
    pub apart: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Epilogue {
    None,
    /// Adds what the result held before.
    Accumulate,
    /// Adds the vector to each row.
    Bias,
    /// Writes the sum of each row of `a` to the vector. In `gradᵀ · x`, that is the gradient of a bias.
    RowSums,
}

#[derive(Clone, Copy)]
pub struct GemmAddresses {
    pub matrices: [usize; 3],
    pub vector: usize,
    pub scales: [usize; 2],
    /// With its size in bytes.
    pub workspace: (usize, usize),
}

/// Tells, without waiting, whether all work that was queued before it was made is done.
pub type Fence = Box<dyn Fn() -> Result<bool> + Send>;

/// An error for want of memory has the kind `Memory`, and the call may be made again.
pub trait Driver: Any + Send + Sync {
    fn allocate(&self, bytes: usize) -> Result<Handle>;

    /// # Safety
    /// No queued work uses the block, and it is not named again.
    unsafe fn free(&self, memory: Handle);

    /// Queues a small upload, and is done with `bytes` when it returns.
    ///
    /// # Safety
    /// The block is live, and large enough.
    unsafe fn upload(&self, memory: Handle, bytes: &[u8]) -> Result<()>;

    /// Uploads beside the queue, with up to this many threads, and waits for nothing else.
    ///
    /// # Safety
    /// The block is live and large enough, and no queued work uses it.
    unsafe fn upload_aside(&self, memory: Handle, bytes: &[u8], threads: usize) -> Result<()>;

    /// Waits for the queue, and copies with up to this many threads.
    ///
    /// # Safety
    /// The block is live and holds the range, and `to` has room for it.
    unsafe fn download(&self, memory: Handle, offset: usize, to: *mut u8, len: usize, threads: usize) -> Result<()>;

    /// Whether it can [`send`](Self::send) to that device.
    fn reaches(&self, _peer: &dyn Driver) -> bool {
        false
    }

    /// Queues a copy from an address to the start of a block of another device, in order with the work of both.
    ///
    /// # Safety
    /// It [`reaches`](Self::reaches) the peer, and both ranges are live.
    unsafe fn send(&self, _from: usize, _peer: &dyn Driver, _to: Handle, _len: usize) -> Result<()> {
        unreachable!("it reaches no other device")
    }

    /// The kernel of this name in a text. An option replaces the driver's own of that name. The entry gets the bytes
    /// that [`load`](Self::load) takes.
    ///
    /// The compilation may go on after this returns, and then ends before the kernel's first launch is waited for.
    fn compile(&self, name: &str, text: &str, options: &[&str], entry: Option<Entry>) -> Result<Handle>;

    /// # Safety
    /// `compile` made the bytes, with the same `Traits::compiler`.
    unsafe fn load(&self, name: &str, binary: &[u8]) -> Result<Handle>;

    /// # Safety
    /// The kernel takes these arguments, and with them stays within live blocks.
    unsafe fn launch(&self, kernel: Handle, grid: Grid, arguments: &[Argument]) -> Result<()>;

    /// Hands the queue all work that waits for a compilation, so that a library's own calls come after it.
    fn flush(&self) -> Result<()> {
        Ok(())
    }

    fn fence(&self) -> Result<Fence>;

    fn synchronize(&self) -> Result<()>;

    /// Lets `work` queue something, whose time on the device the result tells.
    fn timed(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Timer>;

    /// The device's cuDNN, with the device made current. If it is missing, a profile says what to install.
    #[cfg(feature = "cuda")]
    fn cudnn(&self) -> Option<&super::cuda::cudnn::Cudnn> {
        None
    }

    #[cfg(feature = "dlpack")]
    fn streams(&self) -> Option<&dyn super::foreign::Streams> {
        None
    }

    /// Whether a vendor's library multiplies matrices of this dtype.
    fn has_gemm(&self, _: DType) -> bool {
        false
    }

    /// The bytes of workspace that a product needs, or `None` if the library has no algorithm for it.
    fn plan_gemm(&self, _: &Gemm, _: &GemmAddresses) -> Result<Option<usize>> {
        Ok(None)
    }

    /// # Safety
    /// The product has a plan, and its matrices, vector and workspace lie within live blocks.
    unsafe fn gemm(&self, _: &Gemm, _: &GemmAddresses) -> Result<()> {
        unreachable!("it has no library")
    }
}
