//! The ops of layers and losses, and what those with fused kernels share.
//!
//! A primitive works in f32 or f64. Half types are cast around it, so their results are rounded once.

pub mod adaptive;
pub mod attention;
pub mod batch_norm;
pub mod blocks;
pub mod conv;
mod conv_forms;
pub mod cross_entropy;
pub mod divergences;
pub mod dropout;
pub mod group_norm;
mod grouped;
pub mod interpolate;
pub mod loss;
pub mod masks;
pub mod nll;
pub mod norm;
pub mod pixels;
pub mod pool;
pub mod recurrent;
pub mod resample;
pub mod similarity;
mod unfused;

use super::layers::conv::Convolution;
use super::layers::recurrent::Recurrent;
use crate::backend::Array;
use crate::dtype::Float;
use crate::error::{Result, bail};
use crate::ir::{Layer, Primitive};
use crate::tensor::{Backward, Gradients, Op, Raw, Tensor, trace};

impl Layer {
    /// Checks everything, since a saved program may come from a damaged file.
    #[track_caller]
    pub fn apply(&self, inputs: &[&Raw]) -> Result<Vec<Raw>> {
        let floats = inputs.len().saturating_sub(matches!(self, Layer::Recurrent { lengths: true, .. }).into());
        let fits = |x: &&Raw| x.dtype().is_float() && x.dtype() == inputs[0].dtype().compute();
        if !inputs[..floats].iter().all(fits) {
            bail!(DType, "{self:?}: the inputs must all be float32, or all float64");
        }
        Ok(match (*self, inputs) {
            (Layer::LayerNorm { axes, eps }, &[x, weight, bias]) => vec![norm::layer(axes, eps, [x, weight, bias])?],
            (Layer::Conv { stride, padding, dilation, groups }, &[x, weight, ref bias @ ..]) if bias.len() < 2 => {
                let convolution = Convolution { stride, padding, dilation, groups, of_halves: false };
                vec![convolution.apply(2, x, weight, bias.first().copied())?]
            }
            (Layer::MaxPool(window), &[x]) => vec![pool::max(2, window, x)?],
            (Layer::AvgPool { window, count_padding }, &[x]) => vec![pool::average(2, window, count_padding, x)?],
            (Layer::Recurrent { cell, reverse, bias, initial, lengths }, _) => {
                Recurrent { cell, reverse, bias, initial, lengths }.apply(inputs)?
            }
            _ => bail!(Value, "{self:?} can't take {} inputs", inputs.len()),
        })
    }
}

/// Calls a function that is generic over f32 and f64 and made of recorded ops, at the dtype of a tensor.
macro_rules! composed {
    ($like:expr, $function:ident($($argument:expr),*)) => {
        match $like.dtype() {
            $crate::DType::Float64 => $function::<f64>($($argument),*),
            _ => $function::<f32>($($argument),*),
        }
    };
}
pub(crate) use composed;

/// Puts the dtype back in the type.
pub fn typed<F: Float>(x: &Raw) -> Tensor<F> {
    x.clone().typed()
}

/// The gradients of a fused op, as tensors that can be differentiated again: `recompute` does the op once
/// more with recorded ops. The op's inputs are the first `count` of its saved tensors.
pub fn recorded_gradients(
    back: &Backward,
    count: usize,
    recompute: &dyn Fn(&[Raw]) -> Result<Vec<Raw>>,
) -> Result<Gradients> {
    // Each input gets a node of its own, so that one that is passed twice has its two gradients apart.
    let apart = |x: &Raw| {
        Op::new("alias", &[x])
            .traced_as(|| Primitive::Cast(x.dtype()))
            .finish(x.array.clone(), |_| |back: &Backward| back.each(|_| Ok(back.grad().clone())))
    };
    let inputs: Vec<Raw> = (0..count).map(|i| apart(back.saved(i))).collect();
    let results = recompute(&inputs)?;
    composed!(inputs[0], pull_back(back, &inputs, &results))
}

