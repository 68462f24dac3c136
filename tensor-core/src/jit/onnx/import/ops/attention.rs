//! Attention and rotary embeddings: the standard operators, and what ONNX Runtime's own share with them.

use super::super::call::{Call, dims, size};
use super::index::take;
use super::math::{Shaped, add, along, cat, div, full, mul, narrow, op, pad_along, positions, reduce, softmax, sub};
use super::{Operator, operators};
use crate::dtype::{DType, Float};
use crate::error::{Result, bail};
use crate::ir::Reducer;
use crate::nn::Masks;
use crate::ops::layers::attention::{Settings, attend};
use crate::ops::layers::{at_dtype, rotary, typed};
use crate::tensor::Raw;

pub const OPERATORS: &[Operator] = operators! { |c|
    "Attention/7/4 is_causal kv_num_heads q_num_heads qk_matmul_output_mode=0|1|2|3 scale softcap softmax_precision \
     left_window_size right_window_size" => attention(c),
    "RotaryEmbedding/1+3 interleaved num_heads rotary_embedding_dim" => {
        let (x, ids) = (c.input(0)?, c.optional(3)?);
        let angles = |at| ids.as_ref().map_or_else(|| c.input(at), |ids| lookup(&c.input(at)?, ids));
        let heads = heads_of(c, &x, "num_heads")?;
        let turned = match size(c.int("rotary_embedding_dim", 0)?)? {
            0 => heads.shape()[3],
            turned => turned,
        };
        like(&x, rotate(&heads, [angles(1)?, angles(2)?], turned, c.flag("interleaved")?)?)
    },
};

/// From `[batch, length, heads * depth]` to `[batch, heads, length, depth]`.
pub fn split_heads(x: &Raw, heads: usize) -> Result<Raw> {
    let [batch, len, width] = dims(x)?;
    x.shaped(&[batch, len, heads, width / heads.max(1)])?.transpose(1, 2)
}

/// `x` if it has heads, and else split into as many as this attribute says.
pub fn heads_of(c: &Call, x: &Raw, attribute: &str) -> Result<Raw> {
    if x.rank() == 4 { Ok(x.clone()) } else { split_heads(x, c.positive(attribute, None)?) }
}

/// Joins the heads again, if those of `given` were.
pub fn like(given: &Raw, heads: Raw) -> Result<Raw> {
    if given.rank() == 4 { Ok(heads) } else { heads.transpose(1, 2)?.flatten(2, 3) }
}

/// The keys or values of this step, after those of the cache.
pub fn after(past: Option<Raw>, new: Raw) -> Result<Raw> {
    match past.filter(|past| past.array.numel() > 0) {
        Some(past) => cat(&[past, new], 2),
        None => Ok(new),
    }
}

pub fn lookup(table: &Raw, ids: &Raw) -> Result<Raw> {
    dims::<2>(table).and_then(|_| take(table, 0, ids))
}

/// Turns the first features of each head by the cosines and sines of `[batch, length, pairs]`.
pub fn rotate(heads: &Raw, angles: [Raw; 2], turned: usize, interleaved: bool) -> Result<Raw> {
    let [batch, _, len, depth] = dims(heads)?;
    if !heads.dtype().is_float() || heads.dtype().is_float8() || turned % 2 == 1 || turned > depth {
        bail!(Shape, "{turned} features of {} heads of shape {:?} can't be rotated", heads.dtype(), heads.shape());
    }
    let [cos, sin] = angles.map(|table| {
        let pairs = table.narrow("rotary", -1, 0, turned as i128 / 2)?.cast(heads.dtype().compute())?;
        pairs.to(heads.device())?.expand(&[batch, len, turned / 2])?.unsqueeze(1)
    });
    let first = rotary::rotate(&narrow(heads, 3, 0, turned)?, [&cos?, &sin?], interleaved)?;
    if turned == depth { Ok(first) } else { cat(&[first, narrow(heads, 3, turned, depth - turned)?], 3) }
}

/// What happens to the scores on their way to the softmax.
#[derive(Default)]
pub struct Scores {
    pub scale: Option<f64>,
    pub softcap: f64,
    /// Query `i` sees the keys up to `i` plus this.
    pub causal: Option<usize>,
    bias: Option<Raw>,
    /// The score of one more key for each head, which has no value.
    pub sink: Option<Raw>,
}

impl Scores {
    /// With the attributes `scale`, where 0 is the default too, and `softcap`.
    pub fn new(c: &Call) -> Result<Scores> {
        let scale = c.optional_float("scale")?.filter(|&scale| scale != 0.0);
        Ok(Scores { scale, softcap: c.float("softcap", 0.0)?, ..Scores::default() })
    }

    pub fn add(&mut self, bias: Raw, like: &Raw) -> Result<()> {
        self.bias = Some(super::math::plus(bias.cast(like.dtype().compute())?, self.bias.take())?);
        Ok(())
    }

    /// Adds `hidden` where a key is not `seen`.
    pub fn mask(&mut self, seen: Result<Raw>, hidden: f64, like: &Raw) -> Result<()> {
        self.add(op!(if_else, seen, 0, full(like.dtype().compute(), &[], hidden))?, like)
    }

