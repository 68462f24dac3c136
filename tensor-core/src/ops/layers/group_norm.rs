//! Group and instance normalisation.

use super::batch_norm::raw;
use super::{composed, fused_gradients, recorded_gradients, typed};
use crate::backend::layers;
use crate::dtype::{Float, Scalar};
use crate::error::{OrPanic, Result, bail};
use crate::layout::Keep;
use crate::ops::reduce::range::scale_for;
use crate::tensor::{Backward, Op, Raw, Tensor, trace};

/// `(x - mean) / sqrt(variance + eps)` over each of `groups` runs of channels in each sample of
/// `[batch, channels, ..]`, times a weight and plus a bias for each channel.
///
/// # Panics
/// Unless the groups divide the channels, and the weight and the bias are `[channels]`.
#[track_caller]
pub fn group_norm<T: Float>(
    x: &Tensor<T>,
    groups: usize,
    weight: Option<&Tensor<T>>,
    bias: Option<&Tensor<T>>,
    eps: f64,
) -> Tensor<T> {
    normalise("group_norm", &x.raw, Some(groups), [weight, bias].map(raw), eps).or_panic().typed()
}

/// [`group_norm`] with a group for each channel.
///
/// # Panics
/// Unless the weight and the bias are `[channels]`, and a channel of a sample has more than one value.
#[track_caller]
pub fn instance_norm<T: Float>(
    x: &Tensor<T>,
    weight: Option<&Tensor<T>>,
    bias: Option<&Tensor<T>>,
    eps: f64,
) -> Tensor<T> {
    normalise("instance_norm", &x.raw, None, [weight, bias].map(raw), eps).or_panic().typed()
}

/// Without `groups`, each channel is one.
#[track_caller]
fn normalise(op: &'static str, x: &Raw, groups: Option<usize>, affine: [Option<&Raw>; 2], eps: f64) -> Result<Raw> {
    let shape @ [_, channels, positions @ ..] = x.shape() else {
        bail!(Shape, "{op}: the input must be [batch, channels, ..], not {:?}", x.shape());
    };
    match groups {
        Some(groups) if groups == 0 || !channels.is_multiple_of(groups) => {
            bail!(Shape, "{op}: the {channels} channels of shape {shape:?} can't be split into {groups} groups")
        }
        None if positions.iter().all(|&size| size == 1) => {
            bail!(Shape, "{op}: shape {shape:?} has one value in each channel of a sample, which has no variance")
        }
        _ => {}
    }
    for (role, given) in ["weight", "bias"].into_iter().zip(affine) {
        if let Some(given) = given.map(Raw::shape).filter(|given| *given != [*channels]) {
            bail!(Shape, "{op}: an input of shape {shape:?} has {channels} channels, but the {role} is {given:?}");
        }
    }
    let all = || [Some(x), affine[0], affine[1]].into_iter().flatten();
    let kernels = layers::group_norm(all().map(|input| &input.array)).map_err(|error| error.within(op))?;
    let kernels = kernels.filter(|_| x.array.numel() > 0 && all().all(|input| input.trace.is_none()));
    let wide = x.widened()?;
    // One number broadcasts, and lets a trace leave the channels free.
    let filled =
        |value| Raw::full(x.device(), wide.kind(), &[kernels.map_or(1, |_| *channels)], Scalar::Integer(value));
    let weight = if let Some(weight) = affine[0] { weight.widened()? } else { filled(1)? };
    let bias = if let Some(bias) = affine[1] { bias.widened()? } else { filled(0)? };
    let inputs = [&wide, &weight, &bias];
    let count = groups.unwrap_or(*channels);
    let fused = kernels.map(|kernels| (kernels.forward)(count, eps, inputs.map(|input| &input.array))).transpose();
    let Some((kernels, [result, means, spreads])) = kernels.zip(fused.map_err(|error| error.within(op))?.flatten())
    else {
        return composed!(wide, recorded(inputs, groups, eps)).cast(x.dtype());
    };
    let result = Op::new(op, &inputs).finish(result, |save| {
        inputs.into_iter().chain(&[means.into(), spreads.into()]).for_each(|raw| _ = save.tensor(raw));
        move |back: &Backward| {
            if back.is_recording() {
                let again = |x: &[Raw]| Ok(vec![composed!(x[0], recorded([&x[0], &x[1], &x[2]], groups, eps))]);
                return recorded_gradients(back, 3, &again);
            }
            let arrays =
                [back.saved(0), back.saved(1), back.saved(3), back.saved(4), back.grad()].map(|raw| &raw.array);
            let [of_x, of_weight, of_bias] = (kernels.backward)(count, arrays)?;
            let total = |shares| Ok(Raw::from(shares).sum_to(back.saved(1).shape())?.array);
            fused_gradients("the gradient of a normalisation", [of_x, total(of_weight)?, total(of_bias)?])
        }
    });
    result.cast(x.dtype())
}

#[track_caller]
fn recorded<F: Float>(inputs: [&Raw; 3], groups: Option<usize>, eps: f64) -> Raw {
    let [x, weight, bias] = inputs.map(typed::<F>);
    let (rank, channels) = (x.rank(), x.raw.shape()[1]);
    let grouped = match groups {
        Some(groups) if trace::is_free(&x.raw, 1) => x.unflatten(1, (groups, -1)),
        Some(groups) => x.unflatten(1, [groups, channels / groups]),
        None => x.unsqueeze(2),
    };
    let axes: Vec<usize> = (2..=rank).collect();
    let (scaled, eps) = if x.raw.shape()[1..].contains(&0) {
        (grouped, Tensor::number(F::cast_from_f64(eps)))
    } else {
        let values = grouped.detach();
        let scale = scale_for((values.max(Keep(&axes)) - values.min(Keep(&axes))).raw, eps.sqrt() / 1e6);
        let scale = scale.or_panic().typed::<F>();
        (grouped / &scale, scale.reciprocal() * eps / &scale)
    };
    // The second mean is what rounding took from the first. It makes the deviations of equal values exactly 0.
    let near = &scaled - scaled.raw.detached().typed::<F>().mean(Keep(&axes));
    let centred = &near - near.mean(Keep(&axes));
    let standard = (&centred * (centred.square().mean(Keep(&axes)) + eps).rsqrt()).flatten(1, 2);
    (standard * weight.before(rank - 2) + bias.before(rank - 2)).raw
}
