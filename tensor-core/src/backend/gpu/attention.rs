//! The portable form of attention: the layer's formulas over rows, between the products of a block of queries.
//!
//! The weights exist only for the block at hand. The backward pass computes them again, and draws the same dropout.

use super::call::Written;
use super::matmul::Product;
use super::reduce::three;
use crate::backend::layers::{Heads, Implementation, Job, only};
use crate::backend::{Array, Draw, Input, Options, Part, Routine, iota};
use crate::dtype::{Kind, Scalar};
use crate::error::Result;
use crate::layout::Dims;

pub const BLOCKED: Implementation = Implementation {
    name: "blocks of queries",
    widens: true,
    supports: |job| !job.has_empty_input() && job.wanted.get(3) != Some(&true),
    forward: |job| Ok(Some(Blocks::new(job)?.forward()?.into())),
    backward: Some(|job, _, gradients| {
        let blocks = Blocks::new(job)?;
        blocks.heads.gradients(job, &blocks.backward(only(gradients))?)
    }),
};

/// The queries of a block.
const QUERIES: usize = 128;

struct Blocks<'a> {
    job: &'a Job,
    heads: Heads,
    /// The queries, keys and values, each as `[heads, rows, columns]`.
    inputs: [Array; 3],
    /// The last key that each query sees, if causality hides any.
    last: Option<Array>,
}

fn as_heads(x: &Array) -> Result<Array> {
    let rank = x.shape().len();
    x.around(rank - 2..rank - 1)
}

fn rows(x: &Array, first: usize, count: usize) -> Array {
    x.view(x.layout().slice(1, first, count, 1))
}

