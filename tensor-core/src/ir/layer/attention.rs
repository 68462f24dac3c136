//! The settings and the shape rule of scaled dot-product attention.

use crate::error::{Result, bail};
use crate::layout::{self, Dims, stretches_to};

/// Takes `[.., queries, depth]`, `[.., keys, depth]`, `[.., keys, width]` and perhaps a bias, which broadcasts to the
/// scores and hides a key where it is negative infinity. The leading axes broadcast, or the heads are
/// [grouped](Attention::grouped_heads).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    pub scale: f64,
    /// Query `i` sees the keys up to `i` plus this.
    pub causal: Option<usize>,
    /// The probability that a weight is dropped. The draw has the shape of the scores.
    pub dropout: f64,
}

impl Attention {
    /// The heads of the queries, the keys and the values, if each has four axes or more and the first is a multiple of
    /// the others, but not equal to both.
    pub fn divided_heads(shapes: [&[usize]; 3]) -> Option<[usize; 3]> {
        let [query, key, value] = shapes.map(|shape| (shape.len() >= 4).then(|| shape[shape.len() - 3]));
        let heads @ [query, key, value] = [query?, key?, value?];
        (query > 0 && query.is_multiple_of(key) && query.is_multiple_of(value) && key.min(value) < query)
            .then_some(heads)
    }

    /// The heads of the keys and of the values, if they have as many, and how many adjacent query heads share each.
    pub fn grouped_heads(shapes: [&[usize]; 3]) -> Option<[usize; 2]> {
        let [query, key, value] = Attention::divided_heads(shapes)?;
        (key == value).then(|| [key, query / key])
    }

    /// The shape of the scores.
    pub fn scores(op: &str, shapes @ [query, key, value]: [&[usize]; 3], bias: Option<&[usize]>) -> Result<Dims> {
        let grouped = Attention::grouped_heads(shapes).is_some();
        let fault = match (query.split_last_chunk(), key.split_last_chunk(), value.split_last_chunk()) {
            (Some((q, &[queries, depth])), Some((k, &[keys, key_depth])), Some((v, &[values, _]))) => {
                let [k, v] = [k, v].map(Dims::from_slice).map(|mut leading| {
                    leading.iter_mut().rev().take(grouped.into()).for_each(|heads| *heads = 1);
                    leading
                });
                let scores = layout::broadcast([q, &k, &v].into_iter());
                match scores.map(|leading| leading.into_iter().chain([queries, keys]).collect::<Dims>()) {
                    _ if depth != key_depth => "the query and the key differ in their last axis",
                    _ if keys != values => "there must be a value for each key",
                    Ok(scores) if bias.is_none_or(|bias| stretches_to(bias, &scores)) => return Ok(scores),
                    Ok(_) => "the masks don't broadcast to their scores",
                    Err(_) if q.len() > 1 && !grouped => {
                        "their leading axes don't broadcast, nor do the key's heads divide the query's"
                    }
                    Err(_) => "their leading axes don't broadcast",
                }
            }
            _ => "each needs two axes or more",
        };
        bail!(Shape, "{op}: the query is {query:?}, the key {key:?} and the value {value:?}, but {fault}")
    }
}
