//! Which keys each query may see.

use crate::dtype::Float;
use crate::error::{Result, bail};
use crate::layout::stretches_to;
use crate::tensor::{Raw, Tensor};
use std::fmt;

/// Which keys each query may see. In every mask, true hides a key.
///
/// The masks combine: `Masks::causal().padding(&tokens.eq(0))`. A query that sees no key gives zeros.
#[derive(Clone, Default)]
#[must_use]
pub struct Masks {
    pub(crate) causal: bool,
    padding: Option<Raw>,
    source_padding: Option<Raw>,
    hidden: Option<Raw>,
    bias: Option<Raw>,
}

impl Masks {
    /// Every query sees every key.
    pub fn none() -> Masks {
        Masks::default()
    }

    /// Query `i` sees the keys up to `i`. With a [`KvCache`](super::KvCache) it sees all that were cached too.
    #[doc(alias = "is_causal", alias = "generate_square_subsequent_mask")]
    pub fn causal() -> Masks {
        Masks { causal: true, ..Masks::default() }
    }

    /// Hides the keys where `mask`, of shape `[batch, keys]`, is true. Cached keys count too.
    ///
    /// In a decoder or a whole Transformer this is the target's padding.
    #[doc(alias = "key_padding_mask", alias = "tgt_key_padding_mask")]
    pub fn padding(self, mask: &Tensor<bool>) -> Masks {
        Masks { padding: Some(mask.raw.clone()), ..self }
    }

    /// For a decoder or a whole Transformer, hides the source where `mask`, of shape `[batch, source]`, is true.
    /// Other layers have only one sequence of keys, and refuse it.
    #[doc(alias = "src_key_padding_mask", alias = "memory_key_padding_mask")]
    pub fn source_padding(self, mask: &Tensor<bool>) -> Masks {
        Masks { source_padding: Some(mask.raw.clone()), ..self }
    }

    /// Hides a key from a query where `mask` is true. It broadcasts to `[batch, heads, queries, keys]`.
    #[doc(alias = "attn_mask", alias = "tgt_mask")]
    pub fn hide(self, mask: &Tensor<bool>) -> Masks {
        Masks { hidden: Some(mask.raw.clone()), ..self }
    }

    /// Adds `bias` to the scaled scores. It broadcasts to `[batch, heads, queries, keys]`, and may be tracked.
    #[doc(alias = "attn_bias")]
    pub fn bias<T: Float>(self, bias: &Tensor<T>) -> Masks {
        Masks { bias: Some(bias.raw.clone()), ..self }
    }

    /// The masks for attention to the target, and to the source.
    pub(crate) fn split(&self) -> [Masks; 2] {
        [
            Masks { source_padding: None, ..self.clone() },
            Masks { padding: self.source_padding.clone(), ..Masks::none() },
        ]
    }

    /// All but the causal mask as one term, which broadcasts to the scores, of shape `scores`.
    #[track_caller]
    pub(crate) fn additive<F: Float>(&self, scores: &[usize]) -> Result<Option<Raw>> {
        if self.source_padding.is_some() {
            bail!(Value, "attention: `source_padding` is for a decoder or a whole Transformer; here, use `padding`");
        }
        for (role, mask) in [("mask", &self.hidden), ("bias", &self.bias)] {
            if let Some(mask) = mask.as_ref().filter(|mask| !stretches_to(mask.shape(), scores)) {
                bail!(
                    Shape,
                    "attention: a {role} of shape {:?} does not broadcast to the scores, {scores:?}",
                    mask.shape()
                );
            }
        }
        let mut padding = self.padding.clone();
        if let Some(mask) = &mut padding {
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
        let mut total = if let Some(bias) = &self.bias { Some(bias.cast(F::DTYPE)?.typed::<F>()) } else { None };
        for mask in [padding, self.hidden.clone()].into_iter().flatten() {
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
        let masks = [&self.padding, &self.source_padding, &self.hidden, &self.bias];
        for (name, mask) in ["padding", "source_padding", "hide", "bias"].into_iter().zip(masks) {
            if let Some(mask) = mask {
                fields.field(name, &mask.shape());
            }
        }
        fields.finish()
    }
}
