//! Folds, scans and sorting, along the middle of three axes. The order of a sum depends on the shape, and on the order of
//! the axes in memory.

use super::Gpu;
use super::call::Written;
use super::driver::{GROUP, LARGE};
use crate::backend::{Array, Fold, Scan};
use crate::dtype::{DType, Kind, kind};
use crate::error::Result;
use crate::formula::ScalarOp;
use crate::layout::Dims;
use crate::sort::sort_few;

/// The most elements that one thread of a fold takes, and that one of a scan runs along.
const FOLDED: usize = 32;
const SCANNED: usize = 256;
/// The lists that `sum_parts` takes, and the most terms that one of its threads adds.
const LISTS: usize = 4;
const MOST_SUMMED: usize = 128;
/// With this many lines, a scan has threads enough without cutting them.
const MANY_LINES: usize = 1 << 14;
/// The elements that a group of `sort_runs` holds.
const SORTED: usize = 2048;

pub(super) fn three(array: &Array) -> [usize; 3] {
    array.shape().try_into().expect("the array has three axes")
}

impl Gpu {
    /// Folds the sorted `axes` of an array that is not empty, into a result of `shape`.
    pub fn fold(&'static self, fold: Fold, array: &Array, axes: &[usize], shape: &[usize]) -> Result<Array> {
        self.fold_into((fold.primitive().name(), fold.primitive()), fold.result(array.dtype()), array, axes, shape)
    }

