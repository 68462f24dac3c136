//! The convolution primitive. It and its two gradients are each other's derivatives, so it has every order.

use super::{composed, typed};
use crate::backend::layers::{self, ConvGeometry as Geometry};
use crate::dtype::Float;
use crate::error::{Result, bail};
use crate::ir::{Layer, Primitive};
use crate::tensor::{Backward, Op, Raw};

/// The settings of a convolution, for the two axes of an image.
#[derive(Clone, Copy)]
pub struct Convolution {
    pub stride: [usize; 2],
    pub padding: [usize; 2],
    pub dilation: [usize; 2],
    pub groups: usize,
    /// Whether the operands were widened from a half type.
    pub of_halves: bool,
}

pub fn name(axes: usize) -> &'static str {
    if axes == 1 { "conv1d" } else { "conv2d" }
}

impl Convolution {
    /// `axes` is 1 if the first axis of the image is not the user's. It only words the errors.
    #[track_caller]
    pub fn apply(self, axes: usize, x: &Raw, weight: &Raw, bias: Option<&Raw>) -> Result<Raw> {
        output(name(axes), self.geometry(axes, x, weight, bias)?, x, weight, bias)
    }

    /// The transposed map, from `x` to the input of this `shape` that would give its shape.
    #[track_caller]
    pub fn spread(self, op: &str, axes: usize, x: &Raw, weight: &Raw, shape: [usize; 4]) -> Result<Raw> {
        let geometry = x.zeros_of(&shape).and_then(|input| self.geometry(axes, &input, weight, None));
        input_gradient(geometry.map_err(|error| error.within(op))?, weight, x).map_err(|error| error.within(op))
    }

    /// Checks the settings, and the weight's shape against them.
    pub fn check(self, op: &str, axes: usize, weight: [usize; 4]) -> Result<()> {
        for (name, sizes) in [("stride", &self.stride[..]), ("dilation", &self.dilation), ("kernel", &weight[2..])] {
            if sizes.contains(&0) {
                bail!(Value, "{op}: the {name} must be positive, but it is {:?}", &sizes[2 - axes..]);
            }
        }
        if self.groups == 0 || !weight[0].is_multiple_of(self.groups) {
            bail!(Shape, "{op}: {} output channels can't be split into {} groups", weight[0], self.groups);
        }
        Ok(())
    }

    fn geometry(self, axes: usize, x: &Raw, weight: &Raw, bias: Option<&Raw>) -> Result<Geometry> {
        let (op, Convolution { stride, padding, dilation, groups, of_halves }) = (name(axes), self);
        let (Ok(input), Ok(weight)) = (<[usize; 4]>::try_from(x.shape()), <[usize; 4]>::try_from(weight.shape()))
        else {
            bail!(Shape, "{op}: input {:?} and weight {:?} must have four axes", x.shape(), weight.shape());
        };
        self.check(op, axes, weight)?;
        let [shown_input, shown_weight] =
            [input, weight].map(|shape| move || [&shape[..2], &shape[4 - axes..]].concat());
        if weight[1].checked_mul(groups) != Some(input[1]) {
            bail!(
                Shape,
                "{op}: an input of shape {:?} has {} channels, but a weight of {:?} with groups = {groups} takes {}",
                shown_input(),
                input[1],
                shown_weight(),
                weight[1] as u128 * groups as u128
            );
        }
        if let Some(bias) = bias.filter(|bias| bias.shape() != &weight[..1]) {
            bail!(
                Shape,
                "{op}: a weight of shape {:?} needs a bias of {:?}, not {:?}",
                shown_weight(),
                &weight[..1],
                bias.shape()
            );
        }
        let [padded, reach] = [
            [0, 1].map(|axis| input[2 + axis] as u128 + 2 * padding[axis] as u128),
            [0, 1].map(|axis| (weight[2 + axis] as u128 - 1) * dilation[axis] as u128 + 1),
        ];
        if (0..2).any(|axis| reach[axis] > padded[axis]) {
            let (reach, padded) = (&reach[2 - axes..], &padded[2 - axes..]);
            bail!(
                Shape,
                "{op}: the kernel spans {reach:?}, but an input of shape {:?} is only {padded:?} with padding",
                shown_input()
            );
        }
        let sizes = [input[1].max(1) as u128, (weight[2] * weight[3]) as u128, padded[0], padded[1]];
        if sizes.into_iter().fold(1, u128::saturating_mul) > isize::MAX as u128 {
            bail!(Shape, "{op}: with a padding of {:?}, the element count overflows", &padding[2 - axes..]);
        }
        let [height, width] = [0, 1].map(|axis| (padded[axis] - reach[axis]) as usize / stride[axis] + 1);
        Ok(Geometry {
            input,
            weight,
            output: [input[0], weight[0], height, width],
            stride,
            padding,
            dilation,
            groups,
            of_halves,
        })
    }
}

#[track_caller]
fn output(op: &'static str, geometry: Geometry, x: &Raw, weight: &Raw, bias: Option<&Raw>) -> Result<Raw> {
    let inputs: Vec<&Raw> = [x, weight].into_iter().chain(bias).collect();
    let kernels = layers::conv(inputs.iter().map(|input| &input.array)).map_err(|error| error.within(op))?;
    let result = (kernels.forward)(&geometry, &x.array, &weight.array, bias.map(|bias| &bias.array))
        .map_err(|error| error.within(op))?;
    let Geometry { stride, padding, dilation, groups, .. } = geometry;
    let primitive = || Primitive::Layer(Layer::Conv { stride, padding, dilation, groups });
    Ok(Op::new(op, &inputs).traced_as(primitive).finish(result, |save| {
        // Each gradient reads only the other input.
        let (x, weight) = (save.needs(1).then(|| save.tensor(x)), save.needs(0).then(|| save.tensor(weight)));
        move |back: &Backward| {
            let saved = |index: Option<usize>| back.saved(index.expect("it was saved for this gradient"));
            back.each(|input| match input {
                0 => input_gradient(geometry, saved(weight), back.grad()),
                1 => weight_gradient(geometry, saved(x), back.grad()),
                _ => Ok(composed!(back.grad(), bias_gradient(back.grad()))),
            })
        }
    }))
}

fn bias_gradient<F: Float>(grad: &Raw) -> Raw {
    typed::<F>(grad).sum([0, 2, 3]).raw
}

#[track_caller]
fn input_gradient(geometry: Geometry, weight: &Raw, grad: &Raw) -> Result<Raw> {
    let result = (layers::conv([&grad.array])?.input_gradient)(&geometry, &weight.array, &grad.array)?;
    Ok(Op::new("conv_input_gradient", &[weight, grad]).finish(result, |save| {
        let (weight, grad) = (save.tensor(weight), save.tensor(grad));
        move |back: &Backward| {
            back.each(|input| match input {
                0 => weight_gradient(geometry, back.grad(), back.saved(grad)),
                _ => output("conv2d", geometry, back.grad(), back.saved(weight), None),
            })
        }
    }))
}

fn weight_gradient(geometry: Geometry, x: &Raw, grad: &Raw) -> Result<Raw> {
    let result = (layers::conv([&grad.array])?.weight_gradient)(&geometry, &x.array, &grad.array)?;
    Ok(Op::new("conv_weight_gradient", &[x, grad]).finish(result, |save| {
        let (x, grad) = (save.tensor(x), save.tensor(grad));
        move |back: &Backward| {
            back.each(|input| match input {
                0 => input_gradient(geometry, back.grad(), back.saved(grad)),
                _ => output("conv2d", geometry, back.saved(x), back.grad(), None),
            })
        }
    }))
}
