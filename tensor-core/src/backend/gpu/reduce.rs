//! Folds along the middle of three axes. The order of a sum depends on the shape, and on the order of
//! the axes in memory.

use super::Gpu;
use super::call::Written;
use super::driver::{GROUP, LARGE};
use crate::backend::{Array, Fold};
use crate::dtype::{DType, Kind};
use crate::error::Result;
use crate::formula::ScalarOp;
use crate::layout::Dims;
use crate::sort::sort_few;

/// The most elements that one thread of a fold takes.
pub(super) const FOLDED: usize = 32;
/// The lists that `sum_parts` takes, and the most terms that one of its threads adds.
const LISTS: usize = 4;
const MOST_SUMMED: usize = 128;

pub(super) fn three(array: &Array) -> [usize; 3] {
    array.shape().try_into().expect("the array has three axes")
}

/// The most threads of a group that share a line, such that neighbours still read neighbours.
pub(super) fn most_lanes(inner: usize) -> usize {
    GROUP / inner.next_power_of_two().min(32)
}

/// The threads that share a part of a line in a fold.
pub(super) fn lanes_of_fold([outer, len, inner]: [usize; 3]) -> usize {
    len.div_ceil(if outer * len * inner < LARGE { 4 } else { 16 }).next_power_of_two().min(most_lanes(inner))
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
            array = self.folded(&array.reshape(&sizes)?.around(last + 1 - run..last + 1)?, how, to)?;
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

    /// To `[outer, 1, inner]`. A pass folds parts of the axis, and the next pass folds their results.
    fn folded(&'static self, x: &Array, how: (&'static str, ScalarOp), to: DType) -> Result<Array> {
        needs_driver!();
        let ([outer, len, inner], (variant, join)) = (three(x), how);
        let lanes = lanes_of_fold([outer, len, inner]);
        let (span, parts) = (lanes * FOLDED, len.div_ceil(lanes * FOLDED));
        let out = Array::on_gpu(self, Kind::of(to), &[outer, parts, inner])?;
        (self.call().out(&out).input3(x).sizes([outer * inner, len, inner, parts, span, lanes]))
            .run(Written { name: "fold", dtypes: [x.dtype(), to], variant, join: join.name() }, out.numel() * lanes)?;
        if parts == 1 { Ok(out) } else { self.folded(&out, (join.name(), join), to) }
    }
}