    /// Lets query `i` see the keys from `left` before `i + offset` to `right` after it.
    pub fn band(&mut self, [query, key]: [&Raw; 2], offset: &Raw, [left, right]: [Option<i64>; 2]) -> Result<()> {
        let own = add(positions(query.shape()[2])?.unsqueeze(1), offset);
        let behind = sub(own, positions(key.shape()[2]))?;
        if let Some(left) = left {
            self.mask(op!(le, &behind, left), f64::NEG_INFINITY, query)?;
        }
        right.map_or(Ok(()), |right| self.mask(op!(ge, &behind, -right), f64::NEG_INFINITY, query))
    }

    /// The result, from heads of `[batch, heads, length, depth]`.
    pub fn attend(self, inputs @ [query, ..]: [&Raw; 3]) -> Result<Raw> {
        fn with_bias<F: Float>(masks: Masks, bias: &Raw) -> Masks {
            masks.bias(&typed::<F>(bias))
        }
        if self.softcap > 0.0 || self.sink.is_some() || !query.dtype().is_float() {
            return Ok(self.spelled_out(inputs)?.swap_remove(4));
        }
        let mut masks = if self.causal.is_some() { Masks::causal() } else { Masks::none() };
        if let Some(bias) = &self.bias {
            masks = at_dtype!(bias, with_bias(masks, &bias.clone().to(query.device())?));
        }
        attend(inputs, &masks, Settings { dropout: 0.0, scale: self.scale, past: self.causal.unwrap_or(0) })
    }

    /// The products, those capped, those with the bias, the weights, and the result.
    fn spelled_out(mut self, [query, key, value]: [&Raw; 3]) -> Result<Vec<Raw>> {
        let [_, heads, _, depth] = dims(query)?;
        if let Some(past) = self.causal {
            self.band([query, key], &full(DType::Int64, &[], past as f64)?, [None, Some(0)])?;
        }
        let shared = |x: &Raw| x.widened()?.repeat_interleave(heads / dims::<4>(x)?[1].max(1), 1);
        let scale = self.scale.unwrap_or((depth as f64).sqrt().recip());
        let products = mul(query.widened()?.matmul(&shared(key)?.transpose(2, 3)?), scale)?;
        let capped = match self.softcap {
            ..=0.0 => products.clone(),
            cap => mul(op!(tanh, div(&products, cap)), cap)?,
        };
        let biased = super::math::plus(capped.clone(), self.bias)?;
        let (shape, mut all) = (dims::<4>(&biased)?, biased.clone());
        if let Some(sink) = self.sink {
            all = cat(&[all, along(sink.cast(biased.dtype())?, 1, 4)?.expand(&[shape[0], shape[1], shape[2], 1])?], 3)?;
        }
        // A query that sees no key gets zeros.
        let is_blind = op!(eq, reduce(&all, Reducer::Max, [3], true), f64::NEG_INFINITY);
        let weights = narrow(&op!(if_else, is_blind, 0, softmax(&all, 3, false))?, 3, 0, shape[3])?;
        let result = weights.matmul(&shared(value)?.cast(weights.dtype())?)?;
        [products, capped, biased, weights, result].iter().map(|x| x.cast(query.dtype())).collect()
    }
}

fn attention(c: &Call) -> Result<Vec<Raw>> {
    let (given, mut scores) = (c.input(0)?, Scores::new(c)?);
    let (query, new) = (heads_of(c, &given, "q_num_heads")?, heads_of(c, &c.input(1)?, "kv_num_heads")?);
    let key = after(c.optional(4)?, new.clone())?;
    let value = after(c.optional(5)?, heads_of(c, &c.input(2)?, "kv_num_heads")?)?;
    let (keys, past) = (key.shape()[2], key.shape()[2] - new.shape()[2]);
    if let Some(mask) = c.optional(3)? {
        let (is_flag, last) = (mask.dtype() == DType::Bool, mask.rank().saturating_sub(1));
        // The keys that a mask is too short for are hidden.
        let missing = keys.saturating_sub(mask.shape().last().copied().unwrap_or(keys));
        let mask = pad_along(&mask, last, (0, missing as i128), if is_flag { 0.0 } else { f64::NEG_INFINITY });
        if is_flag { scores.mask(mask, f64::NEG_INFINITY, &query) } else { scores.add(mask?, &query) }?;
    }
    let [left, right] =
        [c.int("left_window_size", -1)?, c.int("right_window_size", -1)?].map(|n| (n >= 0).then_some(n));
    let is_causal = c.flag("is_causal")?;
    if let Some(lengths) = c.optional(6)? {
        let lengths = along(lengths, 0, 4)?;
        scores.mask(op!(lt, positions(keys), &lengths), f64::NEG_INFINITY, &query)?;
        scores.band(
            [&query, &key],
            &sub(lengths, query.shape()[2])?,
            [left, if is_causal { Some(0) } else { right }],
        )?;
    } else {
        scores.causal = is_causal.then_some(past);
        if left.or(right).is_some() {
            scores.band([&query, &key], &full(DType::Int64, &[], past as f64)?, [left, right])?;
        }
    }
    if !c.wants(3) {
        return Ok(vec![like(&given, scores.attend([&query, &key, &value])?)?, key, value]);
    }
    let stages = scores.spelled_out([&query, &key, &value])?;
    let shown = stages[size(c.int("qk_matmul_output_mode", 0)?)?].clone();
    Ok(vec![like(&given, stages[4].clone())?, key, value, shown])
}
