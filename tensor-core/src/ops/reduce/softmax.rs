//! Softmax and its logarithm.

use super::Along;
use super::compose::{bare, op};
use super::fold::reduce;
use crate::backend::Array;
use crate::backend::layers::{self, SoftmaxRows};
use crate::dtype::{Element, Float};
use crate::error::{OrPanic, Result};
use crate::ir::{Primitive, Reducer, Reduction};
use crate::layout::{Axis, axis_index};
use crate::tensor::{Backward, Op, Raw, Tensor};

impl<T: Element> Tensor<T> {
    /// `exp(x)`, scaled to sum to 1 along `axis`, without overflow.
    ///
    /// A row is all NaN if it holds a NaN or positive infinity, or nothing but negative infinity.
    #[track_caller]
    pub fn softmax(&self, axis: impl Axis) -> Tensor<T>
    where
        T: Float,
    {
        softmax(&self.raw, axis.written(), false).or_panic().typed()
    }

    /// The logarithm of [`softmax`](Self::softmax), which stays finite where that rounds to 0.
    #[track_caller]
    pub fn log_softmax(&self, axis: impl Axis) -> Tensor<T>
    where
        T: Float,
    {
        softmax(&self.raw, axis.written(), true).or_panic().typed()
    }
}

#[track_caller]
pub fn softmax(x: &Raw, axis: i128, log: bool) -> Result<Raw> {
    let name = if log { "log_softmax" } else { "softmax" };
    let axis = axis_index(name, axis, x.shape())?;
    let result = forward(x, axis, log).map_err(|error| error.within(name))?;
    let primitive = || Primitive::Reduction(Reduction::Softmax { axis, log });
    Ok(Op::new(name, &[x]).traced_as(primitive).finish(result, |save| {
        save.result(0);
        move |back: &Backward| back.each(|_| gradient(back, axis, log))
    }))
}

/// The fused loops, if the device has them and the rows are adjacent elements.
fn fused(values: &Raw, gradient: Option<&Raw>, axis: usize, log: bool) -> Result<Option<Array>> {
    if values.array.numel() == 0 {
        return Array::zeros_on(values.device(), values.kind(), values.shape()).map(Some);
    }
    let adjacent = values.shape()[axis + 1..].iter().all(|&size| size == 1);
    let Some(run) = layers::softmax([&values.array])?.filter(|_| adjacent) else { return Ok(None) };
    let gradient = gradient.map(|gradient| gradient.array.dense()).transpose()?;
    let rows =
        SoftmaxRows { values: &values.array.dense()?, gradient: gradient.as_ref(), len: values.shape()[axis], log };
    run(rows)?.cast(values.dtype()).map(Some)
}

fn forward(x: &Raw, axis: usize, log: bool) -> Result<Array> {
    if let Some(result) = fused(x, None, axis, log)? {
        return Ok(result);
    }
    let (wide, along) = (bare(x).widened()?, Along::one(axis));
    let peak = reduce(Reducer::Max, &wide, &along)?;
    let shifted = op!(sub, wide, peak)?;
    let result = if log {
        let sum = reduce(Reducer::Sum, &op!(exp, &shifted)?, &along)?;
        op!(sub, shifted, op!(log, sum)?)?
    } else {
        let powers = op!(exp, shifted)?;
        let sum = reduce(Reducer::Sum, &powers, &along)?;
        op!(div, powers, sum)?
    };
    result.array.cast(x.dtype())
}

fn gradient(back: &Backward, axis: usize, log: bool) -> Result<Raw> {
    let (result, grad) = (back.saved(0), back.grad());
    if !back.is_recording()
        && let Some(gradient) = fused(result, Some(grad), axis, log)?
    {
        return Ok(gradient.into());
    }
    let (y, g, along) = (result.widened()?, grad.widened()?, Along::one(axis));
    let gradient = if log {
        op!(sub, &g, op!(mul, op!(exp, y)?, reduce(Reducer::Sum, &g, &along)?)?)?
    } else {
        op!(mul, op!(sub, &g, reduce(Reducer::Sum, &op!(mul, &g, &y)?, &along)?)?, &y)?
    };
    gradient.cast(grad.dtype())
}
