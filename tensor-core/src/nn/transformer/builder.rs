//! The settings of Transformers and their parts, and their first weights.

use super::layers::{FeedForward, Residual};
use super::{Transformer, TransformerDecoder, TransformerDecoderLayer, TransformerEncoder, TransformerEncoderLayer};
use crate::dtype::Float;
use crate::nn::{Dropout, LayerNorm, Linear, MultiheadAttention, init};
use std::marker::PhantomData;

/// The activation of a Transformer's feed-forward blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activation {
    /// [`relu`](crate::Tensor::relu).
    #[default]
    Relu,
    /// [`gelu`](crate::Tensor::gelu), as in BERT.
    Gelu,
    /// [`gelu_tanh`](crate::Tensor::gelu_tanh), as in GPT-2.
    GeluTanh,
    /// [`silu`](crate::Tensor::silu).
    Silu,
}

/// The settings of `M`: a [`Transformer`], an encoder, a decoder or one of their layers.
#[derive(Clone, Debug)]
#[must_use]
pub struct TransformerBuilder<M> {
    width: usize,
    heads: usize,
    feedforward: usize,
    dropout: f64,
    activation: Activation,
    pre_norm: bool,
    eps: f64,
    bias: bool,
    encoder_layers: usize,
    decoder_layers: usize,
    final_norm: bool,
    /// PyTorch draws every matrix of a whole Transformer anew, by Xavier's rule.
    xavier: bool,
    builds: PhantomData<M>,
}

impl<M> TransformerBuilder<M> {
    fn new(width: usize, heads: usize) -> Self {
        TransformerBuilder {
            width,
            heads,
            feedforward: 2048,
            dropout: 0.1,
            activation: Activation::Relu,
            pre_norm: false,
            eps: 1e-5,
            bias: true,
            encoder_layers: 6,
            decoder_layers: 6,
            final_norm: false,
            xavier: false,
            builds: PhantomData,
        }
    }

    /// The inner width of the feed-forward blocks: 2048 by default.
    #[doc(alias = "dim_feedforward")]
    pub fn feedforward(self, feedforward: usize) -> Self {
        TransformerBuilder { feedforward, ..self }
    }

    /// The probability of each dropout in training: 0.1 by default.
    pub fn dropout(self, dropout: f64) -> Self {
        TransformerBuilder { dropout, ..self }
    }

    /// The activation of the feed-forward blocks: ReLU by default.
    pub fn activation(self, activation: Activation) -> Self {
        TransformerBuilder { activation, ..self }
    }

    /// Whether each norm comes before its block. By default it comes after the skip connection.
    #[doc(alias = "norm_first")]
    pub fn pre_norm(self, pre_norm: bool) -> Self {
        TransformerBuilder { pre_norm, ..self }
    }

    /// The `eps` of the norms: 1e-5 by default.
    #[doc(alias = "layer_norm_eps")]
    pub fn eps(self, eps: f64) -> Self {
        TransformerBuilder { eps, ..self }
    }

    /// Whether the projections and the norms have biases. By default they have.
    pub fn bias(self, bias: bool) -> Self {
        TransformerBuilder { bias, ..self }
    }

    fn norm<T: Float>(&self) -> LayerNorm<T> {
        LayerNorm::builder(self.width).eps(self.eps).bias(self.bias).build()
    }

    #[track_caller]
    fn residual<T: Float>(&self) -> Residual<T> {
        Residual { norm: self.norm(), pre_norm: self.pre_norm, dropout: Dropout::new(self.dropout) }
    }

    #[track_caller]
    fn attention<T: Float>(&self) -> MultiheadAttention<T> {
        let mut attention =
            MultiheadAttention::builder(self.width, self.heads).dropout(self.dropout).bias(self.bias).build();
        if self.xavier {
            attention.out_proj.weight = init::xavier([self.width; 2]);
        }
        attention
    }

    #[track_caller]
    fn linear<T: Float>(&self, inputs: usize, outputs: usize) -> Linear<T> {
        let (shape, bound) = ([outputs, inputs], init::bound(inputs));
        let weight = if self.xavier { init::xavier(shape) } else { init::uniform(shape, bound) };
        Linear::from_weights(weight, self.bias.then(|| init::uniform(outputs, bound)))
    }

