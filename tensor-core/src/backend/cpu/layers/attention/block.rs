//! A block of queries of one head: the keys that it sees, its weights, and their products.

use super::Attention;
use super::matrices::{Pairs, matrix, matrix_size, part, row};
use super::softmax::{Masks, drop_out};
use crate::backend::cpu::layers::{Lane, rows};
use crate::backend::cpu::matmul::{Matrix, Product, Scalar};
use crate::backend::cpu::random::AtLeast;
use crate::backend::{Array, Draw, Input, Options, Philox, filled, with_room};
use crate::dtype::{DType, Element};
use crate::error::Result;
use half::bf16;
use smallvec::SmallVec;
use std::ops::Range;

pub struct Block<'a> {
    job: &'a Attention<'a>,
    pub head: usize,
    pub rows: Range<usize>,
    /// Its queries see no others. There is one at least.
    pub keys: Range<usize>,
    /// Whether those queries and keys are of several documents.
    is_mixed: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum To {
    Queries,
    Keys,
}

/// The weights that dropout keeps in a block. Its first row starts at flag 3.
#[derive(Default)]
pub struct Kept {
    flags: Vec<bool>,
    row_stride: usize,
}

impl<'a> Block<'a> {
    pub fn new(job: &'a Attention<'a>, head: usize, rows: Range<usize>) -> Block<'a> {
        let mut block = Block { job, head, keys: job.heads.band.keys(&rows), rows, is_mixed: false };
        if let Some([of_queries, of_keys]) = block.documents() {
            let mut own = SmallVec::<[i64; 8]>::new();
            for id in (0..block.rows.len()).map(|i| row(&of_queries, i, 1)[0]) {
                own.extend((!own.contains(&id)).then_some(id));
            }
            let ids = row(&of_keys, 0, block.keys.len());
            let first = ids.iter().position(|id| own.contains(id)).unwrap_or(0);
            let last = ids.iter().rposition(|id| own.contains(id)).unwrap_or(0);
            block.is_mixed = own.len() > 1 || ids[first..=last].iter().any(|&id| id != own[0]);
            block.keys = block.keys.start + first..block.keys.start + last + 1;
        }
        block
    }

    pub fn shape(&self) -> [usize; 2] {
        [self.rows.len(), self.keys.len()]
    }

    /// A term, from the block's first pair on.
    fn term<T: Element>(&self, term: &'a Array) -> Matrix<'a, T> {
        let whole = matrix(term, self.head, self.rows.start);
        Matrix { offset: whole.offset + self.keys.start * whole.col_stride as usize, ..whole }
    }

    fn documents(&self) -> Option<[Matrix<'a, i64>; 2]> {
        self.job.documents.as_ref().map(|ids| ids.each_ref().map(|ids| self.term(ids)))
    }

    /// The masks for what [`change`](Self::change) has left.
    pub fn masks<F: Lane>(&self) -> Masks<'a, F> {
        let heads = self.job.heads;
        Masks {
            scale: F::of(if heads.settings.formula.is_some() { 1.0 } else { heads.settings.scale }),
            band: heads.band,
            corner: [self.rows.start, self.keys.start],
            documents: self.documents().filter(|_| self.is_mixed),
            bias: self.job.bias.as_ref().map(|bias| self.term(bias)),
        }
    }

    /// The product of each of the block's rows of `left` with a row of `right` for each of its keys, from this head and
    /// row on. Both are `F`, or both bf16.
    pub fn products<F: Lane>(
        &self,
        left: &Array,
        (right, head, first): (&Array, usize, usize),
        pairs: &mut Pairs,
    ) -> Result<()> {
        fn product<'a, T: Element + Scalar>(sizes: [usize; 3], both: [(&'a Array, usize, usize); 2]) -> Product<'a, T> {
            let [left, right] = both.map(|(x, head, first)| matrix(x, head, first));
            Product::new(sizes, left, right.transposed())
        }
        let sizes = [self.rows.len(), matrix_size(left)[1], self.keys.len()];
        let both = [(left, self.head, self.rows.start), (right, head, first)];
        match left.dtype() {
            DType::BFloat16 => product::<bf16>(sizes, both).write_sums(pairs.shaped(self.shape())?),
            _ => product::<F>(sizes, both).write(pairs.shaped(self.shape())?),
        }
    }

    /// Runs the formula on the products, if there is one. `slopes` gets its derivatives by them.
    pub fn change<F: Lane>(&self, products: &mut Pairs, mut slopes: Option<&mut Pairs>) -> Result<()> {
        let Some(formula) = self.job.heads.settings.formula else { return Ok(()) };
        let own = |operand| part(operand, self.head, &self.rows, &self.keys);
        let operands = self.job.operands.iter().map(own).collect::<Result<SmallVec<[Array; 4]>>>()?;
        // The routine reads no gradient, so that input is free to offer the slopes their memory.
        let (routine, places) = (formula.of_products(slopes.is_some()), [operands.len() + 2, 0]);
        let spare = match &mut slopes {
            Some(slopes) => slopes.shaped::<F>(self.shape()).map(drop).map(|()| Input::Owned(&mut slopes.0))?,
            None => Input::Absent,
        };
        let mut inputs = self.job.heads.formula_inputs(Input::Owned(&mut products.0), &operands, spare);
        let in_place = &places[2 - routine.map.results.len()..];
        let options = Options { in_place, reports: Some("attention"), ..Options::default() };
        let results = routine.run(&self.shape(), &mut inputs, options)?;
        drop(inputs);
        slopes.into_iter().chain([products]).zip(results).for_each(|(pairs, result)| pairs.take::<F>(result));
        Ok(())
    }

    /// Whether each pair is seen, given what [`change`](Self::change) has left.
    pub fn visibility<F: Lane>(&self, scores: &[F]) -> Result<Vec<bool>> {
        let (masks, has_formula) =
            (Masks { scale: F::of(1.0), ..self.masks() }, self.job.heads.settings.formula.is_some());
        let (mut seen, mut probe) = (with_room(scores.len())?, filled(F::ZERO, self.keys.len())?);
        for (i, scores) in scores.chunks_exact(self.keys.len()).enumerate() {
            for (probe, &score) in probe.iter_mut().zip(scores) {
                *probe = if has_formula && score == F::LOWEST { score } else { F::ZERO };
            }
            masks.apply(i, &mut probe);
            seen.extend(probe.iter().map(|&probe| probe != F::LOWEST));
        }
        Ok(seen)
    }

    /// Draws the block's part of the one draw that dropout makes for all scores.
    pub fn draw(&self, kept: &mut Kept) -> Result<()> {
        let Some(from) = self.job.random else { return Ok(()) };
        let Draw::AtLeast { threshold } = Draw::dropout(self.job.heads.settings.dropout).0 else {
            unreachable!("it is a mask")
        };
        let (&[queries, all], [rows, keys]) = (self.job.heads.scores.last_chunk().expect("matrices"), self.shape());
        let first = (self.head * queries + self.rows.start) * all + self.keys.start;
        // Rows that are mostly seen are drawn as one run. A run starts at a block of four, before its first flag.
        let (runs, len) = if 2 * keys >= all { (1, (rows - 1) * all + keys) } else { (rows, keys) };
        kept.row_stride = if runs == 1 { all } else { keys + 3 };
        if kept.flags.len() < runs * (len + 3) {
            kept.flags = filled(false, runs * (len + 3))?;
        }
        for (run, flags) in kept.flags.chunks_exact_mut(len + 3).take(runs).enumerate() {
            let at = first + run * all;
            let from = Philox { position: from.position.wrapping_add(at as u64 / 4), ..from };
            from.fill(AtLeast { threshold }, &mut flags[3 - at % 4..]);
        }
        Ok(())
    }

    pub fn drop_out<F: Lane>(&self, kept: &Kept, pairs: &mut [F]) {
        if self.job.random.is_some() {
            let boost = Draw::dropout(self.job.heads.settings.dropout).1;
            drop_out(pairs, self.keys.len(), Matrix::rows(&kept.flags[3..], kept.row_stride), F::of(boost));
        }
    }

    /// Multiplies the pairs by a row for each key, into a row of `out` for each query. `To::Keys` goes the other way, and
    /// adds. Given which pairs are `seen`, the rows that are not finite go only there.
    pub fn weighted_sum<F: Lane>(
        &self,
        pairs: &[F],
        by: Matrix<F>,
        to: To,
        out: &mut [F],
        seen: Option<&[bool]>,
    ) -> Result<()> {
        let keys = self.keys.len();
        let (left, mut sizes) = (Matrix::rows(pairs, keys), [self.rows.len(), keys]);
        let left = if to == To::Keys { left.transposed() } else { left };
        sizes.rotate_left(usize::from(to == To::Keys));
        let ([results, terms], width) = (sizes, out.len() / sizes[0]);
        let multiply = |by: Matrix<F>, out: &mut [F]| {
            let product = Product::new([results, terms, width], left, by);
            if to == To::Keys { product.add_to(out) } else { product.write(out) }
        };
        let Some(seen) = seen else { return multiply(by, out) };
        let at =
            |term: usize, c: usize| by.data[by.offset + term * by.row_stride as usize + c * by.col_stride as usize];
        let (mut clean, mut spoilt) = (filled(F::ZERO, terms * width)?, with_room(terms)?);
        for (term, row) in clean.chunks_exact_mut(width).enumerate() {
            row.iter_mut().enumerate().for_each(|(c, to)| *to = at(term, c));
            if !rows::is_finite(row) {
                row.fill(F::ZERO);
                spoilt.push(term);
            }
        }
        multiply(Matrix::rows(&clean, width), out)?;
        for (result, out) in out.chunks_exact_mut(width).enumerate() {
            for &term in &spoilt {
                let (i, j) = if to == To::Keys { (term, result) } else { (result, term) };
                if seen[i * keys + j] {
                    out.iter_mut().enumerate().for_each(|(c, out)| *out = *out + pairs[i * keys + j] * at(term, c));
                }
            }
        }
        Ok(())
    }
}
