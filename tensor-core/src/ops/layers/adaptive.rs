//! Pooling to a given size.

use super::resample::{Length, Span, each_axis, has_free};
use super::{AsImages, at_dtype, typed};
use crate::dtype::Float;
use crate::error::{Result, bail};
use crate::ir::{Layer, Window};
use crate::layout::{Dims, Keep};
use crate::tensor::Raw;

/// Keeps the `greatest` of each window along the last `axes`, or else its mean.
#[track_caller]
pub fn pooled(op: &'static str, x: &Raw, axes: usize, size: &[i128], greatest: bool) -> Result<Raw> {
    let (shape, sizes) = (x.shape(), each_axis(op, "size", size, axes)?);
    if !(axes + 1..=axes + 2).contains(&shape.len()) {
        bail!(Shape, "{op}: the input must have perhaps a batch axis, then channels and {axes} more, not {shape:?}");
    }
    let first = shape.len() - axes;
    if shape[first..].contains(&0) || sizes.contains(&0) {
        bail!(Shape, "{op}: the last axes of shape {shape:?} can't be pooled to {sizes:?}");
    }
    if !greatest && sizes.iter().all(|&size| size == 1) {
        return at_dtype!(x, mean(&x.widened()?, first)).cast(x.dtype());
    }
    if axes < 3 && !has_free(x, axes) && shape[first..].iter().zip(&sizes).all(|(old, &new)| old.is_multiple_of(new)) {
        // The windows are alike, and don't overlap.
        let mut kernel = [1; 2];
        (0..axes).for_each(|axis| kernel[2 - axes + axis] = shape[first + axis] / sizes[axis]);
        let window = Window { kernel, stride: kernel, padding: [0; 2], dilation: [1; 2], ceil: false };
        let (form, images) = AsImages::new(op, x, axes)?;
        let layer = if greatest { Layer::MaxPool(window) } else { Layer::AvgPool { window, count_padding: true } };
        return form.undo(layer.apply_one(op, &[&images])?);
    }
    let mut result = x.widened()?;
    for (axis, &size) in (first..shape.len()).zip(&sizes).rev() {
        let span = Span::new(op, &result, axis, Length::Exactly(size))?;
        result = at_dtype!(result, along(&span, axis, greatest))?;
    }
    result.cast(x.dtype())
}

#[track_caller]
fn mean<F: Float>(x: &Raw, first: usize) -> Raw {
    typed::<F>(x).mean(Keep(&(first..x.rank()).collect::<Dims>()[..])).raw
}

#[track_caller]
fn along<F: Float>(span: &Span, axis: usize, greatest: bool) -> Result<Raw> {
    if !greatest {
        return Ok(span.averaged::<F>()?.raw);
    }
    // A short window repeats its last element. As in PyTorch, the first of equal ones gets the gradient.
    let (positions, ends) = span.windows()?;
    let windows = span.take::<F>(&positions.minimum(ends - 1))?;
    Ok(windows.gather(axis + 1, &windows.argmax(Keep(axis + 1))).select(axis + 1, 0).raw)
}
