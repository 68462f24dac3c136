//! Resizing, and sampling at any positions.

use super::super::call::{Call, dims};
use super::math::{Shaped, along, list, op};
use super::shape::axes_or_all;
use super::{Operator, operators};
use crate::backend::with_room;
use crate::dtype::{DType, Float};
use crate::error::{Result, bail};
use crate::ir::{GridFilter, GridSample, Layer};
use crate::nn::{GridPadding, affine_grid};
use crate::ops::layers::{at_dtype, typed};
use crate::tensor::Raw;

pub const OPERATORS: &[Operator] = operators! { |c|
    "Resize/1+3 antialias axes cubic_coeff_a exclude_outside extrapolation_value mode=nearest|linear|cubic \
     coordinate_transformation_mode=half_pixel|half_pixel_symmetric|pytorch_half_pixel|align_corners|asymmetric|\
     tf_half_pixel_for_nn|tf_crop_and_resize keep_aspect_ratio_policy=stretch|not_larger|not_smaller \
     nearest_mode=round_prefer_floor|round_prefer_ceil|floor|ceil" => resize(c, c.node.opset < 11),
    "Upsample/1+1 mode=nearest|linear|bilinear scales" => resize(c, true),
    "GridSample/2 align_corners mode=nearest|linear|bilinear|cubic|bicubic padding_mode=zeros|border|reflection" => {
        sample(c)
    },
    "ms.GridSample/2 align_corners mode=nearest|bilinear|bicubic padding_mode=zeros|border|reflection" => sample(c),
    "AffineGrid/1+1 align_corners" => {
        fn grid<F: Float>(theta: &Raw, size: &[usize], align_corners: bool) -> Raw {
            affine_grid(&typed::<F>(theta), size, align_corners).raw
        }
        let (theta, size) = (c.input(0)?, c.shape(1)?);
        let [batch, rows, columns] = dims(&theta)?;
        if !theta.dtype().is_float() || !matches!(rows, 2 | 3) || [rows + 1, rows + 2, batch] != [columns, size.len(), *size.first().unwrap_or(&0)] {
            bail!(Shape, "{} matrices of shape {:?} can't give a grid of {size:?}", theta.dtype(), theta.shape());
        }
        at_dtype!(theta, grid(&theta.widened()?, &size, c.flag("align_corners")?)).cast(theta.dtype())
    },
};

/// One axis of a resize. Its arithmetic is in f32, since ONNX Runtime's rounding decides which pixel is nearest.
struct Stretch {
    axis: usize,
    old: usize,
    new: usize,
    scale: f32,
    crop: [f32; 2],
}

impl Stretch {
    /// Where an output lies in the input.
    fn source(&self, mode: &str, at: usize) -> f32 {
        let (at, last, steps, scale) = (at as f32, self.old as f32 - 1.0, self.new as f32 - 1.0, self.scale);
        let ([start, end], centred) = (self.crop, (at + 0.5) / scale - 0.5);
        match mode {
            "asymmetric" => at / scale,
            "tf_half_pixel_for_nn" => (at + 0.5) / scale,
            "align_corners" | "pytorch_half_pixel" if self.new == 1 => 0.0,
            "align_corners" => at * last / steps,
            "tf_crop_and_resize" if self.new == 1 => 0.5 * (start + end) * last,
            "tf_crop_and_resize" => start * last + at * (end - start) * last / steps,
            "half_pixel_symmetric" => {
                self.old as f32 / 2.0 * (1.0 - self.new as f32 / (scale * self.old as f32)) + centred
            }
            _ => centred,
        }
    }
}

fn stretches(c: &Call, x: &Raw, is_old: bool) -> Result<Vec<Stretch>> {
    let (axes, floats) =
        (axes_or_all(x, c.ints("axes")?)?, |at| c.optional_list::<f32>(at).map(Option::unwrap_or_default));
    let mut scales =
        c.floats("scales")?.map_or_else(|| floats(if is_old { 1 } else { 2 }), |scales| Ok(scales.into()))?;
    let mut lens = if c.has(3) { c.shape(3)? } else { Vec::new() };
    let crops = c.text("coordinate_transformation_mode", "")? == "tf_crop_and_resize";
    let (crop, old) = (if crops { floats(1)? } else { Vec::new() }, |at: usize| x.shape()[axes[at]]);
    if lens.len() == axes.len() {
        scales = (0..axes.len())
            .map(|at| if old(at) == lens[at] { 1.0 } else { lens[at] as f32 / old(at) as f32 })
            .collect();
        let common = match c.text("keep_aspect_ratio_policy", "stretch")? {
            "not_larger" => scales.iter().copied().reduce(f32::min),
            "not_smaller" => scales.iter().copied().reduce(f32::max),
            _ => None,
        };
        if let Some(scale) = common {
            scales.fill(scale);
            lens = (0..axes.len()).map(|at| (scale * old(at) as f32).round() as usize).collect();
        }
    } else if scales.len() == axes.len() && scales.iter().all(|&scale| scale > 0.0) {
        lens = (0..axes.len())
            .map(|at| if scales[at] == 1.0 { old(at) } else { (scales[at] * old(at) as f32) as usize })
            .collect();
    } else {
        bail!(Value, "neither the scales {scales:?} nor the sizes {lens:?} suit {} axes", axes.len());
    }
    let stretch = |(at, &axis): (usize, &usize)| {
        let crop = [(at, 0.0), (axes.len() + at, 1.0)].map(|(at, whole)| crop.get(at).copied().unwrap_or(whole));
        Stretch { axis, old: old(at), new: lens[at], scale: scales[at], crop }
    };
    let changes = |each: &Stretch| each.old != each.new || each.scale != 1.0 || each.crop != [0.0, 1.0];
    Ok(axes.iter().enumerate().map(stretch).filter(changes).collect())
}

