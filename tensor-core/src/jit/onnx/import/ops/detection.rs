//! What detectors do with boxes.

use super::super::call::{Call, dims};
use super::math::{Shaped, add, along, div, full, list, mul, op, plus, positions, reduce, stack, sub, widely};
use super::sliding::slides;
use super::{Operator, operators};
use crate::backend::with_room;
use crate::dtype::DType;
use crate::error::{Result, bail};
use crate::ir::{Layer, Reducer, Reduction};
use crate::tensor::Raw;

pub const OPERATORS: &[Operator] = operators! { |c|
    "NonMaxSuppression/2+3 center_point_box=0|1" => suppress(c),
    "RoiAlign/1+2 coordinate_transformation_mode=half_pixel|output_half_pixel mode=avg|max output_height output_width \
     sampling_ratio spatial_scale" => widely(c.input(0)?, |x| align(c, &x)),
    "DeformConv/5 dilations group kernel_shape offset_group pads strides" => widely(c.input(0)?, |x| deform(c, &x)),
};

fn suppress(c: &Call) -> Result<Raw> {
    let ([batch, classes, count], is_centred) = (dims(c.peek(1)?)?, c.flag("center_point_box")?);
    if c.peek(0)?.shape() != [batch, count, 4] {
        bail!(Shape, "boxes of shape {:?} don't go with scores of {:?}", c.peek(0)?.shape(), c.peek(1)?.shape());
    }
    let (coordinates, scores) = (c.list::<f32>(0)?, c.list::<f32>(1)?);
    let (most, overlap, least) = (c.number_or::<i64>(2, 0)?, c.number_or(3, 0.0)?, c.number_or(4, f32::NEG_INFINITY)?);
    // The low and the high end along each axis.
    let boxes = Vec::from_iter(coordinates.as_chunks::<4>().0.iter().map(|corners| {
        [0, 1].map(|axis| match (corners[axis], corners[2 + axis]) {
            (centre, size) if is_centred => (centre - size / 2.0, centre + size / 2.0),
            (a, b) => (a.min(b), a.max(b)),
        })
    }));
    let area = |sides: [(f32, f32); 2]| sides.iter().map(|(low, high)| (high - low).max(0.0)).product::<f32>();
    let overlaps = |a: [(f32, f32); 2], b: [(f32, f32); 2]| {
        let common = area([0, 1].map(|axis| (a[axis].0.max(b[axis].0), a[axis].1.min(b[axis].1))));
        common > 0.0 && common / (area(a) + area(b) - common) > overlap
    };
    let mut selected = Vec::new();
    for (row, scores) in scores.chunks(count.max(1)).enumerate() {
        let (sample, mut kept) = (row / classes, Vec::<usize>::new());
        let (boxes, passing) = (&boxes[sample * count..], Vec::from_iter((0..count).filter(|&at| scores[at] > least)));
        let keys = list(passing.iter().map(|&at| scores[at]).collect())?;
        let order = Reduction::Argsort { axis: 0, descending: true, count: None }.apply(&keys)?;
        for at in order.array.into_vec::<i64>()?.into_iter().map(|rank| passing[rank as usize]) {
            if kept.len() as i64 >= most {
                break;
            }
            if !kept.iter().any(|&better| overlaps(boxes[better], boxes[at])) {
                kept.push(at);
                selected.extend([sample, row % classes, at].map(|number| number as i64));
            }
        }
    }
    let len = selected.len() / 3;
    list(selected)?.shaped(&[len, 3])
}

/// For each bin of a region along one axis, the two pixels of each point that it samples, and their weights.
fn samples(start: f32, span: f32, bins: usize, ratio: i64, size: usize) -> Result<[Raw; 2]> {
    let (bin, last) = (span / bins as f32, size as f32 - 1.0);
    let per_bin = if ratio > 0 { ratio as usize } else { bin.ceil() as usize };
    let len = crate::layout::count(&[bins, per_bin, 2])?;
    let (mut pixels, mut weights) = (with_room(len)?, with_room(len)?);
    for at in 0..len / 2 {
        let point = start + (at / per_bin) as f32 * bin + ((at % per_bin) as f32 + 0.5) * bin / per_bin as f32;
        let (inside, point) = (f32::from((-1.0..=size as f32).contains(&point)), point.min(last).max(0.0));
        pixels.extend([point as i64, (point + 1.0).min(last) as i64]);
        weights.extend([1.0 - point.fract(), point.fract()].map(|weight| weight * inside));
    }
    Ok([list(pixels)?.shaped(&[bins, 2 * per_bin])?, list(weights)?.shaped(&[bins, 2 * per_bin])?])
}

