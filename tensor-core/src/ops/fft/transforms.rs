//! The transforms along one axis and along several.

use crate::backend::fft::{Form, Transform};
use crate::backend::profile;
use crate::dtype::{DType, Differentiable, Float};
use crate::error::{OrPanic, Result, bail};
use crate::layout::{Axis, Dims, Shape};
use crate::ops::view::distinct_axes;
use crate::tensor::{Backward, Op, Raw, Tensor};

/// The dtype of the spectrum of `T`: `Complex<f64>` for f64 and for itself, and else `Complex<f32>`.
pub type Spectrum<T> = <<T as Differentiable>::FloatPart as Float>::Complex;

/// The discrete Fourier transform of a real or complex tensor along an axis.
///
/// # Panics
/// Like every transform, if the axis is empty.
#[track_caller]
pub fn fft<T: Differentiable>(x: &Tensor<T>, axis: impl Axis) -> Tensor<Spectrum<T>> {
    complex("fft", &x.raw, &[axis.written()], Form::Forward).or_panic().typed()
}

/// The inverse of [`fft`].
#[track_caller]
pub fn ifft<T: Differentiable>(x: &Tensor<T>, axis: impl Axis) -> Tensor<Spectrum<T>> {
    complex("ifft", &x.raw, &[axis.written()], Form::Inverse).or_panic().typed()
}

/// [`fft`] along each of `axes`: `fftn(&image, [-2, -1])`.
#[doc(alias = "fft2")]
#[track_caller]
pub fn fftn<T: Differentiable>(x: &Tensor<T>, axes: impl Shape) -> Tensor<Spectrum<T>> {
    complex("fftn", &x.raw, &axes.written_sizes(), Form::Forward).or_panic().typed()
}

/// The inverse of [`fftn`].
#[doc(alias = "ifft2")]
#[track_caller]
pub fn ifftn<T: Differentiable>(x: &Tensor<T>, axes: impl Shape) -> Tensor<Spectrum<T>> {
    complex("ifftn", &x.raw, &axes.written_sizes(), Form::Inverse).or_panic().typed()
}

/// The first `n / 2 + 1` bins of the [`fft`] of a real tensor. The others are their conjugates.
#[track_caller]
pub fn rfft<T: Float>(x: &Tensor<T>, axis: impl Axis) -> Tensor<Spectrum<T>> {
    from_real("rfft", &x.raw, &[axis.written()]).or_panic().typed()
}

/// The real signal of `len` samples whose [`rfft`] is given. Bins past `len / 2` are dropped, and missing ones
/// are zero.
#[track_caller]
pub fn irfft<T: Differentiable>(spectrum: &Tensor<T>, len: usize, axis: impl Axis) -> Tensor<T::Part> {
    to_real("irfft", &spectrum.raw, len, &[axis.written()]).or_panic().typed()
}

/// [`rfft`] along the last of `axes`, and [`fft`] along the others.
#[doc(alias = "rfft2")]
#[track_caller]
pub fn rfftn<T: Float>(x: &Tensor<T>, axes: impl Shape) -> Tensor<Spectrum<T>> {
    from_real("rfftn", &x.raw, &axes.written_sizes()).or_panic().typed()
}

/// The inverse of [`rfftn`], with `len` samples along the last of `axes`.
#[doc(alias = "irfft2")]
#[track_caller]
pub fn irfftn<T: Differentiable>(spectrum: &Tensor<T>, len: usize, axes: impl Shape) -> Tensor<T::Part> {
    to_real("irfftn", &spectrum.raw, len, &axes.written_sizes()).or_panic().typed()
}

fn checked(op: &str, x: &Raw, axes: &[i128]) -> Result<Dims> {
    let axes = distinct_axes(op, axes, x.shape())?;
    match axes.iter().find(|&&axis| x.shape()[axis] == 0) {
        Some(axis) => bail!(Shape, "{op}: axis {axis} of shape {:?} has no elements to transform", x.shape()),
        None => Ok(axes),
    }
}

/// The axis of the half spectrum.
fn half_spectrum_axis(op: &str, x: &Raw, axes: &[i128]) -> Result<usize> {
    let Some(&last) = checked(op, x, axes)?.last() else { bail!(Shape, "{op}: needs at least one axis") };
    Ok(last)
}

pub fn default_transform(form: Form, len: usize) -> Transform {
    let scale = if matches!(form, Form::Inverse | Form::ToReal) { 1.0 / len as f64 } else { 1.0 };
    Transform { form, len, scale, paired: 1.0 }
}

#[track_caller]
fn complex(op: &'static str, x: &Raw, axes: &[i128], form: Form) -> Result<Raw> {
    let mut result = x.cast(if x.dtype().part() == DType::Float64 { DType::Complex128 } else { DType::Complex64 })?;
    for axis in checked(op, x, axes)?.into_iter().rev() {
        result = along(op, &result, axis, default_transform(form, x.shape()[axis]))?;
    }
    Ok(result)
}

#[track_caller]
pub fn from_real(op: &'static str, x: &Raw, axes: &[i128]) -> Result<Raw> {
    let last = half_spectrum_axis(op, x, axes)?;
    let half = along(op, &x.widened()?, last, default_transform(Form::FromReal, x.shape()[last]))?;
    complex(op, &half, &axes[..axes.len() - 1], Form::Forward)
}

#[track_caller]
pub fn to_real(op: &'static str, x: &Raw, len: usize, axes: &[i128]) -> Result<Raw> {
    let last = half_spectrum_axis(op, x, axes)?;
    if len == 0 {
        bail!(Shape, "{op}: the signal needs at least one sample");
    }
    let mut half = complex(op, x, &axes[..axes.len() - 1], Form::Inverse)?;
    let mut pads = vec![(0, 0); x.rank()];
    pads[last].1 = (len / 2 + 1) as i128 - x.shape()[last] as i128;
    if pads[last].1 != 0 {
        half = half.pad(&pads, &Raw::zero(half.kind())?).map_err(|error| error.within(op))?;
    }
    along(op, &half, last, default_transform(Form::ToReal, len))?.cast(x.dtype().part())
}

#[track_caller]
fn along(op: &'static str, x: &Raw, axis: usize, transform: Transform) -> Result<Raw> {
    let _op = profile::op(op);
    let mut order: Dims = (0..x.rank()).collect();
    order.swap(axis, x.rank() - 1);
    let rows = transform.run(&x.array.view(x.array.layout().permute(&order))).map_err(|error| error.within(op))?;
    profile::ran(op, [&x.array, &rows]);
    Ok(Op::new(op, &[x]).finish(rows.view(rows.layout().permute(&order)), |_| {
        move |back: &Backward| back.each(|_| along(op, back.grad(), axis, transform.adjoint()))
    }))
}
