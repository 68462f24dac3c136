//! Gathers, scatters, and the operators that pick by value.

use super::super::call::{Call, axis_of, size, values};
use super::math::{Shaped, add, along, list, mul, narrow, op, positions, reduce, same_dtype, sub};
use super::shape::as_matrix;
use super::{Operator, operators};
use crate::dtype::DType;
use crate::error::{Result, bail};
use crate::ir::{Reducer, Reduction};
use crate::ops::Reduce;
use crate::tensor::Raw;

pub const OPERATORS: &[Operator] = operators! { |c|
    "Gather/2 axis" => {
        let axis = c.axis(c.peek(0)?, 0)?;
        match c.known::<i64>(1).filter(|_| c.peek(1).is_ok_and(|index| index.rank() == 0)) {
            Some(at) => c.peek(0)?.select(axis as i128, at.into()),
            None => take(&c.input(0)?, axis, c.peek(1)?),
        }
    },
    "GatherElements/2 axis" => {
        let (x, axis) = (c.input(0)?, c.axis(c.peek(0)?, 0)?);
        x.gather("gather", axis as i128, &wrapped(&c.input(1)?, x.shape()[axis])?)
    },
    "GatherND/2 batch_dims" => {
        let (table, rows) = rows_of(&c.input(0)?, &c.input(1)?, size(c.int("batch_dims", 0)?)?)?;
        table.take("gather", 0, &rows)
    },
    "Scatter/3 axis" => scatter_elements(c),
    "ScatterElements/3 axis reduction=none|add|mul|max|min|mean" => scatter_elements(c),
    "ScatterND/3 reduction=none|add|mul|max|min|mean" => {
        let (table, rows) = rows_of(&c.input(0)?, &c.input(1)?, 0)?;
        let (table, count) = (as_matrix(&table, 1)?, rows.array.numel());
        let updates = c.input(2)?.to(c.device)?.shaped(&[count, table.shape()[1]])?;
        let index = rows.shaped(&[count, 1])?.expand(updates.shape())?;
        scatter(c, &table, 0, &index, &updates)?.shaped(c.peek(0)?.shape())
    },
    "TensorScatter/3 axis mode=linear|circular" => {
        let (cache, update) = (c.input(0)?, c.input(1)?);
        let axis = c.axis(&update, -2)?;
        let steps = along(positions(update.shape()[axis])?, axis, update.rank())?;
        let mut index = super::math::plus(steps, c.optional(2)?.map(|first| along(first, 0, update.rank())).transpose()?)?;
        if c.text("mode", "linear")? == "circular" {
            index = op!(remainder, index, cache.shape()[c.axis(&cache, -2)?])?;
        }
        scatter(c, &cache, axis, &index.expand(update.shape())?, &update)
    },
    "OneHot/1+2 axis" => {
        let (index, depth, pair) = (c.input(0)?.cast(DType::Int64)?, size(c.number(1)?)?, c.input(2)?);
        let index = wrapped(&index, depth)?.unsqueeze(c.int("axis", -1)?.into())?;
        let axis = c.axis(&index, -1)?;
        let hot = op!(eq, along(positions(depth)?, axis, index.rank()), index)?;
        op!(if_else, hot, pair.select(0, 1), pair.select(0, 0))
    },
    "ReverseSequence/2 batch_axis time_axis" => {
        let x = c.input(0)?;
        let [batch, time] = [axis_of(&x, c.int("batch_axis", 1)?)?, axis_of(&x, c.int("time_axis", 0)?)?];
        reverse_sequences(&x, time, &along(c.input(1)?, batch, x.rank())?)
    },
    "NonZero/1" => {
        c.untraced()?;
        let x = c.peek(0)?;
        if x.rank() == 0 { x.shaped(&[1])?.nonzero() } else { x.nonzero() }?.transpose(0, 1)
    },
    "Compress/2 axis" => {
        c.untraced()?;
        let (x, axis) = along_or_flat(c)?;
        let kept = c.input(1)?.shaped(&[c.peek(1)?.array.numel()])?;
        let kept = narrow(&kept, 0, 0, kept.shape()[0].min(x.shape()[axis]))?;
        x.take("compress", axis as i128, &kept.nonzero()?.select(1, 0)?)
    },
    "Unique/1/4 axis sorted" => unique(c),
};

/// Counts negative positions from the end of an axis of this `size`.
fn wrapped(index: &Raw, size: usize) -> Result<Raw> {
    if !index.dtype().is_integer() {
        bail!(DType, "indices must be integers, not {}", index.dtype());
    }
    let index = index.cast(DType::Int64)?;
    op!(if_else, op!(lt, &index, 0), add(&index, size), index)
}

pub fn take(x: &Raw, axis: usize, index: &Raw) -> Result<Raw> {
    x.take("gather", axis as i128, &wrapped(index, x.shape()[axis])?)
}

/// `x` with the axes that the tuples of `index` address merged into its first, and the row there of each tuple.
fn rows_of(x: &Raw, index: &Raw, batch_axes: usize) -> Result<(Raw, Raw)> {
    let fits = |&(&len, tuples): &(&usize, &[usize])| {
        len.saturating_add(batch_axes) <= x.rank() && tuples.get(..batch_axes) == x.shape().get(..batch_axes)
    };
    let Some((&len, tuples)) = index.shape().split_last().filter(fits) else {
        bail!(Shape, "indices of shape {:?} can't address shape {:?}", index.shape(), x.shape());
    };
    let (addressed, rest) = x.shape().split_at(batch_axes + len);
    let batch = [&tuples[..batch_axes], &vec![1; tuples.len() - batch_axes]].concat();
    let mut rows = positions(batch.iter().product())?.shaped(&batch)?.expand(tuples)?.to(x.device())?;
    for (at, &size) in addressed[batch_axes..].iter().enumerate() {
        // Looking a position up checks it. The sum may be in range where its terms are not.
        let checked = take(&positions(size)?.to(x.device())?, 0, &index.select(-1, at as i128)?)?;
        rows = add(mul(rows, size), checked)?;
    }
    Ok((x.shaped(&[&[addressed.iter().product()], rest].concat())?, rows))
}

