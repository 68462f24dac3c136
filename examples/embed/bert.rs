//! A BERT encoder with mean pooling. The fields are named so that Hugging Face's checkpoints load unchanged.

use crate::Result;
use crate::pretrained::{Config, blank_embedding, blank_linear, read_weights};
use std::path::Path;
use tensor_core::{nn, prelude::*};

#[derive(Module)]
pub struct Bert<T: Float> {
    #[module(rename = "embeddings.word_embeddings")]
    pub words: nn::Embedding<T>,
    #[module(rename = "embeddings.position_embeddings")]
    pub positions: nn::Embedding<T>,
    #[module(rename = "embeddings.token_type_embeddings")]
    segments: nn::Embedding<T>,
    #[module(rename = "embeddings.LayerNorm")]
    norm: nn::LayerNorm<T>,
    #[module(rename = "encoder.layer")]
    layers: Vec<Layer<T>>,
}

#[derive(Module)]
struct Layer<T: Float> {
    #[module(rename = "attention.self.query")]
    query: nn::Linear<T>,
    #[module(rename = "attention.self.key")]
    key: nn::Linear<T>,
    #[module(rename = "attention.self.value")]
    value: nn::Linear<T>,
    #[module(rename = "attention.output.dense")]
    merge: nn::Linear<T>,
    #[module(rename = "attention.output.LayerNorm")]
    attention_norm: nn::LayerNorm<T>,
    #[module(rename = "intermediate.dense")]
    widen: nn::Linear<T>,
    #[module(rename = "output.dense")]
    narrow: nn::Linear<T>,
    #[module(rename = "output.LayerNorm")]
    output_norm: nn::LayerNorm<T>,
    heads: usize,
}

impl<T: Float> Bert<T> {
    pub fn load(folder: &Path) -> Result<Bert<T>> {
        let config = Config::read(&folder.join("config.json"))?;
        config.require("model_type", "bert")?;
        config.require("hidden_act", "gelu")?;
        config.require("position_embedding_type", "absolute")?;
        let (width, hidden) = (config.size("hidden_size")?, config.size("intermediate_size")?);
        let (heads, eps) = (config.heads("num_attention_heads", width)?, config.positive("layer_norm_eps")?);
        let norm = || nn::LayerNorm::builder(width).eps(eps).build();
        let layer = |_| Layer {
            query: blank_linear(width, width),
            key: blank_linear(width, width),
            value: blank_linear(width, width),
            merge: blank_linear(width, width),
            attention_norm: norm(),
            widen: blank_linear(width, hidden),
            narrow: blank_linear(hidden, width),
            output_norm: norm(),
            heads,
        };
        let mut bert = Bert {
            words: blank_embedding(config.size("vocab_size")?, width),
            positions: blank_embedding(config.size("max_position_embeddings")?, width),
            segments: blank_embedding(config.size("type_vocab_size")?, width),
            norm: norm(),
            layers: (0..config.size("num_hidden_layers")?).map(layer).collect(),
        };
        // A checkpoint may also hold the heads of other tasks, and the numbers from 0 up.
        let used = |name: &str| !["pooler.", "cls.", "embeddings.position_ids"].iter().any(|n| name.starts_with(n));
        bert.load_state_dict(&read_weights::<T>(&folder.join("model.safetensors"), "bert.", used)?)?;
        bert.freeze();
        Ok(bert)
    }

    /// From `[batch, length]` tokens to one unit vector for each sentence. `padded` is true where a sentence has ended.
    pub fn embed(&self, tokens: &Tensor<i64>, padded: &Tensor<bool>) -> Tensor<T> {
        let places = self.positions.forward(&tokens.arange_along(1)) + self.segments.weight.select(0, 0);
        let mut x = self.norm.forward(&(self.words.forward(tokens) + places));
        let masks = nn::Masks::none().padding(padded);
        for layer in &self.layers {
            x = layer.forward(&x, &masks);
        }
        let kept = (!padded).unsqueeze(-1).cast::<T>();
        let mean = (x * &kept).sum(1) / kept.sum(1);
        &mean / mean.norm(Keep(-1))
    }
}

impl<T: Float> Layer<T> {
    fn forward(&self, x: &Tensor<T>, masks: &nn::Masks) -> Tensor<T> {
        let by_head = |layer: &nn::Linear<T>| layer.forward(x).unflatten(-1, (self.heads, -1)).transpose(1, 2);
        let [query, key, value] = [&self.query, &self.key, &self.value].map(by_head);
        let attended = nn::scaled_dot_product_attention(&query, &key, &value, masks).transpose(1, 2).flatten(2, 3);
        let x = self.attention_norm.forward(&(self.merge.forward(&attended) + x));
        self.output_norm.forward(&(self.narrow.forward(&self.widen.forward(&x).gelu()) + x))
    }
}
