//! Runs a [`Routine`] on a GPU.
//!
//! One kernel writes the results that are not summed. A result that is summed over broadcast axes has a kernel of its
//! own, whose rows run along one of those axes, and which is given what the first has made of the real rows.

use super::{Feed, Gpu, Source};
use crate::backend::routine::formulas::new_map;
use crate::backend::routine::{Call, length};
use crate::backend::{Array, Fold, Routine, Site};
use crate::dtype::{DType, Kind};
use crate::error::Result;
use crate::formula::{Across, Action, Instruction, Recorded};
use crate::layout::{Dims, Layout, RowLayout, Space};
use smallvec::SmallVec;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// A sum is cut into parts of a multiple of this many terms, and at most this many parts.
const TERMS: usize = 128;
const MOST_PARTS: usize = 1024;

/// A routine's kernels, for one choice of the results that are summed. Each has a number that no other has.
pub struct Split {
    /// It gives the other results, and then the `shared` values that are reductions.
    first: (Routine, u64),
    /// The instructions of the routine that the sums take as inputs, after its own.
    shared: Vec<Instruction>,
    sums: Vec<(Routine, u64)>,
}

impl Split {
    fn new(routine: &Routine, summed: &[u8]) -> Split {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let (map, all) = (&routine.map, &routine.map.formula.instructions);
        let part = |inputs: &[(DType, bool)], results: &[(DType, bool)], formula: Recorded| {
            let map = new_map(&map.name, &[inputs, results].concat(), inputs.len(), formula.pruned());
            (Routine::new(map, routine.lookup), COUNT.fetch_add(1, Ordering::Relaxed))
        };
        let results = || map.formula.results.iter().flatten().copied().enumerate();
        let is_own = |at: usize| all[at].reduces() || matches!(all[at].action, Action::Len | Action::Positions);
        let sums = Vec::from_iter(results().filter(|&(j, _)| summed[j] == SUMMED).map(|(_, at)| at));
        let needed = map.formula.ancestors(&sums, &is_own);
        let shared = Vec::from_iter((0..all.len()).filter(|&at| needed[at] && is_own(at)));

        let port = |j: usize| {
            (
                if summed[j] == FOLDED { map.results[j].compute() } else { map.results[j] },
                map.rows[map.inputs.len() + j],
            )
        };
        let others = results().filter(|&(j, _)| summed[j] != SUMMED).map(|(j, at)| (port(j), Some(at)));
        let reductions = shared.iter().filter(|&&at| all[at].reduces()).map(|&at| ((all[at].dtype, false), Some(at)));
        let (ports, results): (Vec<_>, _) = others.chain(reductions).unzip();
        let first = part(&map.ports(), &ports, Recorded { instructions: all.clone(), results });

        let (mut terms, mut inputs) = (all.clone(), Vec::from_iter(map.inputs.iter().map(|&dtype| (dtype, true))));
        for &at in &shared {
            terms[at] =
                Instruction { action: Action::Input(inputs.len()), args: SmallVec::new(), dtype: all[at].dtype };
            inputs.push((all[at].dtype, true));
        }
        let sum = |&at: &usize| {
            let sum = Instruction { action: Action::Reduce(Across::Sum), args: [at][..].into(), dtype: all[at].dtype };
            let formula = Recorded { instructions: [&terms[..], &[sum]].concat(), results: vec![Some(terms.len())] };
            part(&inputs, &[(all[at].dtype, false)], formula)
        };
        Split {
            first,
            sums: sums.iter().map(sum).collect(),
            shared: shared.iter().map(|&at| all[at].clone()).collect(),
        }
    }
}

/// What becomes of a result. One value for each row is few enough to be written whole, and folded afterwards.
const WRITTEN: u8 = 0;
const FOLDED: u8 = 1;
const SUMMED: u8 = 2;

