//! The portable form of attention: the layer's formulas over rows, between the products of a block of queries.
//!
//! The weights exist only for the block at hand. The backward pass computes them again, and draws the same dropout.

use super::call::Written;
use super::matmul::Product;
use super::reduce::three;
use crate::backend::layers::{Band, Heads, Implementation, Job, TermGradients, only, tile};
use crate::backend::{Array, Draw, Input, Options, Part, Routine, iota};
use crate::dtype::{Kind, Scalar};
use crate::error::Result;
use crate::ir::Terms;
use std::ops::Range;

pub const BLOCKED: Implementation = Implementation {
    name: "blocks of queries",
    widens: true,
    supports: |job| !job.has_empty_input(),
    forward: |job| Ok(Some(Blocks::new(job)?.forward()?.into())),
    backward: Some(|job, _, gradients| {
        let blocks = Blocks::new(job)?;
        let mut terms = TermGradients::new(job, &blocks.heads)?;
        let of_views = blocks.backward(only(gradients), &mut terms)?;
        blocks.heads.gradients(job, &of_views, &terms.totals)
    }),
};

/// The queries of a block.
const QUERIES: usize = 128;

struct Blocks<'a> {
    job: &'a Job,
    heads: Heads,
    /// The queries, keys and values, each as `[heads, rows, columns]`.
    inputs: [Array; 3],
    /// The position of each query, if the band depends on it.
    positions: Option<Array>,
}

/// Some queries of all heads, and the keys that they may see.
struct Block {
    rows: Range<usize>,
    keys: Range<usize>,
    /// Like the next two, it has the [shape of the tile](Heads::tile_shape).
    products: Array,
    /// What a formula has made of the products, and its derivatives by them unless those are the scale.
    changed: Option<Array>,
    slopes: Option<Array>,
}

fn as_heads(x: &Array) -> Result<Array> {
    let rank = x.shape().len();
    x.around(rank - 2..rank - 1)
}

fn rows(x: &Array, range: &Range<usize>) -> Array {
    x.view(x.layout().slice(1, range.start, range.len(), 1))
}