/// Before opset 11 the scales are the second input, and the coordinates are asymmetric.
fn resize(c: &Call, is_old: bool) -> Result<Raw> {
    let (mut x, mode) = (c.input(0)?, c.text("mode", "nearest")?);
    let coordinates = c.text("coordinate_transformation_mode", if is_old { "asymmetric" } else { "half_pixel" })?;
    let (dtype, stretches, mut outside) = (x.dtype(), stretches(c, &x, is_old)?, Vec::new());
    if mode != "nearest" {
        x = x.cast(if dtype == DType::Float64 { dtype } else { DType::Float32 })?;
    }
    // The last axis goes first, while the tensor is small if it grows.
    for stretch in stretches.iter().rev() {
        let (mut sources, last) = (with_room(stretch.new)?, stretch.old as f32 - 1.0);
        sources.extend((0..stretch.new).map(|at| stretch.source(coordinates, at)));
        if stretch.old == 0 {
            bail!(Shape, "axis {} is empty, so it has nothing to resize", stretch.axis);
        }
        if coordinates == "tf_crop_and_resize" {
            let marks = list(sources.iter().map(|&source| source < 0.0 || source > last).collect())?;
            outside.push(along(marks, stretch.axis, x.rank())?);
        }
        x = if mode == "nearest" {
            let old_rounding = if stretch.scale < 1.0 { "ceil" } else { "floor" };
            let rounding = c.text("nearest_mode", if is_old { old_rounding } else { "round_prefer_floor" })?;
            let nearest = |source: &f32| match rounding {
                "floor" => source.floor(),
                "ceil" => source.ceil(),
                "round_prefer_ceil" => (source + 0.5).floor(),
                _ => (source - 0.5).ceil(),
            };
            let picks = sources.iter().map(|source| (nearest(source) as i64).clamp(0, stretch.old as i64 - 1));
            x.take("resize", stretch.axis as i128, &list(picks.collect())?)?
        } else {
            filtered(c, &x, stretch, &sources, mode == "cubic")?
        };
    }
    for marks in outside {
        x = op!(if_else, marks, super::math::full(x.dtype(), &[], c.float("extrapolation_value", 0.0)?), x)?;
    }
    x.cast(dtype)
}

fn filtered(c: &Call, x: &Raw, stretch: &Stretch, sources: &[f32], is_cubic: bool) -> Result<Raw> {
    let (a, excludes) = (c.float("cubic_coeff_a", -0.75)?, c.flag("exclude_outside")?);
    let filter = |distance: f64| match distance.abs() {
        near @ ..=1.0 if is_cubic => ((a + 2.0) * near - (a + 3.0)) * near * near + 1.0,
        far @ ..2.0 if is_cubic => ((a * far - 5.0 * a) * far + 8.0 * a) * far - 4.0 * a,
        distance => (1.0 - distance).max(0.0),
    };
    // Antialiasing widens the filter as the axis shrinks.
    let scale = if c.flag("antialias")? && !sources.is_empty() { f64::from(stretch.scale).min(1.0) } else { 1.0 };
    let reach = ((if is_cubic { 2.0 } else { 1.0 } / scale).ceil() as i64).min(1 << 30);
    let (shape, last) = ([sources.len(), 2 * reach as usize], stretch.old as i64 - 1);
    let len = crate::layout::count(&shape)?;
    let (mut taps, mut weights) = (with_room(len)?, with_room(len)?);
    for &source in sources {
        let (first, start) = (i64::from(source.floor() as i32) + 1 - reach, weights.len());
        for tap in first..first + 2 * reach {
            let is_read = !excludes || (0..=last).contains(&tap);
            weights.push(if is_read { filter((tap as f64 - f64::from(source)) * scale) } else { 0.0 });
            taps.push(tap.clamp(0, last));
        }
        let total: f64 = weights[start..].iter().sum();
        weights[start..].iter_mut().for_each(|weight| *weight /= if total == 0.0 { 1.0 } else { total });
    }
    let weights = list(weights)?.shaped(&shape)?.cast(x.dtype())?.to(x.device())?;
    Layer::Resample { axis: stretch.axis }.apply_one("resize", &[x, &list(taps)?.shaped(&shape)?, &weights])
}

fn sample(c: &Call) -> Result<Raw> {
    let filter = match c.text("mode", "linear")? {
        "nearest" => GridFilter::Nearest,
        "linear" | "bilinear" => GridFilter::Linear,
        _ => GridFilter::Cubic,
    };
    let padding = match c.text("padding_mode", "zeros")? {
        "zeros" => GridPadding::Zeros,
        "border" => GridPadding::Border,
        _ => GridPadding::Reflection,
    };
    let (x, grid) = (c.input(0)?, c.input(1)?);
    let common = if x.dtype() == grid.dtype() && x.dtype().is_float() { x.dtype() } else { DType::Float32 };
    let layer = Layer::GridSample(GridSample { filter, padding, align_corners: c.flag("align_corners")? });
    layer.apply_one("grid_sample", &[&x.cast(common)?, &grid.cast(common)?])?.cast(x.dtype())
}
