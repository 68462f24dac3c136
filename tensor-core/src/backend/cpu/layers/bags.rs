//! Bags of embeddings. The table is read in its own dtype, since most of it is not read at all.

use super::{GRAIN, Lane, UninitArray, zeroed};
use crate::backend::Array;
use crate::backend::cpu::memory::{LINE, prefetch};
use crate::backend::cpu::threads;
use crate::backend::cpu::vectorize::{Vectorized, vectorize};
use crate::backend::layers::{Gradients, Implementation, Job, Outputs, only};
use crate::dtype::convert::convert;
use crate::dtype::level::Isa;
use crate::dtype::{Element, Table, kind, table};
use crate::error::Result;
use crate::ir::{BagMode, Layer};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// It passes on a job with a bad id or offset, so that the composed form names the fault.
pub const FUSED: Implementation = Implementation {
    name: "fused",
    widens: false,
    supports: |job| {
        !job.has_empty_input() && job.inputs[0].layout().is_contiguous() && !job.wanted[1..].contains(&true)
    },
    forward: |job| KERNELS.at(job.dtype).0(job),
    backward: Some(|job, saved, gradients| KERNELS.at(job.dtype).1(job, saved, only(gradients))),
};

type Kernels = (fn(&Job) -> Result<Option<Outputs>>, fn(&Job, &[Array], &Array) -> Result<Gradients>);

static KERNELS: Table<Kernels> =
    table!(Float, |T| (forward::<T, <T as Element>::Compute>, backward::<T, <T as Element>::Compute>));

/// The rows that are added up before their sum joins the total, which keeps a long sum accurate.
const BLOCK: usize = 256;
/// How many ids before its turn a row is asked for.
const AHEAD: usize = 16;

/// A job's inputs after the table, contiguous.
struct Bags {
    mode: BagMode,
    count: usize,
    width: usize,
    ids: Array,
    offsets: Option<Array>,
    /// In the compute dtype.
    weights: Option<Array>,
    padding: Option<i64>,
}

impl Bags {
    fn new(job: &Job) -> Result<Bags> {
        let Layer::EmbeddingBag(layer) = job.layer else { unreachable!("it has bags") };
        let ([offsets, weights], table, ids) = (layer.optional(&job.inputs), job.inputs[0].shape(), &job.inputs[1]);
        Ok(Bags {
            mode: layer.mode,
            count: offsets.map_or(ids.shape()[0], |offsets| offsets.numel() - usize::from(layer.include_last_offset)),
            width: table[1],
            ids: ids.contiguous()?,
            offsets: offsets.map(Array::contiguous).transpose()?,
            weights: weights.map(|weights| weights.cast(job.dtype.compute())?.contiguous()).transpose()?,
            padding: layer.padding.map(|id| id.rem_euclid(table[0] as i64)),
        })
    }

    fn are_ordered(&self) -> bool {
        self.offsets.as_ref().map(Array::data::<i64>).is_none_or(|offsets| {
            offsets[0] == 0 && offsets.is_sorted() && offsets[offsets.len() - 1] <= self.ids.numel() as i64
        })
    }

    fn view<F: Lane>(&self) -> View<'_, F> {
        let (offsets, weights) = (self.offsets.as_ref().map(Array::data), self.weights.as_ref().map(Array::data));
        View { bags: self, ids: self.ids.data(), offsets, weights }
    }
}

#[derive(Clone, Copy)]
struct View<'a, F> {
    bags: &'a Bags,
    ids: &'a [i64],
    offsets: Option<&'a [i64]>,
    weights: Option<&'a [F]>,
}

