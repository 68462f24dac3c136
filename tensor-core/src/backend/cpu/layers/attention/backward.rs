//! The backward pass. One thread takes all blocks of a head, since they add to the same gradients of its keys and values.

use super::block::{Block, Kept, To};
use super::matrices::{Pairs, PerHead, matrix, matrix_size};
use super::softmax::{chain, softmax, softmax_gradient};
use super::{Attention, GRAIN, widened};
use crate::backend::cpu::layers::{Lane, UninitArray, zeroed};
use crate::backend::cpu::threads;
use crate::backend::layers::TermGradients;
use crate::backend::{Array, filled};
use crate::error::Result;
use std::ops::Range;

/// The gradients of the query, the key and the value, from that of the result. Those of the terms are added to `terms`.
pub fn backward<F: Lane>(job: &Attention, grad: &Array, terms: &mut TermGradients) -> Result<[Array; 3]> {
    let ([_, queries, depth, width], [query, key, value]) = (job.sizes(), &job.heads.inputs);
    let results = [PerHead::<F>::new(query, depth)?, PerHead::new(key, depth)?, PerHead::new(value, width)?];
    let wide = [widened::<F>(query)?, widened::<F>(key)?, widened::<F>(grad)?];
    let [of_query, of_key, of_grad] = if job.is_paired { [query, key, grad] } else { wide.each_ref() };
    let inputs = &Inputs { factors: [[of_query, of_key], [of_grad, &job.factor::<F>(value)?]], wide: wide.each_ref() };
    if terms.is_empty() {
        Sweep { job, inputs, results: &results, rows: 0..queries, products: None, seeds: None }.run()?;
    } else {
        for rows in Attention::blocks(0..queries) {
            let keys = job.heads.band.keys(&rows);
            let room = || UninitArray::new(&job.heads.tile_shape(&rows, &keys));
            let (products, seeds) = (terms.reads_products().then(room).transpose()?, room()?);
            let (results, products_room) = (&results, products.as_ref());
            Sweep { job, inputs, results, rows: rows.clone(), products: products_room, seeds: Some(&seeds) }.run()?;
            // SAFETY: each head has copied its block to both.
            let (products, seeds) = unsafe { (products.map(|products| products.finish()), seeds.finish()) };
            terms.add(&rows, &keys, products.as_ref(), &seeds)?;
        }
    }
    // SAFETY: the sweeps cover the queries of every head, and the first has written all its keys and values.
    Ok(results.map(|result| unsafe { result.finish() }))
}

