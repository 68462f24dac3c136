//! Sums, means and maxima of bags of embeddings.

use crate::backend::profile;
use crate::dtype::{Float, Integer};
use crate::error::{OrPanic, Result, bail};
use crate::ops::Reduce;
use crate::ops::working::WorkingFloat;
use crate::tensor::{AnyTensor, Raw, Tensor};

const OP: &str = "embedding_bag";

/// How [`embedding_bag`] combines the embeddings of a bag.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum BagMode {
    /// Their mean.
    #[default]
    Mean,
    /// Their sum.
    Sum,
    /// The greatest of each feature. Ties share the gradient.
    Max,
}

/// The settings of [`embedding_bag`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct BagOptions {
    mode: BagMode,
    offsets: Option<Tensor<i64>>,
    include_last_offset: bool,
    per_sample_weights: Option<AnyTensor>,
    padding_idx: Option<i64>,
}

impl BagOptions {
    /// The mean of each row of ids.
    pub fn new() -> BagOptions {
        BagOptions::default()
    }

    /// Sets how a bag is combined.
    pub fn mode(self, mode: BagMode) -> BagOptions {
        BagOptions { mode, ..self }
    }

    /// Cuts a vector of ids into bags that start at these positions, of which the first is 0.
    #[track_caller]
    pub fn offsets<I: Integer>(self, offsets: &Tensor<I>) -> BagOptions {
        BagOptions { offsets: Some(offsets.long()), ..self }
    }

    /// Sets whether the last offset ends the last bag, and starts no other.
    pub fn include_last_offset(self, include_last_offset: bool) -> BagOptions {
        BagOptions { include_last_offset, ..self }
    }

    /// Weighs the terms of a sum by a tensor of the ids' shape.
    pub fn per_sample_weights<W: Float>(self, weights: &Tensor<W>) -> BagOptions {
        BagOptions { per_sample_weights: Some(weights.into()), ..self }
    }

    /// Leaves this id out of every bag. A negative one counts from the end.
    pub fn padding_idx(self, id: i64) -> BagOptions {
        BagOptions { padding_idx: Some(id), ..self }
    }

    fn check(&self, ids: &[usize], weight: &[usize]) -> Result<()> {
        let &[words, _] = weight else { bail!(Shape, "{OP}: the weight must be [words, width], not {weight:?}") };
        match (ids, self.offsets.as_ref().map(|offsets| offsets.raw.shape())) {
            ([_], Some([0])) if self.include_last_offset => bail!(Shape, "{OP}: there is no last offset to include"),
            ([_, _], None) | ([_], Some([_])) => {}
            (_, None) => bail!(Shape, "{OP}: without offsets the ids must be [bags, length], not {ids:?}"),
            (_, Some(offsets)) => bail!(Shape, "{OP}: ids and offsets must be vectors, not {ids:?} and {offsets:?}"),
        }
        match self.per_sample_weights.as_ref().map(|weights| weights.raw.shape()) {
            Some(_) if self.mode != BagMode::Sum => bail!(Value, "{OP}: per_sample_weights need `BagMode::Sum`"),
            Some(shape) if shape != ids => bail!(Shape, "{OP}: ids of shape {ids:?} have weights of shape {shape:?}"),
            _ => {}
        }
        if let Some(id) = self.padding_idx.filter(|id| !(-(words as i64)..words as i64).contains(id)) {
            bail!(Index, "{OP}: padding_idx {id} is out of range for {words} words");
        }
        Ok(())
    }
}

/// Looks up rows of `weight`, and combines each bag of them into one row of `[bags, width]`. An empty bag gives zeros.
///
/// The ids are `[bags, length]`, or a vector with [`offsets`](BagOptions::offsets).
///
/// ```
/// use tensor_core::{nn, prelude::*};
///
/// let (ids, weight) = (Tensor::<i64>::new([0, 2, 1]), Tensor::<f32>::new([[1.0], [2.0], [4.0]]));
/// let options = nn::BagOptions::new().offsets(&Tensor::<i64>::new([0, 2]));
/// assert_eq!(nn::embedding_bag(&ids, &weight, &options).to_vec(), [2.5, 2.0]);
/// ```
///
/// # Panics
/// If the shapes don't go together, an id is out of range, or the offsets are not in order.
#[doc(alias = "EmbeddingBag")]
#[track_caller]
pub fn embedding_bag<T: Float, I: Integer>(ids: &Tensor<I>, weight: &Tensor<T>, options: &BagOptions) -> Tensor<T> {
    let _op = profile::op(OP);
    bags::<WorkingFloat<T>>(&ids.long(), &weight.raw, options).or_panic().cast()
}

#[track_caller]
fn bags<F: Float>(ids: &Tensor<i64>, weight: &Raw, options: &BagOptions) -> Result<Tensor<F>> {
    options.check(ids.raw.shape(), weight.shape())?;
    let device = weight.device();
    device.admit_index(&ids.raw.array).map_err(|error| error.within(OP))?;
    let ids = ids.try_to(device)?;
    // There is one bag more than the result has. It takes the ids that belong to no other.
    let (starts, bag_of) = match &options.offsets {
        Some(offsets) => {
            let offsets = offsets.try_to(device)?;
            let is_ordered = offsets.slice(1..).ge(offsets.slice(..-1)).all(..) & offsets.slice(..1).eq(0).all(..);
            (is_ordered & offsets.le(ids.raw.extent(0)?).all(..))
                .require(OP, "the offsets must start at 0, never fall, and not pass the number of ids")?;
            let bag_of = offsets.searchsorted_right(&ids.arange_along(0)) - 1;
            (if options.include_last_offset { offsets } else { offsets.pad([0, 1], 0) }, bag_of.clamp_min(0))
        }
        None => (ids.arange_along(0).pad([0, 1], 0), ids.arange_along(0).unsqueeze(1).expand_as(&ids).flatten(0, 1)),
    };
    let ids = ids.flatten(0, -1);
    let bag_of = match options.padding_idx {
        Some(id) => {
            let id = weight.extent(0)? * i64::from(id < 0) + id;
            ids.eq(id).if_else::<i64>(starts.raw.extent(0)? - 1, bag_of)
        }
        None => bag_of,
    };
    let mut rows = weight.take(OP, 0, &ids.raw)?.cast(F::DTYPE)?.typed::<F>();
    if let Some(weights) = &options.per_sample_weights {
        rows = &rows * weights.cast::<F>().flatten(0, -1).unsqueeze(1);
    }
    let none = starts.full_like_as::<F>(0);
    let zeros = none.unsqueeze(1) + weight.arange_along(1)?.typed::<i64>().full_like_as::<F>(0);
    let combined = match options.mode {
        BagMode::Sum => zeros.index_add(0, &bag_of, &rows),
        BagMode::Mean => {
            let counts = starts.zeros_like().index_add(0, &bag_of, bag_of.ones_like());
            zeros.index_add(0, &bag_of, &rows) / counts.clamp_min(1).cast::<F>().unsqueeze(1)
        }
        BagMode::Max => zeros.scatter_reduce(0, &bag_of.unsqueeze(1).expand_as(&rows), &rows, Reduce::Max, false),
    };
    Ok(combined.slice(..-1))
}
