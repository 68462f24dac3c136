//! Scaled dot-product attention, a block of queries at a time.
//!
//! Heads are read where they lie, and the weights exist only for the block at hand: the backward pass
//! computes them again.
//!
//! A hidden key has a weight of zero, which does not stop a NaN or an infinity in a matrix product. So where a result
//! is not finite, it is computed again carefully, without the hidden pairs.

use super::{Lane, UninitArray, rows, vectorized};
use crate::backend::cpu::matmul::{Matrix, Product};
use crate::backend::cpu::threads;
use crate::backend::{Array, filled, with_room};
use crate::dtype::math::Analytic;
use crate::dtype::{Element, Table, table};
use crate::error::Result;
use crate::layout::{Dims, Layout};

/// The queries of a block.
const BLOCK: usize = 96;
/// The least multiplications that are worth handing to a thread.
const GRAIN: usize = 32 << 10;

/// The arrays have the same leading axes, which count heads, and then a matrix each.
pub struct Attention<'a> {
    pub query: &'a Array,
    pub key: &'a Array,
    pub value: &'a Array,
    /// Added to the scores. Its rows are runs in memory.
    pub bias: Option<&'a Array>,
    /// Multiplies the weights, for dropout. Its rows are runs in memory.
    pub keep: Option<&'a Array>,
    pub scale: f64,
    /// Query `i` sees the keys up to `i` plus this.
    pub causal: Option<usize>,
}

/// No operand is empty.
pub struct Kernels {
    pub forward: fn(&Attention) -> Result<Array>,
    /// The gradients of the query, the key and the value, from that of the result.
    pub backward: fn(&Attention, &Array) -> Result<[Array; 3]>,
}

pub static KERNELS: Table<Kernels> = table!(Float, |T| Kernels {
    forward: forward::<<T as Element>::Compute>,
    backward: backward::<<T as Element>::Compute>
});

fn matrix_size(array: &Array) -> [usize; 2] {
    *array.shape().last_chunk().expect("it holds matrices")
}

/// Where a row of a head starts, from the first element.
fn offset(layout: &Layout, mut head: usize, row: usize) -> usize {
    let leading = layout.shape().len() - 2;
    let mut offset = row * layout.strides()[leading];
    for (size, stride) in layout.shape()[..leading].iter().zip(layout.strides()).rev() {
        (offset, head) = (offset + head % size * stride, head / size);
    }
    offset
}

/// The matrix of a head, from one of its rows on.
fn matrix<F: Lane>(array: &Array, head: usize, row: usize) -> Matrix<'_, F> {
    let [row_stride, col_stride] =
        array.layout().strides().last_chunk().expect("it holds matrices").map(|s| s as isize);
    Matrix { data: array.data(), offset: offset(array.layout(), head, row), row_stride, col_stride }
}

#[inline(always)]
fn row<'a, F>(matrix: &Matrix<'a, F>, index: usize, len: usize) -> &'a [F] {
    &matrix.data[matrix.offset + index * matrix.row_stride as usize..][..len]
}

/// A result with a matrix per head.
struct Heads<F> {
    fresh: UninitArray<F>,
    layout: Layout,
}

impl<F: Lane> Heads<F> {
    /// Has the rows of `like`. If its heads lie side by side in each row then so do these, and joining them
    /// again needs no copy.
    fn new(like: &Array, width: usize) -> Result<Heads<F>> {
        let (mut shape, strides) = (Dims::from_slice(like.shape()), like.layout().strides());
        let (rank, mut order) = (shape.len(), (0..shape.len()).collect::<Dims>());
        shape[rank - 1] = width;
        if rank > 2 && (1..strides[rank - 2]).contains(&strides[rank - 3]) {
            shape.swap(rank - 3, rank - 2);
            order.swap(rank - 3, rank - 2);
        }
        Ok(Heads { fresh: UninitArray::new(&shape)?, layout: Layout::contiguous(&shape)?.permute(&order) })
    }

