//! Whisper with a KV cache. The fields are named as in Hugging Face's checkpoints.

use crate::Result;
use crate::audio::FRAMES;
use crate::pretrained::{Config, blank_embedding, blank_linear, read_weights};
use std::path::Path;
use tensor_core::nn::{self, Masks};
use tensor_core::prelude::*;

#[derive(Module)]
pub struct Whisper<T: Float> {
    #[module(rename = "encoder.conv1")]
    conv1: nn::Conv1d<T>,
    #[module(rename = "encoder.conv2")]
    conv2: nn::Conv1d<T>,
    encoder: Stack<T>,
    /// Also the output layer's weight.
    #[module(rename = "decoder.embed_tokens")]
    words: nn::Embedding<T>,
    decoder: Stack<T>,
}

#[derive(Module)]
struct Stack<T: Float> {
    embed_positions: nn::Embedding<T>,
    layers: Vec<Layer<T>>,
    layer_norm: nn::LayerNorm<T>,
}

#[derive(Module)]
struct Layer<T: Float> {
    self_attn_layer_norm: nn::LayerNorm<T>,
    self_attn: Attention<T>,
    /// Only the decoder has these two.
    encoder_attn_layer_norm: Option<nn::LayerNorm<T>>,
    encoder_attn: Option<Attention<T>>,
    final_layer_norm: nn::LayerNorm<T>,
    fc1: nn::Linear<T>,
    fc2: nn::Linear<T>,
}

#[derive(Module)]
struct Attention<T: Float> {
    q_proj: nn::Linear<T>,
    k_proj: nn::Linear<T>,
    v_proj: nn::Linear<T>,
    out_proj: nn::Linear<T>,
    heads: usize,
}

/// For each layer of the decoder, the keys and the values of a window of sound.
pub struct Heard<T>(Vec<[Tensor<T>; 2]>);

impl<T: Float> Whisper<T> {
    pub fn load(folder: &Path) -> Result<Whisper<T>> {
        let config = Config::read(&folder.join("config.json"))?;
        config.require("model_type", "whisper")?;
        config.require("activation_function", "gelu")?;
        config.require("scale_embedding", false)?;
        config.require("tie_word_embeddings", true)?;
        config.require("max_source_positions", FRAMES / 2)?;
        let width = config.size("d_model")?;
        let mut model = Whisper {
            conv1: nn::Conv1d::builder(config.size("num_mel_bins")?, width, 3).padding(1).build(),
            conv2: nn::Conv1d::builder(width, width, 3).stride(2).padding(1).build(),
            encoder: Stack::new(&config, "encoder", FRAMES / 2)?,
            words: blank_embedding(config.size("vocab_size")?, width),
            decoder: Stack::new(&config, "decoder", config.size("max_target_positions")?)?,
        };
        // A checkpoint may hold a second copy of the word table.
        model.load_state_dict(&read_weights::<T>(&folder.join("model.safetensors"), "model.", |name| {
            name != "proj_out.weight"
        })?)?;
        model.freeze();
        Ok(model)
    }

    /// The bands of the spectrogram that it takes.
    pub fn bands(&self) -> usize {
        self.conv1.weight.size(1)
    }

    pub fn vocabulary(&self) -> usize {
        self.words.weight.size(0)
    }

    /// For one window, the prompt included.
    pub fn most_tokens(&self) -> usize {
        self.decoder.embed_positions.weight.size(0)
    }

    /// Takes `[bands, FRAMES]`.
    pub fn listen(&self, features: &Tensor<T>) -> Heard<T> {
        let mut x =
            self.conv2.forward(&self.conv1.forward(features).gelu()).gelu().t() + &self.encoder.embed_positions.weight;
        for layer in &self.encoder.layers {
            let (attention, input) = (&layer.self_attn, layer.self_attn_layer_norm.forward(&x));
            x = layer.feedforward(attention.forward(&input, &attention.keys_and_values(&input)) + x);
        }
        let sound = self.encoder.layer_norm.forward(&x);
        let attentions = self.decoder.layers.iter().flat_map(|layer| &layer.encoder_attn);
        Heard(attentions.map(|attention| attention.keys_and_values(&sound).map(|x| x.contiguous())).collect())
    }

