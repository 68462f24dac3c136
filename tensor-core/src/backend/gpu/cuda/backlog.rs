//! Work that waits on the host, behind a kernel that is still being compiled.
//!
//! The program meanwhile goes on to its next ops, whose kernels so compile side by side. The work reaches the stream in
//! the order in which it came. Whatever can't wait, such as a download, first flushes all of it.

use super::Cuda;
use super::kernel::Kernel;
use crate::backend::gpu::lock;
use crate::error::{Result, bail};
use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

/// A program that never reads a result gets no further ahead than this.
const MOST_STEPS: usize = 1 << 14;

type Work = Box<dyn FnOnce(&Cuda) -> Result<()> + Send>;

#[derive(Default)]
pub struct Backlog {
    /// Whether new work has to come here. It is cleared only once the last step is in the stream.
    is_open: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Each with the kernel that it launches, if it does.
    steps: VecDeque<(Option<&'static Kernel>, Work)>,
    /// The op of a step that fails has long returned its results, which any thread may hold. So the failure stays.
    failure: Option<String>,
}

impl Backlog {
    #[inline]
    pub fn is_open(&self) -> bool {
        self.is_open.load(Acquire)
    }

    /// Adds a step, and runs those that are ready.
    #[cold]
    pub fn push(&self, cuda: &Cuda, kernel: Option<&'static Kernel>, work: Work) -> Result<()> {
        let mut state = lock(&self.state);
        self.is_open.store(true, Release);
        state.steps.push_back((kernel, work));
        self.run(cuda, &mut state, MOST_STEPS)
    }

    /// Waits for the compilers, and puts all steps into the stream.
    #[inline]
    pub fn flush(&self, cuda: &Cuda) -> Result<()> {
        if self.is_open() { self.run(cuda, &mut lock(&self.state), 0) } else { Ok(()) }
    }

    /// Runs the steps that are ready, and as many more as leave `most_left`.
    #[cold]
    fn run(&self, cuda: &Cuda, state: &mut State, most_left: usize) -> Result<()> {
        while let (None, Some((kernel, _))) = (&state.failure, state.steps.front()) {
            if kernel.is_some_and(Kernel::is_compiling) && state.steps.len() <= most_left {
                return Ok(());
            }
            let (_, work) = state.steps.pop_front().expect("there is a step");
            state.failure = work(cuda).err().map(|error| error.to_string());
        }
        if let Some(failure) = &state.failure {
            state.steps.clear();
            bail!(
                Device,
                "an earlier op could not be run, so the device is of no more use; with TENSOR_CORE_COMPILE_THREADS=0, that \
                op fails by itself: {failure}"
            );
        }
        self.is_open.store(false, Release);
        Ok(())
    }
}