    /// # Safety
    /// No other thread writes these rows of this head.
    unsafe fn write(&self, head: usize, first: usize, rows: &[F]) {
        let last = self.layout.shape().len() - 1;
        let (width, stride) = (self.layout.shape()[last], self.layout.strides()[last - 1]);
        let start = offset(&self.layout, head, first);
        for (i, row) in rows.chunks_exact(width).enumerate() {
            // SAFETY: the caller's.
            unsafe { self.fresh.part(start + i * stride, width) }.write_copy_of_slice(row);
        }
    }

    /// # Safety
    /// Every row of every head has been written.
    unsafe fn finish(self) -> Array {
        // SAFETY: the caller's.
        unsafe { self.fresh.finish() }.view(self.layout)
    }
}

/// Some queries of one head, and how many keys any of them sees.
#[derive(Clone, Copy)]
struct QueryBlock {
    head: usize,
    first: usize,
    rows: usize,
    keys: usize,
}

impl Attention<'_> {
    fn block(&self, head: usize, first: usize) -> QueryBlock {
        let (rows, keys) = (BLOCK.min(matrix_size(self.query)[0] - first), matrix_size(self.key)[0]);
        QueryBlock { head, first, rows, keys: self.causal.map_or(keys, |past| keys.min(past + first + rows)) }
    }

    /// The softmax of a block's scores, in the start of `room`.
    fn weights<'r, F: Lane>(&self, block: QueryBlock, room: &'r mut [F]) -> Result<&'r mut [F]> {
        let QueryBlock { head, first, rows, keys } = block;
        let (query, key) = (matrix(self.query, head, first), matrix(self.key, head, 0));
        let weights = &mut room[..rows * keys];
        Product::new([rows, matrix_size(self.query)[1], keys], query, key.transposed()).write(weights)?;
        let seen = self.causal.map_or(keys, |past| past + first + 1);
        softmax(weights, [keys, seen], F::of(self.scale), self.bias.map(|bias| matrix(bias, head, first)));
        Ok(weights)
    }

    fn drop_out<F: Lane>(&self, block: QueryBlock, weights: &mut [F]) {
        if let Some(keep) = self.keep {
            multiply(weights, block.keys, matrix(keep, block.head, block.first));
        }
    }

    /// Whether these results may have met a hidden pair that is not finite.
    fn may_have_hidden_nan<F: Lane>(&self, results: &[F]) -> bool {
        (self.causal.is_some() || self.bias.is_some()) && !rows::is_finite(results)
    }

    /// Tells whether query `i` of a block sees key `j`.
    fn visibility<F: Lane>(&self, block: QueryBlock) -> impl Fn(usize, usize) -> bool {
        let bias = self.bias.map(|bias| matrix::<F>(bias, block.head, block.first));
        move |i, j| {
            self.causal.is_none_or(|past| j <= past + block.first + i)
                && bias.as_ref().is_none_or(|bias| row(bias, i, block.keys)[j] != F::LOWEST)
        }
    }

    /// Sets the hidden pairs of a block to zero.
    fn clear_hidden<F: Lane>(&self, block: QueryBlock, pairs: &mut [F]) {
        let sees = self.visibility::<F>(block);
        for (i, row) in pairs.chunks_exact_mut(block.keys).enumerate() {
            row.iter_mut().enumerate().filter(|(j, _)| !sees(i, *j)).for_each(|(_, pair)| *pair = F::ZERO);
        }
    }

    /// Multiplies the pairs of a block by a row for each key, into a row of `out` for each query. `To::Keys` goes the
    /// other way, and adds. If `careful`, the rows that are not finite go only where they are seen.
    fn weighted_sum<F: Lane>(
        &self,
        block: QueryBlock,
        pairs: &[F],
        by: Matrix<F>,
        to: To,
        out: &mut [F],
        careful: bool,
    ) -> Result<()> {
        let (left, mut sizes) = (Matrix::rows(pairs, block.keys), [block.rows, block.keys]);
        let left = if to == To::Keys { left.transposed() } else { left };
        sizes.rotate_left(usize::from(to == To::Keys));
        let ([results, terms], width) = (sizes, out.len() / sizes[0]);
        let multiply = |by: Matrix<F>, out: &mut [F]| {
            let product = Product::new([results, terms, width], left, by);
            if to == To::Keys { product.add_to(out) } else { product.write(out) }
        };
        if !careful {
            return multiply(by, out);
        }
        let at =
            |term: usize, c: usize| by.data[by.offset + term * by.row_stride as usize + c * by.col_stride as usize];
        let (mut clean, mut spoilt) = (filled(F::ZERO, terms * width)?, with_room(terms)?);
        for (term, row) in clean.chunks_exact_mut(width).enumerate() {
            row.iter_mut().enumerate().for_each(|(c, to)| *to = at(term, c));
            if self.may_have_hidden_nan(row) {
                row.fill(F::ZERO);
                spoilt.push(term);
            }
        }
        multiply(Matrix::rows(&clean, width), out)?;
        let sees = self.visibility::<F>(block);
        for (result, out) in out.chunks_exact_mut(width).enumerate() {
            for &term in &spoilt {
                let (i, j) = if to == To::Keys { (term, result) } else { (result, term) };
                if sees(i, j) {
                    out.iter_mut()
                        .enumerate()
                        .for_each(|(c, out)| *out = *out + pairs[i * block.keys + j] * at(term, c));
                }
            }
        }
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq)]
enum To {
    Queries,
    Keys,
}

