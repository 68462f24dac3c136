//! One layer of an encoder, and one of a decoder.

use super::Activation;
use crate::dtype::Float;
use crate::nn::describe::debug_as_shapes;
use crate::nn::{Dropout, KvCache, LayerNorm, Linear, Masks, Module, MultiheadAttention};
use crate::ops::elementwise::{gelu, gelu_tanh, relu, silu};
use crate::tensor::Tensor;

#[derive(Clone, Module)]
pub(super) struct FeedForward<T> {
    pub linear1: Linear<T>,
    pub linear2: Linear<T>,
    #[module(skip)]
    pub activation: Activation,
    pub dropout: Dropout,
}

impl<T: Float> FeedForward<T> {
    #[track_caller]
    fn forward(&self, x: &Tensor<T>) -> Tensor<T> {
        // Given by value, the activation can take over the buffer.
        let x = self.linear1.forward(x);
        let x = match self.activation {
            Activation::Relu => relu::run(x),
            Activation::Gelu => gelu::run(x),
            Activation::GeluTanh => gelu_tanh::run(x),
            Activation::Silu => silu::run(x),
        };
        self.linear2.forward(&self.dropout.forward::<T>(&x))
    }
}

/// The skip connection around a block, with the norm before the block or after the sum.
#[derive(Clone, Module)]
pub(super) struct Residual<T> {
    #[module(rename = "")]
    pub norm: LayerNorm<T>,
    pub pre_norm: bool,
    pub dropout: Dropout,
}

impl<T: Float> Residual<T> {
    /// The input of the block.
    #[track_caller]
    fn block_input(&self, x: &Tensor<T>) -> Tensor<T> {
        if self.pre_norm { self.norm.forward(x) } else { x.clone() }
    }

    /// Adds the output of the block to `x`.
    #[track_caller]
    fn add_residual(&self, x: &Tensor<T>, mut output: Tensor<T>) -> Tensor<T> {
        output = self.dropout.forward(&output);
        let sum = output + x;
        if self.pre_norm { sum } else { self.norm.forward(&sum) }
    }

    #[track_caller]
    fn self_attend(
        &self,
        attention: &MultiheadAttention<T>,
        x: &Tensor<T>,
        masks: &Masks,
        cache: Option<&mut KvCache<T>>,
    ) -> Tensor<T> {
        let input = self.block_input(x);
        let output = match cache {
            Some(cache) => attention.forward_cached(&input, masks, cache),
            None => attention.forward(&input, &input, &input, masks),
        };
        self.add_residual(x, output)
    }

    #[track_caller]
    fn feed_forward(&self, block: &FeedForward<T>, x: &Tensor<T>) -> Tensor<T> {
        self.add_residual(x, block.forward(&self.block_input(x)))
    }
}

/// Self-attention and a feed-forward block, each with a skip connection and a norm.
#[derive(Clone, Module)]
pub struct TransformerEncoderLayer<T> {
    pub(super) self_attn: MultiheadAttention<T>,
    #[module(rename = "")]
    pub(super) feedforward: FeedForward<T>,
    pub(super) norm1: Residual<T>,
    pub(super) norm2: Residual<T>,
}

/// Self-attention, attention to the memory and a feed-forward block, each with a skip connection and a norm.
#[derive(Clone, Module)]
pub struct TransformerDecoderLayer<T> {
    pub(super) self_attn: MultiheadAttention<T>,
    pub(super) multihead_attn: MultiheadAttention<T>,
    #[module(rename = "")]
    pub(super) feedforward: FeedForward<T>,
    pub(super) norm1: Residual<T>,
    pub(super) norm2: Residual<T>,
    pub(super) norm3: Residual<T>,
}

debug_as_shapes!(TransformerEncoderLayer, TransformerDecoderLayer);

impl<T: Float> TransformerEncoderLayer<T> {
    /// Takes `[batch, length, width]` or `[length, width]`, and keeps the shape.
    #[track_caller]
    pub fn forward(&self, x: &Tensor<T>, masks: &Masks) -> Tensor<T> {
        self.norm2.feed_forward(&self.feedforward, &self.norm1.self_attend(&self.self_attn, x, masks, None))
    }

    /// [`forward`](Self::forward) for the positions that follow those in `cache`. They join it.
    #[track_caller]
    pub fn forward_cached(&self, x: &Tensor<T>, masks: &Masks, cache: &mut KvCache<T>) -> Tensor<T> {
        self.norm2.feed_forward(&self.feedforward, &self.norm1.self_attend(&self.self_attn, x, masks, Some(cache)))
    }
}

impl<T: Float> TransformerDecoderLayer<T> {
    /// As [`TransformerDecoder::forward`](super::TransformerDecoder::forward).
    #[track_caller]
    pub fn forward(&self, target: &Tensor<T>, memory: &Tensor<T>, masks: &Masks) -> Tensor<T> {
        let [of_target, of_source] = masks.split();
        let x = self.norm1.self_attend(&self.self_attn, target, &of_target, None);
        let read = self.multihead_attn.forward(&self.norm2.block_input(&x), memory, memory, &of_source);
        self.norm3.feed_forward(&self.feedforward, &self.norm2.add_residual(&x, read))
    }

    /// [`forward`](Self::forward) for the positions of the target that follow those in `cache`. They join it.
    ///
    /// The memory is projected once for as long as the same tensor is passed.
    #[track_caller]
    pub fn forward_cached(
        &self,
        target: &Tensor<T>,
        memory: &Tensor<T>,
        masks: &Masks,
        cache: &mut KvCache<T>,
    ) -> Tensor<T> {
        let ([of_target, of_source], mut step) = (masks.split(), Sublayers { before: Some(cache.len()), cache });
        let x = self.norm1.self_attend(&self.self_attn, target, &of_target, Some(step.cache));
        let read = self.multihead_attn.forward_remembered(&self.norm2.block_input(&x), memory, &of_source, step.cache);
        step.before = None;
        self.norm3.feed_forward(&self.feedforward, &self.norm2.add_residual(&x, read))
    }
}

/// Takes a step back out of the cache if a wrong memory stops it halfway.
struct Sublayers<'a, T: Float> {
    cache: &'a mut KvCache<T>,
    before: Option<usize>,
}

impl<T: Float> Drop for Sublayers<'_, T> {
    fn drop(&mut self) {
        if let Some(before) = self.before {
            self.cache.truncate(before);
        }
    }
}
