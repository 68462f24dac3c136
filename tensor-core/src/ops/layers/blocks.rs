//! Attention on a GPU: a formula over rows, between the products of a block of queries.
//!
//! The backward pass computes the weights again, and draws the same dropout.

use super::attention::{OP, Weighting};
use super::unfused::recorded;
use super::{composed, dropout, fused_gradients, recorded_gradients};
use crate::backend::layers::Blocks;
use crate::backend::{Array, Device, Part, Philox, iota};
use crate::dtype::{Float, Scalar};
use crate::error::Result;
use crate::layout::Dims;
use crate::ops::elementwise::{apply_each, apply_raw, mul};
use crate::ops::random::reserve;
use crate::tensor::Argument::{Number, Owned};
use crate::tensor::{Backward, Op, Raw};

tensor_core_macros::define_ops! {
    fn is_hidden<T: Float>(bias: T, position: i64, last: i64) -> bool { position > last || bias == f64::NEG_INFINITY }

    fn shares<T: Float>(scores: [T], bias: [T], hidden: [bool], scale: T) -> [T] {
        let scores = if hidden { f64::NEG_INFINITY } else { scores * scale + bias };
        let peak = scores.peak();
        let powers = (scores - peak).exp();
        if peak == f64::NEG_INFINITY { 0 } else { powers * (1 / powers.sum()) }
    }
}

// The products take the `mark`, -0, for a pair that is hidden.
tensor_core_macros::define_builtin_ops! {
    fn attention_weights<T: Float>(scores: [T], bias: [T], last: i64, keep: [bool], scale: T, boost: T, mark: T) -> [T] {
        let hidden = is_hidden(bias, scores.positions(), last);
        if hidden { mark } else { shares(scores, bias, hidden, scale) * if keep { boost } else { 0 } }
    }

    fn attention_slopes<T: Float>(
        scores: [T], bias: [T], last: i64, keep: [bool], scale: T, boost: T, mark: T, slope: [T],
    ) -> ([T], [T]) {
        let hidden = is_hidden(bias, scores.positions(), last);
        let (share, factor) = (shares(scores, bias, hidden, scale), if keep { boost } else { 0 });
        let mean = (if hidden { 0 } else { share * (slope * factor) }).sum();
        let of_score = share * (slope * factor - mean) * scale;
        if hidden { (mark, mark) } else { (share * factor, if of_score == 0 { 0 } else { of_score }) }
    }
}

struct Weigher {
    device: Device,
    scores: Dims,
    scale: f64,
    /// The last key that each query sees.
    last: Option<Array>,
    /// The probability, and where the draw for all the scores starts.
    dropout: Option<(f64, Philox)>,
}

/// The inputs have the leading axes of `scores`, and may have been widened from half types.
#[track_caller]
pub(super) fn attend(inputs: [&Raw; 3], weighting: Weighting, scores: Dims, p: f64, of_halves: bool) -> Result<Raw> {
    dropout::check(p);
    let (Weighting { scale, causal, bias, .. }, device, axis) = (weighting, inputs[0].device(), scores.len() - 2);
    let dropout = if p == 0.0 { None } else { Some((p, reserve("dropout", dropout::plan(p).0, &scores)?)) };
    let hides = causal.filter(|past| past + 1 < scores[axis + 1]);
    let last = hides.map(|past| iota(device, scores[axis], past as i64, 1)).transpose()?;
    let shape = [&scores[..=axis], &inputs[2].shape()[axis + 1..]].concat();
    let (weigher, bias) = (Weigher { device, scores, scale, last, dropout }, bias.as_ref().map(Raw::detached));
    let blocks = Blocks::new(inputs.map(|input| &input.array), causal, of_halves)?;
    let result = blocks.forward(&|first, scores, slope| weigher.weigh(bias.as_ref(), first, scores, slope))?;
    Ok(Op::new(OP, &inputs).finish(result.reshape(&shape)?, |save| {
        inputs.into_iter().for_each(|input| _ = save.tensor(input));
        let bias = bias.map(|bias| save.tensor(&bias));
        move |back: &Backward| {
            let (inputs, bias) = ([0, 1, 2].map(|i| &back.saved(i).array), bias.map(|bias| back.saved(bias)));
            if back.is_recording() {
                let weighting = Weighting { scale, causal, bias: bias.cloned(), keep: weigher.factors(inputs[0])? };
                let again = |x: &[Raw]| Ok(vec![composed!(x[0], recorded([&x[0], &x[1], &x[2]], &weighting))]);
                return recorded_gradients(back, 3, &again);
            }
            let weigh = |first, scores, slope| weigher.weigh(bias, first, scores, slope);
            let gradients = Blocks::new(inputs, causal, of_halves)?.backward(&weigh, &back.grad().array)?;
            let shaped = gradients.iter().zip(inputs).map(|(gradient, input)| gradient.reshape(input.shape()));
            fused_gradients("the gradient of attention", shaped.collect::<Result<Vec<_>>>()?)
        }
    }))
}

