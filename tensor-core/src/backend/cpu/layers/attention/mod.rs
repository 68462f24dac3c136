//! Scaled dot-product attention, a block of queries at a time.
//!
//! Heads are read where they lie, and the weights exist only for the block at hand: the backward pass computes them
//! again, and draws the same dropout. A block skips the keys before the first and after the last that it sees.
//!
//! A hidden key has a weight of zero, which does not stop a NaN or an infinity in a matrix product. So where a result
//! is not finite, it is computed again carefully, without the hidden pairs.

mod backward;
mod block;
mod matrices;
mod softmax;

use super::{Lane, rows};
use crate::backend::cpu::matmul::Product;
use crate::backend::cpu::threads;
use crate::backend::layers::{Heads, Implementation, Job, TermGradients, only};
use crate::backend::{Array, Philox, filled};
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::Terms;
use crate::layout::Dims;
use block::{Block, Kept, To};
use matrices::{Pairs, PerHead, matrix, matrix_size, part};
use std::ops::Range;

/// The queries of a block.
const BLOCK: usize = 96;
/// The least multiplications that are worth handing to a thread.
const GRAIN: usize = 32 << 10;
/// Up to this many queries widen the keys of each head just before they read them, so that a step of decoding does not
/// copy a half-precision cache. For more, widening all at once costs little beside the products.
const FEW_QUERIES: usize = 128;

pub const FUSED: Implementation = Implementation {
    name: "fused",
    widens: false,
    supports: |job| !job.has_empty_input(),
    forward: |job| {
        let (heads, forward) =
            (Heads::new(job)?, if job.dtype == DType::Float64 { forward::<f64> } else { forward::<f32> });
        Ok(Some(heads.joined(&forward(&Attention::new(job, &heads)?)?)?.into()))
    },
    backward: Some(|job, _, gradients| {
        let heads = Heads::new(job)?;
        let (attention, mut terms) = (Attention::new(job, &heads)?, TermGradients::new(job, &heads)?);
        let backward = if job.dtype == DType::Float64 { backward::backward::<f64> } else { backward::backward::<f32> };
        let of_views = backward(&attention, &heads.split(only(gradients))?, &mut terms)?;
        heads.gradients(job, &of_views, &terms.totals)
    }),
};

/// What is broadcast stays so.
fn widened<F: Lane>(x: &Array) -> Result<Array> {
    if x.dtype() == F::DTYPE { Ok(x.clone()) } else { x.unbroadcast()?.cast(F::DTYPE)?.broadcast_to(x.shape()) }
}

/// A job as the loops take it. No input is empty, and the terms have the shape of the scores.
struct Attention<'a> {
    heads: &'a Heads,
    /// The keys' ids are runs in memory.
    documents: Option<[Array; 2]>,
    operands: Vec<Array>,
    /// Its rows are runs in memory.
    bias: Option<Array>,
    random: Option<Philox>,
    /// Whether the products of two inputs are taken in bf16. They are exact in f32, and twice as fast.
    is_paired: bool,
}

