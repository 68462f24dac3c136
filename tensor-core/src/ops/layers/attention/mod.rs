//! Scaled dot-product attention.

mod composed;
pub mod softmax;
mod terms;

pub(super) use composed::composed;

use super::masks::Masks;
use super::{at_dtype, dropout};
use crate::dtype::Float;
use crate::error::{OrPanic, Result};
use crate::ir::{Attention, Layer};
use crate::tensor::{Raw, Tensor, trace};
use terms::lower;

const OP: &str = "scaled_dot_product_attention";

/// `softmax(query · keyᵀ / sqrt(depth)) · value`, over the keys that `masks` leaves to each query.
///
/// Takes `[.., queries, depth]`, `[.., keys, depth]` and `[.., keys, width]`, and gives `[.., queries, width]`.
/// The leading axes are usually `[batch, heads]`, and broadcast. Strided heads are read in place, and the
/// weights are never held in memory whole.
///
/// With four axes or more, the keys and values may have fewer heads, if that number divides the queries'. Each then
/// serves that many adjacent query heads, and the masks count the queries' heads.
///
/// # Panics
/// If the shapes don't go together.
#[doc(alias = "sdpa", alias = "attention", alias = "enable_gqa")]
#[track_caller]
pub fn scaled_dot_product_attention<T: Float>(
    query: &Tensor<T>,
    key: &Tensor<T>,
    value: &Tensor<T>,
    masks: &Masks,
) -> Tensor<T> {
    scaled_dot_product_attention_with(query, key, value, masks, 0.0, None)
}

/// [`scaled_dot_product_attention`] that drops each weight with probability `dropout`, and takes a `scale` in
/// place of `1 / sqrt(depth)`.
#[track_caller]
pub fn scaled_dot_product_attention_with<T: Float>(
    query: &Tensor<T>,
    key: &Tensor<T>,
    value: &Tensor<T>,
    masks: &Masks,
    dropout: f64,
    scale: Option<f64>,
) -> Tensor<T> {
    attend([&query.raw, &key.raw, &value.raw], masks, Settings { dropout, scale, past: 0 }).or_panic().typed()
}

#[derive(Clone, Copy)]
pub(crate) struct Settings {
    pub dropout: f64,
    pub scale: Option<f64>,
    /// The keys that come before the first query's own.
    pub past: usize,
}

/// The keys and values may have another float dtype than the queries.
#[track_caller]
pub(crate) fn attend(inputs: [&Raw; 3], masks: &Masks, settings: Settings) -> Result<Raw> {
    let (Settings { dropout, scale, past }, [query, mut key, mut value]) = (settings, inputs.map(Raw::clone));
    dropout::check(dropout);
    let heads = Attention::divided_heads(inputs.map(Raw::shape));
    // Heads that only broadcast may stay free in a program.
    if let Some([all, of_key, of_value]) = heads.filter(|[all, others @ ..]| others.iter().any(|n| n != all && *n > 1))
    {
        inputs.into_iter().for_each(|input| trace::read_size(OP, input, Some(input.rank() - 3)));
        if of_key != of_value {
            (key, value) = (key.repeat_interleave(all / of_key, -3)?, value.repeat_interleave(all / of_value, -3)?);
        }
    }
    let (scores, last) = (Attention::scores(OP, [&query, &key, &value].map(Raw::shape))?, query.rank() - 1);
    if scale.is_none() {
        trace::read_size(OP, &query, Some(last));
    }
    let scale = scale.unwrap_or_else(|| (query.shape()[last].max(1) as f64).sqrt().recip());
    let (mut layer, mut terms) = at_dtype!(query, lower(masks, [&query, &key], &scores, past))?;
    (layer.scale, layer.dropout) = (scale, dropout);
    if let Some(bias) = terms.get_mut(layer.operands().end - 3).filter(|bias| bias.rank() == 0) {
        *bias = bias.clone().to(query.device())?;
    }
    let inputs = smallvec::SmallVec::<[&Raw; 4]>::from_iter([&query, &key, &value].into_iter().chain(&terms));
    Layer::Attention(layer).apply_one(OP, &inputs)
}
