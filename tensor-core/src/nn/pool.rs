//! Max and average pooling along one axis and along two.

use super::Module;
use crate::dtype::Float;
use crate::error::{OrPanic, Result};
use crate::ir::{Layer, Window};
use crate::layout::Shape;
use crate::ops::layers::{AsImages, per_axis};
use crate::tensor::{Raw, Tensor};

#[derive(Clone, Debug)]
struct Settings {
    kernel: Vec<i128>,
    stride: Vec<i128>,
    padding: Vec<i128>,
    dilation: Vec<i128>,
    ceil: bool,
    count_padding: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Keeps {
    Maximum,
    Mean,
}

impl Settings {
    fn new(kernel: Vec<i128>) -> Settings {
        Settings {
            stride: kernel.clone(),
            kernel,
            padding: vec![0],
            dilation: vec![1],
            ceil: false,
            count_padding: true,
        }
    }

    #[track_caller]
    fn pool(&self, keeps: Keeps, axes: usize, x: &Raw) -> Result<Raw> {
        let name =
            if keeps == Keeps::Maximum { ["max_pool1d", "max_pool2d"] } else { ["avg_pool1d", "avg_pool2d"] }[axes - 1];
        let window = Window {
            kernel: per_axis(name, "kernel", &self.kernel, axes, 1)?,
            stride: per_axis(name, "stride", &self.stride, axes, 1)?,
            padding: per_axis(name, "padding", &self.padding, axes, 0)?,
            dilation: per_axis(name, "dilation", &self.dilation, axes, 1)?,
            ceil: self.ceil,
        };
        let (form, images) = AsImages::new(name, x, axes)?;
        let layer = match keeps {
            Keeps::Maximum => Layer::MaxPool(window),
            Keeps::Mean => Layer::AvgPool { window, count_padding: self.count_padding },
        };
        form.undo(layer.apply_one(name, &[&images])?)
    }
}

macro_rules! poolings {
    ($($function:ident, $layer:ident, $keeps:ident, $axes:literal, $size:literal, $what:literal;)*) => {$(
        #[doc = concat!("The ", $what, " of each window of `[batch, channels, ", $size, "]`.")]
        /// The windows don't overlap.
        ///
        #[doc = concat!("[`", stringify!($layer), "`] has the other settings.")]
        #[track_caller]
        pub fn $function<T: Float>(x: &Tensor<T>, kernel: impl Shape) -> Tensor<T> {
            $layer::new(kernel).forward(x)
        }

        #[doc = concat!("Takes the ", $what, " of each window. A size is one number for every axis, or one for each.")]
        #[derive(Clone, Debug, Module)]
        #[must_use]
        pub struct $layer(#[module(skip)] Settings);

        impl $layer {
            /// A layer with windows of this size.
            pub fn new(kernel: impl Shape) -> $layer {
                $layer(Settings::new(kernel.written_sizes().to_vec()))
            }

            /// The step from one window to the next: by default the size of a window.
            pub fn stride(self, stride: impl Shape) -> $layer {
                $layer(Settings { stride: stride.written_sizes().to_vec(), ..self.0 })
            }

            /// How far the windows may reach past each end of an axis: 0 by default, and half a window at most.
            pub fn padding(self, padding: impl Shape) -> $layer {
                $layer(Settings { padding: padding.written_sizes().to_vec(), ..self.0 })
            }

            /// Whether a last window that does not fit whole is kept. By default it is not.
            pub fn ceil_mode(self, ceil: bool) -> $layer {
                $layer(Settings { ceil, ..self.0 })
            }

            #[doc = concat!("Takes `[batch, channels, ", $size, "]`. The batch axis may be left out.")]
            ///
            /// # Panics
            /// If a setting is out of range, or no window fits.
            #[track_caller]
            pub fn forward<T: Float>(&self, x: &Tensor<T>) -> Tensor<T> {
                self.0.pool(Keeps::$keeps, $axes, &x.raw).or_panic().typed()
            }

            poolings!(@$keeps);
        }
    )*};
    (@Maximum) => {
        /// The step from one element of a window to the next: 1 by default.
        pub fn dilation(self, dilation: impl Shape) -> Self {
            Self(Settings { dilation: dilation.written_sizes().to_vec(), ..self.0 })
        }
    };
    (@Mean) => {
        /// Whether padding counts as zeros in the mean, as it does by default, or is left out.
        pub fn count_include_pad(self, count_padding: bool) -> Self {
            Self(Settings { count_padding, ..self.0 })
        }
    };
}
poolings! {
    max_pool1d, MaxPool1d, Maximum, 1, "length", "maximum";
    max_pool2d, MaxPool2d, Maximum, 2, "height, width", "maximum";
    avg_pool1d, AvgPool1d, Mean, 1, "length", "mean";
    avg_pool2d, AvgPool2d, Mean, 2, "height, width", "mean";
}
