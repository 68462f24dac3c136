//! Batch normalisation.

use super::{composed, fused_gradients, recorded_gradients, typed};
use crate::backend::layers;
use crate::dtype::{Float, Scalar};
use crate::error::{OrPanic, Result, bail};
use crate::layout::Keep;
use crate::tensor::{Backward, Op, Raw, Tensor};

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

pub fn raw<T>(tensor: Option<&Tensor<T>>) -> Option<&Raw> {
    tensor.map(|tensor| &tensor.raw)
}

pub fn check(x: &Raw, role: &str, shape: &[usize]) -> Result<()> {
    match x.shape() {
        [_, channels, ..] if shape == [*channels] => Ok(()),
        input @ [_, channels, ..] => {
            bail!(Shape, "batch_norm: an input of shape {input:?} has {channels} channels, but the {role} is {shape:?}")
        }
        input => bail!(Shape, "batch_norm: the input must be [batch, channels, ..], not {input:?}"),
    }
}

/// The values of one channel.
pub fn count(x: &Raw) -> usize {
    x.shape()[0] * x.shape()[2..].iter().product::<usize>()
}

/// The result, and the mean and the biased variance that were used.
#[track_caller]
pub fn normalise(x: &Raw, given: [Option<&Raw>; 4], eps: f64) -> Result<[Raw; 3]> {
    let (wide, channels) = (x.widened()?, x.shape().get(1).copied().unwrap_or(0));
    check(x, "weight", &[channels])?;
    let mut others = [const { None }; 4];
    for ((role, given), other) in ["weight", "bias", "mean", "variance"].into_iter().zip(given).zip(&mut others) {
        if let Some(given) = given {
            check(x, role, given.shape())?;
            *other = Some(given.widened()?);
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
    let arrays = [Some(x)].into_iter().chain(given).flatten().map(|input| &input.array);
    let has_kernel = layers::batch_norm(arrays).map_err(|error| error.within("batch_norm"))?.is_some();
    let plain =
        !has_kernel || traced || statistics.is_some() || x.array.numel() == 0 || count(x) < LEAST_RUN * x.shape()[0];
    // One number broadcasts, and lets a trace leave the channels free.
    let filled =
        |value| Raw::full(wide.device(), wide.kind(), &[if plain { 1 } else { channels }], Scalar::Integer(value));
    let inputs = [&wide, &weight.map_or_else(|| filled(1), Ok)?, &bias.map_or_else(|| filled(0), Ok)?];
    let [result, mean, variance] =
        if plain { composed!(wide, recorded(inputs, statistics, eps)) } else { fused(inputs, eps)? };
    Ok([result.cast(x.dtype())?, mean, variance])
}

#[track_caller]
fn fused(inputs: [&Raw; 3], eps: f64) -> Result<[Raw; 3]> {
    let kernels = layers::batch_norm([&inputs[0].array])?.expect("the device has the kernel");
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
