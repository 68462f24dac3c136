//! GPT-2 with a KV cache. The fields are named as in Hugging Face's checkpoints.

use crate::Result;
use crate::pretrained::{Config, blank_embedding, blank_linear, read_weights};
use std::path::Path;
use tensor_core::{nn, prelude::*};

#[derive(Module)]
pub struct Gpt2<T: Float> {
    /// Also the output layer's weight.
    #[module(rename = "wte")]
    pub words: nn::Embedding<T>,
    #[module(rename = "wpe")]
    pub positions: nn::Embedding<T>,
    #[module(rename = "h")]
    blocks: Vec<Block<T>>,
    #[module(rename = "ln_f")]
    norm: nn::LayerNorm<T>,
    /// The token between one text and the next.
    pub end_of_text: Option<usize>,
}

#[derive(Module)]
struct Block<T: Float> {
    #[module(rename = "ln_1")]
    attention_norm: nn::LayerNorm<T>,
    #[module(rename = "attn.c_attn")]
    query_key_value: nn::Linear<T>,
    #[module(rename = "attn.c_proj")]
    merge: nn::Linear<T>,
    #[module(rename = "ln_2")]
    feedforward_norm: nn::LayerNorm<T>,
    #[module(rename = "mlp.c_fc")]
    widen: nn::Linear<T>,
    #[module(rename = "mlp.c_proj")]
    narrow: nn::Linear<T>,
    heads: usize,
}

impl<T: Float> Gpt2<T> {
    pub fn load(folder: &Path) -> Result<Gpt2<T>> {
        let config = Config::read(&folder.join("config.json"))?;
        config.require("model_type", "gpt2")?;
        config.require("activation_function", "gelu_new")?;
        config.require("tie_word_embeddings", true)?;
        config.require("scale_attn_weights", true)?;
        config.require("scale_attn_by_inverse_layer_idx", false)?;
        let width = config.size("n_embd")?;
        let hidden = config.optional("n_inner").unwrap_or(4 * width);
        let (heads, eps) = (config.heads("n_head", width)?, config.positive("layer_norm_epsilon")?);
        let norm = || nn::LayerNorm::builder(width).eps(eps).build();
        let block = |_| Block {
            attention_norm: norm(),
            query_key_value: blank_linear(width, 3 * width),
            merge: blank_linear(width, width),
            feedforward_norm: norm(),
            widen: blank_linear(width, hidden),
            narrow: blank_linear(hidden, width),
            heads,
        };
        let vocabulary = config.size("vocab_size")?;
        let mut model = Gpt2 {
            words: blank_embedding(vocabulary, width),
            positions: blank_embedding(config.size("n_positions")?, width),
            blocks: (0..config.size("n_layer")?).map(block).collect(),
            norm: norm(),
            end_of_text: config.optional("eos_token_id").filter(|&token| token < vocabulary),
        };
        // A checkpoint may also hold causal masks, and a second copy of the word table.
        let used = |name: &str| ![".attn.bias", ".masked_bias", "lm_head.weight"].iter().any(|n| name.ends_with(n));
        let mut weights = read_weights::<T>(&folder.join("model.safetensors"), "transformer.", used)?;
        // GPT-2 stores a linear layer's weight as [inputs, outputs].
        for (_, weight) in weights.iter_mut().filter(|(name, w)| name.starts_with("h.") && w.shape().len() == 2) {
            *weight = weight.downcast::<T>()?.t().contiguous().into();
        }
        model.load_state_dict(&weights)?;
        model.freeze();
        Ok(model)
    }

    /// What the model remembers of a text, before its first token.
    pub fn cache(&self) -> Vec<nn::KvCache<T>> {
        self.blocks.iter().map(|_| nn::KvCache::new()).collect()
    }

    /// Adds `tokens` to the text in `cache`, and scores each token of the vocabulary as the next.
    pub fn next_logits(&self, tokens: &[i64], cache: &mut [nn::KvCache<T>]) -> Tensor<T> {
        let places = self.positions.weight.narrow(0, cache[0].len(), tokens.len());
        let mut x = self.words.forward(&Tensor::from_vec(tokens.to_vec(), [1, tokens.len()])) + places;
        for (block, cache) in self.blocks.iter().zip(cache) {
            x = block.forward(x, cache);
        }
        // This is the largest product by far, and only the last position needs it.
        self.norm.forward(&x.select(1, -1)).matmul(self.words.weight.t()).squeeze(0)
    }
}

impl<T: Float> Block<T> {
    fn forward(&self, x: Tensor<T>, cache: &mut nn::KvCache<T>) -> Tensor<T> {
        let packed = self.query_key_value.forward(&self.attention_norm.forward(&x)).unflatten(-1, (3, self.heads, -1));
        let [query, key, value] = [0, 1, 2].map(|part| packed.select(2, part).transpose(1, 2));
        let attended = cache.attend(&query, &key, &value, &nn::Masks::causal()).transpose(1, 2).flatten(2, 3);
        let x = x + self.merge.forward(&attended);
        self.narrow.forward(&self.widen.forward(&self.feedforward_norm.forward(&x)).gelu_tanh()) + x
    }
}
