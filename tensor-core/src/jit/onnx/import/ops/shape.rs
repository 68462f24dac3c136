//! Shapes, views, joining and padding.

use super::super::call::{Call, axis_of, dims, size, sizes};
use super::math::{Shaped, cat, full, list, narrow, op, pad, pad_along, pad_with, positions, same_dtype, sub};
use super::{Operator, operators};
use crate::backend::with_room;
use crate::error::{Result, bail};
use crate::layout::{self, Cut, axis_index};
use crate::tensor::Raw;

pub const OPERATORS: &[Operator] = operators! { |c|
    "Shape/1 start end" => {
        let shape = c.peek(0)?.shape();
        let rank = shape.len() as i64;
        let [start, end] = [c.int("start", 0)?, c.int("end", rank)?].map(|at| from_front(at, rank).clamp(0, rank));
        list(shape[start as usize..end.max(start) as usize].iter().map(|&size| size as i64).collect())
    },
    "Size/1" => list(vec![c.peek(0)?.array.numel() as i64])?.shaped(&[]),
    "Reshape/1+1 allowzero" => {
        let (x, copies) = (c.peek(0)?, !c.flag("allowzero")?);
        let written = c.list::<i64>(1)?.into_iter().enumerate().map(|(axis, size)| match x.shape().get(axis) {
            Some(&old) if size == 0 && copies => old as i128,
            _ => size.into(),
        });
        x.reshape_written(&Vec::from_iter(written))
    },
    "Flatten/1 axis" => {
        let (x, axis) = (c.peek(0)?, c.int("axis", 1)?);
        as_matrix(x, if axis == x.rank() as i64 { x.rank() } else { axis_of(x, axis)? })
    },
    "Squeeze/1+1 axes" => {
        let x = c.peek(0)?;
        let axes = match c.ints_or_input("axes", 1)?.filter(|axes| !axes.is_empty()) {
            Some(axes) => distinct(&axes, x.shape())?,
            None => (0..x.rank()).filter(|&axis| x.shape()[axis] == 1).collect(),
        };
        axes.iter().rev().try_fold(x.clone(), |x, &axis| match x.shape()[axis] {
            1 => x.squeeze(axis as i128),
            _ => bail!(Shape, "axis {axis} of shape {:?} does not have size 1", x.shape()),
        })
    },
    "Unsqueeze/1+1 axes" => {
        let (x, axes) = (c.peek(0)?, c.ints_or_input("axes", 1)?.unwrap_or_default());
        let axes = distinct(&axes, &vec![1; x.rank() + axes.len()])?;
        axes.iter().try_fold(x.clone(), |x, &axis| x.unsqueeze(axis as i128))
    },
    "Transpose/1 perm" => match (c.peek(0)?, c.ints("perm")?) {
        (x, Some(order)) => x.permute(&Vec::from_iter(order.iter().map(|&axis| axis.into()))),
        (x, None) => x.permute(&Vec::from_iter((0..x.rank() as i128).rev())),
    },
    "Expand/1+1" => c.peek(0)?.expand(&layout::broadcast([c.peek(0)?.shape(), &c.shape(1)?].into_iter())?),
    "Tile/1+1" => tile(c.peek(0)?, &sizes(&c.list(1)?)?),
    "Concat/* axis" => {
        let parts = c.all()?;
        // Exporters join a cache with no elements to the first keys, whatever its other sizes are.
        let filled = Vec::from_iter(parts.iter().filter(|part| part.array.numel() > 0).cloned());
        cat(if filled.is_empty() { &parts } else { &filled }, c.int("axis", 1)?.into())
    },
    "Split/1+1/* axis split num_outputs" => split(c),
    "Slice/1+4 starts ends axes" => slice(c),
    "Pad/1+3 mode=constant|reflect|edge|wrap pads value" => padded(c),
    "CenterCropPad/1+1 axes" => {
        let (x, shape) = (c.peek(0)?, c.shape(1)?);
        axes_or_all(x, c.ints("axes")?)?.into_iter().zip(shape).try_fold(x.clone(), |x, (axis, new)| {
            let extra = new as i128 - x.shape()[axis] as i128;
            pad_along(&x, axis, (extra / 2, extra - extra / 2), 0.0)
        })
    },
    "Trilu/1+1 upper" => {
        let x = c.peek(0)?;
        let [rows, columns] = [axis_of(x, -2)?, x.rank() - 1].map(|axis| positions(x.shape()[axis]));
        let (offsets, diagonal) = (sub(columns, rows?.unsqueeze(1))?, c.number_or::<i64>(1, 0)?);
        let kept = if c.int("upper", 1)? != 0 { op!(ge, offsets, diagonal) } else { op!(le, offsets, diagonal) };
        op!(if_else, kept, x, full(x.dtype(), &[], 0.0))
    },
    "DepthToSpace/1 blocksize mode=DCR|CRD" => {
        let ([batch, depth, height, width], block) = (dims(c.peek(0)?)?, c.positive("blocksize", None)?);
        let channels = depth / block / block;
        let x = match c.text("mode", "DCR")? {
            "DCR" => c.peek(0)?.shaped(&[batch, block, block, channels, height, width])?.permute(&[0, 3, 4, 1, 5, 2]),
            _ => c.peek(0)?.shaped(&[batch, channels, block, block, height, width])?.permute(&[0, 1, 4, 2, 5, 3]),
        };
        x?.flatten(4, 5)?.flatten(2, 3)
    },
    "SpaceToDepth/1 blocksize mode=DCR|CRD" => {
        let ([batch, channels, height, width], block) = (dims(c.peek(0)?)?, c.positive("blocksize", None)?);
        let x = c.peek(0)?.shaped(&[batch, channels, height / block, block, width / block, block])?;
        x.permute(if c.text("mode", "DCR")? == "DCR" { &[0, 3, 5, 1, 2, 4] } else { &[0, 1, 3, 5, 2, 4] })?.flatten(1, 3)
    },
};

