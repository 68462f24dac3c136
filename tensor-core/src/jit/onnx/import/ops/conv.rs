//! Convolutions.

use super::super::call::{Call, dims, size, sizes};
use super::elementwise::activation;
use super::math::{Shaped, along, cat, full, narrow, op, pad_along, plus, positions};
use super::sliding::{Slide, all_padding, as_images, padded, pair, per_axis, slides, windows, written};
use super::{Operator, operators};
use crate::error::{Result, bail};
use crate::ir::{Convolution, Layer};
use crate::tensor::Raw;

pub const OPERATORS: &[Operator] = operators! { |c|
    "Conv/3 auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER dilations group kernel_shape pads strides" => {
        conv(c, &c.input(0)?, &c.input(1)?, c.optional(2)?)
    },
    "ms.FusedConv/4 auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER dilations group kernel_shape pads strides \
     activation=Relu|Tanh|Sigmoid|LeakyRelu|HardSigmoid|Clip activation_params" => {
        let sum = plus(conv(c, &c.input(0)?, &c.input(1)?, c.optional(2)?)?, c.optional(3)?)?;
        let given = c.floats("activation_params")?.unwrap_or_default();
        activation(c.text("activation", "Affine")?, sum, [0, 1].map(|at| given.get(at).map(|&value| value.into())))
    },
    "ConvTranspose/3 auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER dilations group kernel_shape output_padding \
     output_shape pads strides" => transposed(c),
    "CausalConvWithState/4/2 dilation activation=none|silu|swish" => {
        let (x, weight, dilation) = (c.input(0)?, c.input(1)?, c.positive("dilation", 1)?);
        let ([_, groups, len], [_, _, kernel]) = (dims(&x)?, dims(&weight)?);
        let history = kernel.saturating_sub(1).saturating_mul(dilation);
        let all = match c.optional(3)? {
            Some(past) => cat(&[past, x.clone()], 2)?,
            None => pad_along(&x, 2, (history as i128, 0), 0.0)?,
        };
        let convolution = Convolution { stride: [1; 2], padding: [0; 2], dilation: [1, dilation], groups };
        let (weight, bias) = (weight.unsqueeze(2)?, c.optional(2)?);
        let y = if len == 0 { x } else { as_images(&all, |all| convolution.apply(1, all, &weight, bias.as_ref()))? };
        Ok(vec![if c.text("activation", "none")? == "none" { y } else { op!(silu, y)? }, narrow(&all, 2, len, history)?])
    },
    "Col2Im/1+2 dilations pads strides" => {
        let (x, image, block) = (c.input(0)?, c.shape(1)?, c.shape(2)?);
        let slides = slides(c, &[&[1, 1], &image[..]].concat(), Some(&block))?;
        let whole = sizes(&Vec::from_iter(slides.iter().map(|slide| (slide.before + slide.size + slide.after) as i64)))?;
        let len = crate::layout::count(&whole)?;
        // The place in the padded image of each element of each block.
        let places = windows(&positions(len)?.shaped(&[&[1, 1], &whole[..]].concat())?, &slides)?;
        let ([batch, rows, blocks], taps) = (dims(&x)?, block.iter().product::<usize>());
        let places = places.shaped(&[blocks, taps])?.transpose(0, 1)?.flatten(0, 1)?;
        let columns = x.shaped(&[batch, rows / taps, taps * blocks])?;
        let sums = full(x.dtype(), &[batch, rows / taps, len], 0.0)?.to(x.device())?.index_add(2, &places, &columns)?;
        padded(&sums.shaped(&[&[batch, rows / taps], &whole[..]].concat())?, &slides, 0.0, |slide| (-slide.before, -slide.after))
    },
};

fn settings(slides: &[Slide], groups: usize) -> Convolution {
    Convolution {
        stride: pair(slides, 1, |slide| slide.stride),
        padding: pair(slides, 0, |slide| slide.before),
        dilation: pair(slides, 1, |slide| slide.dilation),
        groups,
    }
}

pub fn conv(c: &Call, x: &Raw, weight: &Raw, bias: Option<Raw>) -> Result<Raw> {
    let slides = slides(c, x.shape(), Some(weight.shape().get(2..).unwrap_or_default()))?;
    convolve(x, weight, bias, slides, c.positive("group", 1)?)
}

