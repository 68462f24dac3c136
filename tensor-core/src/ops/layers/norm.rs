//! Layer and RMS normalisation.

use super::{composed, composed_as, fused_gradients, recorded_gradients, typed};
use crate::backend::layers::{self, Rule};
use crate::dtype::{Float, Scalar};
use crate::error::{OrPanic, Result, bail};
use crate::ir::{Layer, Primitive};
use crate::layout::{Keep, Shape, sizes_of};
use crate::tensor::{Backward, Op, Raw, Tensor};

/// `(x - mean) / sqrt(variance + eps) * weight + bias`, over the trailing axes, which must have this `shape`.
///
/// # Panics
/// If the input does not end in `shape`, or the weight or the bias has another shape.
#[track_caller]
pub fn layer_norm<T: Float>(
    x: &Tensor<T>,
    shape: impl Shape,
    weight: Option<&Tensor<T>>,
    bias: Option<&Tensor<T>>,
    eps: f64,
) -> Tensor<T> {
    let affine = [weight, bias].map(|tensor| tensor.map(|tensor| &tensor.raw));
    normalise(Rule { centred: true, eps }, &x.raw, &shape.written_sizes(), affine).or_panic().typed()
}

/// `x / sqrt(mean(x²) + eps) * weight`, over the trailing axes, which must have this `shape`.
///
/// # Panics
/// If the input does not end in `shape`, or the weight has another shape.
#[track_caller]
pub fn rms_norm<T: Float>(x: &Tensor<T>, shape: impl Shape, weight: Option<&Tensor<T>>, eps: f64) -> Tensor<T> {
    let affine = [weight.map(|weight| &weight.raw), None];
    normalise(Rule { centred: false, eps }, &x.raw, &shape.written_sizes(), affine).or_panic().typed()
}

fn name(rule: Rule) -> &'static str {
    if rule.centred { "layer_norm" } else { "rms_norm" }
}

#[track_caller]
fn normalise(rule: Rule, x: &Raw, shape: &[i128], [weight, bias]: [Option<&Raw>; 2]) -> Result<Raw> {
    let (shape, wide) = (sizes_of(name(rule), shape)?, x.widened()?);
    check(rule, x, &shape, [weight, bias])?;
    let filled = |value| Raw::full(wide.device(), wide.kind(), &shape, Scalar::Integer(value));
    let weight = if let Some(weight) = weight { weight.widened()? } else { filled(1)? };
    let bias = if let Some(bias) = bias { bias.widened()? } else { filled(0)? };
    let inputs = [&wide, &weight, &bias];
    let plain = !rule.centred && inputs.iter().any(|input| input.trace.is_some());
    if plain { composed!(wide, recorded(rule, inputs)) } else { fused(rule, inputs)? }.cast(x.dtype())
}

fn check(rule: Rule, x: &Raw, shape: &[usize], affine: [Option<&Raw>; 2]) -> Result<()> {
    let op = name(rule);
    if shape.is_empty() {
        bail!(Shape, "{op}: the normalised shape must have an axis");
    }
    if !x.shape().ends_with(shape) {
        bail!(Shape, "{op}: an input of shape {:?} does not end in the normalised shape {shape:?}", x.shape());
    }
    for (role, tensor) in ["weight", "bias"].into_iter().zip(affine) {
        if let Some(tensor) = tensor.filter(|tensor| tensor.shape() != shape) {
            bail!(Shape, "{op}: the {role} must have the normalised shape {shape:?}, not {:?}", tensor.shape());
        }
    }
    Ok(())
}

/// [`Layer::LayerNorm`].
#[track_caller]
pub(crate) fn layer(axes: usize, eps: f64, inputs @ [x, weight, bias]: [&Raw; 3]) -> Result<Raw> {
    let rule = Rule { centred: true, eps };
    check(rule, x, &x.shape()[x.rank().saturating_sub(axes)..], [Some(weight), Some(bias)])?;
    fused(rule, inputs)
}

#[track_caller]
fn fused(rule: Rule, inputs: [&Raw; 3]) -> Result<Raw> {
    let layer = Layer::LayerNorm { axes: inputs[1].rank(), eps: rule.eps };
    let again = move |x: &[Raw]| Ok(vec![composed!(x[0], recorded(rule, [&x[0], &x[1], &x[2]]))]);
    let Some(kernels) = layers::norm(inputs.map(|input| &input.array)).map_err(|error| error.within(name(rule)))?
    else {
        return Ok(composed_as(name(rule), layer, &inputs, &again)?.remove(0));
    };
    let result = (kernels.forward)(rule, inputs.map(|input| &input.array))?;
    Ok(Op::new(name(rule), &inputs).traced_as(|| Primitive::Layer(layer)).finish(result, |save| {
        for input in inputs {
            save.tensor(input);
        }
        move |back: &Backward| {
            if back.is_recording() {
                return recorded_gradients(back, 3, &again);
            }
            let arrays = [back.saved(0), back.saved(1), back.grad()].map(|raw| &raw.array);
            fused_gradients("the gradient of a normalisation", (kernels.backward)(rule, arrays)?)
        }
    }))
}

#[track_caller]
fn recorded<F: Float>(rule: Rule, inputs: [&Raw; 3]) -> Raw {
    let [x, weight, bias] = inputs.map(typed::<F>);
    let axes: Vec<usize> = (x.rank() - weight.rank()..x.rank()).collect();
    let x = if rule.centred { &x - x.mean(Keep(&axes)) } else { x };
    let scaled = &x * (x.square().mean(Keep(&axes)) + rule.eps).rsqrt() * weight;
    if rule.centred { scaled + bias } else { scaled }.raw
}
