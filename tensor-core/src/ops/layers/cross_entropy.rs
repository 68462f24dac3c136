//! Cross-entropy between logits and class labels.

use super::loss::Reduction;
use crate::backend::{Device, Index, scatter};
use crate::dtype::{DType, Float, Integer};
use crate::error::{OrPanic, Result, bail};
use crate::layout::{Axis, Dims, Keep, axis_index};
use crate::tensor::{AnyTensor, Backward, Op, Raw, Tensor};

const OP: &str = "cross_entropy";

tensor_core_macros::define_builtin_ops! {
    fn softmax_share<T: Float>(log_p: T, scale: T, even: T) -> T { ((log_p.exp() - even) * scale).detach() }
}

/// The mean of `-log_softmax(logits)` at the labels, leaving out those that are -100.
///
/// The shapes are `[batch, classes]` and `[batch]`, each perhaps with more axes after them, or `[classes]`
/// and `[]`. For other settings, see [`CrossEntropyLoss`].
///
/// # Panics
/// If the shapes don't go together, or a label is out of range.
#[track_caller]
pub fn cross_entropy<T: Float, I: Integer>(logits: &Tensor<T>, labels: &Tensor<I>) -> Tensor<T> {
    CrossEntropyLoss::new().forward(logits, labels)
}

/// [`cross_entropy`] with settings.
///
/// ```
/// use tensor_core::{nn, prelude::*};
///
/// let (logits, tokens) = (Tensor::<f64>::zeros([2, 3, 50]), Tensor::<u8>::new([[7, 9, 0], [4, 0, 0]]));
/// let loss = nn::CrossEntropyLoss::new().class_axis(-1).ignore_index(0).label_smoothing(0.1);
/// assert!((loss.forward(&logits, &tokens).item() - 50f64.ln()).abs() < 1e-12);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct CrossEntropyLoss {
    class_axis: Option<i128>,
    ignore_index: i64,
    smoothing: f64,
    weight: Option<AnyTensor>,
    reduction: Reduction,
}

impl Default for CrossEntropyLoss {
    fn default() -> CrossEntropyLoss {
        CrossEntropyLoss {
            class_axis: None,
            ignore_index: -100,
            smoothing: 0.0,
            weight: None,
            reduction: Reduction::Mean,
        }
    }
}

impl CrossEntropyLoss {
    /// The default settings.
    pub fn new() -> CrossEntropyLoss {
        CrossEntropyLoss::default()
    }

    /// Sets the axis of the classes, which is 1 by default. `[batch, time, classes]` takes -1.
    pub fn class_axis(self, axis: impl Axis) -> CrossEntropyLoss {
        CrossEntropyLoss { class_axis: Some(axis.written()), ..self }
    }

    /// Sets the label that adds nothing to the loss, and does not count in its mean.
    pub fn ignore_index(self, ignore_index: i64) -> CrossEntropyLoss {
        CrossEntropyLoss { ignore_index, ..self }
    }

    /// Spreads this share of each label evenly over all classes.
    ///
    /// # Panics
    /// If it is not in `0..=1`.
    #[track_caller]
    pub fn label_smoothing(self, smoothing: f64) -> CrossEntropyLoss {
        assert!((0.0..=1.0).contains(&smoothing), "{OP}: label_smoothing must be from 0 to 1, but it is {smoothing}");
        CrossEntropyLoss { smoothing, ..self }
    }

    /// Gives each class a weight. The mean then divides by the sum of the labels' weights.
    pub fn weight<W: Float>(self, weight: &Tensor<W>) -> CrossEntropyLoss {
        CrossEntropyLoss { weight: Some(weight.into()), ..self }
    }

    /// Sets how the terms are combined.
    pub fn reduction(self, reduction: Reduction) -> CrossEntropyLoss {
        CrossEntropyLoss { reduction, ..self }
    }

    /// The loss. `labels` has the shape of `logits` without the class axis.
    #[track_caller]
    pub fn forward<T: Float, I: Integer>(&self, logits: &Tensor<T>, labels: &Tensor<I>) -> Tensor<T> {
        self.untyped(&logits.raw, &labels.raw).or_panic().typed()
    }

    /// Half types are computed in f32.
    #[track_caller]
    fn untyped(&self, logits: &Raw, labels: &Raw) -> Result<Raw> {
        let axis = self.checked_axis(logits.shape(), labels.shape())?;
        if labels.device() != Device::Cpu && labels.device() != logits.device() {
            return Err(logits.device().clash(labels.device()).within(OP));
        }
        let labels = labels.clone().to(logits.device())?.cast(DType::Int64)?.typed::<i64>().unsqueeze(axis);
        let counts = labels.ne(self.ignore_index);
        let targets = Targets { labels: counts.if_else(labels, 0), counts, axis, smoothing: self.smoothing };
        let loss = match logits.dtype().compute() {
            DType::Float64 => self.reduced::<f64>(logits, &targets)?,
            _ => self.reduced::<f32>(logits, &targets)?,
        };
        loss.cast(logits.dtype())
    }