    #[track_caller]
    fn feedforward_block<T: Float>(&self) -> FeedForward<T> {
        let (linear1, linear2) = (self.linear(self.width, self.feedforward), self.linear(self.feedforward, self.width));
        FeedForward { linear1, linear2, activation: self.activation, dropout: Dropout::new(self.dropout) }
    }

    #[track_caller]
    fn encoder_layer<T: Float>(&self) -> TransformerEncoderLayer<T> {
        let (self_attn, feedforward) = (self.attention(), self.feedforward_block());
        TransformerEncoderLayer { self_attn, feedforward, norm1: self.residual(), norm2: self.residual() }
    }

    #[track_caller]
    fn decoder_layer<T: Float>(&self) -> TransformerDecoderLayer<T> {
        let TransformerEncoderLayer { self_attn, feedforward, norm1, norm2 } = self.encoder_layer();
        let (multihead_attn, norm3) = (self.attention(), self.residual());
        TransformerDecoderLayer { self_attn, multihead_attn, feedforward, norm1, norm2, norm3 }
    }

    #[track_caller]
    fn encoder<T: Float>(&self) -> TransformerEncoder<T> {
        let mut layers = Vec::new();
        for _ in 0..self.encoder_layers {
            layers.push(self.encoder_layer());
        }
        TransformerEncoder { layers, norm: self.final_norm.then(|| self.norm()) }
    }

    #[track_caller]
    fn decoder<T: Float>(&self) -> TransformerDecoder<T> {
        let mut layers = Vec::new();
        for _ in 0..self.decoder_layers {
            layers.push(self.decoder_layer());
        }
        TransformerDecoder { layers, norm: self.final_norm.then(|| self.norm()) }
    }

    #[track_caller]
    fn whole<T: Float>(mut self) -> Transformer<T> {
        (self.final_norm, self.xavier) = (true, true);
        Transformer { encoder: self.encoder(), decoder: self.decoder() }
    }
}

macro_rules! builds {
    ($($module:ident by $method:ident),*) => {$(
        impl<T: Float> $module<T> {
            /// Starts from PyTorch's default settings.
            pub fn builder(width: usize, heads: usize) -> TransformerBuilder<$module<T>> {
                TransformerBuilder::new(width, heads)
            }
        }

        impl<T: Float> TransformerBuilder<$module<T>> {
            /// Makes the module.
            ///
            /// # Panics
            /// Unless the heads divide the width, and the dropout is a probability.
            #[track_caller]
            pub fn build(self) -> $module<T> {
                self.$method()
            }
        }
    )*};
}
builds! {
    TransformerEncoderLayer by encoder_layer,
    TransformerDecoderLayer by decoder_layer,
    TransformerEncoder by encoder,
    TransformerDecoder by decoder,
    Transformer by whole
}

macro_rules! stacks {
    ($($module:ident),*) => {$(
        impl<T: Float> TransformerBuilder<$module<T>> {
            /// The number of layers: 6 by default.
            #[doc(alias = "num_layers")]
            pub fn layers(self, layers: usize) -> Self {
                TransformerBuilder { encoder_layers: layers, decoder_layers: layers, ..self }
            }

            /// Whether a norm follows the last layer, as is usual with `pre_norm`. By default none does.
            pub fn final_norm(self, final_norm: bool) -> Self {
                TransformerBuilder { final_norm, ..self }
            }
        }
    )*};
}
stacks!(TransformerEncoder, TransformerDecoder);

impl<T: Float> TransformerBuilder<Transformer<T>> {
    /// The number of the encoder's layers: 6 by default.
    pub fn encoder_layers(self, encoder_layers: usize) -> Self {
        TransformerBuilder { encoder_layers, ..self }
    }

    /// The number of the decoder's layers: 6 by default.
    pub fn decoder_layers(self, decoder_layers: usize) -> Self {
        TransformerBuilder { decoder_layers, ..self }
    }
}
