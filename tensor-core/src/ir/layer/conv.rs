//! The settings and the shape rule of a convolution.

use super::user_axes;
use crate::error::{Result, bail};

/// The settings of a convolution, for the two axes of an image.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Convolution {
    pub stride: [usize; 2],
    pub padding: [usize; 2],
    pub dilation: [usize; 2],
    pub groups: usize,
}

/// The shapes of a convolution, which agree with each other.
#[derive(Clone, Copy)]
pub struct ConvGeometry {
    pub input: [usize; 4],
    pub weight: [usize; 4],
    pub output: [usize; 4],
    pub stride: [usize; 2],
    pub padding: [usize; 2],
    pub dilation: [usize; 2],
    pub groups: usize,
}

impl Convolution {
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

    pub fn geometry(self, op: &str, x: &[usize], weight: &[usize], bias: Option<&[usize]>) -> Result<ConvGeometry> {
        let (axes, Convolution { stride, padding, dilation, groups }) = (user_axes(op), self);
        let (Ok(input), Ok(weight)) = (<[usize; 4]>::try_from(x), <[usize; 4]>::try_from(weight)) else {
            bail!(Shape, "{op}: input {x:?} and weight {weight:?} must have four axes");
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
        if bias.is_some_and(|bias| bias != &weight[..1]) {
            check_bias(op, &shown_weight(), weight[0], bias)?;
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
        let output = [input[0], weight[0], height, width];
        Ok(ConvGeometry { input, weight, output, stride, padding, dilation, groups })
    }

    /// The result's shape for volumes, with this `[stride, padding, dilation]` along their depth.
    pub fn volume_shape(
        self,
        op: &str,
        depth: [usize; 3],
        x: &[usize],
        weight: &[usize],
        bias: Option<&[usize]>,
    ) -> Result<[usize; 5]> {
        let ([stride, padding, dilation], groups) = (depth, self.groups);
        let (&[batch, channels, _, height, width], &[filters, own_channels, planes, rows, columns]) = (x, weight)
        else {
            bail!(Shape, "{op}: input {x:?} and weight {weight:?} must have five axes");
        };
        if [planes, rows, columns, stride, dilation].contains(&0) {
            bail!(Value, "{op}: the kernel, the stride and the dilation must be positive");
        }
        if own_channels.checked_mul(groups) != Some(channels) {
            bail!(
                Shape,
                "{op}: an input of shape {x:?} does not have the channels of a weight of {weight:?} with groups = {groups}"
            );
        }
        let (paddings, dilations) =
            ([padding, self.padding[0], self.padding[1]], [dilation, self.dilation[0], self.dilation[1]]);
        let reach = [0, 1, 2].map(|axis| (weight[2 + axis] as u128 - 1) * dilations[axis] as u128 + 1);
        let padded = [0, 1, 2].map(|axis| x[2 + axis] as u128 + 2 * paddings[axis] as u128);
        if (0..3).any(|axis| reach[axis] > padded[axis]) {
            bail!(
                Shape,
                "{op}: the kernel spans {reach:?}, but an input of shape {x:?} is only {padded:?} with padding"
            );
        }
        check_bias(op, weight, filters, bias)?;
        let sizes = [channels.max(1), planes, rows, columns].map(|size| size as u128).into_iter().chain(padded);
        if sizes.fold(1, u128::saturating_mul) > isize::MAX as u128 {
            bail!(Shape, "{op}: with a padding of {paddings:?}, the element count overflows");
        }
        let image =
            self.geometry(op, &[batch, channels, height, width], &[filters, own_channels, rows, columns], None)?;
        Ok([batch, filters, (padded[0] - reach[0]) as usize / stride + 1, image.output[2], image.output[3]])
    }

    /// The shape of the images of this `size` that the convolution maps to the shape of `x`.
    pub fn transposed_shape(
        self,
        op: &str,
        size: [usize; 2],
        x: &[usize],
        weight: &[usize],
        bias: Option<&[usize]>,
    ) -> Result<[usize; 4]> {
        let (&[batch, ..], &[_, own_channels, _, _]) = (x, weight) else {
            bail!(Shape, "{op}: input {x:?} and weight {weight:?} must have four axes");
        };
        let shape = [batch, own_channels.saturating_mul(self.groups), size[0], size[1]];
        crate::layout::count(&shape).map_err(|error| error.within(op))?;
        if self.geometry(op, &shape, weight, None)?.output != x {
            bail!(Shape, "{op}: an input of shape {x:?} and a weight of {weight:?} can't give the sizes {size:?}");
        }
        check_bias(op, weight, shape[1], bias).map(|()| shape)
    }
}

/// `weight` is only shown.
fn check_bias(op: &str, weight: &[usize], channels: usize, bias: Option<&[usize]>) -> Result<()> {
    match bias.filter(|bias| *bias != [channels]) {
        Some(bias) => bail!(Shape, "{op}: a weight of shape {weight:?} needs a bias of [{channels}], not {bias:?}"),
        None => Ok(()),
    }
}
