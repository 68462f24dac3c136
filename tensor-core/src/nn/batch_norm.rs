//! Batch normalisation.

use super::fused::{composed, constant, debug_as_shapes, fused_gradients, recorded_gradients, typed, widened};
use super::{Buffer, Module, Training};
use crate::autograd::{Backward, Op};
use crate::dtype::{Float, Scalar};
use crate::error::{OrPanic, Result, bail};
use crate::kernel::layers::batch_norm::KERNELS;
use crate::layout::Keep;
use crate::tensor::{Raw, Tensor};
use std::marker::PhantomData;

/// With fewer adjacent elements in a channel, reductions across the channels beat the fused kernel.
const LEAST_RUN: usize = 8;

tensor_core_macros::define_builtin_ops! {
    fn standardise<T: Float>(x: T, mean: T, scale: T, bias: T) -> T { (x - mean) * scale + bias }
}

/// `(x - mean) / sqrt(variance + eps) * weight + bias` for each channel of `[batch, channels, ..]`.
///
/// `statistics` holds the mean and the variance. Without it they are those of the batch. [`BatchNorm`] also
/// keeps running statistics.
///
/// # Panics
/// Unless the other tensors are `[channels]`, or if the batch's statistics would come from one value.
#[track_caller]
pub fn batch_norm<T: Float>(
    x: &Tensor<T>,
    statistics: Option<(&Tensor<T>, &Tensor<T>)>,
    weight: Option<&Tensor<T>>,
    bias: Option<&Tensor<T>>,
    eps: f64,
) -> Tensor<T> {
    let (mean, variance) = statistics.unzip();
    let [result, ..] = normalise(&x.raw, [weight, bias, mean, variance].map(raw), eps).or_panic();
    result.typed()
}

fn raw<T>(tensor: Option<&Tensor<T>>) -> Option<&Raw> {
    tensor.map(|tensor| &tensor.raw)
}

fn check(x: &Raw, role: &str, shape: &[usize]) -> Result<()> {
    match x.shape() {
        [_, channels, ..] if shape == [*channels] => Ok(()),
        input @ [_, channels, ..] => {
            bail!(Shape, "batch_norm: an input of shape {input:?} has {channels} channels, but the {role} is {shape:?}")
        }
        input => bail!(Shape, "batch_norm: the input must be [batch, channels, ..], not {input:?}"),
    }
}

/// The values of one channel.
fn count(x: &Raw) -> usize {
    x.shape()[0] * x.shape()[2..].iter().product::<usize>()
}

/// The result, and the mean and the biased variance that were used.
#[track_caller]
fn normalise(x: &Raw, given: [Option<&Raw>; 4], eps: f64) -> Result<[Raw; 3]> {
    let (wide, channels) = (widened(x)?, x.shape().get(1).copied().unwrap_or(0));
    check(x, "weight", &[channels])?;
    let mut others = [const { None }; 4];
    for ((role, given), other) in ["weight", "bias", "mean", "variance"].into_iter().zip(given).zip(&mut others) {
        if let Some(given) = given {
            check(x, role, given.shape())?;
            *other = Some(widened(given)?);
        }
    }
    let [weight, bias, mean, variance] = others;
    let statistics = mean.zip(variance);
    if statistics.is_none() && count(x) == 1 {
        bail!(
            Shape,
            "batch_norm: shape {:?} has one value per channel, which has no variance; use a larger batch, or `eval()`",
            x.shape()
        );
    }
    let traced = [Some(x), given[0], given[1]].into_iter().flatten().any(|input| input.trace.is_some());
    let plain = traced || statistics.is_some() || x.array.numel() == 0 || count(x) < LEAST_RUN * x.shape()[0];
    // One number broadcasts, and lets a trace leave the channels free.
    let filled = |value| Raw::full(wide.kind(), &[if plain { 1 } else { channels }], Scalar::Integer(value));
    let inputs = [&wide, &weight.map_or_else(|| filled(1), Ok)?, &bias.map_or_else(|| filled(0), Ok)?];
    let [result, mean, variance] =
        if plain { composed!(wide, recorded(inputs, statistics, eps)) } else { fused(inputs, eps)? };
    Ok([result.cast(x.dtype())?, mean, variance])
}