impl Blocks<'_> {
    fn new(job: &Job) -> Result<Blocks<'_>> {
        let heads = Heads::new(job)?;
        let [query, key, value] = &heads.inputs;
        let inputs = [as_heads(query)?, as_heads(key)?, as_heads(value)?];
        let varies = heads.band.hides_any() && heads.band.step != 0;
        let positions = varies.then(|| iota(job.device, inputs[0].shape()[1], 0, 1)).transpose()?;
        Ok(Blocks { job, heads, inputs, positions })
    }

    /// The queries and the keys of each block, from the last on: with a causal mask, that sees the most.
    fn each(&self) -> impl Iterator<Item = [Range<usize>; 2]> {
        let queries = self.inputs[0].shape()[1];
        let rows = (0..queries).step_by(QUERIES).rev().map(move |first| first..queries.min(first + QUERIES));
        rows.map(|rows| [rows.clone(), self.heads.band.keys(&rows)])
    }

    fn block(&self, [own, keys]: [Range<usize>; 2], with_slopes: bool) -> Result<Block> {
        let (heads, [query, key, _]) = (&self.heads, &self.inputs);
        let products = self.product(&rows(query, &own), &rows(key, &keys).transposed())?;
        let (products, mut results) = (products.reshape(&heads.tile_shape(&own, &keys))?, Vec::new());
        if let Some(formula) = heads.settings.formula {
            let operands = heads.operand_tiles(&own, &keys);
            let mut inputs = heads.formula_inputs(Input::Borrowed(&products), &operands, Input::Absent);
            let options = Options { reports: Some("attention"), ..Options::default() };
            results.extend(formula.of_products(with_slopes).run(products.shape(), &mut inputs, options)?);
        }
        Ok(Block { rows: own, keys, products, changed: results.pop(), slopes: results.pop() })
    }

    /// The weights of a block. Given their gradient and a slope, which is an array or else a number, it also gives the
    /// scores' gradient times that slope. Each is `[heads, queries, keys]`, and a pair that is hidden has -0.
    fn softmax(&self, block: &Block, backward: Option<(&Array, Option<&Array>, f64)>) -> Result<Vec<Array>> {
        let (Blocks { job, heads, .. }, Block { rows, keys, products, changed, .. }) = (self, block);
        let (&[queries, all], Terms { documents, bias, .. }) =
            (heads.scores.last_chunk().expect("matrices"), heads.terms());
        let part = |term: &Array| term.view(tile(term.layout(), rows, keys));
        let (draw, boost) = Draw::dropout(heads.settings.dropout);
        let drawn = Part { start: rows.start * all, kept: rows.len() * all, period: queries * all };
        let whole_rows = heads.tile_shape(rows, &(0..all));
        let kept = job.random.map(|from| draw.part(job.device, from, &whole_rows, drawn)).transpose()?;
        let routine = Routine::of_kernel(job.formulas[usize::from(backward.is_some())], job.lookup);
        let (Band { first, last, .. }, zero) = (heads.band, Scalar::Integer(0));
        let [first, last] = match heads.band.hides_any() {
            true => [first, last].map(|offset| offset - keys.start as i64),
            false => [0, i64::MAX],
        };
        let [floor, scale] =
            if changed.is_some() { [f64::NEG_INFINITY, 1.0] } else { [f64::NAN, heads.settings.scale] };
        // Each is an array, or else a number.
        let operands = [
            (Some(changed.as_ref().unwrap_or(products).clone()), zero),
            (bias.map(part), zero),
            (self.positions.as_ref().map(|all| all.view(all.layout().slice(0, rows.start, rows.len(), 1))), zero),
            (None, Scalar::Integer(first.into())),
            (None, Scalar::Integer(last.into())),
            (documents.map(|ids| part(&ids[0])), zero),
            (documents.map(|ids| part(&ids[1])), zero),
            (None, Scalar::Float(floor)),
            (kept.map(|kept| kept.view(tile(kept.layout(), &(0..rows.len()), keys))), Scalar::Integer(1)),
            (None, Scalar::Float(scale)),
            (None, Scalar::Float(boost)),
            (None, Scalar::Float(-0.0)),
            (backward.map(|(of_weights, ..)| of_weights.reshape(products.shape())).transpose()?, zero),
            backward.map_or((None, zero), |(_, slopes, slope)| (slopes.cloned(), Scalar::Float(slope))),
        ];
        let mut inputs = Vec::new();
        for ((array, number), &dtype) in operands.iter().zip(&routine.map.inputs) {
            inputs.push(match array {
                Some(array) => Input::Borrowed(array),
                None => Input::Number((Kind::of(dtype).encode_operand)(*number, false)?),
            });
        }
        routine.run(products.shape(), &mut inputs, Options::default())?.iter().map(as_heads).collect()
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
        let [query, _, value] = &self.inputs;
        let out = Array::on_gpu(self.job.gpu(), query.kind(), &[query.shape()[0], query.shape()[1], value.shape()[2]])?;
        for ranges in self.each() {
            let block = self.block(ranges, false)?;
            self.mix(&self.softmax(&block, None)?[0], &rows(value, &block.keys), &rows(&out, &block.rows), false)?;
        }
        self.heads.joined(&out)
    }

    /// The gradients of the queries, the keys and the values. Those of the terms are added to `terms`.
    fn backward(&self, grad: &Array, terms: &mut TermGradients) -> Result<[Array; 3]> {
        needs_driver!();
        let ([query, key, value], grad) = (&self.inputs, as_heads(&self.heads.split(grad)?)?);
        let mut adds = self.each().next().is_some_and(|[_, keys]| keys.len() < key.shape()[1]);
        let new = |like: &Array, zeros: bool| match zeros {
            true => Array::zeros_on(self.job.device, like.kind(), like.shape()),
            false => Array::on_gpu(self.job.gpu(), like.kind(), like.shape()),
        };
        let results = [new(query, false)?, new(key, adds)?, new(value, adds)?];
        for ranges in self.each() {
            let block = self.block(ranges, true)?;
            let [query, grad, of_query] = [query, &grad, &results[0]].map(|x| rows(x, &block.rows));
            let [key, value, of_key, of_value] = [key, value, &results[1], &results[2]].map(|x| rows(x, &block.keys));
            let of_weights = self.product(&grad, &value.transposed())?;
            if !terms.is_empty() {
                let seeds = self.softmax(&block, Some((&of_weights, None, 1.0)))?[1].reshape(block.products.shape())?;
                terms.add(&block.rows, &block.keys, Some(&block.products), &seeds)?;
            }
            let pairs = self.softmax(&block, Some((&of_weights, block.slopes.as_ref(), self.heads.settings.scale)))?;
            self.mix(&pairs[0].transposed(), &grad, &of_value, adds)?;
            self.mix(&pairs[1], &key, &of_query, false)?;
            self.mix(&pairs[1].transposed(), &query, &of_key, adds)?;
            adds = true;
        }
        Ok(results)
    }
}
