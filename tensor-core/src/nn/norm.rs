//! The layers that normalise their last axes.

use super::Module;
use super::describe::debug_as_shapes;
use super::init::constant;
use crate::dtype::{DType, Float};
use crate::error::OrPanic;
use crate::layout::{Dims, Shape, sizes_of};
use crate::ops::layers::norm::{layer_norm, rms_norm};
use crate::tensor::Tensor;
use std::marker::PhantomData;

const LAYER_NORM_EPS: f64 = 1e-5;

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