#[track_caller]
fn fused(inputs: [&Raw; 3], eps: f64) -> Result<[Raw; 3]> {
    let kernels = KERNELS.at(inputs[0].dtype());
    let [result, mean, variance] = (kernels.forward)(eps, inputs.map(|input| &input.array))?.map(Raw::from);
    let result = Op::new("batch_norm", &inputs).finish(result.array, |save| {
        for tensor in inputs.into_iter().chain([&mean, &variance]) {
            save.tensor(tensor);
        }
        move |back: &Backward| {
            if back.is_recording() {
                let again = |x: &[Raw]| Ok(composed!(x[0], recorded([&x[0], &x[1], &x[2]], None, eps))[..1].to_vec());
                return recorded_gradients(back, 3, &again);
            }
            let arrays =
                [back.saved(0), back.saved(1), back.saved(3), back.saved(4), back.grad()].map(|raw| &raw.array);
            fused_gradients("the gradient of batch_norm", (kernels.backward)(eps, arrays)?)
        }
    });
    Ok([result, mean, variance])
}

#[track_caller]
fn recorded<F: Float>(inputs: [&Raw; 3], statistics: Option<(Raw, Raw)>, eps: f64) -> [Raw; 3] {
    let [x, weight, bias] = inputs.map(typed::<F>);
    let axes: Vec<usize> = (0..x.rank()).filter(|&axis| axis != 1).collect();
    let along = |tensor: &Tensor<F>| (2..x.rank()).fold(tensor.clone(), |tensor, _| tensor.unsqueeze(-1));
    let (mean, variance): (Tensor<F>, Tensor<F>) = match statistics {
        Some((mean, variance)) => (mean.typed(), variance.typed()),
        // The mean of nothing is NaN, which would reach the weight's gradient.
        None if x.raw.array.numel() == 0 && x.raw.trace.is_none() => (weight.zeros_like(), weight.ones_like()),
        None => (x.mean(&axes), (&x - x.mean(Keep(&axes))).square().mean(&axes)),
    };
    let scale = (&variance + eps).rsqrt() * weight;
    [standardise::run(&x, along(&mean), along(&scale), along(&bias)).raw, mean.raw, variance.raw]
}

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
        check(&x.raw, "layer's number", &[self.channels]).or_panic();
        let (weight, bias) = (self.weight.as_ref(), self.bias.as_ref());
        let (Some(means), Some(variances)) = (&self.running_mean, &self.running_var) else {
            return batch_norm(x, None, weight, bias, self.eps);
        };
        if !self.training.get() {
            return batch_norm(x, Some((&means.get(), &variances.get())), weight, bias, self.eps);
        }
        let [result, mean, variance] = normalise(&x.raw, [weight, bias, None, None].map(raw), self.eps).or_panic();
        let mut seen = 1;
        if let Some(batches) = &self.num_batches_tracked {
            seen = batches.get().item().wrapping_add(1);
            batches.set(Tensor::new(seen));
        }
        if x.raw.array.numel() > 0 {
            let (share, count) = (self.momentum.unwrap_or(1.0 / seen as f64), count(&x.raw) as f64);
            for (running, new, factor) in [(means, mean, 1.0), (variances, variance, count / (count - 1.0))] {
                running.set(blend(&running.get().raw, &new, [1.0 - share, share * factor]).or_panic().typed::<T>());
            }
        }
        result.typed()
    }
}

#[track_caller]
fn blend(old: &Raw, new: &Raw, shares: [f64; 2]) -> Result<Raw> {
    let [wide_old, wide_new] = [old, new].map(|x| Raw::from(x.array.clone()).cast(crate::DType::Float64));
    (wide_old?.typed::<f64>() * shares[0] + wide_new?.typed::<f64>() * shares[1]).raw.cast(old.dtype())
}