impl Weigher {
    /// Which weights of some queries dropout keeps, and its factor for those.
    fn kept(&self, first: usize, count: usize) -> Result<Option<(Array, f64)>> {
        let Some((p, from)) = self.dropout else { return Ok(None) };
        let (mut shape, axis, (kept, boost)) = (self.scores.clone(), self.scores.len() - 2, dropout::plan(p));
        let (keys, queries) = (shape[axis + 1], std::mem::replace(&mut shape[axis], count));
        let part = Part { start: first * keys, kept: count * keys, period: queries * keys };
        Ok(Some((kept.part(self.device, from, &shape, part)?, boost)))
    }

    /// What dropout multiplies all the weights by.
    fn factors(&self, like: &Array) -> Result<Option<Raw>> {
        let Some((kept, boost)) = self.kept(0, self.scores[self.scores.len() - 2])? else { return Ok(None) };
        let mut args = [Owned(kept.into_cast(like.dtype())?.into()), Number(Scalar::Float(boost))];
        apply_raw(mul::kernels().at(like.dtype()), &mut args).map(Some)
    }

    fn weigh(&self, bias: Option<&Raw>, first: usize, scores: Array, slope: Option<Array>) -> Result<Vec<Array>> {
        let (flat, axis) = (Dims::from_slice(scores.shape()), self.scores.len() - 2);
        let (count, seen, shape) = (flat[1], flat[2], [&self.scores[..axis], &flat[1..]].concat());
        let part = |x: &Array, axis, first, count| x.view(x.layout().slice(axis, first, count, 1));
        let bias = bias.map(|bias| bias.array.broadcast_to(&self.scores)).transpose()?;
        let (kept, boost) = self.kept(first, count)?.unzip();
        let or =
            |array: Option<Array>, number| array.map_or(Number(Scalar::Integer(number)), |array| Owned(array.into()));
        let mut args = vec![
            Owned(scores.reshape(&shape)?.into()),
            or(bias.map(|bias| part(&part(&bias, axis, first, count), axis + 1, 0, seen)), 0),
            or(self.last.as_ref().map(|last| part(last, 0, first, count)), i64::MAX.into()),
            or(kept.map(|kept| part(&kept, axis + 1, 0, seen)), 1),
        ];
        args.extend([self.scale, boost.unwrap_or(1.0), -0.0].map(|number| Number(Scalar::Float(number))));
        let kernels = if slope.is_some() { attention_slopes::kernels() } else { attention_weights::kernels() };
        args.extend(slope.map(|slope| slope.reshape(&shape)).transpose()?.map(|slope| Owned(slope.into())));
        apply_each(kernels.at(scores.dtype()), &mut args)?.iter().map(|pairs| pairs.array.reshape(&flat)).collect()
    }
}
