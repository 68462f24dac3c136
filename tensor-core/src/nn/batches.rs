//! The order in which a data set is read.

use crate::backend::Device;
use crate::error::{OrPanic, Result, bail};
use crate::ops::random::Generator;
use crate::tensor::Tensor;

const STATE_VERSION: u64 = 1;

/// The positions of the samples of a data set, a batch at a time. They are on the CPU, and so index a tensor on any
/// device.
///
/// It gives `None` at the end of each epoch, and then goes on with the next. An epoch's order depends only on the seed
/// and the epoch's number, and no other random numbers change.
///
/// A loop may stop after an epoch's last batch without asking for that `None`, as [`take(len)`](Self::take) does. The
/// next `take` or `by_ref()` then starts the next epoch, and so does a clone or a state from that point.
///
/// ```
/// use tensor_core::{nn, prelude::*};
///
/// let images = Tensor::<f32>::randn([10, 3]);
/// let mut batches = nn::Batches::new(10, 4).shuffle(7);
/// for _epoch in 0..2 {
///     let sizes: Vec<usize> = batches.by_ref().map(|batch| images.index(&batch).size(0)).collect();
///     assert_eq!(sizes, [4, 4, 2]);
/// }
///
/// batches.next();
/// let mut resumed = nn::Batches::new(10, 4).shuffle(7);
/// resumed.load_state(&batches.state())?;
/// assert_eq!(resumed.next().unwrap().to_vec(), batches.next().unwrap().to_vec());
/// # Ok::<(), tensor_core::Error>(())
/// ```
#[doc(alias = "DataLoader", alias = "BatchSampler", alias = "RandomSampler")]
#[must_use]
pub struct Batches {
    samples: usize,
    size: usize,
    seed: Option<u64>,
    drop_last: bool,
    epoch: u64,
    /// The samples of this epoch that have been given.
    done: usize,
    order: Option<Tensor<i64>>,
    /// Whether the last `by_ref` came at the start of this epoch. If it came midway, the epoch is being taken in
    /// pieces, and an empty piece tells the caller that it has ended.
    is_one_pass: bool,
}

impl Clone for Batches {
    fn clone(&self) -> Batches {
        let mut clone = Batches { order: self.order.clone(), ..*self };
        clone.leave_finished_epoch();
        clone
    }
}

impl Batches {
    /// Batches of `size` out of `0..samples`, in order.
    ///
    /// # Panics
    /// If `size` is 0.
    #[track_caller]
    pub fn new(samples: usize, size: usize) -> Batches {
        assert!(size > 0, "Batches: a batch needs at least one sample");
        Batches { samples, size, seed: None, drop_last: false, epoch: 0, done: 0, order: None, is_one_pass: true }
    }

    /// Gives each epoch a random order of its own.
    pub fn shuffle(self, seed: u64) -> Batches {
        Batches { seed: Some(seed), order: None, ..self }
    }

    /// Whether an epoch leaves out a last batch that is not full. By default it does not.
    ///
    /// # Panics
    /// If that would leave out every sample.
    #[track_caller]
    pub fn drop_last(self, drop_last: bool) -> Batches {
        let Batches { samples, size, .. } = self;
        assert!(
            !drop_last || samples == 0 || samples >= size,
            "Batches: {samples} samples fill no batch of {size}, so with `drop_last` every epoch would be empty; use a \
            smaller batch, or keep the last one"
        );
        Batches { drop_last, ..self }
    }