fn scatter_elements(c: &Call) -> Result<Raw> {
    let (x, axis) = (c.input(0)?, c.axis(c.peek(0)?, 0)?);
    scatter(c, &x, axis, &wrapped(&c.input(1)?, x.shape()[axis])?, &c.input(2)?)
}

fn scatter(c: &Call, x: &Raw, axis: usize, index: &Raw, updates: &Raw) -> Result<Raw> {
    same_dtype([x, updates])?;
    if index.shape() != updates.shape() {
        bail!(Shape, "the indices have shape {:?}, but the updates {:?}", index.shape(), updates.shape());
    }
    let reduction = c.text("reduction", "none")?;
    // This also checks the indices for the ops below, which would panic.
    let plain = x.scatter("scatter", axis as i128, index, updates, reduction == "add")?;
    let how = match reduction {
        "mul" => Reduce::Prod,
        "max" => Reduce::Max,
        "min" => Reduce::Min,
        "mean" => Reduce::Mean,
        _ => return Ok(plain),
    };
    fn reduced<T: crate::dtype::Real>([x, index, updates]: [Raw; 3], axis: usize, how: Reduce) -> Raw {
        x.typed::<T>().scatter_reduce(axis, &index.typed::<i64>(), &updates.typed(), how, true).raw
    }
    // Three dtypes stand for all, so that the others add no code.
    let dtype = x.dtype();
    let wide = if dtype.is_float() { dtype.compute() } else { DType::Int64 };
    let inputs = [x.cast(wide)?, index.cast(DType::Int64)?, updates.cast(wide)?];
    match wide {
        _ if dtype.is_complex() || dtype == DType::UInt64 => bail!(DType, "{reduction} can't take {dtype}"),
        DType::Float32 => reduced::<f32>(inputs, axis, how),
        DType::Float64 => reduced::<f64>(inputs, axis, how),
        _ => reduced::<i64>(inputs, axis, how),
    }
    .cast(dtype)
}

/// Reverses the first positions along `time`: as many as `lengths`, which broadcasts to `x`, says.
pub fn reverse_sequences(x: &Raw, time: usize, lengths: &Raw) -> Result<Raw> {
    let (steps, lengths) = (along(positions(x.shape()[time])?, time, x.rank())?, lengths.cast(DType::Int64)?);
    let index = op!(if_else, op!(lt, &steps, &lengths), sub(sub(lengths, 1), &steps), steps)?;
    x.gather("reverse", time as i128, &index.expand(x.shape())?)
}

/// The first input and its `axis`, or all its elements if there is none.
fn along_or_flat(c: &Call) -> Result<(Raw, usize)> {
    let x = c.input(0)?;
    match c.optional_int("axis")? {
        Some(axis) => Ok((x.clone(), axis_of(&x, axis)?)),
        None => Ok((x.shaped(&[x.array.numel()])?, 0)),
    }
}

fn unique(c: &Call) -> Result<Vec<Raw>> {
    c.untraced()?;
    let (x, axis) = along_or_flat(c)?;
    let order = Vec::from_iter([axis].into_iter().chain((0..x.rank()).filter(|&other| other != axis)));
    let rows = as_matrix(&x.detached().permuted("unique", &order), 1)?;
    let argsort = |keys: &Raw| Reduction::Argsort { axis: 0, descending: false, count: None }.apply(keys);
    let (len, mut order) = (rows.shape()[0], positions(rows.shape()[0])?.to(x.device())?);
    // Stable sorts from the last column to the first put the rows in order.
    for column in (0..rows.shape()[1]).rev().take(rows.array.numel()) {
        order = take(&order, 0, &argsort(&take(&rows.select(1, column as i128)?, 0, &order)?)?)?;
    }
    let sorted = take(&rows, 0, &order)?;
    let [later, earlier] = [len.min(1), 0].map(|start| narrow(&sorted, 0, start, len.saturating_sub(1)));
    let (later, earlier) = (later?, earlier?);
    let both_nan = op!(bitwise_and, op!(is_nan, &later), op!(is_nan, &earlier));
    let repeats =
        values::<bool>(&reduce(&op!(bitwise_or, op!(eq, later, earlier), both_nan)?, Reducer::All, [1], false)?)?;

    let (mut firsts, mut counts, mut inverse) = (Vec::new(), Vec::<i64>::new(), vec![0; len]);
    for (at, row) in values::<i64>(&order)?.into_iter().enumerate() {
        if at == 0 || !repeats[at - 1] {
            firsts.push(row);
            counts.push(0);
        }
        inverse[row as usize] = firsts.len() as i64 - 1;
        counts[firsts.len() - 1] += 1;
    }
    let (mut firsts, mut inverse, mut counts) = (list(firsts)?, list(inverse)?, list(counts)?);
    if c.int("sorted", 1)? == 0 {
        let order = argsort(&firsts)?;
        (firsts, counts, inverse) =
            (take(&firsts, 0, &order)?, take(&counts, 0, &order)?, take(&argsort(&order)?, 0, &inverse)?);
    }
    Ok(vec![take(&x, axis, &firsts)?, firsts, inverse, counts])
}
