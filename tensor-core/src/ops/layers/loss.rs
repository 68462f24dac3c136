//! Losses that compare two tensors element by element. Half types are widened first, and rounded once at the end.

use crate::backend::profile;
use crate::dtype::{DType, Float};
use crate::error::{OrPanic, Result, bail};
use crate::ops::elementwise::apply_raw;
use crate::ops::reduce::range::{SHRINK, is_always};
use crate::ops::working::WorkingFloat;
use crate::tensor::{AnyTensor, Argument, Raw, Tensor};

tensor_core_macros::define_builtin_ops! {
    #[grad(x = grad * 2 * (x - target), target = grad * 2 * (target - x))]
    fn squared_error<T: Float>(x: T, target: T) -> T { (x - target).square() }

    fn scaled_squared_error<T: Float>(x: T, target: T) -> T { ((x - target) * SHRINK).square() }

    #[grad(mean = grad, shrunk = 0)]
    fn rescaled_mse<T: Float>(mean: T, shrunk: T) -> T { if mean.is_inf() { shrunk / (SHRINK * SHRINK) } else { mean } }

    // `log(1 + e^x)` for a miss and `log(1 + e^-x)` for a hit, with neither overflow nor cancellation.
    #[grad(x = grad * ((1 - target) * x.sigmoid() - positive * target * (-x).sigmoid()))]
    fn logistic_loss<T: Float>(x: T, target: T, positive: T) -> T {
        let (above, below) = (x.maximum(0), (-x).maximum(0));
        let tail = (-x.abs()).exp().log1p();
        // A class with no weight takes no part, though its term is infinite.
        let miss = if target == 1 && above.is_inf() { 0 } else { (1 - target) * (above + tail) };
        let hit = if positive * target == 0 && below.is_inf() { 0 } else { positive * target * (below + tail) };
        miss + hit
    }
}

/// How a loss combines its terms.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// Their mean, which is NaN if there are none.
    #[default]
    Mean,
    /// Their sum.
    Sum,
    /// Not at all: the result has the target's shape.
    None,
}

impl Reduction {
    /// Reduces f32 or f64 terms, and casts the result to `T`.
    #[track_caller]
    pub(super) fn apply<T: Float>(self, terms: Raw) -> Tensor<T> {
        #[track_caller]
        fn typed<F: Float>(reduction: Reduction, terms: Tensor<F>) -> Tensor<F> {
            match reduction {
                Reduction::Mean => terms.mean(..),
                Reduction::Sum => terms.sum(..),
                Reduction::None => terms,
            }
        }
        if T::DTYPE == DType::Float64 {
            typed::<f64>(self, terms.typed()).cast()
        } else {
            typed::<f32>(self, terms.typed()).cast()
        }
    }
}

/// Broadcasting `[n, 1]` against `[n]` would give a plausible and wrong loss, so the shapes must be equal.
#[track_caller]
pub(super) fn widened_pair(op: &str, input: &Raw, target: &Raw) -> Result<[Argument<'static>; 2]> {
    if input.shape() != target.shape() {
        bail!(
            Shape,
            "{op}: the input has shape {:?}, but the target has {:?}; reshape or expand one of them",
            input.shape(),
            target.shape()
        );
    }
    let wide = input.dtype().compute();
    Ok([Argument::Owned(input.cast(wide)?), Argument::Owned(target.cast(wide)?)])
}

/// The mean of `(input - target)²`. For another reduction, see [`MseLoss`].
///
/// # Panics
/// If the shapes differ.
#[track_caller]
pub fn mse_loss<T: Float>(input: &Tensor<T>, target: &Tensor<T>) -> Tensor<T> {
    let _op = profile::op("mse_loss");
    MseLoss::new().forward(input, target)
}

/// [`mse_loss`] with settings.
#[doc(alias = "MSELoss")]
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct MseLoss {
    reduction: Reduction,
}

impl MseLoss {
    /// The default settings.
    pub fn new() -> MseLoss {
        MseLoss::default()
    }

    /// Sets how the terms are combined.
    pub fn reduction(self, reduction: Reduction) -> MseLoss {
        MseLoss { reduction }
    }

    /// The loss of two tensors of one shape.
    #[track_caller]
    pub fn forward<T: Float>(&self, input: &Tensor<T>, target: &Tensor<T>) -> Tensor<T> {
        let [x, target] = widened_pair("mse_loss", &input.raw, &target.raw).or_panic().map(|x| x.raw().cloned());
        let [x, target] = [x, target].map(|x| x.expect("it is a tensor").typed::<WorkingFloat<T>>());
        let loss: Tensor<WorkingFloat<T>> = self.reduction.apply(squared_error::run(&x, &target).raw);
        if self.reduction != Reduction::Mean
            || T::DTYPE == DType::Float16
            || is_always(&loss.raw, f64::is_finite).or_panic()
        {
            return loss.cast();
        }
        rescaled_mse::run(loss, scaled_squared_error::run(x.detach(), target.detach()).mean(..)).cast()
    }
}

/// The mean cross-entropy between `sigmoid(logits)` and the probabilities in `target`. It is finite for any
/// finite logit. For other settings, see [`BceWithLogitsLoss`].
///
/// # Panics
/// If the shapes differ.
#[track_caller]
pub fn binary_cross_entropy_with_logits<T: Float>(logits: &Tensor<T>, target: &Tensor<T>) -> Tensor<T> {
    BceWithLogitsLoss::new().forward(logits, target)
}

/// [`binary_cross_entropy_with_logits`] with settings.
#[doc(alias = "BCEWithLogitsLoss")]
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct BceWithLogitsLoss {
    reduction: Reduction,
    pos_weight: Option<AnyTensor>,
}

impl BceWithLogitsLoss {
    /// The default settings.
    pub fn new() -> BceWithLogitsLoss {
        BceWithLogitsLoss::default()
    }

    /// Sets how the terms are combined.
    pub fn reduction(self, reduction: Reduction) -> BceWithLogitsLoss {
        BceWithLogitsLoss { reduction, ..self }
    }

    /// Weighs the positive examples by a tensor that broadcasts to the target, such as one weight per class.
    pub fn pos_weight<W: Float>(self, weight: &Tensor<W>) -> BceWithLogitsLoss {
        BceWithLogitsLoss { pos_weight: Some(weight.into()), ..self }
    }

    /// The loss of two tensors of one shape.
    #[track_caller]
    pub fn forward<T: Float>(&self, logits: &Tensor<T>, target: &Tensor<T>) -> Tensor<T> {
        self.reduction.apply(self.terms(&logits.raw, &target.raw).or_panic())
    }

    #[track_caller]
    fn terms(&self, logits: &Raw, target: &Raw) -> Result<Raw> {
        const OP: &str = "binary_cross_entropy_with_logits";
        let ([x, y], wide) = (widened_pair(OP, logits, target)?, logits.dtype().compute());
        let positive = match &self.pos_weight {
            Some(AnyTensor { raw }) if crate::layout::stretches_to(raw.shape(), target.shape()) => {
                Argument::Owned(raw.cast(wide)?)
            }
            Some(AnyTensor { raw }) => bail!(
                Shape,
                "{OP}: pos_weight has shape {:?}, which can't broadcast to {:?}",
                raw.shape(),
                target.shape()
            ),
            None => Argument::Number(crate::dtype::Scalar::Integer(1)),
        };
        apply_raw(logistic_loss::kernels().at(wide), &mut [x, y, positive])
    }
}
