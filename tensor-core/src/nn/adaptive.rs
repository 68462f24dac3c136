//! Pooling to a given size, along one, two or three axes.

use super::Module;
use crate::dtype::Float;
use crate::error::OrPanic;
use crate::layout::Shape;
use crate::ops::layers::adaptive::pooled;
use crate::tensor::Tensor;

macro_rules! poolings {
    ($($function:ident, $layer:ident, $axes:literal, $sizes:literal, $what:literal, $greatest:literal;)*) => {$(
        #[doc = concat!("The ", $what, " of each window of `[batch, channels, ", $sizes, "]`, with as many windows as")]
        /// `size` says: one number for every axis, or one for each. They overlap where it does not divide the axis.
        /// The batch axis may be left out.
        ///
        /// # Panics
        /// If an old or a new size is 0.
        #[track_caller]
        pub fn $function<T: Float>(x: &Tensor<T>, size: impl Shape) -> Tensor<T> {
            $layer::new(size).forward(x)
        }

        #[doc = concat!("[`", stringify!($function), "`] as a layer.")]
        #[derive(Clone, Debug, Module)]
        #[must_use]
        pub struct $layer(Vec<i128>);

        impl $layer {
            /// A layer whose results have this size.
            pub fn new(size: impl Shape) -> $layer {
                $layer(size.written_sizes().to_vec())
            }

            #[doc = concat!("Takes `[batch, channels, ", $sizes, "]`. The batch axis may be left out.")]
            #[track_caller]
            pub fn forward<T: Float>(&self, x: &Tensor<T>) -> Tensor<T> {
                pooled(stringify!($function), &x.raw, $axes, &self.0, $greatest).or_panic().typed()
            }
        }
    )*};
}
poolings! {
    adaptive_avg_pool1d, AdaptiveAvgPool1d, 1, "length", "mean", false;
    adaptive_avg_pool2d, AdaptiveAvgPool2d, 2, "height, width", "mean", false;
    adaptive_avg_pool3d, AdaptiveAvgPool3d, 3, "depth, height, width", "mean", false;
    adaptive_max_pool1d, AdaptiveMaxPool1d, 1, "length", "maximum", true;
    adaptive_max_pool2d, AdaptiveMaxPool2d, 2, "height, width", "maximum", true;
    adaptive_max_pool3d, AdaptiveMaxPool3d, 3, "depth, height, width", "maximum", true;
}
