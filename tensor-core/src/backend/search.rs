//! The CPU's loops for ops that compare elements. Each is `None` where it has none, and the op is then composed.

use super::cpu::reduce::{self, SEARCHES};
use super::{Array, profile};
use crate::error::Result;

fn has_loops(arrays: &[&Array]) -> bool {
    arrays.iter().all(|array| array.gpu().is_none() && array.numel() > 0)
}

/// A position of the lower median of each row, or of a NaN, in a last axis of size 1.
pub fn medians(rows: &Array) -> Result<Option<Array>> {
    let _op = profile::kernel("median", [rows], || 0);
    has_loops(&[rows]).then(|| reduce::medians(&rows.contiguous()?)).transpose()
}

/// The greatest or least element so far along an axis, and its last position. A NaN beats all.
pub fn cummax_or_cummin(x: &Array, axis: usize, greatest: bool) -> Result<Option<[Array; 2]>> {
    let _op = profile::kernel(if greatest { "cummax" } else { "cummin" }, [x], || x.numel() * (x.kind().size + 8));
    if !has_loops(&[x]) {
        return Ok(None);
    }
    let [values, positions] = (SEARCHES.at(x.dtype()).cummax_or_cummin)(&x.cast(x.dtype().compute())?, axis, greatest)?;
    Ok(Some([values.into_cast(x.dtype())?, positions]))
}

/// For each of `values`, its first or `last` place in the same row of an ascending `table`.
pub fn searchsorted(table: &Array, values: &Array, last: bool) -> Result<Option<Array>> {
    let _op = profile::kernel("searchsorted", [table, values], || values.numel() * 8);
    let search = || (SEARCHES.at(table.dtype()).searchsorted)(&table.dense()?, &values.dense()?, last);
    has_loops(&[table, values]).then(search).transpose()
}

/// The greatest or least of each element of `base` and those of `source` that `index` sends there, or NaN if any is.
/// The index has the shape of the source, and i64 positions that are in range.
pub fn scatter_extremes(
    base: &Array,
    axis: usize,
    index: &Array,
    source: &Array,
    greatest: bool,
) -> Result<Option<Array>> {
    let _op = profile::kernel("scatter_reduce", [base, index, source], || profile::stored_bytes(base));
    let alike = base.shape().iter().zip(source.shape()).enumerate().all(|(at, (a, b))| at == axis || a == b);
    if !(alike && has_loops(&[base, index, source])) {
        return Ok(None);
    }
    let mut target = base.cast(base.dtype().compute())?.copied()?;
    (SEARCHES.at(base.dtype()).scatter_extremes)(&mut target, axis, [&index.contiguous()?, &source.dense()?], greatest);
    target.into_cast(base.dtype()).map(Some)
}

/// Where an element is a NaN, or the first of its value.
pub fn first_occurrences(x: &Array) -> Result<Option<Array>> {
    let _op = profile::kernel("unique", [x], || x.numel());
    has_loops(&[x]).then(|| reduce::first_occurrences(&x.contiguous()?)).transpose()
}

/// How often each of 0, 1, 2 and so on occurs among integers, in at least `len` counts. It has no loop for a
/// negative value.
pub fn bincount(values: &Array, len: usize) -> Result<Option<Array>> {
    let _op = profile::kernel("bincount", [values], || len.saturating_mul(8));
    if has_loops(&[values]) && values.shape().len() == 1 { reduce::bincount(values, len) } else { Ok(None) }
}
