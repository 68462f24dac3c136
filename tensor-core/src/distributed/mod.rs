//! Data-parallel training, with the `mpi` feature. Start the program with `mpirun -n 2 --bind-to none`.
//!
//! Tensors on CUDA devices travel by NCCL if each rank has a card of its own, and all others through the host, by MPI.
//!
//! ```no_run
//! use tensor_core::{distributed::World, nn, optim, prelude::*};
//!
//! let world = World::init()?;
//! let (mut model, mut optimizer) = (nn::Linear::<f32>::new(4, 1), optim::Sgd::new(0.1));
//! world.broadcast(&mut model)?;
//! for _ in 0..100 {
//!     let own_batch = Tensor::randn([32, 4]);
//!     model.zero_grad();
//!     let loss = nn::mse_loss(&model.forward(&own_batch), &own_batch.sum(Keep(1)));
//!     world.backward(&loss, &model)?;
//!     optimizer.step(&mut model);
//! }
//! # Ok::<(), tensor_core::Error>(())
//! ```

mod gradients;
mod sharded;
mod transport;

pub use sharded::Sharded;

use crate::backend::collective::Link;
use crate::backend::{Array, Device, share_cores};
use crate::dtype::{DType, Differentiable};
use crate::error::{OrPanic, Result, bail};
use crate::nn::{Module, visit};
use crate::optim::wide;
use crate::tensor::{Raw, Tensor};
use mpi::collective::SystemOperation;
use mpi::environment::Universe;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives};
use std::marker::PhantomData;
use std::sync::OnceLock;

/// The processes that `mpirun` started, or this one alone. It stays on the thread that made it.
///
/// Every process must make the same calls in the same order. Dropping it waits for the others, whose calls
/// fail from then on; in a panic, it ends them all instead.
pub struct World {
    /// The first card that all ranks have sent from, and how joining its link went.
    link: OnceLock<(Device, Result<Box<dyn Link>>)>,
    bucket_bytes: usize,
    local_rank: usize,
    all: SimpleCommunicator,
    _universe: Universe,
    _one_thread: PhantomData<*const ()>,
}

impl World {
    /// Joins the other processes. Those that may run on the same cores share them out, unless a number of threads was set.
    ///
    /// # Errors
    /// If this process has started MPI before, which can be done only once.
    #[doc(alias = "init_process_group")]
    pub fn init() -> Result<World> {
        let Some((universe, _)) = mpi::initialize_with_threading(mpi::Threading::Funneled) else {
            bail!(Value, "World::init: this process has started MPI before, and can do so only once");
        };
        let all = universe.world();
        let machine = all.split_shared(0);
        share_cores(neighbours(&machine));
        let (link, local_rank) = (OnceLock::new(), machine.rank() as usize);
        drop(machine);
        Ok(World { link, bucket_bytes: 25 << 20, local_rank, all, _universe: universe, _one_thread: PhantomData })
    }

    /// Sets how many bytes of gradients travel together, if not 25 MiB. Small buckets leave sooner, and large ones need
    /// fewer calls. The largest setting of any rank counts.
    #[doc(alias = "bucket_cap_mb")]
    #[must_use]
    pub fn bucket_bytes(mut self, bytes: usize) -> World {
        self.bucket_bytes = bytes;
        self
    }

    /// This process's number among those on its machine, from 0. `Device::Cuda(world.local_rank())` is a card of its own.
    pub fn local_rank(&self) -> usize {
        self.local_rank
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.all.rank() as usize
    }

    /// The number of processes.
    #[doc(alias = "world_size")]
    pub fn size(&self) -> usize {
        self.all.size() as usize
    }

    /// Waits until every process has called it.
    ///
    /// # Panics
    /// If another rank has ended, or has made a different call.
    #[track_caller]
    pub fn barrier(&self) {
        self.agree("barrier", [].into_iter()).or_panic();
    }

    /// Gives every tensor of the module, buffers too, the values that it has on rank 0. Identities and ties stay.
    ///
    /// # Errors
    /// On every rank, if their modules differ in keys, dtypes, shapes or ties. Nothing is changed then.
    pub fn broadcast(&self, module: &mut dyn Module) -> Result<()> {
        let groups = visit::tie("broadcast", visit::tensors_mut(module))?;
        self.agree("broadcast", groups.iter().map(|group| (group[0].0.as_str(), &group[0].1.array)))?;
        let routes = self.routes(&groups.iter().map(|group| group[0].1.device()).collect::<Vec<_>>());
        for (group, route) in groups.into_iter().zip(routes) {
            let received = self.or_abort("broadcast", self.broadcast_array(&group[0].1.array, 0, route));
            group.into_iter().for_each(|(_, field)| field.array = received.clone());
        }
        Ok(())
    }