    /// The next `count` batches, or those that are left of this epoch. A loop over a whole epoch's ends that epoch.
    ///
    /// This is what `(&mut batches).take(count)` and `batches.by_ref().take(count)` call.
    pub fn take(&mut self, count: usize) -> Take<'_> {
        let is_whole = self.by_ref().is_one_pass && count == self.len();
        Take { batches: self, left: count, is_whole }
    }

    /// The number of epochs that have ended.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// Where it stands, and its seed, as a tensor for a checkpoint.
    #[doc(alias = "state_dict")]
    pub fn state(&self) -> Tensor<u64> {
        let Batches { samples, seed, epoch, done, .. } = *self;
        let state = [STATE_VERSION, samples as u64, seed.is_some().into(), seed.unwrap_or(0), epoch, done as u64];
        Device::Cpu.scope(|| Tensor::new(state))
    }

    /// Goes on from a [`state`](Self::state), in that state's order. The batch size may differ.
    ///
    /// # Errors
    /// If it is no such state, or is for another number of samples. Nothing changes then.
    pub fn load_state(&mut self, state: &Tensor<u64>) -> Result<()> {
        match (state.shape(), &state.to_vec()[..]) {
            ([6], &[STATE_VERSION, samples, shuffled @ 0..=1, seed, epoch, done]) if done <= samples => {
                if samples != self.samples as u64 {
                    bail!(Value, "load_state: the state is for {samples} samples, but there are {}", self.samples);
                }
                (self.seed, self.epoch, self.done, self.order) =
                    ((shuffled == 1).then_some(seed), epoch, done as usize, None);
                self.leave_finished_epoch();
                Ok(())
            }
            ([_], &[version, ..]) if version != STATE_VERSION => {
                bail!(
                    Format,
                    "load_state: the state of the batches has version {version}, and only {STATE_VERSION} is known"
                )
            }
            (shape, _) => bail!(Format, "load_state: this tensor of shape {shape:?} is no state of `Batches`"),
        }
    }

    fn next_epoch(&mut self) {
        (self.epoch, self.done, self.order, self.is_one_pass) = (self.epoch.wrapping_add(1), 0, None, true);
    }

    fn leave_finished_epoch(&mut self) {
        if self.done > 0 && self.len() == 0 {
            self.next_epoch();
        }
    }

    fn drawn(&self) -> Result<Tensor<i64>> {
        Device::Cpu.scope(|| match self.seed {
            Some(seed) => Generator::for_epoch(seed, self.epoch).scope(|| Tensor::try_randperm(self.samples)),
            None => Tensor::try_arange(0, self.samples, 1),
        })
    }
}

impl Iterator for Batches {
    type Item = Tensor<i64>;

    fn next(&mut self) -> Option<Tensor<i64>> {
        if self.len() == 0 {
            self.next_epoch();
            return None;
        }
        let order = self.order.take().map_or_else(|| self.drawn(), Ok).or_panic();
        let batch = order.narrow(0, self.done, self.size.min(self.samples - self.done));
        (self.done, self.order) = (self.done + batch.numel(), Some(order));
        Some(batch)
    }

    fn by_ref(&mut self) -> &mut Batches {
        if self.is_one_pass {
            self.leave_finished_epoch();
        }
        self.is_one_pass = self.done == 0;
        self
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let left = self.samples - self.done;
        let batches = if self.drop_last { left / self.size } else { left.div_ceil(self.size) };
        (batches, Some(batches))
    }
}

/// The batches that are left of this epoch.
impl ExactSizeIterator for Batches {}

/// What [`Batches::take`] gives.
#[derive(Debug)]
#[must_use]
pub struct Take<'a> {
    batches: &'a mut Batches,
    left: usize,
    is_whole: bool,
}

impl Iterator for Take<'_> {
    type Item = Tensor<i64>;

    fn next(&mut self) -> Option<Tensor<i64>> {
        if self.left == 0 {
            if self.is_whole {
                self.batches.leave_finished_epoch();
            }
            return None;
        }
        self.left -= 1;
        self.batches.next()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let left = self.left.min(self.batches.len());
        (left, Some(left))
    }
}

impl ExactSizeIterator for Take<'_> {}

impl std::fmt::Debug for Batches {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Batches { samples, size, epoch, done, .. } = self;
        write!(f, "Batches {{ samples: {samples}, size: {size}, epoch: {epoch}, done: {done}, .. }}")
    }
}
