//! Llama and its kin, with a KV cache. Each matrix is a tensor of `T`, or stays quantized.

use crate::Result;
use crate::checkpoint::{Checkpoint, Name};
use tensor_core::{Quantization, Quantized, nn, prelude::*};

pub struct Llama<T> {
    words: Matrix<T>,
    blocks: Vec<Block<T>>,
    norm: nn::RmsNorm<T>,
    /// `None` where it is tied to `words`.
    output: Option<Matrix<T>>,
    rotary: nn::RotaryEmbedding,
    pub vocabulary: usize,
    /// The most tokens in a text.
    pub context: usize,
    /// What each token adds to a cache.
    pub cache_bytes: usize,
}

struct Block<T> {
    attention_norm: nn::RmsNorm<T>,
    query_key_value: [Matrix<T>; 3],
    merge: Matrix<T>,
    feedforward_norm: nn::RmsNorm<T>,
    gate: Matrix<T>,
    up: Matrix<T>,
    down: Matrix<T>,
    /// Of each head.
    depth: usize,
}

enum Matrix<T> {
    Plain(nn::Linear<T>),
    /// With the bias.
    Packed(Quantized, Option<Tensor<T>>),
}

define_ops! {
    fn gated<T: Float>(gate: T, up: T) -> T {
        gate.silu() * up
    }
}

impl<T: Float> Llama<T> {
    /// Reads one tensor at a time, so the model is never held whole in another form. `quantize` packs the matrices
    /// that are not packed already.
    pub fn load(checkpoint: &Checkpoint, quantize: Option<Quantization>, device: Device) -> Result<Llama<T>> {
        let settings = &checkpoint.settings;
        let (width, hidden, depth) = (settings.width, settings.hidden, settings.depth);
        let plain = |key: &str, shape: &[usize]| -> Result<Tensor<T>> {
            Ok(checkpoint.reader_of(key, shape)?.read(key)?.cast::<T>().try_to(device)?)
        };
        let matrix = |name: Name, shape: [usize; 2], quantize: Option<Quantization>| -> Result<Matrix<T>> {
            let (key, bias) = (checkpoint.key(name, "weight"), checkpoint.key(name, "bias"));
            let bias = checkpoint.has(&bias).then(|| plain(&bias, &shape[..1])).transpose()?;
            let reader = checkpoint.reader_of(&key, &shape)?;
            let mut packed = match (reader.quantization(&key), quantize) {
                (Some(_), _) => reader.read_quantized(&key)?,
                (None, Some(kind)) => pack(&reader.read(&key)?, kind).map_err(|error| format!("{key}: {error}"))?,
                (None, None) => return Ok(Matrix::Plain(nn::Linear::from_weights(plain(&key, &shape)?, bias))),
            };
            packed.try_move_to(device)?;
            Ok(Matrix::Packed(packed, bias))
        };
        let norm = |name: Name| -> Result<nn::RmsNorm<T>> {
            let mut norm = nn::RmsNorm::builder(width).eps(settings.eps).build();
            norm.weight = Some(plain(&checkpoint.key(name, "weight"), &[width])?);
            Ok(norm)
        };
        let block = |layer: usize| -> Result<Block<T>> {
            let matrix = |theirs, gguf, shape| matrix(Name::InLayer(layer, theirs, gguf), shape, quantize);
            let (queries, keys) = (settings.heads * depth, settings.key_heads * depth);
            Ok(Block {
                attention_norm: norm(Name::InLayer(layer, "input_layernorm", "attn_norm"))?,
                query_key_value: [
                    matrix("self_attn.q_proj", "attn_q", [queries, width])?,
                    matrix("self_attn.k_proj", "attn_k", [keys, width])?,
                    matrix("self_attn.v_proj", "attn_v", [keys, width])?,
                ],
                merge: matrix("self_attn.o_proj", "attn_output", [width, queries])?,
                feedforward_norm: norm(Name::InLayer(layer, "post_attention_layernorm", "ffn_norm"))?,
                gate: matrix("mlp.gate_proj", "ffn_gate", [hidden, width])?,
                up: matrix("mlp.up_proj", "ffn_up", [hidden, width])?,
                down: matrix("mlp.down_proj", "ffn_down", [width, hidden])?,
                depth,
            })
        };
        // The scores of the tokens suffer most from few bits, so llama.cpp keeps more for them too.
        let (table, finer) = ([settings.vocabulary, width], quantize.map(|_| Quantization::Q8_0));
        let words = Name::Whole("model.embed_tokens", "token_embd");
        Ok(Llama {
            words: matrix(words, table, if settings.tied { finer } else { quantize })?,
            output: (!settings.tied).then(|| matrix(Name::Whole("lm_head", "output"), table, finer)).transpose()?,
            blocks: (0..settings.layers).map(block).collect::<Result<_>>()?,
            norm: norm(Name::Whole("model.norm", "output_norm"))?,
            rotary: settings.rotary.clone(),
            vocabulary: settings.vocabulary,
            context: settings.context,
            cache_bytes: 2 * settings.layers * settings.key_heads * depth * size_of::<T>(),
        })
    }