impl Blocks<'_> {
    fn new(job: &Job) -> Result<Blocks<'_>> {
        let heads = Heads::new(job)?;
        let [query, key, value] = &heads.inputs;
        let inputs = [as_heads(query)?, as_heads(key)?, as_heads(value)?];
        let hides = heads.causal.filter(|past| past + 1 < inputs[1].shape()[1]);
        let last = hides.map(|past| iota(job.device, inputs[0].shape()[1], past as i64, 1)).transpose()?;
        Ok(Blocks { job, heads, inputs, last })
    }

    /// Turns the scores of the block that starts at query `first` into weights. With the `slope`, the gradient of the
    /// weights, it also gives that of the scores. Each is `[heads, queries, keys]`, and a pair that is hidden has -0.
    fn softmax(&self, first: usize, scores: &Array, slope: Option<Array>) -> Result<Vec<Array>> {
        let (Blocks { job, heads, .. }, [_, count, seen]) = (self, three(scores));
        let (settings, axis) = (job.attention().0, heads.scores.len() - 2);
        let (queries, keys) = (heads.scores[axis], heads.scores[axis + 1]);
        let with_keys = |keys: usize| Dims::from_iter(heads.scores[..axis].iter().copied().chain([count, keys]));
        let part = |x: &Array, axis, first, count| x.view(x.layout().slice(axis, first, count, 1));
        let bias = heads.bias.as_ref().map(|bias| bias.broadcast_to(&heads.scores)).transpose()?;
        let (draw, boost) = Draw::dropout(settings.dropout);
        let drawn = Part { start: first * keys, kept: count * keys, period: queries * keys };
        let kept = job.random.map(|from| draw.part(job.device, from, &with_keys(keys), drawn)).transpose()?;
        let routine = Routine::of_kernel(job.formulas[usize::from(slope.is_some())], job.lookup);
        // Each is an array, or else a number.
        let operands = [
            (Some(scores.reshape(&with_keys(seen))?), Scalar::Integer(0)),
            (bias.map(|bias| part(&part(&bias, axis, first, count), axis + 1, 0, seen)), Scalar::Integer(0)),
            (self.last.as_ref().map(|last| part(last, 0, first, count)), Scalar::Integer(i64::MAX.into())),
            (kept.map(|kept| part(&kept, axis + 1, 0, seen)), Scalar::Integer(1)),
            (None, Scalar::Float(settings.scale)),
            (None, Scalar::Float(boost)),
            (None, Scalar::Float(-0.0)),
            (slope.map(|slope| slope.reshape(&with_keys(seen))).transpose()?, Scalar::Integer(0)),
        ];
        let mut inputs = Vec::new();
        for ((array, number), &dtype) in operands.iter().zip(&routine.map.inputs) {
            inputs.push(match array {
                Some(array) => Input::Borrowed(array),
                None => Input::Number((Kind::of(dtype).encode_operand)(*number, false)?),
            });
        }
        let results = routine.run(&with_keys(seen), &mut inputs, Options::default())?;
        results.iter().map(|pairs| pairs.reshape(scores.shape())).collect()
    }

    /// The first query, the queries, and the keys that they see. The block that sees the most comes first.
    fn each(&self) -> impl Iterator<Item = [usize; 3]> {
        let (queries, keys) = (self.inputs[0].shape()[1], self.inputs[1].shape()[1]);
        (0..queries).step_by(QUERIES).rev().map(move |first| {
            let count = QUERIES.min(queries - first);
            [first, count, self.heads.causal.map_or(keys, |past| keys.min(past + first + count))]
        })
    }

    fn product(&self, a: &Array, b: &Array) -> Result<Array> {
        let of_halves = self.job.dtype != self.job.dtype.compute();
        self.job.gpu().multiply(&Product { of_halves, ..Product::new([a, b]) }, &a.shape()[..1])?.contiguous()
    }

    /// Puts or adds `pairs · by` into `to`. A hidden pair counts for nothing, even against a NaN or an infinity.
    fn mix(&self, pairs: &Array, by: &Array, to: &Array, adds: bool) -> Result<()> {
        let (product, [_, m, k]) = (self.product(pairs, by)?, three(pairs));
        assert!(product.shape() == to.shape() && pairs.dtype() == to.dtype() && by.dtype() == to.dtype());
        (self.job.gpu().call().out(to).sizes([to.layout().offset(), to.layout().stride_from_end(2)]))
            .input(&product)
            .input3(pairs)
            .input3(by)
            .sizes([to.numel(), m, k, to.shape()[2], adds.into()])
            .run(Written::new("mend", to.dtype()), to.numel().div_ceil(4))
    }

    fn forward(&self) -> Result<Array> {
        needs_driver!();
        let [query, key, value] = &self.inputs;
        let out = Array::on_gpu(self.job.gpu(), query.kind(), &[query.shape()[0], query.shape()[1], value.shape()[2]])?;
        for [first, count, seen] in self.each() {
            let scores = self.product(&rows(query, first, count), &rows(key, 0, seen).transposed())?;
            self.mix(&self.softmax(first, &scores, None)?[0], &rows(value, 0, seen), &rows(&out, first, count), false)?;
        }
        self.heads.joined(&out)
    }

    /// The gradients of the queries, the keys and the values.
    fn backward(&self, grad: &Array) -> Result<[Array; 3]> {
        needs_driver!();
        let ([query, key, value], grad) = (&self.inputs, as_heads(&self.heads.split(grad)?)?);
        let mut adds = self.each().next().is_some_and(|[.., seen]| seen < key.shape()[1]);
        let new = |like: &Array, zeros: bool| match zeros {
            true => Array::zeros_on(self.job.device, like.kind(), like.shape()),
            false => Array::on_gpu(self.job.gpu(), like.kind(), like.shape()),
        };
        let results = [new(query, false)?, new(key, adds)?, new(value, adds)?];
        for [first, count, seen] in self.each() {
            let [query, grad, of_query] = [query, &grad, &results[0]].map(|x| rows(x, first, count));
            let [key, value, of_key, of_value] = [key, value, &results[1], &results[2]].map(|x| rows(x, 0, seen));
            let scores = self.product(&query, &key.transposed())?;
            let pairs = self.softmax(first, &scores, Some(self.product(&grad, &value.transposed())?))?;
            self.mix(&pairs[0].transposed(), &grad, &of_value, adds)?;
            self.mix(&pairs[1], &key, &of_query, false)?;
            self.mix(&pairs[1].transposed(), &query, &of_key, adds)?;
            adds = true;
        }
        Ok(results)
    }
}
