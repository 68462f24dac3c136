//! Transformer encoders and decoders.

mod builder;
mod layers;

pub use builder::{Activation, TransformerBuilder};
pub use layers::{TransformerDecoderLayer, TransformerEncoderLayer};

use super::describe::debug_as_shapes;
use super::{KvCache, LayerNorm, Masks, Module};
use crate::dtype::Float;
use crate::tensor::Tensor;

/// A stack of [`TransformerEncoderLayer`]s. With a causal mask it is a language model such as GPT.
#[derive(Clone, Module)]
#[non_exhaustive]
pub struct TransformerEncoder<T> {
    /// In the order that they are applied.
    pub layers: Vec<TransformerEncoderLayer<T>>,
    /// Applied last.
    pub norm: Option<LayerNorm<T>>,
}

/// A stack of [`TransformerDecoderLayer`]s.
#[derive(Clone, Module)]
#[non_exhaustive]
pub struct TransformerDecoder<T> {
    /// In the order that they are applied.
    pub layers: Vec<TransformerDecoderLayer<T>>,
    /// Applied last.
    pub norm: Option<LayerNorm<T>>,
}

/// An encoder and a decoder, each with a final norm. Embeddings and positions are the caller's.
///
/// ```
/// use tensor_core::{nn, prelude::*};
///
/// let model = nn::Transformer::<f32>::builder(16, 4).encoder_layers(2).decoder_layers(1).feedforward(32).build();
/// let (source, target) = (Tensor::randn([2, 3, 16]), Tensor::randn([2, 5, 16]));
/// let padded = Tensor::new([[false, false, false], [false, false, true]]);
/// let output = model.forward(&source, &target, &nn::Masks::causal().source_padding(&padded));
/// assert_eq!(output.shape(), [2, 5, 16]);
/// ```
#[derive(Clone, Module)]
#[non_exhaustive]
pub struct Transformer<T> {
    /// Turns the source into the memory.
    pub encoder: TransformerEncoder<T>,
    /// Reads the target and the memory.
    pub decoder: TransformerDecoder<T>,
}

debug_as_shapes!(TransformerEncoder, TransformerDecoder, Transformer);

#[track_caller]
fn normed<T: Float>(norm: &Option<LayerNorm<T>>, x: Tensor<T>) -> Tensor<T> {
    if let Some(norm) = norm { norm.forward(&x) } else { x }
}

#[track_caller]
fn check_cache(stack: &str, layers: usize, caches: usize) {
    assert!(layers == caches, "{stack}: {layers} layers need a cache each, but {caches} were given; use `cache()`");
}

impl<T: Float> TransformerEncoder<T> {
    /// Takes `[batch, length, width]` or `[length, width]`, and keeps the shape.
    #[track_caller]
    pub fn forward(&self, x: &Tensor<T>, masks: &Masks) -> Tensor<T> {
        let mut x = x.clone();
        for layer in &self.layers {
            x = layer.forward(&x, masks);
        }
        normed(&self.norm, x)
    }

    /// An empty cache for each layer.
    pub fn cache(&self) -> Vec<KvCache<T>> {
        vec![KvCache::new(); self.layers.len()]
    }

    /// [`forward`](Self::forward) for the positions that follow those in `cache`. They join it.
    #[track_caller]
    pub fn forward_cached(&self, x: &Tensor<T>, masks: &Masks, cache: &mut [KvCache<T>]) -> Tensor<T> {
        check_cache("TransformerEncoder", self.layers.len(), cache.len());
        let mut x = x.clone();
        for (layer, cache) in self.layers.iter().zip(cache) {
            x = layer.forward_cached(&x, masks, cache);
        }
        normed(&self.norm, x)
    }
}

impl<T: Float> TransformerDecoder<T> {
    /// Takes the target and the encoder's output, each `[batch, length, width]`, and keeps the target's shape.
    ///
    /// [`Masks::source_padding`] hides parts of the memory. The other masks are the target's.
    #[track_caller]
    pub fn forward(&self, target: &Tensor<T>, memory: &Tensor<T>, masks: &Masks) -> Tensor<T> {
        let mut x = target.clone();
        for layer in &self.layers {
            x = layer.forward(&x, memory, masks);
        }
        normed(&self.norm, x)
    }

    /// An empty cache for each layer.
    pub fn cache(&self) -> Vec<KvCache<T>> {
        vec![KvCache::new(); self.layers.len()]
    }

    /// [`forward`](Self::forward) for the positions of the target that follow those in `cache`. They join it.
    #[track_caller]
    pub fn forward_cached(
        &self,
        target: &Tensor<T>,
        memory: &Tensor<T>,
        masks: &Masks,
        cache: &mut [KvCache<T>],
    ) -> Tensor<T> {
        check_cache("TransformerDecoder", self.layers.len(), cache.len());
        let mut x = target.clone();
        for (layer, cache) in self.layers.iter().zip(cache) {
            x = layer.forward_cached(&x, memory, masks, cache);
        }
        normed(&self.norm, x)
    }
}

impl<T: Float> Transformer<T> {
    /// Takes the source and the target, each `[batch, length, width]`, and keeps the target's shape.
    ///
    /// [`Masks::source_padding`] hides parts of the source from the encoder and the decoder. The other masks
    /// are the target's.
    #[track_caller]
    pub fn forward(&self, source: &Tensor<T>, target: &Tensor<T>, masks: &Masks) -> Tensor<T> {
        let [_, of_source] = masks.split();
        self.decoder.forward(target, &self.encoder.forward(source, &of_source), masks)
    }
}