impl Gpu {
    /// There is a row at least.
    pub(in crate::backend) fn routine(&'static self, call: &mut Call, site: Option<Site>) -> Result<()> {
        needs_driver!();
        let (routine, map, shape) = (call.routine, &call.routine.map, call.shape);
        let per_row = |j: usize| map.is_per_row(map.inputs.len() + j);
        let fate = |(j, (array, _)): (usize, &(Option<Array>, _))| {
            if array.is_some() {
                WRITTEN
            } else if per_row(j) {
                FOLDED
            } else {
                SUMMED
            }
        };
        let fates: SmallVec<[u8; 8]> = call.results.iter().enumerate().map(fate).collect();
        let split = routine.splits.get(&fates, &|| Arc::new(Split::new(routine, &fates)));
        let (first, id) = &split.first;

        let mut written = SmallVec::<[Array; 4]>::new();
        let mut given =
            call.results.iter().zip(&fates).filter(|(_, fate)| **fate != SUMMED).map(|(result, _)| result.0.clone());
        for (j, &dtype) in first.map.results.iter().enumerate() {
            let fresh = || Array::on_gpu(self, Kind::of(dtype), first.port_shape(map.inputs.len() + j, shape));
            written.push(given.next().flatten().map_or_else(fresh, Ok)?);
        }
        let len = shape.last().copied().unwrap_or(1);
        let has_positions = split.shared.iter().any(|shared| matches!(shared.action, Action::Positions));
        let positions = has_positions.then(|| self.iota(len, 0, 1)).transpose()?;
        let mut feeds = SmallVec::<[(Feed, bool); 8]>::new();
        for (i, (input, &dtype)) in call.inputs.iter().zip(&map.inputs).enumerate() {
            feeds.push((input.feed(dtype)?, map.is_per_row(i)));
        }
        let (read, results): (SmallVec<[Feed; 8]>, SmallVec<[&Array; 4]>) =
            (first.used.iter().map(|&i| feeds[i].0).collect(), written.iter().collect());
        if map.has_rows() && !results.is_empty() {
            let results_laid = results
                .iter()
                .enumerate()
                .map(|(j, result)| Some((result.layout(), first.map.is_per_row(map.inputs.len() + j))));
            let layouts: SmallVec<[RowLayout; 8]> =
                first.used.iter().map(|&i| laid(feeds[i])).chain(results_laid).collect();
            self.rows((first, *id), (&Space::of_rows(shape, &layouts, true), len), &read, &results, site)?;
        } else if !results.is_empty() {
            self.map(Source::Formula(&map.name, &first.formula), &read, &results, site)?;
        }

        let mut reductions = written[fates.iter().filter(|&&fate| fate != SUMMED).count()..].iter();
        feeds.extend(split.shared.iter().map(|shared| match shared.action {
            Action::Len => (Feed::Number(shared.dtype, length(len, shared.dtype)), false),
            Action::Positions => (Feed::Array(positions.as_ref().expect("they were just made")), false),
            _ => (Feed::Array(reductions.next().expect("the first kernel wrote it")), true),
        }));
        let (mut sums, mut whole) = (split.sums.iter(), written.iter());
        for ((array, own), fate) in call.results.iter_mut().zip(fates) {
            if fate == SUMMED {
                let sum = sums.next().expect("each has its kernel");
                *array = (len > 0).then(|| self.summed(sum, shape, &feeds, own)).transpose()?;
            } else if let Some(all) = whole.next().filter(|_| fate == FOLDED) {
                let total = Layout::contiguous(own)?.broadcast_to(all.shape())?;
                let axes: Dims = (0..all.shape().len()).filter(|&axis| total.strides()[axis] == 0).collect();
                *array = Some(self.fold(Fold::Sum, all, &axes, own)?);
            }
        }
        Ok(())
    }

    /// Sums the terms at each element of `shape` to the shape `own`.
    fn summed(
        &'static self,
        (sum, id): &(Routine, u64),
        shape: &[usize],
        feeds: &[(Feed, bool)],
        own: &[usize],
    ) -> Result<Array> {
        let (total, k) = (Layout::contiguous(own)?, sum.used.len());
        let layouts: SmallVec<[RowLayout; 8]> =
            sum.used.iter().map(|&i| laid(feeds[i])).chain([Some((&total, false))]).collect();
        let all = Space::of_rows(shape, &layouts, false);
        let longest = (0..all.sizes.len()).filter(|&axis| all.repeats(axis, k)).max_by_key(|&axis| all.sizes[axis]);
        let longest = longest.expect("some axis is summed");
        let terms = all.sizes[longest];
        let len = terms.div_ceil(MOST_PARTS).next_multiple_of(TERMS).min(terms);
        let parts = terms.div_ceil(len);

        // The kernel's result is contiguous, with the parts outermost.
        let (mut space, mut count, mut is_summed) = (Space::empty(k + 1), 1, SmallVec::<[bool; 8]>::new());
        let strides = |axis: usize, times: usize, own: usize| {
            (0..k).map(|k| all.stride(axis, k) * times).chain([own]).collect::<Dims>().into_iter()
        };
        space.push(len, strides(longest, 1, 0));
        for axis in (0..all.sizes.len()).filter(|&axis| axis != longest).chain([longest]) {
            let (size, times) = if axis == longest { (parts, len) } else { (all.sizes[axis], 1) };
            if size > 1 || axis == longest {
                space.push(size, strides(axis, times, count));
                is_summed.push(size > 1 && all.stride(axis, k) == 0);
                count *= size;
            }
        }
        let partial = Array::on_gpu(
            self,
            Kind::of(sum.map.results[0]),
            &space.sizes[1..].iter().rev().copied().collect::<Dims>(),
        )?;
        self.rows(
            (sum, *id),
            (&space, terms - (parts - 1) * len),
            &sum.used.iter().map(|&i| feeds[i].0).collect::<SmallVec<[Feed; 8]>>(),
            &[&partial],
            None,
        )?;
        let axes: Dims =
            is_summed.iter().rev().enumerate().filter(|(_, summed)| **summed).map(|(axis, _)| axis).collect();
        self.fold(Fold::Sum, &partial, &axes, own)
    }
}

fn laid<'a>((feed, per_row): (Feed<'a>, bool)) -> RowLayout<'a> {
    Some((feed.array()?.layout(), per_row))
}
