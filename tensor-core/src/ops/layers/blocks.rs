//! Attention on a device that has no kernel for it: a block of queries at a time, with recorded ops.
//!
//! The weights exist only for the block at hand. The backward pass computes them again, and draws the same dropout.

use super::attention::{OP, Weighting};
use super::unfused::recorded;
use super::{composed, dropout, fused_gradients, recorded_gradients};
use crate::backend::{Part, Philox};
use crate::dtype::Scalar;
use crate::error::Result;
use crate::layout::Dims;
use crate::ops::elementwise::{apply_raw, mul};
use crate::ops::random::reserve;
use crate::tensor::Argument::{Borrowed, Number, Owned};
use crate::tensor::{Backward, Edge, Gradients, Op, Raw, enable_grad};

/// The queries of a block.
pub const QUERIES: usize = 128;

struct Blocks {
    scores: Dims,
    scale: f64,
    causal: Option<usize>,
    /// The probability, and where the draw for all the scores starts.
    dropout: Option<(f64, Philox)>,
}

#[track_caller]
pub fn attend(
    inputs: [&Raw; 3],
    Weighting { scale, causal, bias, .. }: Weighting,
    scores: Dims,
    p: f64,
) -> Result<Raw> {
    dropout::check(p);
    let dropout = if p == 0.0 { None } else { Some((p, reserve("dropout", dropout::plan(p).0, &scores)?)) };
    let (blocks, bias) = (Blocks { scores, scale, causal, dropout }, bias.as_ref().map(Raw::detached));
    let result = blocks.whole(&inputs.map(Raw::detached), bias.as_ref())?;
    Ok(Op::new(OP, &inputs).finish(result.array, |save| {
        inputs.into_iter().for_each(|input| _ = save.tensor(input));
        let bias = bias.map(|bias| save.tensor(&bias));
        move |back: &Backward| {
            let bias = bias.map(|bias| back.saved(bias));
            if back.is_recording() {
                return recorded_gradients(back, 3, &|inputs| Ok(vec![blocks.whole(inputs, bias)?]));
            }
            blocks.gradients(back, bias)
        }
    }))
}

impl Blocks {
    fn starts(&self) -> impl Iterator<Item = usize> {
        (0..self.scores[self.scores.len() - 2]).step_by(QUERIES)
    }

    /// The rows of a block, of a tensor that has one for each query or one for all.
    fn rows(&self, x: &Raw, start: usize) -> Result<Raw> {
        match *x.shape() {
            [.., queries, _] if queries > 1 => x.narrow(OP, -2, start as i128, QUERIES.min(queries - start) as i128),
            _ => Ok(x.clone()),
        }
    }

    /// `inputs` has only the block's queries.
    fn one(&self, inputs @ [query, ..]: [&Raw; 3], bias: Option<&Raw>, start: usize) -> Result<Raw> {
        let (mut shape, axis) = (self.scores.clone(), self.scores.len() - 2);
        let (keys, queries) = (shape[axis + 1], std::mem::replace(&mut shape[axis], query.shape()[query.rank() - 2]));
        let draw = |(p, from): (f64, Philox)| {
            let ((kept, scale), part) =
                (dropout::plan(p), Part { start: start * keys, kept: shape[axis] * keys, period: queries * keys });
            let kept = kept.part(query.device(), from, &shape, part)?.into_cast(query.dtype())?;
            apply_raw(mul::kernels().at(query.dtype()), &mut [Owned(kept.into()), Number(Scalar::Float(scale))])
        };
        let weighting = Weighting {
            scale: self.scale,
            causal: self.causal.map(|past| past + start),
            bias: bias.map(|bias| self.rows(bias, start)).transpose()?,
            keep: self.dropout.map(draw).transpose()?,
        };
        Ok(composed!(query, recorded(inputs, &weighting)))
    }

    fn whole(&self, inputs: &[Raw], bias: Option<&Raw>) -> Result<Raw> {
        let block = |start| self.one([&self.rows(&inputs[0], start)?, &inputs[1], &inputs[2]], bias, start);
        Raw::cat(OP, &Vec::from_iter(&self.starts().map(block).collect::<Result<Vec<_>>>()?), -2)
    }

    fn gradients(&self, back: &Backward, bias: Option<&Raw>) -> Result<Gradients> {
        let leaf = |x: &Raw| Raw { origin: Some(Edge::leaf()), ..x.array.clone().into() };
        let (key, value) = (leaf(back.saved(1)), leaf(back.saved(2)));
        let (mut queries, mut sums) = (Vec::new(), [key.zeros_like()?, value.zeros_like()?]);
        for start in self.starts() {
            let (query, grad) = (leaf(&self.rows(back.saved(0), start)?), self.rows(back.grad(), start)?.detached());
            let total = enable_grad(|| {
                let result = self.one([&query, &key, &value], bias, start)?;
                apply_raw(mul::kernels().at(grad.dtype()), &mut [Owned(result), Borrowed(&grad)])?.sum_to(&[])
            })?;
            let found = (back.differentiate)(&total, &[&query, &key, &value])?;
            let (Ok([of_query, of_key, of_value]), [keys, values]) = (<[Raw; 3]>::try_from(found), sums) else {
                unreachable!("there is a gradient for each input")
            };
            queries.push(of_query);
            sums = [keys.accumulate(of_key)?, values.accumulate(of_value)?];
        }
        let all = [Raw::cat(OP, &Vec::from_iter(&queries), -2)?].into_iter().chain(sums);
        fused_gradients("the gradient of attention", all.map(|gradient| gradient.array))
    }
}