struct Inputs<'a> {
    /// The query and the key, and the result's gradient and the value, as [`Block::products`] takes them.
    factors: [[&'a Array; 2]; 2],
    /// The query, the key and the result's gradient in the compute dtype.
    wide: [&'a Array; 3],
}

/// Some queries of all heads. Each sweep starts where the one before ended.
struct Sweep<'a, F> {
    job: &'a Attention<'a>,
    inputs: &'a Inputs<'a>,
    results: &'a [PerHead<F>; 3],
    rows: Range<usize>,
    /// For the gradients of the terms, a sweep is one block, and leaves its products and its scores' gradients here.
    products: Option<&'a UninitArray<F>>,
    seeds: Option<&'a UninitArray<F>>,
}

/// A thread's working memory.
struct Room<F> {
    weights: Pairs,
    of_scores: Pairs,
    /// The derivatives of the formula, unless there is none or it only adds to the score.
    slopes: Option<Pairs>,
    kept: Kept,
    of_query: Vec<F>,
    /// The gradients of the keys and of the values that the sweep sees.
    of_keys: [Vec<F>; 2],
}

impl<F: Lane> Sweep<'_, F> {
    /// The keys whose gradients it writes.
    fn keys(&self) -> Range<usize> {
        let heads = self.job.heads;
        if self.rows.start == 0 { 0..matrix_size(&heads.inputs[1])[0] } else { heads.band.keys(&self.rows) }
    }

    fn run(&self) -> Result<()> {
        let (job, keys) = (self.job, self.keys());
        let ([heads, _, depth, width], [most, most_keys]) = (job.sizes(), job.largest_block());
        let has_slopes =
            job.heads.settings.formula.is_some_and(|formula| formula.of_products(true).map.results.len() > 1);
        threads::try_ranges(heads, GRAIN.div_ceil(2 * self.rows.len() * most_keys * (depth + width)), &|heads| {
            let pairs = || Pairs::new::<F>(most * most_keys);
            let mut room = Room {
                weights: pairs()?,
                of_scores: pairs()?,
                slopes: has_slopes.then(pairs).transpose()?,
                kept: Kept::default(),
                of_query: filled(F::ZERO, most * depth)?,
                of_keys: [filled(F::ZERO, keys.len() * depth)?, filled(F::ZERO, keys.len() * width)?],
            };
            for head in heads {
                if self.head(head, &mut room, false)? {
                    self.head(head, &mut room, true)?;
                }
                for (result, totals) in self.results[1..].iter().zip(&room.of_keys) {
                    // SAFETY: each head is in one range.
                    unsafe { result.write(head, keys.start, totals) };
                }
            }
            Ok(())
        })
    }

    /// Returns whether a hidden NaN may have reached the results.
    fn head(&self, head: usize, room: &mut Room<F>, careful: bool) -> Result<bool> {
        for (result, totals) in self.results[1..].iter().zip(&mut room.of_keys) {
            match self.rows.start {
                0 => totals.fill(F::ZERO),
                // SAFETY: the first sweep has written all keys, and this thread has the head.
                _ => unsafe { result.read(head, self.keys().start, totals) },
            }
        }
        let mut doubted = false;
        for rows in Attention::blocks(self.rows.clone()) {
            doubted |= self.block(&Block::new(self.job, head, rows), room, careful)?;
        }
        Ok(doubted || room.of_keys.iter().any(|totals| self.job.may_have_hidden_nan(totals)))
    }

    fn block(&self, block: &Block, room: &mut Room<F>, careful: bool) -> Result<bool> {
        let (job, head, [rows, keys]) = (self.job, block.head, block.shape());
        let (&Inputs { factors, wide: [query, key, grad] }, [.., depth, width]) = (self.inputs, job.sizes());
        let multiply =
            |[left, right]: [&Array; 2], to: &mut Pairs| block.products::<F>(left, (right, head, block.keys.start), to);
        multiply(factors[0], &mut room.weights)?;
        self.leave(self.products, block, room.weights.get());
        block.change::<F>(&mut room.weights, room.slopes.as_mut())?;
        let weights = room.weights.get::<F>();
        let seen = careful.then(|| block.visibility(weights)).transpose()?;
        let (seen, scale) = (seen.as_deref(), F::of(job.heads.settings.scale));
        let clear_hidden = |pairs: &mut [F]| {
            pairs.iter_mut().zip(seen.unwrap_or(&[])).filter(|(_, seen)| !**seen).for_each(|(pair, _)| *pair = F::ZERO)
        };
        softmax(weights, keys, block.masks());
        multiply(factors[1], &mut room.of_scores)?;
        let of_scores = room.of_scores.get::<F>();
        clear_hidden(weights);
        clear_hidden(of_scores);
        block.draw(&mut room.kept)?;
        block.drop_out(&room.kept, of_scores);
        let scales_at_once = room.slopes.is_none() && self.seeds.is_none();
        softmax_gradient(of_scores, weights, keys, if scales_at_once { scale } else { F::of(1.0) });
        block.drop_out(&room.kept, weights);
        clear_hidden(of_scores);
        self.leave(self.seeds, block, of_scores);
        if !scales_at_once {
            chain(of_scores, room.slopes.as_mut().map(|slopes| &*slopes.get()), scale);
        }

        let [query, grad] = [query, grad].map(|x| matrix(x, head, block.rows.start));
        let ([of_key, of_value], skipped) = (&mut room.of_keys, block.keys.start - self.keys().start);
        let of_query = &mut room.of_query[..rows * depth];
        block.weighted_sum(weights, grad, To::Keys, &mut of_value[skipped * width..][..keys * width], seen)?;
        block.weighted_sum(of_scores, query, To::Keys, &mut of_key[skipped * depth..][..keys * depth], seen)?;
        block.weighted_sum(of_scores, matrix(key, head, block.keys.start), To::Queries, of_query, seen)?;
        // SAFETY: this thread has the head.
        unsafe { self.results[0].write(head, block.rows.start, of_query) };
        Ok(job.may_have_hidden_nan(of_query))
    }

    /// Copies a block's pairs to its head's part of `all`, which has zeros for the keys that only other heads may see.
    fn leave(&self, all: Option<&UninitArray<F>>, block: &Block, pairs: &[F]) {
        let Some(all) = all else { return };
        let keys = self.job.heads.band.keys(&block.rows);
        let len = block.rows.len() * keys.len();
        // SAFETY: this thread has the head.
        let own = zeroed(unsafe { all.part(block.head * len, len) });
        for (to, from) in own.chunks_exact_mut(keys.len()).zip(pairs.chunks_exact(block.keys.len())) {
            to[block.keys.start - keys.start..][..from.len()].copy_from_slice(from);
        }
    }
}