fn forward<F: Lane>(job: &Attention) -> Result<Array> {
    let ([queries, depth], [keys, width]) = (matrix_size(job.query), matrix_size(job.value));
    let (heads, blocks, most) = (job.query.numel() / (queries * depth), queries.div_ceil(BLOCK), queries.min(BLOCK));
    let out = Heads::<F>::new(job.query, width)?;
    // Reading the keys and values costs as much as a few more queries.
    threads::try_ranges(heads * blocks, GRAIN.div_ceil((most + 4) * keys * (depth + width)), &|tasks| {
        let (mut room, mut mixed) = (filled(F::ZERO, most * keys)?, filled(F::ZERO, most * width)?);
        for task in tasks {
            let block = job.block(task / blocks, task % blocks * BLOCK);
            let (weights, mixed) = (job.weights(block, &mut room)?, &mut mixed[..block.rows * width]);
            job.drop_out(block, weights);
            let value = matrix(job.value, block.head, 0);
            job.weighted_sum(block, weights, value, To::Queries, mixed, false)?;
            if job.may_have_hidden_nan(mixed) {
                job.weighted_sum(block, weights, value, To::Queries, mixed, true)?;
            }
            // SAFETY: each task has its own block.
            unsafe { out.write(block.head, block.first, mixed) };
        }
        Ok(())
    })?;
    // SAFETY: the blocks cover the queries of every head.
    Ok(unsafe { out.finish() })
}

fn backward<F: Lane>(job: &Attention, grad: &Array) -> Result<[Array; 3]> {
    let ([queries, depth], [keys, width]) = (matrix_size(job.query), matrix_size(job.value));
    let (heads, most) = (job.query.numel() / (queries * depth), queries.min(BLOCK));
    let results = [Heads::<F>::new(job.query, depth)?, Heads::new(job.key, depth)?, Heads::new(job.value, width)?];
    threads::try_ranges(heads, GRAIN.div_ceil(2 * queries * keys * (depth + width)), &|heads| {
        let [room, dscores, dquery, dkey, dvalue] =
            [most * keys, most * keys, most * depth, keys * depth, keys * width].map(|len| filled(F::ZERO, len));
        let [mut room, mut dscores, mut dquery, mut dkey, mut dvalue] = [room?, dscores?, dquery?, dkey?, dvalue?];
        // Returns whether a hidden NaN may have reached the results.
        let mut differentiate = |head: usize, careful: bool| -> Result<bool> {
            dkey.fill(F::ZERO);
            dvalue.fill(F::ZERO);
            let (key, value, mut doubted) = (matrix(job.key, head, 0), matrix(job.value, head, 0), false);
            for first in (0..queries).step_by(BLOCK) {
                let block @ QueryBlock { rows, keys, .. } = job.block(head, first);
                let (query, grad) = (matrix(job.query, head, first), matrix(grad, head, first));
                let (weights, dscores) = (job.weights(block, &mut room)?, &mut dscores[..rows * keys]);
                Product::new([rows, width, keys], grad, value.transposed()).write(dscores)?;
                if careful {
                    job.clear_hidden(block, weights);
                    job.clear_hidden(block, dscores);
                }
                job.drop_out(block, dscores);
                softmax_gradient(dscores, weights, keys, F::of(job.scale));
                job.drop_out(block, weights);
                if careful {
                    job.clear_hidden(block, dscores);
                }

                let dquery = &mut dquery[..rows * depth];
                job.weighted_sum(block, weights, grad, To::Keys, &mut dvalue[..keys * width], careful)?;
                job.weighted_sum(block, dscores, query, To::Keys, &mut dkey[..keys * depth], careful)?;
                job.weighted_sum(block, dscores, key, To::Queries, dquery, careful)?;
                doubted |= job.may_have_hidden_nan(dquery);
                // SAFETY: each head is in one range.
                unsafe { results[0].write(head, first, dquery) };
            }
            // SAFETY: as above.
            unsafe {
                results[1].write(head, 0, &dkey);
                results[2].write(head, 0, &dvalue);
            }
            Ok(doubted || job.may_have_hidden_nan(&dkey) || job.may_have_hidden_nan(&dvalue))
        };
        for head in heads {
            if differentiate(head, false)? {
                differentiate(head, true)?;
            }
        }
        Ok(())
    })?;
    // SAFETY: every row of every head was written above.
    Ok(results.map(|result| unsafe { result.finish() }))
}