fn align(c: &Call, x: &Raw) -> Result<Raw> {
    let ([_, channels, height, width], [count, _]) = (dims(x)?, dims(c.peek(1)?)?);
    let (regions, images, scale) = (c.list::<f32>(1)?, c.list::<i64>(2)?, c.float("spatial_scale", 1.0)? as f32);
    if regions.len() != 4 * count || images.len() != count {
        bail!(Shape, "regions of shape {:?} don't go with {} images", c.peek(1)?.shape(), images.len());
    }
    let default = if c.node.opset < 16 { "output_half_pixel" } else { "half_pixel" };
    let (offset, least) = match c.text("coordinate_transformation_mode", default)? {
        "half_pixel" => (0.5, f32::NEG_INFINITY),
        _ => (0.0, 1.0),
    };
    let (bins, ratio) =
        ([c.positive("output_height", 1)?, c.positive("output_width", 1)?], c.int("sampling_ratio", 0)?);
    let zeros = |count| full(x.dtype(), &[count, channels, bins[0], bins[1]], 0.0);
    let (is_mean, mut pooled) = (c.text("mode", "avg")? == "avg", Vec::new());
    for (corners, image) in regions.as_chunks::<4>().0.iter().zip(images) {
        let samples = |axis: usize| {
            let [start, end] = [corners[1 - axis], corners[3 - axis]].map(|corner| corner * scale - offset);
            samples(start, (end - start).max(least), bins[axis], ratio, [height, width][axis])
        };
        let (image, [rows, down], [columns, across]) = (x.select(0, image.into())?, samples(0)?, samples(1)?);
        let [down, across] = [down.cast(x.dtype())?.to(x.device())?, across.cast(x.dtype())?.to(x.device())?];
        pooled.push(match rows.shape()[1] * columns.shape()[1] / 4 {
            0 => zeros(1)?.select(0, 0)?,
            points if is_mean => {
                let strips = Layer::Resample { axis: 1 }.apply_one("roi_align", &[&image, &rows, &down])?;
                div(Layer::Resample { axis: 2 }.apply_one("roi_align", &[&strips, &columns, &across]), points)?
            }
            // As in ONNX Runtime, it is the greatest of the weighted pixels, and not of their sums.
            _ => {
                let pixels = image.take("roi_align", 1, &rows)?.take("roi_align", 3, &columns)?;
                reduce(&mul(pixels, mul(down.unsqueeze(2)?.unsqueeze(3), across))?, Reducer::Max, [2, 4], false)?
            }
        });
    }
    if pooled.is_empty() { zeros(0) } else { stack(&pooled, 0) }
}

/// Samples the input at each tap of each window, moved by its offset, and multiplies those columns by the weight.
fn deform(c: &Call, x: &Raw) -> Result<Raw> {
    let (weight, groups, parts) = (c.input(1)?.widened()?, c.positive("group", 1)?, c.positive("offset_group", 1)?);
    let ([batch, channels, height, width], [filters, _, rows, columns]) = (dims(x)?, dims(&weight)?);
    let slides = slides(c, x.shape(), Some(&[rows, columns]))?;
    let [down, across] = [0, 1].map(|axis| slides[axis].outputs() as usize);
    let offsets = c.input(2)?.widened()?.shaped(&[batch * parts, rows, columns, 2, down, across])?;
    // Along one axis, the pixel on each side of each tap, and its weight, which is 0 outside the image.
    let sides = |axis: usize, size: usize| {
        let (slide, taps, outputs) = (slides[axis], [rows, columns][axis], [down, across][axis]);
        let steps = |len, at, step: i128| mul(along(positions(len)?, at, 5), step);
        let plain =
            add(add(steps(taps, 1 + axis, slide.dilation), steps(outputs, 3 + axis, slide.stride)), -slide.before);
        let point = add(plain?.cast(x.dtype()), offsets.select(3, axis as i128))?.flatten(1, 4)?.unsqueeze(1)?;
        let low = op!(floor, point.detached())?;
        let side = |pixel: Raw, weight: Result<Raw>| -> Result<[Raw; 2]> {
            let is_inside = op!(bitwise_and, op!(ge, &pixel, 0), op!(lt, &pixel, size))?;
            Ok([op!(if_else, &is_inside, pixel, 0)?.cast(DType::Int64)?, op!(if_else, is_inside, weight, 0)?])
        };
        Ok::<_, crate::Error>([side(add(&low, 1)?, sub(&point, &low))?, side(low.clone(), sub(1, sub(point, low)))?])
    };
    let (images, of_columns) = (x.shaped(&[batch * parts, channels / parts, height * width])?, sides(1, width)?);
    let mut taps = full(x.dtype(), &[], 0.0)?;
    for [row, share] in sides(0, height)? {
        for [column, other_share] in &of_columns {
            let places =
                add(mul(&row, width), column)?.expand_written("deform", &[-1, (channels / parts) as i128, -1])?;
            taps = add(taps, mul(images.gather("deform", 2, &places)?, mul(&share, other_share)))?;
        }
    }
    if let Some(mask) = c.optional(4)? {
        taps = mul(taps, mask.widened()?.shaped(&[batch * parts, 1, rows * columns * down * across]))?;
    }
    let taps = taps.shaped(&[batch, groups, channels / groups * rows * columns, down * across])?;
    let sums = weight.flatten(1, 3)?.unflatten(0, &[groups as i128, -1])?.matmul(&taps)?;
    let bias = c.optional(3)?.map(|bias| along(bias.widened()?, 1, 4)).transpose()?;
    plus(sums.shaped(&[batch, filters, down, across])?, bias)
}
