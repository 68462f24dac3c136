//! The negative log-likelihood of class labels.

use super::loss::Reduction;
use crate::backend::profile;
use crate::dtype::{Float, Integer};
use crate::error::{OrPanic, Result, bail};
use crate::layout::{Axis, Dims, axis_index};
use crate::ops::working::WorkingFloat;
use crate::tensor::{AnyTensor, Raw, Tensor};

const OP: &str = "nll_loss";

/// [`cross_entropy`](crate::nn::cross_entropy) for logits that have been through `log_softmax`: the mean of `-log_p` at
/// the labels. For other settings, see [`NllLoss`].
///
/// # Panics
/// If the shapes don't go together, or a label is out of range.
#[track_caller]
pub fn nll_loss<T: Float, I: Integer>(log_p: &Tensor<T>, labels: &Tensor<I>) -> Tensor<T> {
    NllLoss::new().forward(log_p, labels)
}

/// [`nll_loss`] with settings.
#[doc(alias = "NLLLoss")]
#[derive(Clone, Debug)]
#[must_use]
pub struct NllLoss {
    class_axis: Option<i128>,
    ignore_index: i64,
    weight: Option<AnyTensor>,
    reduction: Reduction,
}

impl Default for NllLoss {
    fn default() -> NllLoss {
        NllLoss { class_axis: None, ignore_index: -100, weight: None, reduction: Reduction::Mean }
    }
}

impl NllLoss {
    /// The default settings.
    pub fn new() -> NllLoss {
        NllLoss::default()
    }

    /// Sets the axis of the classes, which is 1 by default. `[batch, time, classes]` takes -1.
    pub fn class_axis(self, axis: impl Axis) -> NllLoss {
        NllLoss { class_axis: Some(axis.written()), ..self }
    }

    /// Sets the label that adds nothing to the loss, and does not count in its mean: -100 by default.
    pub fn ignore_index(self, ignore_index: i64) -> NllLoss {
        NllLoss { ignore_index, ..self }
    }

    /// Gives each class a weight. The mean then divides by the sum of the labels' weights.
    pub fn weight<W: Float>(self, weight: &Tensor<W>) -> NllLoss {
        NllLoss { weight: Some(weight.into()), ..self }
    }

    /// Sets how the terms are combined.
    pub fn reduction(self, reduction: Reduction) -> NllLoss {
        NllLoss { reduction, ..self }
    }

    /// The loss. `labels` has the shape of `log_p` without the class axis.
    #[track_caller]
    pub fn forward<T: Float, I: Integer>(&self, log_p: &Tensor<T>, labels: &Tensor<I>) -> Tensor<T> {
        let _op = profile::op(OP);
        self.reduced::<WorkingFloat<T>>(&log_p.raw, &labels.long()).or_panic().cast()
    }

    #[track_caller]
    fn reduced<F: Float>(&self, log_p: &Raw, labels: &Tensor<i64>) -> Result<Tensor<F>> {
        let (shape, given) = (log_p.shape(), labels.raw.shape());
        let axis = axis_index(OP, self.class_axis.unwrap_or(i128::from(shape.len() > 1)), shape)?;
        let mut expected = Dims::from_slice(shape);
        let classes = expected.remove(axis);
        if given != &expected[..] {
            bail!(
                Shape,
                "{OP}: shape {shape:?}, with classes on axis {axis}, needs labels of shape {expected:?}, not {given:?}"
            );
        }
        log_p.device().admit_index(&labels.raw.array).map_err(|error| error.within(OP))?;
        let labels = labels.try_to(log_p.device())?;
        let counts = labels.ne(self.ignore_index);
        let labels = counts.if_else(labels, 0);
        let picked = log_p.gather(OP, axis as i128, &labels.unsqueeze(axis).raw)?.select(axis as i128, 0)?;
        let weights = match &self.weight {
            Some(AnyTensor { raw }) if raw.shape() != [classes] => {
                bail!(Shape, "{OP}: {classes} classes need weights of shape [{classes}], not {:?}", raw.shape())
            }
            Some(AnyTensor { raw }) => counts.if_else(raw.cast(F::DTYPE)?.take(OP, 0, &labels.raw)?.typed::<F>(), 0),
            None => counts.cast(),
        };
        let terms = counts.if_else(-picked.cast(F::DTYPE)?.typed::<F>() * &weights, 0);
        Ok(if self.reduction == Reduction::Mean {
            terms.sum(..) / weights.sum(..)
        } else {
            self.reduction.apply(terms.raw)
        })
    }
}
