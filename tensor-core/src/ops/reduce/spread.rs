//! Variances and norms: primitives whose values and gradients are right wherever the exact ones fit the dtype.

use super::Along;
use super::compose::{masked, op, untracked_values};
use super::fold::reduce;
use super::range::{self, scale_for};
use crate::backend::{Array, known, squared_deviations};
use crate::dtype::DType;
use crate::dtype::safe_squares;
use crate::error::Result;
use crate::ir::Reducer::{self, Deviation, Max, Mean, Min, Norm, Sum, Variance};
use crate::tensor::Raw;

/// In the real compute dtype, or a wider one.
pub fn value(reducer: Reducer, x: &Array, along: &Along) -> Result<Array> {
    let (x, shape) = (Raw::from(x.clone()), along.reduced(x.shape()));
    if let Norm(p) = reducer
        && p != 2.0
    {
        let magnitude = op!(abs, x.widened()?)?;
        let scale = scale(reducer, &magnitude, along)?;
        let sum = reduce(Sum, &op!(pow, op!(div, magnitude, &scale)?, p)?, &along.kept())?;
        return op!(mul, op!(pow, sum, 1.0 / p)?, scale)?.array.reshape(&shape);
    }
    let finish = |squares: Raw| match reducer {
        Variance(_) => op!(div, squares, divisor(reducer, &x, along)),
        Deviation(_) => op!(sqrt, op!(div, squares, divisor(reducer, &x, along))?),
        _ => op!(sqrt, squares),
    };
    let parts = if x.dtype().is_complex() { vec![x.cast(x.dtype().part())?, op!(imag, &x)?] } else { vec![x.clone()] };
    if let Some(squares) = fused_squares(reducer, &parts, along)? {
        return Ok(finish(squares)?.array);
    }
    let (scale, mut squares) = (scale(reducer, &x.widened()?, along)?, None);
    for part in parts {
        let terms = op!(square, centered(reducer, op!(div, part.widened()?, &scale)?, along)?)?;
        squares = Some(plus(squares, reduce(Sum, &terms, &along.kept())?)?);
    }
    let result = op!(mul, finish(squares.expect("there is a part"))?, &scale)?;
    if let Variance(_) = reducer { op!(mul, result, scale)? } else { result }.array.reshape(&shape)
}

fn plus(total: Option<Raw>, more: Raw) -> Result<Raw> {
    if let Some(total) = total { op!(add, total, more) } else { Ok(more) }
}

fn divisor(reducer: Reducer, x: &Raw, along: &Along) -> f64 {
    match reducer {
        Variance(correction) | Deviation(correction) => (along.count(x.shape()) as f64 - correction).max(0.0),
        _ => 1.0,
    }
}

/// The sum of squares from a kernel that needs no room for them, unless there is none or it has left the range.
fn fused_squares(reducer: Reducer, parts: &[Raw], along: &Along) -> Result<Option<Raw>> {
    let (first, centers, mut total) = (&parts[0].array, !matches!(reducer, Norm(_)), None);
    if first.numel() == 0 || centers && !first.is_readable() {
        return Ok(None);
    }
    for Raw { array: part, .. } in parts {
        let means = centers.then(|| range::mean(part, &along.kept())).transpose()?;
        let Some(sum) = squared_deviations(part, means.as_ref(), &along.axes, &along.reduced(part.shape()))? else {
            return Ok(None);
        };
        total = Some(plus(total, sum.into())?);
    }
    let (total, [least, most]) = (total.expect("there is a part"), safe_squares(DType::Float64));
    let is_sound = first.dtype() != DType::Float64 || known(&total.array, |sum| (least..=most).contains(&sum))?;
    Ok(is_sound.then_some(total))
}

/// What to divide `x` by, so that no power overflows or underflows where it counts. It is real, and keeps the axes.
fn scale(reducer: Reducer, x: &Raw, along: &Along) -> Result<Raw> {
    let magnitude = op!(abs, untracked_values(x))?;
    match reducer {
        Norm(p) if p != 2.0 && x.array.numel() > 0 => {
            let extreme = reduce(if p > 0.0 { Max } else { Min }, &magnitude, &along.kept())?;
            let useless = op!(bitwise_or, op!(eq, &extreme, 0.0)?, op!(is_inf, &extreme)?)?;
            masked(extreme, &useless, 1.0)
        }
        _ => scale_for(reduce(Sum, &magnitude, &along.kept())?, 0.0),
    }
}

/// Less its mean, unless it is for a norm.
fn centered(reducer: Reducer, x: Raw, along: &Along) -> Result<Raw> {
    if let Norm(_) = reducer {
        return Ok(x);
    }
    // The second mean is what rounding took from the first. It makes the deviations of equal values exactly 0.
    let mean = reduce(Mean, &untracked_values(&x), &along.kept())?;
    let near = op!(sub, x, mean)?;
    let rest = reduce(Mean, &near, &along.kept())?;
    op!(sub, near, rest)
}

/// `x` and `grad` have compute dtypes. `along` keeps its axes, as `result` and `grad` do.
pub fn gradient(reducer: Reducer, x: &Raw, mut result: Raw, grad: Raw, along: &Along) -> Result<Raw> {
    let spread = |real: Raw| real.cast(x.dtype());
    // A half result is too coarse to divide by.
    if result.dtype() != grad.dtype() {
        result = reduce(reducer, x, along)?;
    }
    let [least, most] = safe_squares(x.dtype());
    let is_safe = |value: f64| (least..=most).contains(&if let Variance(_) = reducer { value } else { value * value });
    let (mut y, mut scaled_by) = (x.clone(), None);
    if !known(&result.array, is_safe)? {
        let scale = spread(scale(reducer, x, along)?)?;
        y = op!(div, y, &scale)?;
        scaled_by = Some(scale);
    }
    let divisor = divisor(reducer, x, along);
    if let Variance(_) = reducer {
        let (deviations, factor) = (centered(reducer, y, along)?, op!(div, grad, divisor / 2.0)?);
        let slope = op!(mul, deviations, spread(factor)?)?;
        return if let Some(scale) = scaled_by { op!(mul, slope, scale) } else { Ok(slope) };
    }
    // The others grow in step with `x`, so they have the same slope at `y`. At 0 it is 0.
    if scaled_by.is_some() {
        result = reduce(reducer, &y, along)?;
    }
    let is_zero = op!(eq, untracked_values(&result), 0.0)?;
    let (result, grad) = (masked(result, &is_zero, 1.0)?, masked(grad, &is_zero, 0.0)?);
    match reducer {
        Norm(p) if p != 2.0 => {
            let is_zero = op!(bitwise_or, op!(eq, untracked_values(&y), 0.0)?, is_zero)?;
            let ratio = masked(op!(div, op!(abs, &y)?, result)?, &is_zero, 1.0)?;
            op!(mul, spread(op!(mul, op!(pow, ratio, p - 1.0)?, grad)?)?, op!(sign, y)?)
        }
        _ => op!(mul, centered(reducer, y, along)?, spread(op!(div, grad, op!(mul, result, divisor)?)?)?),
    }
}