impl<'a> Attention<'a> {
    fn new(job: &Job, heads: &'a Heads) -> Result<Attention<'a>> {
        let (Terms { documents, operands, bias }, scores) = (heads.terms(), &heads.scores);
        let in_rows = |term: &Array, dtype: DType| {
            let distinct = term.unbroadcast()?;
            let mut shape = Dims::from_slice(distinct.shape());
            shape.pop();
            shape.push(scores[scores.len() - 1]);
            distinct.cast(dtype)?.broadcast_to(&shape)?.contiguous()?.broadcast_to(scores)
        };
        let documents = match documents {
            Some([of_queries, of_keys]) => Some([of_queries.broadcast_to(scores)?, in_rows(of_keys, DType::Int64)?]),
            None => None,
        };
        Ok(Attention {
            heads,
            documents,
            operands: operands.iter().map(|operand| operand.broadcast_to(scores)).collect::<Result<_>>()?,
            bias: bias.map(|bias| in_rows(bias, job.dtype.compute())).transpose()?,
            random: job.random,
            is_paired: heads.inputs.iter().all(|x| x.dtype() == DType::BFloat16) && Product::is_paired(),
        })
    }

    /// An input as [`Block::products`] takes it.
    fn factor<F: Lane>(&self, x: &Array) -> Result<Array> {
        if self.is_paired { Ok(x.clone()) } else { widened::<F>(x) }
    }

    /// The heads, the queries, their columns, and those of the values.
    fn sizes(&self) -> [usize; 4] {
        let [query, _, value] = &self.heads.inputs;
        let [queries, depth] = matrix_size(query);
        [query.numel() / (queries * depth), queries, depth, matrix_size(value)[1]]
    }

    /// The queries of each block among these.
    fn blocks(rows: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        rows.clone().step_by(BLOCK).map(move |first| first..rows.end.min(first + BLOCK))
    }

    /// The most queries and the most keys that a block has.
    fn largest_block(&self) -> [usize; 2] {
        let queries = self.sizes()[1];
        let keys = Attention::blocks(0..queries).map(|rows| self.heads.band.keys(&rows).len());
        [queries.min(BLOCK), keys.max().unwrap_or(0)]
    }

    /// Whether these results may have met a hidden pair that is not finite.
    fn may_have_hidden_nan<F: Lane>(&self, results: &[F]) -> bool {
        let has_terms = self.documents.is_some() || self.bias.is_some() || self.heads.settings.formula.is_some();
        (has_terms || self.heads.band.hides_any()) && !rows::is_finite(results)
    }
}

fn forward<F: Lane>(job: &Attention) -> Result<Array> {
    let ([heads, queries, depth, width], [most, most_keys]) = (job.sizes(), job.largest_block());
    let ([query, key, value], blocks) = (&job.heads.inputs, queries.div_ceil(BLOCK));
    let (out, query) = (PerHead::<F>::new(query, width)?, job.factor::<F>(query)?);
    let [key, value] = if queries > FEW_QUERIES {
        [job.factor::<F>(key)?, widened::<F>(value)?]
    } else {
        [key.clone(), value.clone()]
    };
    // Reading the keys and values costs as much as a few more queries.
    threads::try_ranges(heads * blocks, GRAIN.div_ceil((most + 4) * most_keys * (depth + width)), &|tasks| {
        let (mut pairs, mut mixed) = (Pairs::new::<F>(most * most_keys)?, filled(F::ZERO, most * width)?);
        let mut kept = Kept::default();
        for task in tasks {
            let first = task % blocks * BLOCK;
            let block = Block::new(job, task / blocks, first..queries.min(first + BLOCK));
            // The array that has the block's rows of `x` in this dtype, and their head and first row there.
            let own = |x: &Array, dtype: DType| match x.dtype() == dtype {
                true => Result::Ok((x.clone(), block.head, block.keys.start)),
                false => Ok((part(x, block.head, &block.keys, &(0..matrix_size(x)[1]))?.cast(dtype)?, 0, 0)),
            };
            let ((key, key_head, first_key), (value, value_head, first_value)) =
                (own(&key, query.dtype())?, own(&value, F::DTYPE)?);
            let mixed = &mut mixed[..block.rows.len() * width];
            block.draw(&mut kept)?;
            for careful in [false, true] {
                block.products::<F>(&query, (&key, key_head, first_key), &mut pairs)?;
                block.change::<F>(&mut pairs, None)?;
                let weights = pairs.get::<F>();
                let seen = careful.then(|| block.visibility(weights)).transpose()?;
                softmax::softmax(weights, block.keys.len(), block.masks());
                block.drop_out(&kept, weights);
                block.weighted_sum(
                    weights,
                    matrix(&value, value_head, first_value),
                    To::Queries,
                    mixed,
                    seen.as_deref(),
                )?;
                if !job.may_have_hidden_nan(mixed) {
                    break;
                }
            }
            // SAFETY: each task has its own block.
            unsafe { out.write(block.head, first, mixed) };
        }
        Ok(())
    })?;
    // SAFETY: the blocks cover the queries of every head.
    Ok(unsafe { out.finish() })
}
