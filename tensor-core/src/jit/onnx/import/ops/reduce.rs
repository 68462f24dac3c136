//! Reductions, scans, softmax, top-k and the losses.

use super::super::call::{Call, axis_of, size};
use super::elementwise::divide;
use super::index::take;
use super::math::{Shaped, along, div, full, mul, narrow, op, pad_along, positions, reduce, softmax, sub, widely};
use super::shape::{as_matrix, distinct};
use super::{Operator, operators};
use crate::dtype::{DType, Kind, Scalar};
use crate::error::{Result, bail};
use crate::ir::{Reducer, Reduction};
use crate::layout::Cut;
use crate::tensor::Raw;

pub const OPERATORS: &[Operator] = operators! { |c|
    "ReduceSum/1+1 axes keepdims noop_with_empty_axes" => reduced(c, |x, by| by(&x, Reducer::Sum)),
    "ReduceProd/1+1 axes keepdims noop_with_empty_axes" => reduced(c, |x, by| by(&x, Reducer::Prod)),
    "ReduceMax/1+1 axes keepdims noop_with_empty_axes" => reduced(c, |x, by| by(&x, Reducer::Max)),
    "ReduceMin/1+1 axes keepdims noop_with_empty_axes" => reduced(c, |x, by| by(&x, Reducer::Min)),
    "ReduceMean/1+1 axes keepdims noop_with_empty_axes" => reduced(c, |x, by| {
        if !x.dtype().is_integer() {
            return by(&x, Reducer::Mean);
        }
        let sum = by(&x, Reducer::Sum)?;
        let count = full(sum.dtype(), &[], (x.array.numel() / sum.array.numel().max(1)).max(1) as f64)?;
        divide(sum, count)
    }),
    "ReduceL1/1+1 axes keepdims noop_with_empty_axes" => reduced(c, |x, by| by(&op!(abs, x)?, Reducer::Sum)),
    "ReduceL2/1+1 axes keepdims noop_with_empty_axes" => reduced(c, |x, by| by(&float(x)?, Reducer::Norm(2.0))),
    "ReduceSumSquare/1+1 axes keepdims noop_with_empty_axes" => {
        reduced(c, |x, by| by(&op!(square, x.widened())?, Reducer::Sum))
    },
    "ReduceLogSum/1+1 axes keepdims noop_with_empty_axes" => {
        reduced(c, |x, by| op!(log, by(&float(x)?.widened()?, Reducer::Sum)))
    },
    "ReduceLogSumExp/1+1 axes keepdims noop_with_empty_axes" => reduced(c, |x, by| by(&float(x)?, Reducer::LogSumExp)),
    "ArgMax/1 axis keepdims select_last_index" => position(c, Reducer::ArgMax),
    "ArgMin/1 axis keepdims select_last_index" => position(c, Reducer::ArgMin),
    "CumSum/1+1 exclusive reverse" => scan(c, false),
    "CumProd/1+1 exclusive reverse" => scan(c, true),
    "LogCumSumExp/1 axis" => widely(c.input(0)?, |mut x| {
        let axis = c.axis(&x, 0)?;
        let len = x.shape()[axis];
        for reach in (0..len.next_power_of_two().ilog2()).map(|level| 1 << level) {
            let earlier = pad_along(&narrow(&x, axis, 0, len - reach)?, axis, (reach as i128, 0), f64::NEG_INFINITY);
            x = op!(logaddexp, x, earlier)?;
        }
        Ok(x)
    }),
    "Softmax/1 axis" => over_rows(c, |x, axis| softmax(x, axis, false)),
    "LogSoftmax/1 axis" => over_rows(c, log_softmax),
    "Hardmax/1 axis" => over_rows(c, |x, axis| {
        let places = along(positions(x.shape()[axis])?, axis, x.rank());
        op!(eq, places, reduce(x, Reducer::ArgMax, [axis], true))?.cast(x.dtype())
    }),
    "TopK/1+1/2 axis k largest sorted" => {
        let (x, count) = (c.input(0)?, size(c.optional_int("k")?.map_or_else(|| c.number(1), Ok)?)?);
        let (axis, descending) = (c.axis(&x, -1)?, c.int("largest", 1)? != 0);
        if count > x.shape()[axis] {
            bail!(Shape, "axis {axis} of shape {:?} has fewer than {count} elements", x.shape());
        }
        let order = Reduction::Argsort { axis, descending, count: Some(count) }.apply(&x)?;
        Ok(vec![x.gather("topk", axis as i128, &order)?, order])
    },
    "NegativeLogLikelihoodLoss/1+2 ignore_index reduction=none|sum|mean" => likelihood_loss(c, c.input(0)?),
    "SoftmaxCrossEntropyLoss/1+2/2 ignore_index reduction=none|sum|mean" => {
        let log_p = log_softmax(&c.input(0)?, axis_of(c.peek(0)?, 1)?)?;
        Ok(vec![likelihood_loss(c, log_p.clone())?, log_p])
    },
};

fn float(x: Raw) -> Result<Raw> {
    if x.dtype().is_integer() { x.cast(DType::Float64) } else { Ok(x) }
}

