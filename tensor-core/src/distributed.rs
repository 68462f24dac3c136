//! Data-parallel training over MPI, with the `mpi` feature. Start the program with `mpirun -n 2 --bind-to none`.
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
//!     nn::mse_loss(&model.forward(&own_batch), &own_batch.sum(Keep(1))).backward();
//!     world.average_gradients(&model)?;
//!     optimizer.step(&mut model);
//! }
//! # Ok::<(), tensor_core::Error>(())
//! ```

use crate::backend::{Array, filled, share_cores, with_room};
use crate::dtype::{DType, Differentiable, Float};
use crate::error::{OrPanic, Result, bail};
use crate::nn::{Module, visit};
use crate::optim::wide;
use crate::tensor::{Raw, Tensor};
use mpi::collective::SystemOperation;
use mpi::environment::Universe;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Equivalence, Root};
use std::marker::PhantomData;

/// The most elements in one message. MPI counts them in an i32.
const MESSAGE: usize = 1 << 24;

/// The processes that `mpirun` started, or this one alone. It stays on the thread that made it.
///
/// Every process must make the same calls in the same order. Dropping it waits for the others, whose calls
/// fail from then on; in a panic, it ends them all instead.
pub struct World {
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
        let world = World { all: universe.world(), _universe: universe, _one_thread: PhantomData };
        share_cores(world.neighbours());
        Ok(world)
    }

    /// How many ranks, this one included, are on this machine and are bound to the same cores, or to none.
    fn neighbours(&self) -> usize {
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let own = fingerprint(status.lines().find(|line| line.starts_with("Cpus_allowed_list")).unwrap_or_default());
        let machine = self.all.split_shared(0);
        let mut all = vec![0u64; machine.size() as usize];
        machine.all_gather_into(&own, &mut all[..]);
        all.iter().filter(|&&other| other == own).count()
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
        for group in groups {
            let own = group[0].1.array.host()?;
            let received = Array::from_bytes_with(own.kind(), own.shape(), |bytes| {
                bytes.copy_from_slice(own.bytes().expect("it is contiguous"));
                bytes.chunks_mut(MESSAGE).for_each(|message| self.all.process_at_rank(0).broadcast_into(message));
                Ok(())
            })?
            .to(group[0].1.device())?;
            group.into_iter().for_each(|(_, field)| field.array = received.clone());
        }
        Ok(())
    }

    /// Replaces each parameter's gradient with its mean over the ranks. That of a half type is f32, as a sum of
    /// several is.
    ///
    /// A rank that has no gradient for a parameter counts as zeros. If none has, there stays none.
    ///
    /// # Errors
    /// On every rank, if their parameters differ in keys, dtypes or shapes. Nothing is changed then.
    #[doc(alias = "all_reduce", alias = "DistributedDataParallel")]
    pub fn average_gradients(&self, module: &dyn Module) -> Result<()> {
        let parameters = visit::parameters(visit::tensors(module));
        self.agree("average_gradients", parameters.iter().map(|(path, raw)| (path.as_str(), &raw.array)))?;
        let own: Vec<_> = parameters.iter().map(|(_, raw)| visit::leaf(raw)?.gradient()?).collect();
        let reached = self.largest(&own.iter().map(|gradient| u64::from(gradient.is_some())).collect::<Vec<_>>());
        let (mut leaves, mut gradients) = (Vec::new(), Vec::new());
        for (((_, raw), gradient), _) in parameters.iter().zip(own).zip(reached).filter(|(_, reached)| *reached == 1) {
            leaves.extend(visit::leaf(raw));
            gradients.push(gradient.map_or_else(|| Array::zeros_on(raw.device(), raw.kind(), raw.shape()), Ok)?);
        }
        self.average_arrays(&mut gradients)?;
        for (leaf, gradient) in leaves.into_iter().zip(gradients) {
            leaf.replace_gradient(Some(gradient));
        }
        Ok(())
    }

    /// The mean over the ranks of a tensor, such as a loss to report. It is untracked.
    ///
    /// # Errors
    /// On every rank, if their tensors differ in dtype or shape.
    #[track_caller]
    pub fn average<T: Differentiable>(&self, tensor: &Tensor<T>) -> Result<Tensor<T>> {
        let mut arrays = [tensor.raw.read("average").clone()];
        self.agree("average", [("", &arrays[0])].into_iter())?;
        self.average_arrays(&mut arrays)?;
        let [mean] = arrays;
        Ok(Raw::from(mean.into_cast(T::DTYPE)?).typed())
    }

    /// Half types become f32.
    fn average_arrays(&self, arrays: &mut [Array]) -> Result<()> {
        self.average_as::<f32>(arrays)?;
        self.average_as::<f64>(arrays)
    }

    /// Sends the arrays that widen to `F` together, since each message costs a round trip.
    fn average_as<F: Float + Equivalence>(&self, arrays: &mut [Array]) -> Result<()> {
        let mut chosen: Vec<_> = arrays.iter_mut().filter(|array| wide::form(array).0.dtype == F::DTYPE).collect();
        // Divided first, so that the sum overflows only if the mean does.
        let len = chosen.iter().map(|array| wide::form(array).1.iter().product::<usize>()).sum();
        let (mut flat, ranks) = (with_room::<F>(len)?, F::cast_from_i32(self.all.size()));
        for array in &chosen {
            flat.extend(wide::widen(&array.host()?)?.contiguous()?.data::<F>().iter().map(|&value| value / ranks));
        }
        let mut sums = filled(F::default(), len)?;
        for (own, sum) in flat.chunks(MESSAGE).zip(sums.chunks_mut(MESSAGE)) {
            self.all.all_reduce_into(own, sum, SystemOperation::sum());
        }
        drop(flat);
        let (sums, mut start) = (Array::from_vec(sums, &[len])?, 0);
        for array in &mut chosen {
            let shape = wide::form(array).1;
            let values = sums.view(sums.layout().slice(0, start, shape.iter().product(), 1));
            start += values.numel();
            **array = wide::narrow(&values.reshape(&shape)?.copied()?, array.kind().compute())?.to(array.device())?;
        }
        Ok(())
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
