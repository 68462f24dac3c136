//! The patches that a convolution would see, as columns, and their sum back into an image.

use super::ConvOptions;
use crate::backend::profile;
use crate::dtype::{Element, Number, Scalar};
use crate::error::{OrPanic, Result, bail};
use crate::layout::{Ellipsis, Shape, Step};
use crate::ops::layers::per_axis;
use crate::tensor::{Raw, Tensor};

/// From images of `[batch, channels, height, width]` to `[batch, channels * kernel area, patches]`. The batch axis may
/// be left out. Of the options, the stride, the padding and the dilation count.
///
/// ```
/// use tensor_core::{nn, prelude::*};
///
/// let image = Tensor::<i32>::arange(0, 6, 1).reshape([1, 2, 3]);
/// let columns = nn::unfold(&image, 2, &nn::ConvOptions::new());
/// assert_eq!(columns.t().to_vec(), [0, 1, 3, 4, 1, 2, 4, 5]);
/// ```
///
/// # Panics
/// If the input has other axes, or no patch fits in it.
#[doc(alias = "im2col", alias = "Unfold")]
#[track_caller]
pub fn unfold<T: Element>(x: &Tensor<T>, kernel: impl Shape, options: &ConvOptions) -> Tensor<T> {
    let _op = profile::op("unfold");
    let shape = x.raw.shape();
    assert!(matches!(shape.len(), 3 | 4), "unfold: needs [batch, channels, height, width], or no batch, not {shape:?}");
    let size = *shape.last_chunk().expect("it has the axes");
    let [down, across] = Side::both("unfold", size, &kernel.written_sizes(), options).or_panic();
    let padded = if down.padding + across.padding == 0 {
        x.clone()
    } else {
        x.pad([across.padding, across.padding, down.padding, down.padding], 0)
    };
    // Each step turns the last axis but one into patches, and adds the taps as a last axis.
    let rows = padded.unfold(-2, down.span, down.stride).slice((Ellipsis, Step(.., down.dilation)));
    let patches = rows.unfold(-2, across.span, across.stride).slice((Ellipsis, Step(.., across.dilation)));
    patches.movedim([-2, -1], [-4, -3]).contiguous().flatten(-5, -3).flatten(-2, -1)
}

/// The adjoint of [`unfold`]: adds the columns up into images of `size`. Where patches overlap, their values are summed.
///
/// # Panics
/// Unless the input has the shape that `unfold` gives for such images.
#[doc(alias = "col2im", alias = "Fold")]
#[track_caller]
pub fn fold<T: Number>(x: &Tensor<T>, size: impl Shape, kernel: impl Shape, options: &ConvOptions) -> Tensor<T> {
    folded(&x.raw, &size.written_sizes(), &kernel.written_sizes(), options).or_panic().typed()
}

#[track_caller]
fn folded(x: &Raw, size: &[i128], kernel: &[i128], options: &ConvOptions) -> Result<Raw> {
    const OP: &str = "fold";
    let _op = profile::op(OP);
    let size = per_axis(OP, "size", size, 2, 0)?;
    let [down, across] = Side::both(OP, size, kernel, options)?;
    let (taps, patches) = (down.taps.saturating_mul(across.taps), down.patches.saturating_mul(across.patches));
    if !matches!(*x.shape(), [rows, columns] | [_, rows, columns] if rows.is_multiple_of(taps) && columns == patches) {
        bail!(Shape, "{OP}: images of size {size:?} need [.., channels * {taps}, {patches}], not {:?}", x.shape());
    }
    let places =
        (down.places(x).unsqueeze(1).unsqueeze(3) * across.padded + across.places(x).unsqueeze(1)).flatten(0, -1);
    let values = x.unflatten(-2, &[-1, taps as i128])?.flatten(-2, -1)?;
    let [height, width] = [down.padded, across.padded].map(|size| size as i128);
    let mut shape = vec![-1; x.rank()];
    shape[x.rank() - 1] = height.saturating_mul(width);
    let zeros = values.narrow(OP, -1, 0, 1)?.full_like(x.kind(), Scalar::Integer(0))?.expand_written(OP, &shape)?;
    let images = zeros.index_add(-1, &places.raw, &values)?.unflatten(-1, &[height, width])?;
    let rows = images.narrow(OP, -2, down.padding as i128, size[0] as i128)?;
    rows.narrow(OP, -1, across.padding as i128, size[1] as i128)
}

/// How the patches lie along one axis of an image.
struct Side {
    taps: usize,
    stride: usize,
    padding: usize,
    dilation: usize,
    /// From the first tap to the last.
    span: usize,
    padded: usize,
    patches: usize,
}

impl Side {
    fn both(op: &str, size: [usize; 2], kernel: &[i128], options: &ConvOptions) -> Result<[Side; 2]> {
        let setting = |name, written| per_axis(op, name, written, 2, 0);
        let (kernel, stride) = (setting("kernel", kernel)?, setting("stride", &options.stride)?);
        let (padding, dilation) = (setting("padding", &options.padding)?, setting("dilation", &options.dilation)?);
        if [kernel, stride, dilation].as_flattened().contains(&0) {
            bail!(Value, "{op}: the kernel {kernel:?}, stride {stride:?} and dilation {dilation:?} must be above 0");
        }
        let side = |axis: usize| {
            let (taps, stride, padding, dilation) = (kernel[axis], stride[axis], padding[axis], dilation[axis]);
            let span = (taps - 1).saturating_mul(dilation).saturating_add(1);
            let padded = padding.saturating_mul(2).saturating_add(size[axis]);
            if span > padded {
                bail!(Shape, "{op}: a patch that spans {span} does not fit in {size:?} with a padding of {padding}");
            }
            Ok(Side { taps, stride, padding, dilation, span, padded, patches: (padded - span) / stride + 1 })
        };
        Ok([side(0)?, side(1)?])
    }

    /// The position of each tap of each patch, as `[taps, patches]`.
    #[track_caller]
    fn places(&self, like: &Raw) -> Tensor<i64> {
        let all = like.positions("fold", self.padded).or_panic();
        all.unfold(0, self.span, self.stride).slice((.., Step(.., self.dilation))).t()
    }
}