    /// The mean over the ranks of a tensor, such as a loss to report. It is untracked.
    ///
    /// # Errors
    /// On every rank, if their tensors differ in dtype or shape.
    #[track_caller]
    pub fn average<T: Differentiable>(&self, tensor: &Tensor<T>) -> Result<Tensor<T>> {
        let own = tensor.raw.read("average");
        self.agree("average", [("", own)].into_iter())?;
        let route = self.routes(&[own.device()])[0];
        let mean = self.or_abort("average", wide::widen(own).and_then(|own| self.start_average(own, route)))()?;
        Ok(Raw::from(wide::narrow(&mean, own.kind())?.to(own.device())?).typed())
    }

    /// For each flag, whether any rank has it set.
    fn any_each(&self, flags: impl IntoIterator<Item = bool>) -> Vec<bool> {
        self.largest(&flags.into_iter().map(u64::from).collect::<Vec<_>>()).into_iter().map(|flag| flag == 1).collect()
    }

    /// Makes one rank's failure an error on all of them.
    fn on_all<R>(&self, op: &str, outcome: Result<R>) -> Result<R> {
        match self.largest(&[if outcome.is_err() { self.rank() as u64 + 1 } else { 0 }])[0] {
            failed @ 1.. if outcome.is_ok() => bail!(Value, "{op}: it has failed on rank {}", failed - 1),
            _ => outcome,
        }
    }

    fn largest(&self, own: &[u64]) -> Vec<u64> {
        let mut largest = own.to_vec();
        if !own.is_empty() {
            self.all.all_reduce_into(own, &mut largest[..], SystemOperation::max());
        }
        largest
    }

    /// Messages of different lengths would hang or be misread, so the ranks first compare what they will send.
    fn agree<'a>(&self, op: &str, tensors: impl Iterator<Item = (&'a str, &'a Array)>) -> Result<()> {
        let tensors: Vec<(&str, DType, &[usize])> =
            tensors.map(|(path, array)| (path, array.dtype(), array.shape())).collect();
        let prints: Vec<_> = tensors.iter().map(|tensor| fingerprint(&format!("{tensor:?}"))).collect();
        match self.first_difference(&[fingerprint(op), prints.len() as u64]) {
            Some(0) => bail!(Value, "{op}: another rank has ended, or has made a different call"),
            Some(_) => bail!(
                Shape,
                "{op}: the ranks have different numbers of tensors; rank {} has {}",
                self.rank(),
                prints.len()
            ),
            None => {}
        }
        if let Some((path, dtype, shape)) = self.first_difference(&prints).map(|place| tensors[place]) {
            bail!(
                Shape,
                "{op}: rank {} has {path:?} as {dtype} {shape:?}, where another rank has something else",
                self.rank()
            );
        }
        Ok(())
    }

    /// The same on every rank. The values must be below `2^63`: some libraries compare them as signed.
    fn first_difference(&self, own: &[u64]) -> Option<usize> {
        let flipped = |value: u64| value ^ (u64::MAX >> 1);
        let largest = self.largest(&own.iter().flat_map(|&value| [value, flipped(value)]).collect::<Vec<_>>());
        largest.chunks(2).position(|extremes| extremes[0] != flipped(extremes[1]))
    }
}

/// How many ranks of a machine, this one included, are bound to the same cores, or to none.
fn neighbours(machine: &SimpleCommunicator) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let own = fingerprint(status.lines().find(|line| line.starts_with("Cpus_allowed_list")).unwrap_or_default());
    let mut all = vec![0u64; machine.size() as usize];
    machine.all_gather_into(&own, &mut all[..]);
    all.iter().filter(|&&other| other == own).count()
}

/// 63 bits of FNV-1a, which is the same in every build.
fn fingerprint(text: &str) -> u64 {
    text.bytes().fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
        >> 1
}

impl Drop for World {
    fn drop(&mut self) {
        // The others may be waiting for a message that will never come.
        if std::thread::panicking() {
            self.all.abort(101);
        }
        // Each call starts with such a message, so a rank that goes on gets an error and does not wait for ever.
        while self.first_difference(&[fingerprint("end"), 0]).is_some() {}
    }
}

impl std::fmt::Debug for World {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("World").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}
