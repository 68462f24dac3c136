//! Look-up tables.

use super::{BagMode, BagOptions, Module, embedding_bag};
use crate::dtype::{Element, Float, Integer};
use crate::error::OrPanic;
use crate::tensor::Tensor;

/// Maps each id to a row of `weight`.
#[derive(Clone, Module)]
pub struct Embedding<T> {
    /// `[count, width]`.
    pub weight: Tensor<T>,
    padding: Option<usize>,
}

impl<T: Float> Embedding<T> {
    /// A table for the ids `0..count`, drawn from the standard normal distribution.
    #[track_caller]
    pub fn new(count: usize, width: usize) -> Embedding<T> {
        Embedding::from_weights(Tensor::randn([count, width]).with_grad())
    }

    /// Like [`new`](Self::new), but the row of the id `padding` starts as zeros, and look-ups give it no gradient.
    ///
    /// # Panics
    /// If `padding` is not below `count`.
    #[doc(alias = "padding_idx")]
    #[track_caller]
    pub fn with_padding(count: usize, width: usize, padding: usize) -> Embedding<T> {
        assert!(padding < count, "Embedding: the padding id {padding} is not among the {count} ids");
        let is_padding = Tensor::<i64>::arange(0, count, 1).eq(padding).unsqueeze(1);
        Embedding {
            weight: Tensor::randn([count, width]).masked_fill(&is_padding, 0).with_grad(),
            padding: Some(padding),
        }
    }

    /// A table that holds this tensor as it is: only a tracked one is trained.
    ///
    /// # Panics
    /// Unless it has two axes.
    #[doc(alias = "from_pretrained")]
    #[track_caller]
    pub fn from_weights(weight: Tensor<T>) -> Embedding<T> {
        assert!(
            weight.rank() == 2,
            "Embedding: the weight must be [count, width], but its shape is {:?}",
            weight.raw.shape()
        );
        Embedding { weight, padding: None }
    }

    /// From ids of any shape to that shape and `width`.
    ///
    /// # Panics
    /// If an id is out of range.
    #[track_caller]
    pub fn forward<I: Integer>(&self, ids: &Tensor<I>) -> Tensor<T> {
        let rows: Tensor<T> = self.weight.raw.take("embedding", 0, &ids.raw).or_panic().typed();
        match self.padding {
            Some(padding) if rows.requires_grad() => {
                ids.long().eq(padding).to(rows.device()).unsqueeze(-1).if_else(rows.detach(), rows)
            }
            _ => rows,
        }
    }
}

/// Shows the shape, but no values.
impl<T: Element> std::fmt::Debug for Embedding<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Embedding {{ weight: {} {:?}, padding: {:?} }}", T::DTYPE, self.weight.raw.shape(), self.padding)
    }
}

/// A table whose rows are looked up in bags, each of which gives one row. See [`embedding_bag`].
///
/// ```
/// use tensor_core::{nn, prelude::*};
///
/// let table = nn::EmbeddingBag::<f32>::new(10, 3).mode(nn::BagMode::Sum);
/// assert_eq!(table.forward(&Tensor::<i64>::new([[1, 2], [4, 9]])).shape(), [2, 3]);
/// let (ids, offsets) = (Tensor::<i64>::new([1, 2, 4, 9]), Tensor::<i64>::new([0, 1, 1]));
/// assert_eq!(table.forward_with(&ids, Some(&offsets), None).shape(), [3, 3]);
/// ```
#[derive(Clone, Module)]
pub struct EmbeddingBag<T> {
    /// `[count, width]`.
    pub weight: Tensor<T>,
    #[module(skip)]
    options: BagOptions,
}

/// With the same weight and padding id, and the mean of each bag.
impl<T> From<Embedding<T>> for EmbeddingBag<T> {
    fn from(Embedding { weight, padding }: Embedding<T>) -> EmbeddingBag<T> {
        EmbeddingBag {
            weight,
            options: padding.iter().fold(BagOptions::new(), |options, &id| options.padding_idx(id as i64)),
        }
    }
}

impl<T: Float> EmbeddingBag<T> {
    /// With the first values of [`Embedding::new`]. It takes the mean of each bag.
    #[track_caller]
    pub fn new(count: usize, width: usize) -> EmbeddingBag<T> {
        Embedding::new(count, width).into()
    }

    /// Like [`Embedding::with_padding`]. The id `padding` is left out of every bag, and does not count in a mean.
    #[doc(alias = "padding_idx")]
    #[track_caller]
    pub fn with_padding(count: usize, width: usize, padding: usize) -> EmbeddingBag<T> {
        Embedding::with_padding(count, width, padding).into()
    }

    /// Like [`Embedding::from_weights`].
    #[doc(alias = "from_pretrained")]
    #[track_caller]
    pub fn from_weights(weight: Tensor<T>) -> EmbeddingBag<T> {
        Embedding::from_weights(weight).into()
    }

    /// Sets how a bag is combined.
    #[must_use]
    pub fn mode(self, mode: BagMode) -> EmbeddingBag<T> {
        EmbeddingBag { options: self.options.mode(mode), ..self }
    }

    /// Sets whether the last offset ends the last bag, and starts no other.
    #[must_use]
    pub fn include_last_offset(self, include_last_offset: bool) -> EmbeddingBag<T> {
        EmbeddingBag { options: self.options.include_last_offset(include_last_offset), ..self }
    }

    /// From ids of `[bags, length]` to `[bags, width]`.
    ///
    /// # Panics
    /// As [`embedding_bag`] does.
    #[track_caller]
    pub fn forward<I: Integer>(&self, ids: &Tensor<I>) -> Tensor<T> {
        self.forward_with(ids, None, None)
    }

    /// With `offsets`, the ids are a vector in which the bags start there. `per_sample_weights` has the ids' shape, and
    /// weighs the terms of a sum.
    #[track_caller]
    pub fn forward_with<I: Integer>(
        &self,
        ids: &Tensor<I>,
        offsets: Option<&Tensor<I>>,
        per_sample_weights: Option<&Tensor<T>>,
    ) -> Tensor<T> {
        let options = offsets.into_iter().fold(self.options.clone(), BagOptions::offsets);
        embedding_bag(ids, &self.weight, &per_sample_weights.into_iter().fold(options, BagOptions::per_sample_weights))
    }
}

/// Shows the shape, but no values.
impl<T: Element> std::fmt::Debug for EmbeddingBag<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (shape, crate::ir::Bags { mode, padding, .. }) = (self.weight.raw.shape(), self.options.layer);
        write!(f, "EmbeddingBag {{ weight: {} {shape:?}, mode: {mode:?}, padding: {padding:?} }}", T::DTYPE)
    }
}
