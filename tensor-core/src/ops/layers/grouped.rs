//! Attention in which several query heads share a key head.

use super::attention::{OP, Weighting, weigh};
use crate::error::Result;
use crate::layout::Dims;
use crate::tensor::{Raw, trace};

/// The number of heads of the queries, keys and values, if each has four axes or more and the first is a multiple of
/// the others.
pub fn heads(shapes: [&[usize]; 3]) -> Option<[usize; 3]> {
    let [query, key, value] = shapes.map(|shape| (shape.len() >= 4).then(|| shape[shape.len() - 3]));
    let heads @ [query, key, value] = [query?, key?, value?];
    (query > 0 && query.is_multiple_of(key) && query.is_multiple_of(value) && key.min(value) < query).then_some(heads)
}

/// Splits the head axis of the queries and the masks in two: the key's head, and the place among those that share it.
#[track_caller]
pub fn attend(
    inputs: [&Raw; 3],
    heads: [usize; 3],
    mut weighting: Weighting,
    scores: Dims,
    dropout: f64,
) -> Result<Raw> {
    let [mut query, mut key, mut value] = inputs.map(Raw::clone);
    let traced = inputs.into_iter().chain(&weighting.bias).any(|input| input.trace.is_some());
    if traced && heads[1..].iter().all(|&count| count == 1 || count == heads[0]) {
        // They broadcast, so a program may leave the heads free.
        return weigh(inputs, weighting, scores, dropout);
    }
    inputs.into_iter().for_each(|input| trace::read_size(OP, input, Some(input.rank() - 3)));
    if heads[1] != heads[2] {
        key = key.repeat_interleave(heads[0] / heads[1], -3)?;
        value = value.repeat_interleave(heads[0] / heads[2], -3)?;
        return weigh([&query, &key, &value], weighting, scores, dropout);
    }
    let ([.., queries, keys], axis) = (*scores.last_chunk::<2>().expect("they are matrices"), scores.len() - 3);
    let (mut scores, sharing) = (scores, heads[0] / heads[1]);
    scores[axis] = heads[1];
    query = query.unflatten(-3, &[heads[1] as i128, sharing as i128])?;
    if let Some(bias) = weighting.bias.as_mut().filter(|bias| bias.rank() >= 3) {
        let shared = bias.shape()[bias.rank() - 3] == 1;
        trace::read_size(OP, bias, Some(bias.rank() - 3));
        *bias = if shared { bias.unsqueeze(-3)? } else { bias.unflatten(-3, &[heads[1] as i128, sharing as i128])? };
    }
    if !traced && queries == 1 && weighting.causal.is_none_or(|past| past + 1 >= keys) {
        // A step of decoding. Its queries become the rows of one matrix, so the keys are read once for all.
        let bias = weighting.bias.map(|bias| if bias.rank() >= 3 { bias.squeeze(-2) } else { Ok(bias) }).transpose()?;
        scores[axis + 1] = sharing;
        let rows =
            weigh([&query.squeeze(-2)?, &key, &value], Weighting { causal: None, bias, ..weighting }, scores, dropout)?;
        return rows.flatten(-3, -2)?.unsqueeze(-2);
    }
    scores.insert(axis + 1, sharing);
    weigh([&query, &key.unsqueeze(-3)?, &value.unsqueeze(-3)?], weighting, scores, dropout)?.flatten(-4, -3)
}
