//! Convolutions along one, two and three axes, and transposed ones.

use super::describe::debug_as_shapes;
use super::{Module, init};
use crate::dtype::Float;
use crate::error::{OrPanic, Result, bail};
use crate::ir::Convolution;
use crate::layout::Shape;
use crate::ops::layers::resample::each_axis;
use crate::ops::layers::{AsImages, per_axis};
use crate::tensor::{Raw, Tensor};
use std::marker::PhantomData;

/// The settings of [`conv2d`] and its kin. A size is one number for every axis, or one for each.
#[derive(Clone, Debug)]
#[must_use]
pub struct ConvOptions {
    pub(super) stride: Vec<i128>,
    pub(super) padding: Vec<i128>,
    pub(super) dilation: Vec<i128>,
    output_padding: Vec<i128>,
    groups: usize,
}

impl Default for ConvOptions {
    fn default() -> ConvOptions {
        ConvOptions { stride: vec![1], padding: vec![0], dilation: vec![1], output_padding: vec![0], groups: 1 }
    }
}

/// The settings of a [`Conv2d`] or one of its kin. A size is one number for every axis, or one for each.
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

        /// For a transposed convolution, the positions that are added at the end of each axis of the result, which
        /// picks among the sizes that a stride makes alike: none by default.
        pub fn output_padding(mut self, padding: impl Shape) -> Self {
            self$(.$options)?.output_padding = padding.written_sizes().to_vec();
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

    /// The settings for the last two axes, checked against a weight. The first of three has its own
    /// `[stride, padding, dilation]`, and a transposed convolution its output padding.
    fn resolve(&self, form: Form, weight: &[usize]) -> Result<(Convolution, [usize; 3], [usize; 2])> {
        let Form { op, axes, transposed } = form;
        let mut depth = [1, 0, 1];
        let mut plane = |at: usize, name: &str, written: &[i128]| {
            if axes < 3 {
                return per_axis(op, name, written, axes, depth[at]);
            }
            let sizes = each_axis(op, name, written, axes)?;
            if at != 1 && sizes.contains(&0) {
                bail!(Value, "{op}: the {name} must be positive, but it is {sizes:?}");
            }
            depth[at] = sizes[0];
            Ok([sizes[1], sizes[2]])
        };
        let (stride, padding) = (plane(0, "stride", &self.stride)?, plane(1, "padding", &self.padding)?);
        let convolution =
            Convolution { stride, padding, dilation: plane(2, "dilation", &self.dilation)?, groups: self.groups };
        let image = [weight[0], weight[1], if axes == 1 { 1 } else { weight[axes] }, weight[axes + 1]];
        if transposed {
            let extra = per_axis(op, "output padding", &self.output_padding, axes, 0)?;
            return convolution.check_transposed(op, axes, extra, image).map(|()| (convolution, depth, extra));
        }
        if self.output_padding.iter().any(|&size| size != 0) {
            bail!(Value, "{op}: only a transposed convolution has an output padding");
        }
        if axes == 3 && weight[2..].contains(&0) {
            bail!(Value, "{op}: the kernel must be positive, but it is {:?}", &weight[2..]);
        }
        convolution.check(op, axes.min(2), image).map(|()| (convolution, depth, [0; 2]))
    }

    #[track_caller]
    fn convolve(&self, form: Form, x: &Raw, weight: &Raw, bias: Option<&Raw>) -> Result<Raw> {
        let Form { op, axes, transposed } = form;
        let sizes = ["length", "height, width", "depth, height, width"][axes - 1];
        if weight.rank() != axes + 2 {
            let channels = if transposed { "inputs, outputs" } else { "outputs, inputs" };
            bail!(Shape, "{op}: the weight must be [{channels} / groups, {sizes}], not {:?}", weight.shape());
        }
        let (convolution, depth, extra) = self.resolve(form, weight.shape())?;
        if axes == 3 {
            return match x.rank() {
                4 => convolution.of_volumes(depth, &x.unsqueeze(0)?, weight, bias)?.select(0, 0),
                5 => convolution.of_volumes(depth, x, weight, bias),
                _ => bail!(
                    Shape,
                    "{op}: the input must be [batch, channels, {sizes}] or [channels, {sizes}], not {:?}",
                    x.shape()
                ),
            };
        }
        let weight = if axes == 1 { weight.unsqueeze(2)? } else { weight.clone() };
        let (images_of, images) = AsImages::new(op, x, axes)?;
        let result = match transposed {
            true => convolution.transposed((op, axes), extra, [&images, &weight], bias)?,
            false => convolution.apply(axes, &images, &weight, bias)?,
        };
        images_of.undo(result)
    }
}