vectorized! {
    /// Turns rows of scores into weights. `lens` is the length of a row and how much of the first is seen;
    /// each row sees one more. A row with nothing to see gets zeros.
    fn softmax<'a, F, I>(scores: &'a mut [F], lens: [usize; 2], scale: F, bias: Option<Matrix<'a, F>>) {
        let [keys, seen] = lens;
        for (i, scores) in scores.chunks_exact_mut(keys).enumerate() {
            // Comparing narrow numbers lets the mask fill whole vectors.
            let seen = u32::try_from(seen + i).unwrap_or(u32::MAX);
            for (j, score) in scores.iter_mut().enumerate() {
                *score = if (j as u32) < seen { *score * scale } else { F::LOWEST };
            }
            if let Some(bias) = &bias {
                for (score, &bias) in scores.iter_mut().zip(row(bias, i, keys)) {
                    *score = if (bias == F::LOWEST) | (*score == F::LOWEST) { F::LOWEST } else { *score + bias };
                }
            }
        }
        for scores in scores.chunks_exact_mut(keys) {
            let greatest = rows::greatest(scores);
            let shift = if greatest == F::LOWEST { F::ZERO } else { greatest };
            for score in scores {
                *score = *score - shift;
            }
        }
        // One loop over the block keeps the vectors full when rows are short. Masked scores skip the
        // exponential, where an underflow can be slow.
        for score in scores.iter_mut() {
            let masked = *score == F::LOWEST;
            let power = Analytic::exp::<I>(if masked { F::ZERO } else { *score });
            *score = if masked { F::ZERO } else { power };
        }
        for scores in scores.chunks_exact_mut(keys) {
            let sum = F::of(rows::sum([scores], |[x]| x));
            let inverse = if sum == F::ZERO { F::ZERO } else { F::of(1.0) / sum };
            for score in scores {
                *score = *score * inverse;
            }
        }
    }
}

vectorized! {
    /// Turns the gradient of the weights into that of the unscaled scores.
    fn softmax_gradient<'a, F, I>(grad: &'a mut [F], weights: &'a [F], keys: usize, scale: F) {
        for (grad, weights) in grad.chunks_exact_mut(keys).zip(weights.chunks_exact(keys)) {
            let mean = F::of(rows::sum([grad, weights], |[g, w]| g * w));
            for (grad, &weight) in grad.iter_mut().zip(weights) {
                *grad = (*grad - mean) * weight * scale;
            }
        }
    }
}

vectorized! {
    fn multiply<'a, F, I>(values: &'a mut [F], keys: usize, by: Matrix<'a, F>) {
        for (i, values) in values.chunks_exact_mut(keys).enumerate() {
            for (value, &by) in values.iter_mut().zip(row(&by, i, keys)) {
                *value = *value * by;
            }
        }
    }
}
