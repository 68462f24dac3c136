//! The batch normalisation layer.

use super::describe::debug_as_shapes;
use super::init::constant;
use super::{Buffer, Module, Training};
use crate::backend::Device;
use crate::dtype::DType;
use crate::dtype::Float;
use crate::error::{OrPanic, Result};
use crate::ir::Norm;
use crate::ops::layers::batch_norm::{batch_norm, normalise, raw};
use crate::tensor::{Raw, Tensor};
use std::marker::PhantomData;

/// [`batch_norm`] as a layer, for inputs of any rank from 2 up.
///
/// In training it uses the statistics of the batch and updates its running ones. After
/// [`eval`](Module::eval) it uses the running ones.
#[doc(alias = "BatchNorm1d", alias = "BatchNorm2d", alias = "BatchNorm3d")]
#[derive(Clone, Module)]
pub struct BatchNorm<T> {
    /// `[channels]`. It starts as ones.
    pub weight: Option<Tensor<T>>,
    /// `[channels]`. It starts as zeros.
    pub bias: Option<Tensor<T>>,
    /// `[channels]`. It starts as zeros.
    pub running_mean: Option<Buffer<T>>,
    /// `[channels]`, unbiased. It starts as ones.
    pub running_var: Option<Buffer<T>>,
    num_batches_tracked: Option<Buffer<i64>>,
    channels: usize,
    eps: f64,
    momentum: Option<f64>,
    training: Training,
}

debug_as_shapes!(BatchNorm);

/// The settings of a [`BatchNorm`].
#[derive(Clone, Debug)]
#[must_use]
pub struct BatchNormBuilder<T> {
    channels: usize,
    eps: f64,
    momentum: Option<f64>,
    affine: bool,
    running: bool,
    dtype: PhantomData<T>,
}

impl<T: Float> BatchNormBuilder<T> {
    /// What is added under the square root: 1e-5 by default.
    pub fn eps(self, eps: f64) -> Self {
        BatchNormBuilder { eps, ..self }
    }

    /// The share of a new batch in the running statistics: 0.1 by default. With `None` all batches count alike.
    pub fn momentum(self, momentum: impl Into<Option<f64>>) -> Self {
        BatchNormBuilder { momentum: momentum.into(), ..self }
    }

    /// Whether the layer has a weight and a bias. By default it has.
    pub fn affine(self, affine: bool) -> Self {
        BatchNormBuilder { affine, ..self }
    }

    /// Whether the layer keeps running statistics, as it does by default. If not, it always uses the batch's.
    pub fn track_running_stats(self, running: bool) -> Self {
        BatchNormBuilder { running, ..self }
    }

    /// Makes the layer.
    pub fn build(self) -> BatchNorm<T> {
        let BatchNormBuilder { channels, eps, momentum, affine, running, .. } = self;
        BatchNorm {
            weight: affine.then(|| constant(channels, 1)),
            bias: affine.then(|| constant(channels, 0)),
            running_mean: running.then(|| Buffer::new(Tensor::zeros(channels))),
            running_var: running.then(|| Buffer::new(Tensor::ones(channels))),
            num_batches_tracked: running.then(|| Buffer::new(Tensor::zeros(()))),
            channels,
            eps,
            momentum,
            training: Training::default(),
        }
    }
}

impl<T: Float> BatchNorm<T> {
    /// A layer with the default settings.
    pub fn new(channels: usize) -> BatchNorm<T> {
        BatchNorm::builder(channels).build()
    }

    /// Like [`new`](Self::new), with settings.
    pub fn builder(channels: usize) -> BatchNormBuilder<T> {
        BatchNormBuilder { channels, eps: 1e-5, momentum: Some(0.1), affine: true, running: true, dtype: PhantomData }
    }

    /// Takes `[batch, channels, ..]`, and keeps the shape.
    #[track_caller]
    pub fn forward(&self, x: &Tensor<T>) -> Tensor<T> {
        Norm::channels("batch_norm", x.raw.shape(), "layer's shape", Some(&[self.channels])).or_panic();
        let (weight, bias) = (self.weight.as_ref(), self.bias.as_ref());
        let (Some(means), Some(variances)) = (&self.running_mean, &self.running_var) else {
            return batch_norm(x, None, weight, bias, self.eps);
        };
        if !self.training.get() {
            return batch_norm(x, Some((&means.get(), &variances.get())), weight, bias, self.eps);
        }
        let results = normalise(&x.raw, [weight, bias, None, None].map(raw), self.eps).or_panic();
        let Ok([result, mean, variance]) = <[Raw; 3]>::try_from(results) else {
            unreachable!("it gives its statistics")
        };
        let seen = self.num_batches_tracked.as_ref().map_or_else(|| Tensor::number(1), |batches| batches.get() + 1);
        if x.raw.array.numel() > 0 {
            // A GPU may lack f64.
            let in_f64 = x.device() == Device::Cpu || T::DTYPE == DType::Float64;
            let (count, mut blended) = (Norm::count(x.raw.shape()) as f64, Vec::new());
            for (old, new, factor) in [(means.get(), mean, 1.0), (variances.get(), variance, count / (count - 1.0))] {
                let (both, momentum) = ([&old.raw, &new], self.momentum);
                let value = if in_f64 {
                    blend::<f64>(both, factor, momentum, &seen)
                } else {
                    blend::<f32>(both, factor, momentum, &seen)
                };
                blended.push(value.or_panic().typed::<T>());
            }
            means.set(&blended[0]);
            variances.set(&blended[1]);
        }
        self.num_batches_tracked.iter().for_each(|batches| batches.set(&seen));
        result.typed()
    }
}

/// Moves a running statistic toward `factor` times the batch's. With no momentum it is the mean of all that were `seen`.
#[track_caller]
fn blend<F: Float>([old, new]: [&Raw; 2], factor: f64, momentum: Option<f64>, seen: &Tensor<i64>) -> Result<Raw> {
    let [wide_old, wide_new] = [old, new].map(|x| Raw::from(x.array.clone()).cast(F::DTYPE).map(Raw::typed::<F>));
    let share = momentum.map_or_else(|| seen.cast::<F>().reciprocal(), |share| Tensor::number(F::cast_from_f64(share)));
    // A side with no share is left out: it may be infinite.
    let (wide_old, wide_new) = (wide_old?.masked_fill(&share.eq(1), 0), wide_new?.masked_fill(&share.eq(0), 0));
    (wide_old * (-&share + 1) + wide_new * (share * factor)).raw.cast(old.dtype())
}
