//! Stable sorting along the middle of three axes: by selection where few are wanted, by a bitonic network and merges
//! for short lines, and by digits for long ones.

use super::Gpu;
use super::call::Written;
use super::driver::GROUP;
use super::reduce::three;
use crate::backend::Array;
use crate::dtype::{DType, Kind, kind};
use crate::error::Result;
use std::ops::Range;

/// The elements that a group holds in `sort_runs`, in `select` and in `place_by_digit`.
const SORTED: usize = 2048;
const SEARCHED: usize = 8192;
const TILE: usize = 4096;
/// The most that `select` keeps, and the shortest line that it pays for.
const MOST_SELECTED: usize = 1024;
const LEAST_SEARCHED: usize = 512;
/// About the most groups of a pass over a digit.
const GROUPS: usize = 1024;

/// How elements become keys that order as unsigned integers.
#[derive(Clone)]
struct Keys {
    /// `wide` keys have 64 bits, and the others 32.
    variant: &'static str,
    /// The bits that are flipped, or the bound of `bounded` keys.
    setting: u64,
    /// The bytes that decide the order.
    digits: Range<usize>,
}

impl Keys {
    fn of(dtype: DType, descending: bool) -> Keys {
        let (size, flip) = (dtype.size(), if descending { u64::MAX } else { 0 });
        let variant = if size > 4 { "wide" } else { "packed" };
        // A narrow float has the key of its f32, whose last digits follow from its sign.
        let digits = match dtype {
            DType::BFloat16 => 2..4,
            _ if dtype.is_narrow() => 1..4,
            _ => 0..size,
        };
        Keys { variant, setting: flip, digits }
    }
}

/// The first few of each line in order, as `[outer, inner, count]`. Not every way finds the values.
struct Sorted {
    values: Option<Array>,
    order: Array,
}

impl Gpu {
    /// The positions of the first `count` of `[rows, len, 1]` in order, and if they are wanted the values. Both are
    /// `[rows, 1, count]`, with any strides.
    pub fn sort(
        &'static self,
        x: &Array,
        count: usize,
        descending: bool,
        wants_values: bool,
    ) -> Result<(Option<Array>, Array)> {
        let Sorted { mut values, order } = self.sorted(x, &Keys::of(x.dtype(), descending), count, wants_values)?;
        if wants_values && values.is_none() {
            values = Some(self.gather(x, &order.transposed())?.transposed());
        }
        Ok((values, order))
    }

    /// The order of i64 positions along an axis of `size`, as `[outer, inner, len]`. Those out of range go last.
    pub(super) fn order_of_positions(&'static self, index: &Array, size: usize) -> Result<Array> {
        let keys = match u32::try_from(size) {
            Ok(bound) => {
                Keys { variant: "bounded", setting: bound.into(), digits: 0..(bound | 1).ilog2() as usize / 8 + 1 }
            }
            Err(_) => Keys::of(DType::UInt64, false),
        };
        Ok(self.sorted(&index.reinterpret(kind::<u64>())?, &keys, index.shape()[1], false)?.order)
    }

    fn sorted(&'static self, x: &Array, keys: &Keys, count: usize, wants_values: bool) -> Result<Sorted> {
        needs_driver!();
        let [outer, len, inner] = three(x);
        let selects = keys.variant == "packed"
            && (LEAST_SEARCHED..u32::MAX as usize).contains(&len)
            && count <= MOST_SELECTED.min(len / 4);
        if selects || len <= SORTED || x.numel() == 0 {
            let new = |kind| Array::on_gpu(self, kind, &[outer, inner, count]);
            let sorted =
                Sorted { values: wants_values.then(|| new(x.kind())).transpose()?, order: new(kind::<i64>())? };
            match sorted.order.numel() {
                0 => {}
                _ if selects => self.select(x, keys, &sorted)?,
                _ => self.sort_runs(x, keys, None, &sorted)?,
            }
            return Ok(sorted);
        }
        // A merge is one launch that searches for each element, and a digit is three that don't.
        let merges = len.div_ceil(SORTED).next_power_of_two().ilog2() as usize;
        let all = if merges <= keys.digits.len() + 1 { self.merge_sort(x, keys)? } else { self.radix_sort(x, keys)? };
        Ok(Sorted { values: None, order: all.view(all.layout().slice(2, 0, count, 1)) })
    }

    /// Each launch keeps the first few of each part of a line, until one part is left.
    fn select(&'static self, x: &Array, keys: &Keys, to: &Sorted) -> Result<()> {
        let ([outer, mut len, inner], top, mut candidates) = (three(x), to.order.shape()[2], None::<Array>);
        loop {
            let (lines, parts) = (outer * inner, len.div_ceil(SEARCHED));
            let kept = (parts - 1) * top + top.min(len - (parts - 1) * SEARCHED);
            let best = (parts > 1).then(|| Array::on_gpu(self, kind::<u64>(), &[lines, kept])).transpose()?;
            let (is_first, mut call) = (candidates.is_none(), self.call());
            call.out(best.as_ref()).out(to.values.as_ref()).out(&to.order);
            // Later launches read only the values that they write.
            if is_first {
                call.input3(x)
            } else {
                call.input3_sparsely(x)
            };
            call.pointer(candidates.as_ref());
            call.sizes([lines * parts, len, inner, parts, top, kept, is_first.into(), to.values.is_some().into()]);
            call.words([keys.setting]);
            call.run(Written { variant: keys.variant, ..Written::new("select", x.dtype()) }, lines * parts * GROUP)?;
            drop(call);
            if best.is_none() {
                return Ok(());
            }
            (candidates, len) = (best, kept);
        }
    }

