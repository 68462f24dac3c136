//! The look-up table.

use super::Module;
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