impl<F: Lane> View<'_, F> {
    /// Where a bag's ids are among all.
    #[inline(always)]
    fn span(&self, bag: usize) -> Range<usize> {
        let start = |bag: usize| match self.offsets {
            Some(offsets) => offsets.get(bag).map_or(self.ids.len(), |&offset| offset as usize),
            None => bag * (self.ids.len() / self.bags.count),
        };
        start(bag)..start(bag + 1)
    }

    /// The ids in a span that are no padding, each after its place and before its weight.
    #[inline(always)]
    fn terms(&self, span: Range<usize>) -> impl Iterator<Item = (usize, usize, F)> {
        let (padding, weights) = (self.bags.padding, self.weights);
        let all = self.ids[span.clone()].iter().zip(span).filter(move |(id, _)| Some(**id) != padding);
        all.map(move |(&id, at)| (at, id as usize, weights.map_or(F::of(1.0), |weights| weights[at])))
    }

    #[inline(always)]
    fn size(&self, span: Range<usize>) -> usize {
        if self.bags.padding.is_some() { self.terms(span).count() } else { span.len() }
    }
}

fn forward<T: Element, F: Lane>(job: &Job) -> Result<Option<Outputs>> {
    let bags = Bags::new(job)?;
    if !bags.are_ordered() || bags.count == 0 {
        return Ok(None);
    }
    let (result, is_bad) = (UninitArray::<F>::new(&[bags.count, bags.width])?, AtomicBool::new(false));
    let (view, words) = (bags.view(), job.inputs[0].shape()[0] as u64);
    let work = bags.width * bags.ids.numel().div_ceil(bags.count);
    threads::for_ranges(bags.count, (8 * GRAIN).div_ceil(work), &|range| {
        vectorize(Combine::<T, F> {
            view,
            table: job.inputs[0].data(),
            words,
            range,
            result: &result,
            is_bad: &is_bad,
        });
    });
    if is_bad.into_inner() {
        return Ok(None);
    }
    // SAFETY: the ranges cover the result, and each is written whole unless an id is bad.
    let result = unsafe { result.finish() };
    let saved = Vec::from_iter((bags.mode == BagMode::Max).then(|| result.clone()));
    Ok(Some(Outputs { saved, ..result.into() }))
}

struct Combine<'a, T, F> {
    view: View<'a, F>,
    table: &'a [T],
    words: u64,
    range: Range<usize>,
    result: &'a UninitArray<F>,
    is_bad: &'a AtomicBool,
}

impl<T: Element, F: Lane> Combine<'_, T, F> {
    /// Combines the columns from `first` on, `N` at a time in registers, and tells where that leaves off.
    #[inline(always)]
    fn columns<const N: usize>(&self, span: &Range<usize>, mut first: usize, to: &mut [F]) -> usize {
        let width = to.len();
        while let Some(to) = to[first..].first_chunk_mut::<N>() {
            let (table, ids) = (&self.table[first..], self.view.ids);
            let row = |at: usize, id: usize| {
                if let Some(&later) = ids.get(at + AHEAD) {
                    let later = table.as_ptr().wrapping_add((later as usize).wrapping_mul(width)).cast::<u8>();
                    (0..size_of::<[T; N]>()).step_by(LINE).for_each(|offset| prefetch(later.wrapping_add(offset)));
                    // A row need not start on a cache line.
                    prefetch(later.wrapping_add(size_of::<[T; N]>() - 1));
                }
                // SAFETY: `run` has checked the id, and the row has these columns.
                unsafe { &*table.as_ptr().add(id * width).cast::<[T; N]>() }
            };
            if self.view.bags.mode == BagMode::Max {
                let mut greatest = [F::LOWEST; N];
                for (at, id, _) in self.view.terms(span.clone()) {
                    let row = row(at, id);
                    for i in 0..N {
                        greatest[i] = greatest[i].larger(convert(row[i]));
                    }
                }
                *to = greatest;
            } else {
                for start in span.clone().step_by(BLOCK) {
                    let mut sums = [F::ZERO; N];
                    for (at, id, weight) in self.view.terms(start..span.end.min(start + BLOCK)) {
                        let row = row(at, id);
                        for i in 0..N {
                            sums[i] = sums[i] + convert::<T, F>(row[i]) * weight;
                        }
                    }
                    for i in 0..N {
                        to[i] = to[i] + sums[i];
                    }
                }
            }
            first += N;
        }
        first
    }
}