fn from_front(at: i64, len: i64) -> i64 {
    if at < 0 { at + len } else { at }
}

/// The axes before `axis` as rows, and the others as columns.
pub fn as_matrix(x: &Raw, axis: usize) -> Result<Raw> {
    let (rows, columns) = x.shape().split_at(axis);
    x.shaped(&[layout::count(rows)?, layout::count(columns)?])
}

/// The axes of this shape, in ascending order.
pub fn distinct(axes: &[i64], shape: &[usize]) -> Result<Vec<usize>> {
    let mut named = vec![false; shape.len()];
    for &axis in axes {
        if std::mem::replace(&mut named[axis_index("axes", axis.into(), shape)?], true) {
            bail!(Shape, "the axes {axes:?} name one twice");
        }
    }
    Ok((0..shape.len()).filter(|&axis| named[axis]).collect())
}

/// In the order given.
pub fn axes_or_all(x: &Raw, axes: Option<&[i64]>) -> Result<Vec<usize>> {
    let Some(axes) = axes else { return Ok((0..x.rank()).collect()) };
    distinct(axes, x.shape())?;
    axes.iter().map(|&axis| axis_of(x, axis)).collect()
}

fn tile(x: &Raw, counts: &[usize]) -> Result<Raw> {
    if counts.len() != x.rank() {
        bail!(Shape, "the counts {counts:?} don't match shape {:?}", x.shape());
    }
    (0..x.rank()).filter(|&axis| counts[axis] != 1).try_fold(x.clone(), |x, axis| {
        let shape = [&x.shape()[..axis], &[counts[axis]], &x.shape()[axis..]].concat();
        x.unsqueeze(axis as i128)?.expand(&shape)?.flatten(axis as i128, axis as i128 + 1)
    })
}

pub fn split_into(x: &Raw, axis: usize, parts: &[usize]) -> Result<Vec<Raw>> {
    if parts.iter().map(|&part| part as u128).sum::<u128>() != x.shape()[axis] as u128 {
        bail!(Shape, "the sizes {parts:?} don't add up to axis {axis} of shape {:?}", x.shape());
    }
    x.split_sizes("split", parts, axis as i128)
}

fn split(c: &Call) -> Result<Vec<Raw>> {
    let x = c.peek(0)?;
    let axis = c.axis(x, 0)?;
    let parts = match c.ints_or_input("split", 1)?.filter(|parts| !parts.is_empty()) {
        Some(parts) => sizes(&parts)?,
        None => {
            let (len, count) = (x.shape()[axis], c.positive("num_outputs", c.node.outputs.len() as i64)?);
            if count > len.max(c.node.outputs.len()) {
                bail!(Shape, "axis {axis} of shape {:?} can't be split into {count} parts", x.shape());
            }
            let (each, mut parts) = (len.div_ceil(count), with_room(count)?);
            parts.extend((0..count).map(|part| each.min(len.saturating_sub(part * each))));
            parts
        }
    };
    split_into(x, axis, &parts)
}

