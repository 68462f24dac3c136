//! GPT-2, for training and for writing with a KV cache. The fields are named as in Hugging Face's checkpoints.

use tensor_core::{nn, prelude::*};

#[derive(Clone, Copy)]
pub struct Config {
    pub vocabulary: usize,
    pub context: usize,
    pub width: usize,
    /// The width inside a feed-forward layer.
    pub hidden: usize,
    pub layers: usize,
    pub heads: usize,
    pub eps: f64,
    /// The token between one text and the next.
    pub end_of_text: Option<usize>,
}

impl Config {
    /// With the proportions of OpenAI's models.
    pub fn new(vocabulary: usize, context: usize, width: usize, layers: usize, heads: usize) -> Config {
        Config { vocabulary, context, width, hidden: 4 * width, layers, heads, eps: 1e-5, end_of_text: None }
    }
}

#[derive(Module)]
pub struct Gpt2<T: Float> {
    /// Also the output layer's weight.
    #[module(rename = "wte")]
    pub words: nn::Embedding<T>,
    #[module(rename = "wpe")]
    positions: nn::Embedding<T>,
    #[module(rename = "h")]
    blocks: Vec<Block<T>>,
    #[module(rename = "ln_f")]
    norm: nn::LayerNorm<T>,
    #[module(skip)]
    pub config: Config,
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

/// Whether a tensor is the weight of a linear layer in a block.
pub fn is_hidden_matrix(key: &str, shape: &[usize]) -> bool {
    key.starts_with("h.") && shape.len() == 2
}

/// Turns our weights into a checkpoint's, or the reverse: GPT-2 stores those of linear layers as `[inputs, outputs]`.
pub fn transpose_linears<T: Float>(weights: &mut TensorMap) -> tensor_core::Result<()> {
    for (_, weight) in weights.iter_mut().filter(|(key, weight)| is_hidden_matrix(key, weight.shape())) {
        *weight = weight.downcast::<T>()?.t().contiguous().into();
    }
    Ok(())
}

impl<T: Float> Gpt2<T> {
    /// `table` makes an embedding from its rows and its width, and `linear` a layer from its inputs and its outputs.
    pub fn build(
        config: Config,
        table: impl Fn(usize, usize) -> nn::Embedding<T>,
        linear: impl Fn(usize, usize) -> nn::Linear<T>,
    ) -> Gpt2<T> {
        let Config { width, hidden, heads, .. } = config;
        let norm = || nn::LayerNorm::builder(width).eps(config.eps).build();
        let block = |_| Block {
            attention_norm: norm(),
            query_key_value: linear(width, 3 * width),
            merge: linear(width, width),
            feedforward_norm: norm(),
            widen: linear(width, hidden),
            narrow: linear(hidden, width),
            heads,
        };
        Gpt2 {
            words: table(config.vocabulary, width),
            positions: table(config.context, width),
            blocks: (0..config.layers).map(block).collect(),
            norm: norm(),
            config,
        }
    }

    /// With the first weights of GPT-2's paper.
    pub fn random(config: Config) -> Gpt2<T> {
        let normal = |rows, columns| (Tensor::<f32>::randn([rows, columns]) * 0.02).cast::<T>().with_grad();
        let mut model = Gpt2::build(
            config,
            |rows, width| nn::Embedding::from_weights(normal(rows, width)),
            |from, to| nn::Linear::from_weights(normal(to, from), Some(Tensor::zeros([to]).with_grad())),
        );
        // These all add to one residual sum, whose variance should not grow with the depth.
        for layer in model.blocks.iter_mut().flat_map(|block| [&mut block.merge, &mut block.narrow]) {
            layer.weight = (layer.weight.detach() / (2.0 * config.layers as f64).sqrt()).with_grad();
        }
        model
    }

    /// From `[batch, length]` tokens to the `[batch, length, width]` that the output layer takes. With a `cache`, the
    /// tokens follow those in it, and are added to it.
    pub fn features(&self, tokens: &Tensor<i64>, mut cache: Option<&mut [nn::KvCache<T>]>) -> Tensor<T> {
        let past = cache.as_ref().map_or(0, |cache| cache[0].len());
        let mut x = self.words.forward(tokens) + self.positions.weight.narrow(0, past, tokens.size(1));
        for (layer, block) in self.blocks.iter().enumerate() {
            x = block.forward(x, cache.as_mut().map(|cache| &mut cache[layer]));
        }
        self.norm.forward(&x)
    }

    /// What the model remembers of a text, before its first token.
    pub fn cache(&self) -> Vec<nn::KvCache<T>> {
        self.blocks.iter().map(|_| nn::KvCache::new()).collect()
    }

    /// Adds `tokens` to the text in `cache`, and scores each token of the vocabulary as the next.
    pub fn next_logits(&self, tokens: &[i64], cache: &mut [nn::KvCache<T>]) -> Tensor<T> {
        let features = self.features(&Tensor::from_vec(tokens.to_vec(), [1, tokens.len()]), Some(cache));
        // This is the largest product by far, and only the last position needs it.
        features.select(1, -1).matmul(self.words.weight.t()).squeeze(0)
    }
}

impl<T: Float> Block<T> {
    fn forward(&self, x: Tensor<T>, cache: Option<&mut nn::KvCache<T>>) -> Tensor<T> {
        let packed = self.query_key_value.forward(&self.attention_norm.forward(&x));
        let parts = packed.unflatten(-1, (3 * self.heads, -1)).chunk(3, 2);
        let ([query, key, value], masks) = ([0, 1, 2].map(|part| parts[part].transpose(1, 2)), nn::Masks::causal());
        let attended = match cache {
            Some(cache) => cache.attend(&query, &key, &value, &masks),
            None => nn::scaled_dot_product_attention(&query, &key, &value, &masks),
        };
        let x = self.merge.forward(&attended.transpose(1, 2).flatten(2, 3)) + x;
        self.narrow.forward(&self.widen.forward(&self.feedforward_norm.forward(&x)).gelu_tanh()) + x
    }
}