    /// Sorts each run of a line apart. `sorted_keys` is for the merges that follow.
    fn sort_runs(&'static self, x: &Array, keys: &Keys, sorted_keys: Option<&Array>, to: &Sorted) -> Result<()> {
        let [outer, len, inner] = three(x);
        let run = len.next_power_of_two().min(SORTED);
        let (runs, kernel) = (outer * inner * len.div_ceil(run), Written::new("sort_runs", x.dtype()));
        (self.call().out(sorted_keys).out(to.values.as_ref()).out(&to.order).input3(x))
            .sizes([
                runs,
                len,
                inner,
                run,
                to.order.shape()[2],
                sorted_keys.is_some().into(),
                to.values.is_some().into(),
            ])
            .words([keys.setting])
            .run(Written { variant: keys.variant, ..kernel }, runs.div_ceil(SORTED / run) * GROUP)
    }

    fn merge_sort(&'static self, x: &Array, keys: &Keys) -> Result<Array> {
        let ([outer, len, inner], count) = (three(x), x.numel());
        let new = |kind| Array::on_gpu(self, kind, &[outer, inner, len]);
        let (mut sorted_keys, runs) = (new(kind::<u64>())?, Sorted { values: None, order: new(kind::<i64>())? });
        self.sort_runs(x, keys, Some(&sorted_keys), &runs)?;
        let (mut order, mut run) = (runs.order, SORTED);
        while run < len {
            let next = (new(kind::<u64>())?, new(kind::<i64>())?);
            (self.call().out(&next.0).out(&next.1).input(&sorted_keys).input(&order).sizes([count, len, run]))
                .run(Written::new("merge_runs", DType::Int64), count)?;
            (sorted_keys, order, run) = (next.0, next.1, 2 * run);
        }
        Ok(order)
    }

    /// A byte at a time, from the lowest: each part counts its digits, and the running counts say where it puts them.
    fn radix_sort(&'static self, x: &Array, keys: &Keys) -> Result<Array> {
        let [outer, len, inner] = three(x);
        let (lines, is_long) = (outer * inner, self.always_64_bit || u32::try_from(len).is_err());
        let span = len.div_ceil(GROUPS.div_ceil(lines)).min(1 << 30).next_multiple_of(TILE);
        let (parts, place) = (len.div_ceil(span), if is_long { DType::UInt64 } else { DType::UInt32 });
        let key = if keys.variant == "wide" { DType::UInt64 } else { DType::UInt32 };
        // The sign of a short integer is in the top bit of its key, where its digits don't reach.
        let is_short = x.dtype().is_integer() && x.dtype().is_signed() && x.kind().size < 4;
        let setting = keys.setting ^ (u64::from(is_short) << (8 * x.kind().size - 1));
        let new = |dtype| Array::on_gpu(self, Kind::of(dtype), &[outer, inner, len]);
        let kernel = |name| Written { name, dtypes: [x.dtype(), place], variant: keys.variant, join: "" };

        let mut old: Option<[Array; 2]> = None;
        for digit in keys.digits.clone() {
            let (source, is_last) = (old.is_none().then_some(x), digit + 1 == keys.digits.end);
            let [old_keys, old_places] = [0, 1].map(|i| old.as_ref().map(|old| &old[i]));
            let sizes = [lines * parts, len, inner, parts, span, 8 * digit, source.is_some().into()];
            let counts = Array::on_gpu(self, Kind::of(place), &[lines, parts, 256])?;
            (self.call().out(&counts).input3(source).pointer(old_keys).sizes(sizes).words([setting]))
                .run(kernel("count_digits"), lines * parts * GROUP)?;
            let seen = self.running_counts(&counts)?;
            let order = is_last.then(|| new(DType::Int64)).transpose()?;
            let next = if is_last { None } else { Some([new(key)?, new(place)?]) };
            let [new_keys, new_places] = [0, 1].map(|i| next.as_ref().map(|next| &next[i]));
            (self.call().out(new_keys).out(new_places).out(order.as_ref()).pointer(old_places).pointer(Some(&seen)))
                .sizes([is_last.into()])
                .input3(source)
                .pointer(old_keys)
                .sizes(sizes)
                .words([setting])
                .run(kernel("place_by_digit"), lines * parts * GROUP)?;
            if let Some(order) = order {
                return Ok(order);
            }
            old = next;
        }
        unreachable!("a key has a digit")
    }
}
