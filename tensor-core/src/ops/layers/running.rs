//! Batch and instance normalisation that also update running statistics.

use super::at_dtype;
use crate::dtype::{DType, Float};
use crate::error::Result;
use crate::ir::{Layer, Norm};
use crate::tensor::{Raw, Tensor};

/// The composed form of [`Layer::RunningNorm`].
#[track_caller]
pub(super) fn composed(
    op: &'static str,
    norm: Norm,
    instance: bool,
    momentum: Option<f64>,
    inputs: &[&Raw],
) -> Result<Vec<Raw>> {
    let (own, &[mean, variance, batches]) = inputs.split_at(norm.inputs()) else { unreachable!("it was checked") };
    let layer =
        if instance { Layer::GroupNorm { norm, groups: None } } else { Layer::BatchNorm { norm, given: false } };
    let (mut results, x, seen) = (layer.apply(op, own)?.into_vec(), own[0], batches.clone().typed::<i64>() + 1);
    if x.array.numel() == 0 {
        return Ok(vec![results.swap_remove(0), mean.widened()?, variance.widened()?, seen.raw]);
    }
    let count = Norm::count(x.shape()) as f64;
    let unbiased = if instance { 1.0 } else { count / (count - 1.0) };
    if instance {
        results.extend(at_dtype!(x, of_instances(x.detached().widened()?)));
    }
    for (new, (old, factor)) in results[1..].iter_mut().zip([(mean, 1.0), (variance, unbiased)]) {
        // A GPU may lack f64.
        *new = match x.is_known() || x.dtype() == DType::Float64 {
            true => blend::<f64>([old, new], factor, momentum, &seen)?,
            false => blend::<f32>([old, new], factor, momentum, &seen)?,
        };
    }
    results.push(seen.raw);
    Ok(results)
}

/// The mean over the samples of each channel's mean, and of its unbiased variance.
#[track_caller]
fn of_instances<F: Float>(x: Raw) -> [Raw; 2] {
    let rows = x.typed::<F>().flatten(2, -1);
    [rows.mean(-1).mean(0).raw, rows.var(-1).mean(0).raw]
}

/// Moves a running statistic toward `factor` times the batch's. With no momentum it is the mean of all that were `seen`.
#[track_caller]
fn blend<F: Float>([old, new]: [&Raw; 2], factor: f64, momentum: Option<f64>, seen: &Tensor<i64>) -> Result<Raw> {
    let [wide_old, wide_new] = [old, new].map(|x| Raw::from(x.array.clone()).cast(F::DTYPE).map(Raw::typed::<F>));
    let share = momentum.map_or_else(|| seen.cast::<F>().reciprocal(), |share| Tensor::number(F::cast_from_f64(share)));
    // A side with no share is left out: it may be infinite.
    let (wide_old, wide_new) = (wide_old?.masked_fill(&share.eq(1), 0), wide_new?.masked_fill(&share.eq(0), 0));
    (wide_old * (-&share + 1) + wide_new * (share * factor)).raw.cast(old.dtype().compute())
}
