//! The pooling primitives. Each gradient is a linear map whose own is its transpose, so they have every order.

use crate::backend::layers::{self, NOWHERE, PoolGeometry as Geometry};
use crate::error::{Result, bail};
use crate::ir::{Layer, Primitive, Window};
use crate::tensor::{Backward, Op, Raw, trace};

pub const MAX: [&str; 2] = ["max_pool1d", "max_pool2d"];
pub const AVERAGE: [&str; 2] = ["avg_pool1d", "avg_pool2d"];

/// `axes` is 1 if the first axis of the image is not the user's. It only words the errors.
fn geometry(op: &str, axes: usize, window: Window, x: &Raw) -> Result<Geometry> {
    let Window { kernel, stride, padding, dilation, ceil } = window;
    let Ok(input) = <[usize; 4]>::try_from(x.shape()) else {
        bail!(Shape, "{op}: the input must have four axes, not {:?}", x.shape());
    };
    let shown = |sizes: &[usize]| sizes[sizes.len() - axes..].to_vec();
    for (name, sizes) in [("kernel", kernel), ("stride", stride), ("dilation", dilation)] {
        if sizes.iter().any(|&size| size == 0 || i32::try_from(size).is_err()) {
            bail!(Value, "{op}: the {name} must be positive and below 2^31, but it is {:?}", shown(&sizes));
        }
    }
    if (0..2).any(|axis| padding[axis] > kernel[axis] / 2) {
        bail!(
            Value,
            "{op}: the padding, {:?}, can be at most half of the kernel, {:?}",
            shown(&padding),
            shown(&kernel)
        );
    }
    if !(1..NOWHERE as usize).contains(&(input[2] * input[3])) {
        bail!(Shape, "{op}: a channel needs from 1 to 2^32 - 2 elements, but its shape is {:?}", shown(&input));
    }
    let sizes = [0, 1].map(|axis| {
        let [size, kernel, stride, padding, dilation] =
            [input[2 + axis], kernel[axis], stride[axis], padding[axis], dilation[axis]].map(|n| n as i64);
        let slack = size + 2 * padding - (kernel - 1) * dilation - 1 + if ceil { stride - 1 } else { 0 };
        let count = slack.div_euclid(stride) + 1;
        // A window that hangs over the end must start before the padding does.
        (count - i64::from(ceil && (count - 1) * stride >= size + padding)).max(0) as usize
    });
    if sizes.contains(&0) {
        let (kernel, input) = (shown(&kernel), shown(&input));
        bail!(
            Shape,
            "{op}: a kernel of {kernel:?} does not fit in a channel of shape {input:?}, so the result is empty"
        );
    }
    Ok(Geometry { window, input, output: [input[0], input[1], sizes[0], sizes[1]] })
}

#[track_caller]
pub fn max(axes: usize, window: Window, x: &Raw) -> Result<Raw> {
    let geometry = geometry(MAX[axes - 1], axes, window, x)?;
    let (name, inputs) = (MAX[axes - 1], [x]);
    let op = Op::new(name, &inputs);
    let [maxima, places] =
        (layers::pool(&x.array)?.max)(&geometry, &x.array, op.is_tracked()).map_err(|error| error.within(name))?;
    Ok(op.traced_as(|| Primitive::Layer(Layer::MaxPool(window))).finish(maxima, |save| {
        save.tensor(&places.into());
        move |back: &Backward| {
            // A trace would take the places for constants.
            trace::refuse("the gradient of max pooling");
            back.each(|_| route(geometry, back.grad(), back.saved(0), true))
        }
    }))
}

/// Moves values from the places of the maxima, or `back` to them.
fn route(geometry: Geometry, values: &Raw, places: &Raw, back: bool) -> Result<Raw> {
    let kernels = layers::pool(&values.array)?;
    let result = if back { kernels.scatter } else { kernels.gather }(&geometry, &values.array, &places.array)?;
    Ok(Op::new("max_pool_gradient", &[values]).finish(result, |save| {
        save.tensor(places);
        move |pass: &Backward| pass.each(|_| route(geometry, pass.grad(), pass.saved(0), !back))
    }))
}

#[track_caller]
pub fn average(axes: usize, window: Window, count_padding: bool, x: &Raw) -> Result<Raw> {
    averaged(AVERAGE[axes - 1], geometry(AVERAGE[axes - 1], axes, window, x)?, count_padding, x)
}

#[track_caller]
fn averaged(op: &'static str, geometry: Geometry, count_padding: bool, x: &Raw) -> Result<Raw> {
    let result =
        (layers::pool(&x.array)?.average)(&geometry, &x.array, count_padding).map_err(|error| error.within(op))?;
    let primitive = || Primitive::Layer(Layer::AvgPool { window: geometry.window, count_padding });
    Ok(Op::new(op, &[x])
        .traced_as(primitive)
        .finish(result, |_| move |back: &Backward| back.each(|_| spread(op, geometry, count_padding, back.grad()))))
}

fn spread(op: &'static str, geometry: Geometry, count_padding: bool, grad: &Raw) -> Result<Raw> {
    let result = (layers::pool(&grad.array)?.spread)(&geometry, &grad.array, count_padding)?;
    Ok(Op::new("avg_pool_gradient", &[grad])
        .finish(result, |_| move |back: &Backward| back.each(|_| averaged(op, geometry, count_padding, back.grad()))))
}
