//! The fully connected layer.

use super::{Module, init};
use crate::dtype::{Element, Float};
use crate::tensor::Tensor;

/// `x · weightᵀ + bias` along the last axis.
#[doc(alias = "Dense")]
#[derive(Clone, Module)]
#[non_exhaustive]
pub struct Linear<T> {
    /// `[outputs, inputs]`.
    pub weight: Tensor<T>,
    /// `[outputs]`.
    pub bias: Option<Tensor<T>>,
}

impl<T: Float> Linear<T> {
    /// A layer with weights and biases uniform within `1 / sqrt(inputs)` of zero.
    #[track_caller]
    pub fn new(inputs: usize, outputs: usize) -> Linear<T> {
        let Linear { weight, .. } = Linear::without_bias(inputs, outputs);
        Linear { weight, bias: Some(init::uniform([outputs], init::bound(inputs))) }
    }

    /// Like [`new`](Self::new), with no bias.
    #[track_caller]
    pub fn without_bias(inputs: usize, outputs: usize) -> Linear<T> {
        Linear { weight: init::uniform([outputs, inputs], init::bound(inputs)), bias: None }
    }

    /// A layer that holds these tensors as they are: only tracked ones are trained. A clone of another
    /// layer's weight ties the two.
    ///
    /// # Panics
    /// Unless the shapes are `[outputs, inputs]` and `[outputs]`.
    #[track_caller]
    pub fn from_weights(weight: Tensor<T>, bias: Option<Tensor<T>>) -> Linear<T> {
        let shape = weight.raw.shape();
        assert!(shape.len() == 2, "Linear: the weight must be [outputs, inputs], but its shape is {shape:?}");
        if let Some(bias) = bias.as_ref().map(|bias| bias.raw.shape()) {
            assert!(
                bias == &shape[..1],
                "Linear: a weight of shape {shape:?} needs a bias of {:?}, not {bias:?}",
                &shape[..1]
            );
        }
        Linear { weight, bias }
    }

    /// From `[.., inputs]` to `[.., outputs]`.
    // The compiler shows the next signature when the dtypes differ, and its comment with it.
    #[track_caller]
    pub fn forward(&self, x: &Tensor<T> /* of the layer's dtype: pass `&x.cast()` */) -> Tensor<T> {
        x.linear(&self.weight, self.bias.as_ref())
    }
}

/// Shows shapes, but no values.
impl<T: Element> std::fmt::Debug for Linear<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Linear {{ weight: {} {:?}, bias: {} }}", T::DTYPE, self.weight.raw.shape(), self.bias.is_some())
    }
}