/// Which convolution it is, and what errors call it.
#[derive(Clone, Copy)]
struct Form {
    op: &'static str,
    axes: usize,
    transposed: bool,
}

impl<M> ConvBuilder<M> {
    settings!(options);

    /// Whether the layer has a bias. By default it has.
    pub fn bias(self, bias: bool) -> Self {
        ConvBuilder { bias, ..self }
    }

    fn weight_shape(&self, form: Form) -> Result<Vec<usize>> {
        let (Form { op, axes, transposed }, groups) = (form, self.options.groups);
        let kernel = match axes {
            3 => each_axis(op, "kernel", &self.kernel, axes)?.to_vec(),
            _ => per_axis(op, "kernel", &self.kernel, axes, 1)?[2 - axes..].to_vec(),
        };
        let (whole, split, role) =
            if transposed { (self.inputs, self.outputs, "output") } else { (self.outputs, self.inputs, "input") };
        self.options.resolve(form, &[&[whole, split], &kernel[..]].concat())?;
        if !split.is_multiple_of(groups) {
            bail!(Shape, "{op}: {split} {role} channels can't be split into {groups} groups");
        }
        Ok([&[whole, split / groups], &kernel[..]].concat())
    }
}

macro_rules! convolutions {
    ($($function:ident, $layer:ident, $axes:literal, $size:literal, $transposed:literal, $what:literal, $channels:literal;)*) => {$(
        #[doc = concat!("The ", $what, " of `[batch, inputs, ", $size, "]` with a weight of")]
        #[doc = concat!("`[", $channels, " / groups, ", $size, "]`, plus a bias of `[outputs]`.")]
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
            let form = Form { op: stringify!($function), axes: $axes, transposed: $transposed };
            options.convolve(form, &x.raw, &weight.raw, bias.map(|bias| &bias.raw)).or_panic().typed()
        }

        #[doc = concat!("[`", stringify!($function), "`] with a learned weight and bias.")]
        #[derive(Clone, Module)]
        pub struct $layer<T> {
            #[doc = concat!("`[", $channels, " / groups, ", $size, "]`.")]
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
            pub fn forward(&self, x: &Tensor<T> /* of the layer's dtype: pass `&x.cast()` */) -> Tensor<T> {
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
                let form = Form { op: stringify!($layer), axes: $axes, transposed: $transposed };
                let shape = self.weight_shape(form).or_panic();
                let bound = init::bound(shape[1..].iter().copied().fold(1, usize::saturating_mul));
                let weight = init::uniform(&shape, bound);
                let bias = self.bias.then(|| init::uniform(self.outputs, bound));
                $layer { weight, bias, options: self.options }
            }
        }
    )*};
}
convolutions! {
    conv1d, Conv1d, 1, "length", false, "cross-correlation", "outputs, inputs";
    conv2d, Conv2d, 2, "height, width", false, "cross-correlation", "outputs, inputs";
    conv3d, Conv3d, 3, "depth, height, width", false, "cross-correlation", "outputs, inputs";
    conv_transpose1d, ConvTranspose1d, 1, "length", true, "transposed convolution", "inputs, outputs";
    conv_transpose2d, ConvTranspose2d, 2, "height, width", true, "transposed convolution", "inputs, outputs";
}
