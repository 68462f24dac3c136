//! The frequencies of a spectrum's bins, and their order.

use crate::dtype::{Element, Float};
use crate::error::OrPanic;
use crate::layout::Shape;
use crate::ops::view::distinct_axes;
use crate::tensor::{Tensor, trace};

/// The frequency of each bin of the [`fft`](super::fft) of `len` samples that are `spacing` apart: 0, the positive
/// ones, then the negative ones.
#[track_caller]
pub fn fftfreq<T: Float>(len: usize, spacing: f64) -> Tensor<T> {
    let cycles = |bin: usize| if bin < len.div_ceil(2) { bin as f64 } else { bin as f64 - len as f64 };
    tabulated(len, |bin| cycles(bin) / (len as f64 * spacing))
}

/// The frequency of each bin of the [`rfft`](super::rfft) of `len` samples that are `spacing` apart.
#[track_caller]
pub fn rfftfreq<T: Float>(len: usize, spacing: f64) -> Tensor<T> {
    tabulated(len / 2 + 1, |bin| bin as f64 / (len as f64 * spacing))
}

/// Values that are computed in f64 on the host, and rounded once.
#[track_caller]
pub fn tabulated<T: Float>(len: usize, value: impl Fn(usize) -> f64) -> Tensor<T> {
    Tensor::from_vec((0..len).map(|at| T::cast_from_f64(value(at))).collect(), [len])
}

/// Rolls one axis, or each of a list, so that frequency 0 is in the middle.
#[track_caller]
pub fn fftshift<T: Element>(x: &Tensor<T>, axes: impl Shape) -> Tensor<T> {
    shifted("fftshift", x, &axes.written_sizes(), 1)
}

/// The inverse of [`fftshift`], from which it differs at odd lengths.
#[track_caller]
pub fn ifftshift<T: Element>(x: &Tensor<T>, axes: impl Shape) -> Tensor<T> {
    shifted("ifftshift", x, &axes.written_sizes(), -1)
}

#[track_caller]
fn shifted<T: Element>(op: &'static str, x: &Tensor<T>, axes: &[i128], direction: i64) -> Tensor<T> {
    let mut result = x.clone();
    for axis in distinct_axes(op, axes, x.raw.shape()).or_panic() {
        trace::read_size(op, &x.raw, Some(axis));
        result = result.roll((x.raw.shape()[axis] / 2) as i64 * direction, axis);
    }
    result
}
