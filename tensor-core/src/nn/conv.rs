//! Convolutions along one axis and along two.

use super::describe::debug_as_shapes;
use super::{Module, init};
use crate::dtype::Float;
use crate::error::{OrPanic, Result, bail};
use crate::layout::Shape;
use crate::ops::layers::conv::{Convolution, name};
use crate::ops::layers::{AsImages, per_axis};
use crate::tensor::{Raw, Tensor};
use std::marker::PhantomData;

/// The settings of [`conv1d`] and [`conv2d`]. A size is one number for every axis, or one for each.
#[derive(Clone, Debug)]
#[must_use]
pub struct ConvOptions {
    stride: Vec<i128>,
    padding: Vec<i128>,
    dilation: Vec<i128>,
    groups: usize,
}

impl Default for ConvOptions {
    fn default() -> ConvOptions {
        ConvOptions { stride: vec![1], padding: vec![0], dilation: vec![1], groups: 1 }
    }
}

/// The settings of a [`Conv1d`] or a [`Conv2d`]. A size is one number for every axis, or one for each.
#[derive(Clone, Debug)]
#[must_use]
pub struct ConvBuilder<M> {
    inputs: usize,
    outputs: usize,
    kernel: Vec<i128>,
    options: ConvOptions,
    bias: bool,
    builds: PhantomData<M>,
}

macro_rules! settings {
    ($($options:ident)?) => {
        /// The step from one output to the next: 1 by default.
        pub fn stride(mut self, stride: impl Shape) -> Self {
            self$(.$options)?.stride = stride.written_sizes().to_vec();
            self
        }

        /// The zeros that are put at each end of an axis: none by default.
        pub fn padding(mut self, padding: impl Shape) -> Self {
            self$(.$options)?.padding = padding.written_sizes().to_vec();
            self
        }

        /// The step from one weight of the kernel to the next: 1 by default.
        pub fn dilation(mut self, dilation: impl Shape) -> Self {
            self$(.$options)?.dilation = dilation.written_sizes().to_vec();
            self
        }

        /// The number of separate convolutions that share out the channels: 1 by default.
        pub fn groups(mut self, groups: usize) -> Self {
            self$(.$options)?.groups = groups;
            self
        }
    };
}

impl ConvOptions {
    /// The default settings.
    pub fn new() -> ConvOptions {
        ConvOptions::default()
    }

    settings!();

    fn resolve(&self, op: &str, axes: usize) -> Result<Convolution> {
        Ok(Convolution {
            stride: per_axis(op, "stride", &self.stride, axes, 1)?,
            padding: per_axis(op, "padding", &self.padding, axes, 0)?,
            dilation: per_axis(op, "dilation", &self.dilation, axes, 1)?,
            groups: self.groups,
        })
    }

    #[track_caller]
    fn convolve(&self, axes: usize, x: &Raw, weight: &Raw, bias: Option<&Raw>) -> Result<Raw> {
        let op = name(axes);
        if weight.rank() != axes + 2 {
            let kernel = if axes == 1 { "length" } else { "height, width" };
            bail!(Shape, "{op}: the weight must be [outputs, inputs / groups, {kernel}], not {:?}", weight.shape());
        }
        let (form, images) = AsImages::new(op, x, axes)?;
        let weight = if axes == 1 { weight.widened()?.unsqueeze(2)? } else { weight.widened()? };
        let bias = if let Some(bias) = bias { Some(bias.widened()?) } else { None };
        form.undo(self.resolve(op, axes)?.apply(axes, &images, &weight, bias.as_ref())?, x)
    }
}

impl<M> ConvBuilder<M> {
    settings!(options);

    /// Whether the layer has a bias. By default it has.
    pub fn bias(self, bias: bool) -> Self {
        ConvBuilder { bias, ..self }
    }

    fn weight_shape(&self, layer: &str, axes: usize) -> Result<Vec<usize>> {
        let (&ConvBuilder { inputs, outputs, .. }, groups) = (self, self.options.groups);
        let kernel = per_axis(layer, "kernel", &self.kernel, axes, 1)?;
        self.options.resolve(layer, axes)?.check(layer, axes, [outputs, inputs, kernel[0], kernel[1]])?;
        if !inputs.is_multiple_of(groups) {
            bail!(Shape, "{layer}: {inputs} input channels can't be split into {groups} groups");
        }
        Ok([&[outputs, inputs / groups], &kernel[2 - axes..]].concat())
    }
}

macro_rules! convolutions {
    ($($function:ident, $layer:ident, $axes:literal, $size:literal;)*) => {$(
        #[doc = concat!("The cross-correlation of `[batch, inputs, ", $size, "]` with a weight of")]
        #[doc = concat!("`[outputs, inputs / groups, ", $size, "]`, plus a bias of `[outputs]`.")]
        /// The batch axis may be left out.
        ///
        /// # Panics
        /// If the shapes and the options don't go together.
        #[track_caller]
        pub fn $function<T: Float>(
            x: &Tensor<T>,
            weight: &Tensor<T>,
            bias: Option<&Tensor<T>>,
            options: &ConvOptions,
        ) -> Tensor<T> {
            options.convolve($axes, &x.raw, &weight.raw, bias.map(|bias| &bias.raw)).or_panic().typed()
        }

        #[doc = concat!("[`", stringify!($function), "`] with a learned weight and bias.")]
        #[derive(Clone, Module)]
        pub struct $layer<T> {
            #[doc = concat!("`[outputs, inputs / groups, ", $size, "]`.")]
            pub weight: Tensor<T>,
            /// `[outputs]`.
            pub bias: Option<Tensor<T>>,
            #[module(skip)]
            options: ConvOptions,
        }

        debug_as_shapes!($layer);

        impl<T: Float> $layer<T> {
            /// A layer from `inputs` channels to `outputs`, with the default settings.
            #[track_caller]
            pub fn new(inputs: usize, outputs: usize, kernel: impl Shape) -> $layer<T> {
                $layer::builder(inputs, outputs, kernel).build()
            }

            /// Like [`new`](Self::new), with settings.
            pub fn builder(inputs: usize, outputs: usize, kernel: impl Shape) -> ConvBuilder<$layer<T>> {
                let kernel = kernel.written_sizes().to_vec();
                ConvBuilder { inputs, outputs, kernel, options: ConvOptions::new(), bias: true, builds: PhantomData }
            }

            #[doc = concat!("Takes `[batch, inputs, ", $size, "]`. The batch axis may be left out.")]
            #[track_caller]
            pub fn forward(&self, x: &Tensor<T>) -> Tensor<T> {
                $function(x, &self.weight, self.bias.as_ref(), &self.options)
            }
        }

        impl<T: Float> ConvBuilder<$layer<T>> {
            /// Makes the layer.
            ///
            /// # Panics
            /// If a size is out of range, or the groups don't divide the channels.
            #[track_caller]
            pub fn build(self) -> $layer<T> {
                let shape = self.weight_shape(stringify!($layer), $axes).or_panic();
                let bound = init::bound(shape[1..].iter().copied().fold(1, usize::saturating_mul));
                let weight = init::uniform(&shape, bound);
                let bias = self.bias.then(|| init::uniform(self.outputs, bound));
                $layer { weight, bias, options: self.options }
            }
        }
    )*};
}
convolutions! {
    conv1d, Conv1d, 1, "length";
    conv2d, Conv2d, 2, "height, width";
}