    /// What the model remembers of a text, before its first token.
    pub fn cache(&self) -> Vec<nn::KvCache<T>> {
        self.blocks.iter().map(|_| nn::KvCache::new()).collect()
    }

    /// Adds `tokens` to the text in `cache`. After each of the `last` few, it scores every token of the vocabulary as
    /// the next: `[last, vocabulary]`.
    pub fn logits(&self, tokens: &[u32], cache: &mut [nn::KvCache<T>], last: usize) -> Tensor<T> {
        let mut x = self.words.rows(&Tensor::new(tokens)).unsqueeze(0);
        for (layer, (block, cache)) in self.blocks.iter().zip(cache).enumerate() {
            x = block.attend(&x, &self.rotary, cache) + x;
            if layer + 1 == self.blocks.len() {
                x = x.narrow(1, tokens.len() - last, last);
            }
            let normed = block.feedforward_norm.forward(&x);
            x = block.down.forward(&gated(&block.gate.forward(&normed), block.up.forward(&normed))) + x;
        }
        self.output.as_ref().unwrap_or(&self.words).forward(&self.norm.forward(&x)).squeeze(0)
    }
}

fn pack(weight: &AnyTensor, kind: Quantization) -> tensor_core::Result<Quantized> {
    match weight.downcast::<bf16>() {
        Ok(weight) => Quantized::try_new(&weight, kind),
        Err(_) => Quantized::try_new(&weight.cast::<f32>(), kind),
    }
}

impl<T: Float> Block<T> {
    fn attend(&self, x: &Tensor<T>, rotary: &nn::RotaryEmbedding, cache: &mut nn::KvCache<T>) -> Tensor<T> {
        let normed = self.attention_norm.forward(x);
        let heads = |matrix: &Matrix<T>| matrix.forward(&normed).unflatten(-1, (-1, self.depth)).transpose(1, 2);
        let [query, key, value] = self.query_key_value.each_ref().map(heads);
        let [query, key] = [query, key].map(|heads| rotary.forward(&heads, cache.len()));
        self.merge.forward(&cache.attend(&query, &key, &value, &nn::Masks::causal()).transpose(1, 2).flatten(2, 3))
    }
}

impl<T: Float> Matrix<T> {
    fn forward(&self, x: &Tensor<T>) -> Tensor<T> {
        match self {
            Matrix::Plain(linear) => linear.forward(x),
            Matrix::Packed(weight, None) => weight.linear(x),
            Matrix::Packed(weight, Some(bias)) => weight.linear(x) + bias,
        }
    }

    fn rows(&self, ids: &Tensor<u32>) -> Tensor<T> {
        match self {
            Matrix::Plain(linear) => linear.weight.index_select(0, ids),
            Matrix::Packed(weight, _) => weight.embedding(ids),
        }
    }
}
