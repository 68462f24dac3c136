//! Reads GPT-2 from a Hugging Face model's folder.

use crate::Result;
use crate::gpt2::{self, Gpt2};
use crate::pretrained::{Config, blank_embedding, blank_linear, read_weights};
use std::path::Path;
use tensor_core::prelude::*;

impl<T: Float> Gpt2<T> {
    pub fn load(folder: &Path) -> Result<Gpt2<T>> {
        let file = Config::read(&folder.join("config.json"))?;
        file.require("model_type", "gpt2")?;
        file.require("activation_function", "gelu_new")?;
        file.require("tie_word_embeddings", true)?;
        file.require("scale_attn_weights", true)?;
        file.require("scale_attn_by_inverse_layer_idx", false)?;
        let (width, vocabulary) = (file.size("n_embd")?, file.size("vocab_size")?);
        let config = gpt2::Config {
            vocabulary,
            context: file.size("n_positions")?,
            width,
            hidden: file.optional("n_inner").unwrap_or(4 * width),
            layers: file.size("n_layer")?,
            heads: file.heads("n_head", width)?,
            eps: file.positive("layer_norm_epsilon")?,
            end_of_text: file.optional("eos_token_id").filter(|&token| token < vocabulary),
        };
        let mut model = Gpt2::build(config, blank_embedding, blank_linear);
        // A checkpoint may also hold causal masks, and a second copy of the word table.
        let used = |name: &str| ![".attn.bias", ".masked_bias", "lm_head.weight"].iter().any(|n| name.ends_with(n));
        let mut weights = read_weights::<T>(&folder.join("model.safetensors"), "transformer.", used)?;
        gpt2::transpose_linears::<T>(&mut weights)?;
        model.load_state_dict(&weights)?;
        model.freeze();
        Ok(model)
    }
}