/// Reduces along the node's axes.
type Along<'a> = &'a dyn Fn(&Raw, Reducer) -> Result<Raw>;

fn reduced(c: &Call, compute: fn(Raw, Along) -> Result<Raw>) -> Result<Raw> {
    let (x, keep) = (c.input(0)?, c.int("keepdims", 1)? != 0);
    let axes = match c.ints_or_input("axes", 1)?.filter(|axes| !axes.is_empty()) {
        Some(axes) => distinct(&axes, x.shape())?,
        None if c.flag("noop_with_empty_axes")? => Vec::new(),
        None => (0..x.rank()).collect(),
    };
    let (dtype, is_empty) = (x.dtype(), axes.iter().any(|&axis| x.shape()[axis] == 0));
    let by = |x: &Raw, reducer| {
        if !is_empty || !matches!(reducer, Reducer::Max | Reducer::Min) {
            return reduce(x, reducer, axes.iter().copied(), keep);
        }
        // The extreme of nothing is the far end of the dtype.
        let (least, most) = if dtype.is_integer() { dtype.integer_range() } else { (0, 1) };
        let end = match (reducer == Reducer::Max, dtype.is_float()) {
            (true, true) => Scalar::Float(f64::NEG_INFINITY),
            (false, true) => Scalar::Float(f64::INFINITY),
            (is_max, false) => Scalar::Integer(if is_max { least } else { most }),
        };
        Raw::number(Kind::of(dtype), end)?.expand(reduce(x, Reducer::Sum, axes.iter().copied(), keep)?.shape())
    };
    compute(x, &by)?.cast(dtype)
}

fn position(c: &Call, reducer: Reducer) -> Result<Raw> {
    let (x, keep) = (c.input(0)?, c.int("keepdims", 1)? != 0);
    let axis = c.axis(&x, 0)?;
    if !c.flag("select_last_index")? {
        return reduce(&x, reducer, [axis], keep);
    }
    sub(x.shape()[axis] as i64 - 1, reduce(&x.flip(&[axis as i128])?, reducer, [axis], keep))
}

fn scan(c: &Call, multiplies: bool) -> Result<Raw> {
    let (mut x, reverse) = (c.input(0)?, c.flag("reverse")?);
    let axis = axis_of(&x, c.number(1)?)?;
    if c.flag("exclusive")? && x.shape()[axis] > 0 {
        let (start, end, sides) = if reverse { (1, None, (0, 1)) } else { (0, Some(-1), (1, 0)) };
        let others = x.slice("scan", &Cut::Range { start, end, step: 1 }.along(axis))?;
        x = pad_along(&others, axis, sides, u8::from(multiplies).into())?;
    }
    let scan = if multiplies { Reduction::Cumprod { axis, reverse } } else { Reduction::Cumsum { axis, reverse } };
    scan.apply(&x)?.cast(x.dtype())
}

/// Before opset 13, a row is all the axes from `axis` on.
fn over_rows(c: &Call, compute: fn(&Raw, usize) -> Result<Raw>) -> Result<Raw> {
    let (x, is_old) = (c.peek(0)?, c.node.opset < 13);
    match c.axis(x, if is_old { 1 } else { -1 })? {
        axis if is_old && axis + 1 < x.rank() => compute(&as_matrix(x, axis)?, 1)?.shaped(x.shape()),
        axis => compute(x, axis),
    }
}

/// ONNX asks for all the digits of a result near 0, which only the probabilities of the other classes have.
fn log_softmax(x: &Raw, axis: usize) -> Result<Raw> {
    widely(x.clone(), |x| {
        let log_p = softmax(&x, axis, true)?;
        let is_sure = op!(gt, &log_p, -0.1)?;
        let others = reduce(&op!(if_else, &is_sure, 0, op!(exp, &log_p))?, Reducer::Sum, [axis], true);
        op!(if_else, is_sure, op!(log1p, op!(neg, op!(clamp_max, others, 0.5))), log_p)
    })
}

fn likelihood_loss(c: &Call, log_p: Raw) -> Result<Raw> {
    let labels = c.input(1)?.cast(DType::Int64)?;
    let counts = match c.optional_int("ignore_index")? {
        Some(ignored) => op!(ne, &labels, ignored)?,
        None => full(DType::Bool, labels.shape(), 1.0)?,
    };
    let labels = op!(if_else, &counts, labels, 0)?;
    widely(log_p, |log_p| {
        let weights = match c.optional(2)? {
            Some(weights) => take(&weights.shaped(&[weights.array.numel()])?.widened()?, 0, &labels)?,
            None => full(log_p.dtype(), &[], 1.0)?,
        };
        let picked = log_p.gather("loss", 1, &labels.unsqueeze(1)?)?.squeeze(1)?;
        let terms = op!(if_else, &counts, op!(neg, mul(picked, &weights)), 0)?;
        let total = |x: &Raw| reduce(x, Reducer::Sum, 0..x.rank(), false);
        match c.text("reduction", "mean")? {
            "none" => Ok(terms),
            "sum" => total(&terms),
            _ => div(total(&terms), total(&op!(if_else, counts, weights, 0)?)),
        }
    })
}
