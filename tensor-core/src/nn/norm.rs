//! Layer and RMS normalisation.

use super::fused::{composed, constant, debug_as_shapes, fused_gradients, recorded_gradients, typed, widened};
use super::{Layer, Module};
use crate::autograd::{Backward, Op};
use crate::dtype::{DType, Float, Scalar};
use crate::error::{OrPanic, Result, bail};
use crate::kernel::layers::norm::{KERNELS, Rule};
use crate::layout::{Dims, Keep, Shape, sizes_of};
use crate::ops::Primitive;
use crate::tensor::{Raw, Tensor};
use std::marker::PhantomData;

const LAYER_NORM_EPS: f64 = 1e-5;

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
    let (shape, wide) = (sizes_of(name(rule), shape)?, widened(x)?);
    check(rule, x, &shape, [weight, bias])?;
    let filled = |value| Raw::full(wide.kind(), &shape, Scalar::Integer(value));
    let weight = if let Some(weight) = weight { widened(weight)? } else { filled(1)? };
    let bias = if let Some(bias) = bias { widened(bias)? } else { filled(0)? };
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
pub(super) fn layer(axes: usize, eps: f64, inputs @ [x, weight, bias]: [&Raw; 3]) -> Result<Raw> {
    let rule = Rule { centred: true, eps };
    check(rule, x, &x.shape()[x.rank().saturating_sub(axes)..], [Some(weight), Some(bias)])?;
    fused(rule, inputs)
}

#[track_caller]
fn fused(rule: Rule, inputs: [&Raw; 3]) -> Result<Raw> {
    let kernels = KERNELS.at(inputs[0].dtype());
    let result = (kernels.forward)(rule, inputs.map(|input| &input.array))?;
    let primitive = || Primitive::Layer(Layer::LayerNorm { axes: inputs[1].rank(), eps: rule.eps });
    Ok(Op::new(name(rule), &inputs).traced_as(primitive).finish(result, |save| {
        for input in inputs {
            save.tensor(input);
        }
        move |back: &Backward| {
            if back.is_recording() {
                return recorded_gradients(back, 3, &|x| {
                    Ok(vec![composed!(x[0], recorded(rule, [&x[0], &x[1], &x[2]]))])
                });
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

/// [`layer_norm`] with a learned weight and bias.
#[derive(Clone, Module)]
pub struct LayerNorm<T> {
    /// Of the normalised shape. It starts as ones.
    pub weight: Option<Tensor<T>>,
    /// Of the normalised shape. It starts as zeros.
    pub bias: Option<Tensor<T>>,
    #[module(skip)]
    shape: Dims,
    eps: f64,
}

/// [`rms_norm`] with a learned weight.
#[doc(alias = "RMSNorm")]
#[derive(Clone, Module)]
pub struct RmsNorm<T> {
    /// Of the normalised shape. It starts as ones.
    pub weight: Option<Tensor<T>>,
    #[module(skip)]
    shape: Dims,
    eps: f64,
}

debug_as_shapes!(LayerNorm, RmsNorm);

/// The settings of a [`LayerNorm`] or an [`RmsNorm`].
#[derive(Clone, Debug)]
#[must_use]
pub struct NormBuilder<M> {
    shape: Dims,
    eps: f64,
    affine: bool,
    bias: bool,
    builds: PhantomData<M>,
}

impl<M> NormBuilder<M> {
    #[track_caller]
    fn new(layer: &str, shape: impl Shape, eps: f64) -> Self {
        let shape = sizes_of(layer, &shape.written_sizes()).or_panic();
        NormBuilder { shape, eps, affine: true, bias: true, builds: PhantomData }
    }

    /// What is added under the square root.
    pub fn eps(self, eps: f64) -> Self {
        NormBuilder { eps, ..self }
    }

    /// Whether the layer has parameters. By default it has.
    #[doc(alias = "elementwise_affine")]
    pub fn affine(self, affine: bool) -> Self {
        NormBuilder { affine, ..self }
    }
}

impl<T: Float> NormBuilder<LayerNorm<T>> {
    /// Whether there is a bias beside the weight. By default there is.
    pub fn bias(self, bias: bool) -> Self {
        NormBuilder { bias, ..self }
    }

    /// Makes the layer.
    pub fn build(self) -> LayerNorm<T> {
        let NormBuilder { shape, eps, affine, bias, .. } = self;
        let (weight, bias) =
            (affine.then(|| constant(&shape[..], 1)), (affine && bias).then(|| constant(&shape[..], 0)));
        LayerNorm { weight, bias, shape, eps }
    }
}

impl<T: Float> NormBuilder<RmsNorm<T>> {
    /// Makes the layer.
    pub fn build(self) -> RmsNorm<T> {
        let NormBuilder { shape, eps, affine, .. } = self;
        RmsNorm { weight: affine.then(|| constant(&shape[..], 1)), shape, eps }
    }
}

impl<T: Float> LayerNorm<T> {
    /// A layer for inputs that end in `shape`, which is often one number. Its `eps` is 1e-5.
    #[track_caller]
    pub fn new(shape: impl Shape) -> LayerNorm<T> {
        LayerNorm::builder(shape).build()
    }

    /// Like [`new`](Self::new), with settings.
    #[track_caller]
    pub fn builder(shape: impl Shape) -> NormBuilder<LayerNorm<T>> {
        NormBuilder::new("LayerNorm", shape, LAYER_NORM_EPS)
    }

    /// Keeps the shape.
    #[track_caller]
    pub fn forward(&self, x: &Tensor<T>) -> Tensor<T> {
        layer_norm(x, &self.shape[..], self.weight.as_ref(), self.bias.as_ref(), self.eps)
    }
}

impl<T: Float> RmsNorm<T> {
    /// A layer for inputs that end in `shape`. Its `eps` is the machine epsilon of f64 for that dtype, and
    /// else of f32.
    #[track_caller]
    pub fn new(shape: impl Shape) -> RmsNorm<T> {
        RmsNorm::builder(shape).build()
    }

    /// Like [`new`](Self::new), with settings.
    #[track_caller]
    pub fn builder(shape: impl Shape) -> NormBuilder<RmsNorm<T>> {
        NormBuilder::new("RmsNorm", shape, if T::DTYPE == DType::Float64 { f64::EPSILON } else { f32::EPSILON.into() })
    }

    /// Keeps the shape.
    #[track_caller]
    pub fn forward(&self, x: &Tensor<T>) -> Tensor<T> {
        rms_norm(x, &self.shape[..], self.weight.as_ref(), self.eps)
    }
}
