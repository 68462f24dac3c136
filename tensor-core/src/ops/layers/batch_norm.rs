//! Batch normalisation.

use super::{composed, fused_gradients, recorded_gradients, typed};
use crate::backend::{Device, known, layers};
use crate::dtype::{Float, Scalar};
use crate::error::{OrPanic, Result, bail};
use crate::layout::Keep;
use crate::ops::reduce::range::{safe_squares, scale_for};
use crate::tensor::{Backward, Op, Raw, Tensor, is_grad_enabled};

tensor_core_macros::define_builtin_ops! {
    fn standardise<T: Float>(x: T, mean: T, scale: T, bias: T) -> T { (x - mean) * scale + bias }
}

/// `(x - mean) / sqrt(variance + eps) * weight + bias` for each channel of `[batch, channels, ..]`.
///
/// `statistics` holds the mean and the variance. Without it they are those of the batch. [`BatchNorm`](crate::nn::BatchNorm) also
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
    let plain = !has_kernel
        || traced
        || statistics.is_some()
        || x.array.numel() == 0
        || count(x) < layers::LEAST_RUN * x.shape()[0];
    // One number broadcasts, and lets a trace leave the channels free.
    let filled =
        |value| Raw::full(wide.device(), wide.kind(), &[if plain { 1 } else { channels }], Scalar::Integer(value));
    let inputs = [&wide, &weight.map_or_else(|| filled(1), Ok)?, &bias.map_or_else(|| filled(0), Ok)?];
    let fused = if plain { None } else { fused(inputs, eps).map_err(|error| error.within("batch_norm"))? };
    let [result, mean, variance] = match fused {
        Some(results) => results,
        None => composed!(wide, recorded(inputs, statistics, eps)),
    };
    Ok([result.cast(x.dtype())?, mean, variance])
}

/// Whether the variances are known to have stayed in range.
fn is_safe(variance: &Raw, eps: f64) -> Result<bool> {
    let [least, most] = safe_squares(variance.dtype());
    known(&variance.array, |variance| (least..=most).contains(&(variance + eps)))
}

/// `None` if the values are too large or too small for the kernel.
#[track_caller]
fn fused(inputs: [&Raw; 3], eps: f64) -> Result<Option<[Raw; 3]>> {
    let kernels = layers::batch_norm([&inputs[0].array])?.expect("the device has the kernel");
    let [result, mean, rest, variance] = (kernels.forward)(eps, inputs.map(|input| &input.array))?.map(Raw::from);
    if !is_safe(&variance, eps)? {
        return Ok(None);
    }
    let result = Op::new("batch_norm", &inputs).finish(result.array, |save| {
        for tensor in inputs.into_iter().chain([&mean, &rest, &variance]) {
            save.tensor(tensor);
        }
        move |back: &Backward| {
            if back.is_recording() {
                let again = |x: &[Raw]| Ok(composed!(x[0], recorded([&x[0], &x[1], &x[2]], None, eps))[..1].to_vec());
                return recorded_gradients(back, 3, &again);
            }
            let arrays = [back.saved(0), back.saved(1), back.saved(3), back.saved(4), back.saved(5), back.grad()]
                .map(|raw| &raw.array);
            fused_gradients("the gradient of batch_norm", (kernels.backward)(eps, arrays)?)
        }
    });
    Ok(Some([result, mean, variance]))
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
        None => return of_batch(&x, [&along(&weight), &along(&bias)], &axes, eps),
    };
    let scale = (&variance + eps).rsqrt() * weight;
    let all = [&x.raw, &mean.raw, &scale.raw, &bias.raw];
    let is_plain = |raw: &&Raw| raw.trace.is_none() && (raw.origin.is_none() || !is_grad_enabled());
    if all.iter().all(is_plain)
        && x.raw.array.numel() > 0
        && count(&x.raw) >= layers::LEAST_RUN * x.raw.shape()[0]
        && let Some(kernels) = layers::batch_norm(all.map(|raw| &raw.array)).or_panic()
    {
        let result = (kernels.given)(all.map(|raw| &raw.array)).map_err(|error| error.within("batch_norm"));
        return [result.or_panic().into(), mean.raw, variance.raw];
    }
    [standardise::run(&x, along(&mean), along(&scale), along(&bias)).raw, mean.raw, variance.raw]
}

/// The weight and the bias broadcast to `x`.
#[track_caller]
fn of_batch<F: Float>(x: &Tensor<F>, [weight, bias]: [&Tensor<F>; 2], axes: &[usize], eps: f64) -> [Raw; 3] {
    /// The values less a first mean, that mean, what rounding took from it, and the variance.
    #[track_caller]
    fn moments<F: Float>(x: &Tensor<F>, axes: &[usize]) -> [Tensor<F>; 4] {
        let mean = x.detach().mean(Keep(axes));
        let near = x - &mean;
        let rest = near.mean(Keep(axes));
        let variance = (&near - &rest).square().mean(Keep(axes));
        [near, mean, rest, variance]
    }
    if x.raw.array.numel() == 0 || x.raw.trace.is_none() && x.device() == Device::Cpu {
        let [near, mean, rest, variance] = moments(x, axes);
        if x.raw.array.numel() == 0 || is_safe(&variance.raw, eps).or_panic() {
            let result = standardise::run(near, &rest, (&variance + eps).rsqrt() * weight, bias);
            return [result.raw, (mean + rest).sum(axes).raw, variance.sum(axes).raw];
        }
    }
    let range = x.detach().max(Keep(axes)) - x.detach().min(Keep(axes));
    // Far below the root of `eps` nothing is gained, and `eps` would overflow as it is scaled.
    let scale = scale_for(range.raw, eps.sqrt() / 1e6).or_panic().typed::<F>();
    let [near, mean, rest, variance] = moments(&(x / &scale), axes);
    let factor = (&variance + scale.reciprocal() * eps / &scale).rsqrt() * weight;
    let result = standardise::run(near, &rest, factor, bias);
    [result.raw, ((mean + rest) * &scale).sum(axes).raw, (variance * &scale * &scale).sum(axes).raw]
}