impl<T: Element, F: Lane> Vectorized for Combine<'_, T, F> {
    type Output = ();

    #[inline(always)]
    fn run<I: Isa>(self) {
        let (view, width) = (self.view, self.view.bags.width);
        let ids = &view.ids[view.span(self.range.start).start..view.span(self.range.end - 1).end];
        if ids.iter().fold(false, |is_bad, &id| is_bad | (id as u64 >= self.words)) {
            return self.is_bad.store(true, Relaxed);
        }
        for bag in self.range.clone() {
            // SAFETY: one thread has this bag.
            let (to, span) = (zeroed(unsafe { self.result.part(bag * width, width) }), view.span(bag));
            let size = view.size(span.clone());
            if size == 0 {
                continue;
            }
            let first = self.columns::<64>(&span, 0, to);
            let first = self.columns::<16>(&span, first, to);
            let first = self.columns::<4>(&span, first, to);
            self.columns::<1>(&span, first, to);
            if view.bags.mode == BagMode::Mean {
                let size = F::of(size as f64);
                to.iter_mut().for_each(|sum| *sum = *sum / size);
            }
        }
    }
}

/// Each thread has a part of the table, and looks for its ids in all bags. So a row's terms are always added in order.
fn backward<T: Element, F: Lane>(job: &Job, saved: &[Array], gradient: &Array) -> Result<Gradients> {
    let (bags, table) = (Bags::new(job)?, &job.inputs[0]);
    let (view, width) = (bags.view::<F>(), bags.width);
    let row = |id: usize| table.data::<T>()[id * width..][..width].iter().map(|&value| convert::<T, F>(value));
    let greatest = |bag: usize| &saved[0].data::<F>()[bag * width..][..width];

    // What each term of a bag gets of that bag's gradient.
    let mut shares = Array::zeros(kind::<F>(), gradient.shape())?;
    let gradient = gradient.cast(F::DTYPE)?.contiguous()?;
    threads::for_parts(shares.data_mut::<F>().expect("the array is new"), width, GRAIN, &|first, part| {
        for (bag, counts) in (first..).zip(part.chunks_mut(width)) {
            match bags.mode {
                BagMode::Sum => counts.fill(F::of(1.0)),
                BagMode::Mean => counts.fill(F::of(view.size(view.span(bag)) as f64)),
                BagMode::Max => view.terms(view.span(bag)).for_each(|(_, id, _)| {
                    for ((count, value), &greatest) in counts.iter_mut().zip(row(id)).zip(greatest(bag)) {
                        *count = *count + if value == greatest { F::of(1.0) } else { F::ZERO };
                    }
                }),
            }
            counts.iter_mut().zip(&gradient.data::<F>()[bag * width..]).for_each(|(count, &all)| *count = all / *count);
        }
    });

    let mut sums = Array::zeros(kind::<F>(), table.shape())?;
    let least = (table.numel() / threads::num_threads()).max(GRAIN);
    threads::for_parts(sums.data_mut::<F>().expect("the array is new"), width, least, &|first, part| {
        let own = first..first + part.len() / width;
        for (bag, shares) in shares.data::<F>().chunks(width).enumerate() {
            for (_, id, weight) in view.terms(view.span(bag)).filter(|(_, id, _)| own.contains(id)) {
                let sums = part[(id - first) * width..][..width].iter_mut().zip(shares);
                if bags.mode == BagMode::Max {
                    for (((sum, &share), value), &greatest) in sums.zip(row(id)).zip(greatest(bag)) {
                        *sum = *sum + if value == greatest { share } else { F::ZERO };
                    }
                } else {
                    sums.for_each(|(sum, &share)| *sum = *sum + share * weight);
                }
            }
        }
    });
    Ok([Some(sums)].into_iter().collect())
}