fn pull_back<F: Float>(back: &Backward, inputs: &[Raw], results: &[Raw]) -> Result<Gradients> {
    let wanted: Vec<Tensor<F>> = (0..inputs.len()).filter(|&i| back.needs(i)).map(|i| typed(&inputs[i])).collect();
    let mut total = Tensor::number(F::default());
    for (i, result) in results.iter().enumerate() {
        if let Some(grad) = back.grad_of(i) {
            total += (typed::<F>(result) * typed::<F>(grad)).sum(..);
        }
    }
    if inputs.iter().any(|input| input.array.numel() == 0) {
        // With nothing to compute, an input may go unused, and then needs a gradient of zeros all the same.
        total = wanted.iter().fold(total, |total, input| total + input.unsqueeze(0).narrow(0, 0, 0).sum(..));
    }
    let wanted: Vec<&Raw> = wanted.iter().map(|input| &input.raw).collect();
    let mut found = (back.differentiate)(&total.raw, &wanted)?.into_iter();
    Ok((0..inputs.len()).map(|i| if back.needs(i) { found.next() } else { None }).collect())
}

/// Runs a layer with recorded ops, on a device that has no kernel for it. A trace keeps it as its primitive all the same.
#[track_caller]
pub fn composed_as(
    op: &'static str,
    layer: Layer,
    inputs: &[&Raw],
    compose: &dyn Fn(&[Raw]) -> Result<Vec<Raw>>,
) -> Result<Vec<Raw>> {
    let mut results = compose(&inputs.iter().map(|&input| Raw { trace: None, ..input.clone() }).collect::<Vec<_>>())?;
    trace::record(op, Some(Primitive::Layer(layer)), inputs, &mut results, std::panic::Location::caller());
    Ok(results)
}

/// The gradients that a fused kernel computed. A trace would take them for constants, so it fails.
pub fn fused_gradients(op: &'static str, gradients: impl IntoIterator<Item = Array>) -> Result<Gradients> {
    trace::refuse(op);
    Ok(gradients.into_iter().map(|gradient| Some(gradient.into())).collect())
}

/// A setting of a 1-d or 2-d layer, for the two axes that its kernel has. One number stands for both.
pub fn per_axis(op: &str, name: &str, written: &[i128], axes: usize, unused: usize) -> Result<[usize; 2]> {
    let sizes: Option<Vec<usize>> = written.iter().map(|&size| size.try_into().ok()).collect();
    Ok(match (sizes.as_deref(), axes) {
        (Some(&[size]), 1) => [unused, size],
        (Some(&[size]), _) => [size; 2],
        (Some(&[down, across]), 2) => [down, across],
        (None, _) => bail!(Value, "{op}: the {name} can't be negative, but it is {written:?}"),
        _ => {
            bail!(Value, "{op}: the {name} takes one number{}, not {written:?}", if axes == 2 { " or two" } else { "" })
        }
    })
}

/// How a 1-d or 2-d input, which may have no batch axis, was turned into a batch of images.
pub struct AsImages {
    flat: bool,
    single: bool,
}

impl AsImages {
    #[track_caller]
    pub fn new(op: &str, x: &Raw, axes: usize) -> Result<(AsImages, Raw)> {
        if !(axes + 1..=axes + 2).contains(&x.rank()) {
            let wanted = if axes == 1 { "length" } else { "height, width" };
            bail!(
                Shape,
                "{op}: the input must be [batch, channels, {wanted}] or [channels, {wanted}], not {:?}",
                x.shape()
            );
        }
        let form = AsImages { flat: axes == 1, single: x.rank() == axes + 1 };
        let x = if form.flat { x.widened()?.unsqueeze(-2)? } else { x.widened()? };
        let x = if form.single { x.unsqueeze(0)? } else { x };
        Ok((form, x))
    }

    /// Gives a result the form and the dtype of the input, `like`.
    #[track_caller]
    pub fn undo(self, result: Raw, like: &Raw) -> Result<Raw> {
        let result = if self.flat { result.squeeze(-2)? } else { result };
        if self.single { result.squeeze(0)? } else { result }.cast(like.dtype())
    }
}