    fn checked_axis(&self, logits: &[usize], labels: &[usize]) -> Result<usize> {
        let axis = axis_index(OP, self.class_axis.unwrap_or(i128::from(logits.len() > 1)), logits)?;
        let mut expected = Dims::from_slice(logits);
        let classes = expected.remove(axis);
        if labels != &expected[..] {
            let last = labels == &logits[..logits.len() - 1];
            let hint =
                if last { "; for classes on the last axis, use `CrossEntropyLoss::new().class_axis(-1)`" } else { "" };
            bail!(
                Shape,
                "{OP}: logits of shape {logits:?}, with classes on axis {axis}, need labels of shape {expected:?}, not {labels:?}{hint}"
            );
        }
        if let Some(weight) = self.weight.as_ref().map(|weight| weight.raw.shape()).filter(|shape| *shape != [classes])
        {
            bail!(Shape, "{OP}: {classes} classes need weights of shape [{classes}], not {weight:?}");
        }
        Ok(axis)
    }

    #[track_caller]
    fn reduced<F: Float>(&self, logits: &Raw, targets: &Targets) -> Result<Raw> {
        let (terms, total) = if let Some(weight) = &self.weight {
            let weight = weight.cast::<F>();
            let of_labels = targets.counts.if_else(weight.raw.take(OP, 0, &targets.labels.raw)?.typed::<F>(), 0);
            let mut along_classes = weight;
            for _ in targets.axis + 1..logits.rank() {
                along_classes = along_classes.unsqueeze(-1);
            }
            (targets.terms(&(targets.log_softmax::<F>(logits)? * along_classes))?, of_labels.sum(..))
        } else if logits.trace.is_some() || targets.labels.raw.trace.is_some() {
            (targets.terms(&targets.log_softmax::<F>(logits)?)?, targets.counts.sum(..).cast())
        } else {
            (targets.fused_terms(logits)?, targets.counts.sum(..).cast())
        };
        Ok(match self.reduction {
            Reduction::Mean => (terms.sum(..) / total).raw,
            Reduction::Sum => terms.sum(..).raw,
            Reduction::None => terms.squeeze(targets.axis).raw,
        })
    }
}

/// The labels, with a class axis of size 1.
struct Targets {
    /// 0 where a label is ignored.
    labels: Tensor<i64>,
    counts: Tensor<bool>,
    axis: usize,
    smoothing: f64,
}

impl Targets {
    #[track_caller]
    fn log_softmax<F: Float>(&self, logits: &Raw) -> Result<Tensor<F>> {
        Ok(logits.cast(F::DTYPE)?.typed::<F>().log_softmax(self.axis))
    }

    /// The loss at each label.
    #[track_caller]
    fn terms<F: Float>(&self, log_p: &Tensor<F>) -> Result<Tensor<F>> {
        let mut terms =
            log_p.raw.gather(OP, self.axis as i128, &self.labels.raw)?.typed::<F>() * (self.smoothing - 1.0);
        if self.smoothing > 0.0 {
            terms -= log_p.mean(Keep(self.axis)) * self.smoothing;
        }
        Ok(self.counts.if_else(terms, 0))
    }

    /// [`terms`](Self::terms) as one node, whose gradient is one pass over the logits.
    #[track_caller]
    fn fused_terms<F: Float>(&self, logits: &Raw) -> Result<Tensor<F>> {
        let log_p = self.log_softmax::<F>(&logits.detached())?;
        let (terms, axis, smoothing) = (self.terms(&log_p)?, self.axis, self.smoothing);
        let terms = Op::new(OP, &[logits]).finish(terms.raw.array, |save| {
            for raw in [logits, &log_p.raw, &self.labels.raw, &self.counts.raw] {
                save.tensor(raw);
            }
            move |back: &Backward| {
                let (labels, counts) = (back.saved(2).clone().typed(), back.saved(3).clone().typed());
                let targets = Targets { labels, counts, axis, smoothing };
                back.each(|_| targets.gradient::<F>(back))
            }
        });
        Ok(terms.typed())
    }

    /// The softmax less the smoothed label, times the term's gradient.
    fn gradient<F: Float>(&self, back: &Backward) -> Result<Raw> {
        let logits = back.saved(0);
        let scale = self.counts.if_else(back.grad().clone().typed::<F>(), 0);
        let classes = logits.shape()[self.axis];
        let (even, at_label) = (self.smoothing / classes as f64, &scale * (self.smoothing - 1.0));
        if back.is_recording() {
            let shares = (self.log_softmax::<F>(logits)?.exp() - even) * scale;
            return shares
                .raw
                .scatter(OP, self.axis as i128, &self.labels.raw, &at_label.raw, true)?
                .cast(logits.dtype());
        }
        let mut shares = softmax_share::run::<F>(back.saved(1).clone().typed(), scale, even).raw.array.contiguous()?;
        if shares.numel() > 0 {
            let (labels, amounts) =
                (self.labels.raw.array.contiguous()?, at_label.raw.array.around(self.axis..self.axis + 1)?);
            scatter(&mut shares, classes, Index::Elements(&labels), &amounts, true)?;
        }
        Raw::from(shares).cast(logits.dtype())
    }
}