fn slice(c: &Call) -> Result<Raw> {
    let x = c.peek(0)?;
    let (starts, ends) = (c.ints_or_input("starts", 1)?.unwrap_or_default(), c.ints_or_input("ends", 2)?);
    let axes = c.ints_or_input("axes", 3)?.unwrap_or_else(|| (0..starts.len() as i64).collect());
    let (ends, steps) = (ends.unwrap_or_default(), c.optional_list::<i64>(4)?.unwrap_or(vec![1; starts.len()]));
    if [&ends, &axes, &steps].iter().any(|list| list.len() != starts.len()) || steps.contains(&0) {
        bail!(Value, "the starts {starts:?}, ends {ends:?}, axes {axes:?} and steps {steps:?} don't go together");
    }
    let (mut cuts, mut flipped) = (vec![Cut::Range { start: 0, end: None, step: 1 }; x.rank()], Vec::new());
    for (at, axis) in axes_or_all(x, Some(&axes))?.into_iter().enumerate() {
        let (len, step) = (x.shape()[axis] as i64, i128::from(steps[at]));
        let [start, end] = [starts[at], ends[at]].map(|bound| i128::from(from_front(bound, len)));
        cuts[axis] = if step > 0 {
            Cut::Range { start: start.max(0), end: Some(end.max(0)), step: step.min(len.max(1).into()) }
        } else {
            // The same positions from the other end, which are then turned around.
            let (last, end) = (start.max(0).min(i128::from(len) - 1), end.max(-1));
            let first = if last > end { last - (last - end - 1) / step * step } else { last + 1 };
            flipped.push(axis as i128);
            Cut::Range { start: first, end: Some(last + 1), step: (-step).min(len.max(1).into()) }
        };
    }
    let sliced = x.slice("slice", &cuts)?;
    if flipped.is_empty() { Ok(sliced) } else { sliced.flip(&flipped) }
}

fn padded(c: &Call) -> Result<Raw> {
    let (x, written) = (c.input(0)?, c.ints_or_input("pads", 1)?.unwrap_or_default());
    let (axes, mut pads) = (axes_or_all(&x, c.optional_list(3)?.as_deref())?, vec![(0, 0); x.rank()]);
    if written.len() != 2 * axes.len() {
        bail!(Shape, "the pads {written:?} are not two for each of {} axes", axes.len());
    }
    for (at, &axis) in axes.iter().enumerate() {
        pads[axis] = (written[at].into(), written[axes.len() + at].into());
    }
    let mode = c.text("mode", "constant")?;
    if mode == "constant" {
        let Some(value) = c.optional(2)?.filter(|value| value.array.numel() > 0) else {
            return pad(&x, &pads, c.float("value", 0.0)?);
        };
        same_dtype([&x, &value])?;
        return pad_with(&x, &pads, &value.detached().shaped(&[])?);
    }
    // A negative pad crops first.
    let mut x = pad(&x, &Vec::from_iter(pads.iter().map(|&(before, after)| (before.min(0), after.min(0)))), 0.0)?;
    for (axis, &(before, after)) in pads.iter().enumerate().filter(|(_, (before, after))| *before > 0 || *after > 0) {
        let (len, before, after) = (x.shape()[axis] as i64, before.max(0) as i64, after.max(0) as i64);
        if len == 0 {
            bail!(Shape, "axis {axis} is empty, so it has no edge to pad from");
        }
        let source = |at: i64| match (mode, at.rem_euclid((2 * len - 2).max(1))) {
            ("edge", _) => at.clamp(0, len - 1),
            ("wrap", _) => at.rem_euclid(len),
            (_, turn) => turn.min(2 * len - 2 - turn),
        };
        let side = |first: i64, count: i64| {
            let mut picks = with_room(size(count)?)?;
            picks.extend((0..count).map(|at| source(first + at)));
            if count == 0 { narrow(&x, axis, 0, 0) } else { x.take("pad", axis as i128, &list(picks)?) }
        };
        x = cat(&[side(-before, before)?, x.clone(), side(len, after)?], axis as i128)?;
    }
    Ok(x)
}