    /// `how` is the kernel's variant for the first pass, and the primitive that joins two results of dtype `to`.
    pub fn fold_into(
        &'static self,
        mut how: (&'static str, ScalarOp),
        to: DType,
        array: &Array,
        mut axes: &[usize],
        shape: &[usize],
    ) -> Result<Array> {
        needs_driver!();
        if let Some(order) = array.layout().memory_order() {
            // The axes are folded where they lie, so that nothing is copied.
            let (folded, kept): (Dims, Dims) = (0..order.len()).partition(|&place| axes.contains(&order[place]));
            let sizes: Dims = kept.iter().map(|&place| array.shape()[order[place]]).collect();
            let result = self.fold_into(how, to, &array.view(array.layout().permute(&order)), &folded, &sizes)?;
            let mut back: Dims = (0..kept.len()).collect();
            sort_few(&mut back, |&axis| order[kept[axis]]);
            return result.view(result.layout().permute(&back)).contiguous()?.reshape(shape);
        }
        let (mut array, mut sizes) = (array.clone(), array.shape().to_vec());
        while let Some(&last) = axes.last() {
            let run = axes.iter().rev().zip((0..=last).rev()).take_while(|(a, b)| **a == *b).count();
            array = self.folded(&array.reshape(&sizes)?.around(last + 1 - run..last + 1)?, how, to, None)?;
            how = (how.1.name(), how.1);
            sizes.drain(last + 1 - run..=last);
            axes = &axes[..axes.len() - run];
        }
        array.cast(to)?.contiguous()?.reshape(shape)
    }

    /// Adds up lists of partial sums, each `[parts, sums]`, to arrays of these dtypes and shapes. Several lists share a
    /// launch. One with too many parts for that is folded, and stays in its own dtype.
    pub(super) fn sum_parts(&'static self, lists: &[(&Array, DType, &[usize])]) -> Result<Vec<Array>> {
        let lanes = |partial: &Array| {
            partial.shape()[0]
                .div_ceil(4)
                .next_power_of_two()
                .min(GROUP / partial.shape()[1].next_power_of_two().min(8))
        };
        let (mut sums, mut pending) = (Vec::new(), Vec::new());
        for &(partial, dtype, shape) in lists {
            if partial.shape()[0] > lanes(partial) * MOST_SUMMED {
                sums.push(self.fold(Fold::Sum, partial, &[0], shape)?);
            } else {
                sums.push(Array::on_gpu(self, Kind::of(dtype), shape)?);
                pending.push((partial, sums.len() - 1, [partial.dtype(), dtype]));
            }
        }
        while let Some(&(_, _, dtypes)) = pending.first() {
            let (mut call, mut end) = (self.call(), 0);
            for _ in 0..LISTS {
                let list = pending.iter().position(|list| list.2 == dtypes).map(|at| pending.remove(at));
                let sizes @ [_, count, lanes] =
                    list.map_or([0, 0, 1], |(partial, ..)| [partial.shape()[0], partial.shape()[1], lanes(partial)]);
                end += count.div_ceil(GROUP / lanes);
                call.out(list.map(|list| &sums[list.1])).pointer(list.map(|list| list.0)).sizes(sizes).sizes([end]);
            }
            call.run(Written { dtypes, ..Written::new("sum_parts", dtypes[0]) }, end * GROUP)?;
        }
        Ok(sums)
    }

    /// The first position of the extreme along the middle axis, as `[outer, 1, inner]`.
    pub fn positions(&'static self, extreme: Fold, x: &Array) -> Result<Array> {
        let ([outer, len, inner], join) = (three(x), extreme.primitive());
        // An f32 and its position fit one key, so one pass finds both.
        if x.dtype().compute() == DType::Float32 && u32::try_from(len).is_ok() {
            let variant = if join == ScalarOp::Maximum { "argmax" } else { "argmin" };
            return self.folded(x, (variant, ScalarOp::Maximum), DType::Int64, None);
        }
        let extremes = self.fold(extreme, x, &[1], &[outer, inner])?;
        self.folded(x, ("first", ScalarOp::Minimum), DType::Int64, Some(&extremes))
    }

    /// To `[outer, 1, inner]`. A pass folds parts of the axis, and the next pass folds their results.
    fn folded(
        &'static self,
        x: &Array,
        how: (&'static str, ScalarOp),
        to: DType,
        extremes: Option<&Array>,
    ) -> Result<Array> {
        needs_driver!();
        let ([outer, len, inner], (variant, join)) = (three(x), how);
        let most = if inner == 1 { GROUP } else { GROUP / inner.next_power_of_two().min(32) };
        let lanes = len.div_ceil(if x.numel() < LARGE { 4 } else { 16 }).next_power_of_two().min(most);
        let (span, parts) = (lanes * FOLDED, len.div_ceil(lanes * FOLDED));
        let out = Array::on_gpu(self, Kind::of(to), &[outer, parts, inner])?;
        (self.call().out(&out).input3(x).input(extremes).sizes([outer * inner, len, inner, parts, span, lanes]))
            .run(Written { name: "fold", dtypes: [x.dtype(), to], variant, join: join.name() }, out.numel() * lanes)?;
        let next = if matches!(variant, "argmax" | "argmin" | "keys") { "keys" } else { join.name() };
        if parts == 1 { Ok(out) } else { self.folded(&out, (next, join), to, None) }
    }

    /// Takes a compute dtype, and keeps the running totals with as many digits as the device has.
    pub fn scan(&'static self, scan: Scan, x: &Array, links: Option<&Array>, reverse: bool) -> Result<Array> {
        needs_driver!();
        let ([outer, len, inner], wide) = (three(x), self.widest(x.dtype()));
        let out = Array::on_gpu(self, x.kind(), x.shape())?;
        let whole = scan == Scan::Recurrence || outer * inner >= MANY_LINES || out.numel() == 0;
        let span = if whole { len.max(1) } else { SCANNED };
        let (lines, parts) = (outer * inner, len.div_ceil(span));
        let variant = match scan {
            Scan::Sum => "add",
            Scan::Product => "mul",
            Scan::Recurrence => "recurrence",
        };
        let pass = |totals: Option<&Array>, before: Option<&Array>| {
            let mut call = self.call();
            call.out(&out).out(totals).input3(x).input3(links).input(before);
            call.sizes([lines, len, inner, parts, span, reverse.into(), totals.is_some().into()]);
            call.run(Written { name: "scan", dtypes: [x.dtype(), wide], variant, join: "" }, lines * parts)
        };
        let mut before = None;
        if parts > 1 {
            let totals = Array::on_gpu(self, Kind::of(wide), &[outer, parts, inner])?;
            pass(Some(&totals), None)?;
            before = Some(self.scan(scan, &totals, None, false)?);
        }
        pass(None, before.as_ref())?;
        Ok(out)
    }

    /// The positions along the middle axis in sorted order, as `[outer, inner, len]`. It is a stable merge sort.
    pub fn argsort(&'static self, x: &Array, descending: bool) -> Result<Array> {
        needs_driver!();
        let ([outer, len, inner], count) = (three(x), x.numel());
        let new = |kind| Array::on_gpu(self, kind, &[outer, inner, len]);
        let mut run = len.next_power_of_two().min(SORTED);
        let (mut keys, mut order) = ((run < len).then(|| new(kind::<u64>())).transpose()?, new(kind::<i64>())?);
        let (runs, variant) = (outer * inner * len.div_ceil(run), if x.kind().size <= 4 { "packed" } else { "" });
        (self.call().out(keys.as_ref()).out(&order).input3(x).sizes([runs, len, inner, run, keys.is_some().into()]))
            .words([if descending { u64::MAX } else { 0 }])
            .run(Written { variant, ..Written::new("sort_runs", x.dtype()) }, runs.div_ceil(SORTED / run) * GROUP)?;
        while run < len {
            let next = (new(kind::<u64>())?, new(kind::<i64>())?);
            (self.call().out(&next.0).out(&next.1).input(keys.as_ref()).input(&order).sizes([count, len, run]))
                .run(Written::new("merge_runs", DType::Int64), count)?;
            (keys, order, run) = (Some(next.0), next.1, 2 * run);
        }
        Ok(order)
    }
}