    /// What the decoder remembers of a text, before its first token.
    pub fn cache(&self) -> Vec<nn::KvCache<T>> {
        vec![nn::KvCache::new(); self.decoder.layers.len()]
    }

    /// Adds `tokens` to the text in `cache`, and scores each token of the vocabulary as the next.
    pub fn next_logits(&self, tokens: &[u32], heard: &Heard<T>, cache: &mut [nn::KvCache<T>]) -> Tensor<T> {
        let places = self.decoder.embed_positions.weight.narrow(0, cache[0].len(), tokens.len());
        let mut x = self.words.forward(&Tensor::<u32>::new(tokens)) + places;
        for ((layer, sound), cache) in self.decoder.layers.iter().zip(&heard.0).zip(cache) {
            let (own, input) = (&layer.self_attn, layer.self_attn_layer_norm.forward(&x));
            let [key, value] = own.keys_and_values(&input);
            x += own.joined(&cache.attend(&own.split(&own.q_proj, &input), &key, &value, &Masks::causal()));
            if let (Some(norm), Some(attention)) = (&layer.encoder_attn_layer_norm, &layer.encoder_attn) {
                x += attention.forward(&norm.forward(&x), sound);
            }
            x = layer.feedforward(x);
        }
        self.decoder.layer_norm.forward(&x.select(0, -1)).matmul(self.words.weight.t())
    }
}

impl<T: Float> Stack<T> {
    fn new(config: &Config, name: &str, positions: usize) -> Result<Stack<T>> {
        let (width, hidden) = (config.size("d_model")?, config.size(&format!("{name}_ffn_dim"))?);
        let heads = config.heads(&format!("{name}_attention_heads"), width)?;
        let attention = || Attention {
            q_proj: blank_linear(width, width),
            k_proj: nn::Linear::from_weights(blank_linear(width, width).weight, None),
            v_proj: blank_linear(width, width),
            out_proj: blank_linear(width, width),
            heads,
        };
        let norm = || nn::LayerNorm::new(width);
        let layer = |_| Layer {
            self_attn_layer_norm: norm(),
            self_attn: attention(),
            encoder_attn_layer_norm: (name == "decoder").then(norm),
            encoder_attn: (name == "decoder").then(attention),
            final_layer_norm: norm(),
            fc1: blank_linear(width, hidden),
            fc2: blank_linear(hidden, width),
        };
        let layers = (0..config.size(&format!("{name}_layers"))?).map(layer).collect();
        Ok(Stack { embed_positions: blank_embedding(positions, width), layers, layer_norm: norm() })
    }
}

impl<T: Float> Layer<T> {
    fn feedforward(&self, x: Tensor<T>) -> Tensor<T> {
        self.fc2.forward(&self.fc1.forward(&self.final_layer_norm.forward(&x)).gelu()) + x
    }
}

impl<T: Float> Attention<T> {
    /// From `[length, width]` to `[heads, length, depth]`.
    fn split(&self, projection: &nn::Linear<T>, x: &Tensor<T>) -> Tensor<T> {
        projection.forward(x).unflatten(1, (self.heads, -1)).transpose(0, 1)
    }

    fn joined(&self, heads: &Tensor<T>) -> Tensor<T> {
        self.out_proj.forward(&heads.transpose(0, 1).flatten(1, 2))
    }

    fn keys_and_values(&self, x: &Tensor<T>) -> [Tensor<T>; 2] {
        [&self.k_proj, &self.v_proj].map(|projection| self.split(projection, x))
    }

    fn forward(&self, x: &Tensor<T>, [keys, values]: &[Tensor<T>; 2]) -> Tensor<T> {
        self.joined(&nn::scaled_dot_product_attention(&self.split(&self.q_proj, x), keys, values, &Masks::none()))
    }
}
