//! Which keys each query may see.

use crate::dtype::{DType, Float};
use crate::error::{Result, bail};
use crate::layout::stretches_to;
use crate::ops::reduce::compose::masked;
use crate::tensor::{Raw, Tensor};
use std::fmt;

/// Which keys each query may see. In every mask, true hides a key.
///
/// The masks combine, and so do several of one kind: `Masks::causal().padding(&tokens.eq(0))`. A hidden key has no
/// effect, even if it or its value is NaN. A query that sees no key gives zeros.
#[derive(Clone, Default)]
#[must_use]
pub struct Masks {
    pub(crate) causal: bool,
    padding: Vec<Raw>,
    source_padding: Vec<Raw>,
    hidden: Vec<Raw>,
    biases: Vec<Raw>,
}

impl Masks {
    /// Every query sees every key.
    pub fn none() -> Masks {
        Masks::default()
    }

    /// Query `i` sees the keys up to `i`. In [`KvCache::attend`](crate::nn::KvCache::attend) and a layer's
    /// `forward_cached` it also sees all that were cached before.
    ///
    /// [`scaled_dot_product_attention`](crate::nn::scaled_dot_product_attention) knows of no cache. Given the keys of
    /// [`KvCache::append`](crate::nn::KvCache::append), its first query sees the first key alone, as in PyTorch.
    #[doc(alias = "is_causal", alias = "generate_square_subsequent_mask")]
    pub fn causal() -> Masks {
        Masks { causal: true, ..Masks::default() }
    }

    /// Hides the keys where `mask`, of shape `[batch, keys]`, is true. Cached keys count too.
    ///
    /// In a decoder or a whole Transformer this is the target's padding.
    #[doc(alias = "key_padding_mask", alias = "tgt_key_padding_mask")]
    pub fn padding(mut self, mask: &Tensor<bool>) -> Masks {
        self.padding.push(mask.raw.clone());
        self
    }

    /// For a decoder or a whole Transformer, hides the source where `mask`, of shape `[batch, source]`, is true.
    /// Other layers have only one sequence of keys, and refuse it.
    #[doc(alias = "src_key_padding_mask", alias = "memory_key_padding_mask")]
    pub fn source_padding(mut self, mask: &Tensor<bool>) -> Masks {
        self.source_padding.push(mask.raw.clone());
        self
    }

    /// Hides a key from a query where `mask` is true. It broadcasts to `[batch, heads, queries, keys]`.
    #[doc(alias = "attn_mask", alias = "tgt_mask")]
    pub fn hide(mut self, mask: &Tensor<bool>) -> Masks {
        self.hidden.push(mask.raw.clone());
        self
    }

    /// Adds `bias` to the scaled scores. It broadcasts to `[batch, heads, queries, keys]`, and may be tracked.
    /// Negative infinity hides a key.
    #[doc(alias = "attn_bias")]
    pub fn bias<T: Float>(mut self, bias: &Tensor<T>) -> Masks {
        self.biases.push(bias.raw.clone());
        self
    }

    /// The masks for attention to the target, and to the source.
    pub(crate) fn split(&self) -> [Masks; 2] {
        [
            Masks { source_padding: Vec::new(), ..self.clone() },
            Masks { padding: self.source_padding.clone(), ..Masks::none() },
        ]
    }

    /// `[batch, keys, width]` with zeros for the keys that padding hides. A NaN there would reach the gradient of the
    /// weights that project them.
    #[track_caller]
    pub(crate) fn cleared(&self, keys: &Raw) -> Result<Raw> {
        let mut keys = keys.clone();
        for mask in &self.padding {
            if stretches_to(mask.shape(), &keys.shape()[..keys.rank() - 1]) && mask.rank() > 0 {
                keys = masked(keys, &mask.unsqueeze(-1)?, 0.0)?;
            }
        }
        Ok(keys)
    }

    /// All but the causal mask as one term, which broadcasts to the scores, of shape `scores`. It has the dtype `F`,
    /// unless it is a lone bias in the dtype of the queries, which needs no copy.
    #[track_caller]
    pub(crate) fn additive<F: Float>(&self, scores: &[usize], of_queries: DType) -> Result<Option<Raw>> {
        if !self.source_padding.is_empty() {
            bail!(Value, "attention: `source_padding` is for a decoder or a whole Transformer; here, use `padding`");
        }
        for (role, masks) in [("mask", &self.hidden), ("bias", &self.biases)] {
            if let Some(mask) = masks.iter().find(|mask| !stretches_to(mask.shape(), scores)) {
                bail!(
                    Shape,
                    "attention: a {role} of shape {:?} does not broadcast to the scores, {scores:?}",
                    mask.shape()
                );
            }
        }
        let mut padding = self.padding.clone();
        for mask in &mut padding {
            let (leading, keys) = (&scores[..scores.len() - 2], scores[scores.len() - 1]);
            let fits = |(last, batch): (&usize, &[usize])| {
                *last == keys && leading.get(..batch.len()).is_some_and(|leading| stretches_to(batch, leading))
            };
            if !mask.shape().split_last().is_some_and(fits) {
                bail!(
                    Shape,
                    "attention: scores of shape {scores:?} need a padding mask of [batch, {keys}], not {:?}",
                    mask.shape()
                );
            }
            while mask.rank() < scores.len() {
                *mask = mask.unsqueeze(-2)?;
            }
        }
        if let ([bias], [], []) = (&self.biases[..], &padding[..], &self.hidden[..])
            && bias.dtype() == of_queries
        {
            return Ok(Some(bias.clone()));
        }
        let mut total = None::<Tensor<F>>;
        for bias in &self.biases {
            let bias = bias.cast(F::DTYPE)?.typed::<F>();
            total = Some(if let Some(total) = total { total + bias } else { bias });
        }
        for mask in padding.into_iter().chain(self.hidden.iter().cloned()) {
            let seen = total.unwrap_or_else(|| Tensor::number(F::default()));
            total = Some(mask.typed::<bool>().if_else(f64::NEG_INFINITY, seen));
        }
        Ok(total.map(|total| total.raw))
    }
}

/// Shows shapes, but no values.
impl fmt::Debug for Masks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Masks");
        fields.field("causal", &self.causal);
        let masks = [&self.padding, &self.source_padding, &self.hidden, &self.biases];
        for (name, masks) in ["padding", "source_padding", "hide", "bias"].into_iter().zip(masks) {
            for mask in masks {
                fields.field(name, &mask.shape());
            }
        }
        fields.finish()
    }
}
