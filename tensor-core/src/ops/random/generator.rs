//! The source of random numbers, and which one a thread uses.

use crate::backend::{Array, Device, Draw, Philox};
use crate::error::{Result, bail};
use crate::tensor::{Tensor, trace};
use std::cell::Cell;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

const STATE_VERSION: u64 = 1;

thread_local! {
    static CURRENT: Cell<Philox> = Cell::new(unseeded());
}

/// Seeded generators have stream 0, so no unseeded thread repeats one, or another thread.
fn unseeded() -> Philox {
    static STREAMS: AtomicU64 = AtomicU64::new(1);
    // The child of a `fork` inherits the hasher's keys. WebAssembly has no processes, and panics if asked for an id.
    let process = if cfg!(target_family = "wasm") { 0 } else { std::process::id() };
    Philox { key: RandomState::new().hash_one(process), stream: STREAMS.fetch_add(1, Relaxed), position: 0 }
}

/// Restarts this thread's random numbers. A thread that never calls it gets other numbers on each run.
///
/// A browser gives WebAssembly no entropy, so there each run starts with the same numbers until this is called.
#[doc(alias = "seed")]
pub fn manual_seed(seed: u64) {
    Generator::new(seed).make_current();
}

/// A source of random numbers: Philox4x32-10, with the seed as its key.
///
/// A seed gives the same numbers on every CPU and GPU and with any number of threads, but for the last bits of a
/// GPU's normal numbers. They are not PyTorch's
/// numbers, and not fit for secrets. Random ops, dropout and new layers draw from their thread's
/// generator, which [`scope`](Self::scope) swaps for another.
///
/// ```
/// use tensor_core::{Generator, prelude::*};
///
/// let mut generator = Generator::new(7);
/// let saved = generator.state();
/// let first = generator.scope(|| Tensor::<f32>::randn([3]));
/// let again = Generator::from_state(&saved)?.scope(|| Tensor::<f32>::randn([3]));
/// assert_eq!(first.to_vec(), again.to_vec());
/// # Ok::<(), tensor_core::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Generator(Philox);

impl Generator {
    /// The generator that [`manual_seed`] would give a thread.
    pub fn new(seed: u64) -> Generator {
        Generator(Philox { key: seed, stream: 0, position: 0 })
    }

    /// One whose numbers repeat neither another epoch's, nor a seeded or unseeded thread's.
    pub(crate) fn for_epoch(seed: u64, epoch: u64) -> Generator {
        Generator(Philox { key: seed, stream: 1 << 63 | epoch, position: 0 })
    }

    /// A copy of this thread's generator as it stands.
    #[doc(alias = "get_rng_state")]
    pub fn current() -> Generator {
        Generator(CURRENT.get())
    }

    /// Makes this thread go on from where this generator stands.
    #[doc(alias = "set_rng_state")]
    pub fn make_current(&self) {
        CURRENT.set(self.0);
    }

    /// Runs `work` with its random numbers drawn from this generator, and leaves the thread's own as it was.
    #[doc(alias = "fork_rng")]
    pub fn scope<R>(&mut self, work: impl FnOnce() -> R) -> R {
        struct Swap<'a>(&'a mut Philox);
        impl Drop for Swap<'_> {
            fn drop(&mut self) {
                *self.0 = CURRENT.replace(*self.0);
            }
        }
        self.0 = CURRENT.replace(self.0);
        let _swap_back = Swap(&mut self.0);
        work()
    }

    /// All that the generator holds, as a tensor for a checkpoint.
    #[doc(alias = "get_state")]
    pub fn state(&self) -> Tensor<u64> {
        Device::readably(|| Tensor::new([STATE_VERSION, self.0.key, self.0.stream, self.0.position]))
    }

    /// The generator that gave this [`state`](Self::state), or an error if it is not one.
    #[doc(alias = "set_state")]
    pub fn from_state(state: &Tensor<u64>) -> Result<Generator> {
        match (state.shape(), &state.to_vec()[..]) {
            ([4], &[STATE_VERSION, key, stream, position]) => Ok(Generator(Philox { key, stream, position })),
            ([_], &[version, ..]) if version != STATE_VERSION => {
                bail!(
                    Format,
                    "from_state: the generator state has version {version}, and only {STATE_VERSION} is known"
                )
            }
            (shape, _) => bail!(Format, "from_state: a generator state has shape [4], not {shape:?}"),
        }
    }
}

/// Draws from this thread's generator. An error leaves the generator where it was.
#[track_caller]
pub(crate) fn draw(op: &'static str, distribution: Draw, device: Device, shape: &[usize]) -> Result<Array> {
    let array = distribution.whole(device, CURRENT.get(), shape).map_err(|error| error.within(op))?;
    reserve(op, distribution, shape).map(|_| array)
}

/// Lets `work` make a draw of its own, from where this thread's generator stands. An error leaves that where it was.
#[track_caller]
pub(super) fn drawing<R>(
    op: &'static str,
    distribution: Draw,
    shape: &[usize],
    work: impl FnOnce(Philox) -> Result<R>,
) -> Result<R> {
    let result = work(CURRENT.get())?;
    reserve(op, distribution, shape).map(|_| result)
}

/// [`draw`], for an op that goes through the host.
#[track_caller]
pub(super) fn draw_readable(op: &'static str, distribution: Draw, shape: &[usize]) -> Result<Array> {
    let array = distribution.readable(CURRENT.get(), shape).map_err(|error| error.within(op))?;
    reserve(op, distribution, shape).map(|_| array)
}

/// Moves this thread's generator past a draw, and says where that starts.
#[track_caller]
pub(crate) fn reserve(op: &'static str, distribution: Draw, shape: &[usize]) -> Result<Philox> {
    trace::refuse(op);
    Ok(CURRENT.replace(distribution.after(CURRENT.get(), shape)?))
}