fn convolve(x: &Raw, weight: &Raw, bias: Option<Raw>, mut slides: Vec<Slide>, groups: usize) -> Result<Raw> {
    let mut x = x.clone();
    if slides.iter().any(|slide| slide.before != slide.after || slide.before < 0) {
        x = padded(&x, &slides, 0.0, all_padding)?;
        slides.iter_mut().for_each(|slide| slide.before = 0);
    }
    let (convolution, bias) = (settings(&slides, groups), bias.as_ref());
    match slides[..] {
        [_] => as_images(&x, |x| convolution.apply(1, x, &weight.unsqueeze(2)?, bias)),
        [_, _] => convolution.apply(2, &x, weight, bias),
        [depth, _, _] => {
            convolution.of_volumes([depth.stride, depth.before, depth.dilation].map(|n| n as usize), &x, weight, bias)
        }
        _ => bail!(Shape, "it can convolve along three axes at most, not {}", slides.len()),
    }
}

fn transposed(c: &Call) -> Result<Raw> {
    let (x, weight, bias, groups) = (c.input(0)?, c.input(1)?, c.optional(2)?, c.positive("group", 1)?);
    let mut slides = written(c, x.shape(), Some(weight.shape().get(2..).unwrap_or_default()))?;
    let (axes, auto) = (slides.len(), c.text("auto_pad", "NOTSET")?);
    let wanted = c.ints("output_shape")?.filter(|shape| shape.len() >= axes).map(|shape| &shape[shape.len() - axes..]);
    let (extras, mut lens) = (per_axis(c, "output_padding", axes, 0)?, Vec::new());
    for (at, slide) in slides.iter_mut().enumerate() {
        let whole = (slide.size - 1) * slide.stride + slide.reach();
        let len =
            wanted.map(|shape| shape[at].into()).or(auto.starts_with("SAME").then_some(slide.size * slide.stride));
        if let Some(len) = len {
            slide.centre((whole + extras[at] - len).max(0), auto == "SAME_UPPER");
        }
        lens.push(size(len.unwrap_or(whole + extras[at] - slide.before - slide.after).try_into().unwrap_or(-1))?);
        // From here on it is what is cut from the end of the whole result.
        slide.after = whole - slide.before - lens[at] as i128;
    }
    if axes > 2 {
        return as_convolution(&x, &weight, bias, slides, groups);
    }
    let weight = if axes == 1 { weight.unsqueeze(2)? } else { weight };
    let apply = |slides: &[Slide], bias: Option<&Raw>| {
        let size =
            pair(slides, 1, |slide| (slide.size - 1) * slide.stride + slide.reach() - slide.before - slide.after);
        let layer = Layer::ConvTranspose { convolution: settings(slides, groups), size };
        let op = ["conv_transpose1d", "conv_transpose2d"][axes - 1];
        as_images(&x, |x| layer.apply_one(op, &Vec::from_iter([x, &weight].into_iter().chain(bias))))
    };
    if slides.iter().all(|slide| (0..slide.stride).contains(&(slide.before - slide.after))) {
        return apply(&slides, bias.as_ref());
    }
    let whole = apply(&Vec::from_iter(slides.iter().map(|&slide| Slide { before: 0, after: 0, ..slide })), None)?;
    let cut = padded(&whole, &slides, 0.0, |slide| (-slide.before, -slide.after))?;
    plus(cut, bias.map(|bias| along(bias, 1, axes + 2)).transpose()?)
}

/// The inputs, spread out among zeros, meet the mirrored kernel.
fn as_convolution(x: &Raw, weight: &Raw, bias: Option<Raw>, mut slides: Vec<Slide>, groups: usize) -> Result<Raw> {
    let mut spread = x.clone();
    for (slide, axis) in slides.iter_mut().zip(2..) {
        let gaps = pad_along(&spread.unsqueeze(axis + 1)?, axis as usize + 1, (0, slide.stride - 1), 0.0)?;
        spread = gaps.flatten(axis, axis + 1)?;
        let (before, after) = (slide.reach() - 1 - slide.before, slide.reach() - slide.stride - slide.after);
        *slide = Slide { before, after, stride: 1, ..*slide };
    }
    let grouped = weight.unflatten(0, &[groups as i128, -1])?.transpose(1, 2)?.flatten(0, 1)?;
    convolve(&spread, &grouped.flip(&Vec::from_iter(2..weight.rank() as i128))?, bias, slides, groups)
}
