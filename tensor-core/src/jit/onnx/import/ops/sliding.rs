//! How the window of a convolution or a pooling slides, along any number of axes.

use super::super::call::Call;
use super::math::pad;
use crate::error::{Result, bail};
use crate::layout::Cut;
use crate::tensor::Raw;

/// Along one axis. No size is above 2^31, so the arithmetic on them can't overflow.
#[derive(Clone, Copy)]
pub struct Slide {
    pub size: i128,
    pub kernel: i128,
    pub stride: i128,
    pub dilation: i128,
    pub before: i128,
    pub after: i128,
    /// The padding that only the last window of `ceil_mode` reaches.
    pub overhang: i128,
}

impl Slide {
    pub fn reach(self) -> i128 {
        (self.kernel - 1) * self.dilation + 1
    }

    pub fn outputs(self) -> i128 {
        (self.size + self.before + self.after + self.overhang - self.reach()).div_euclid(self.stride) + 1
    }

    /// Shares a `total` padding between the sides. The odd one goes after, if `upper`.
    pub fn centre(&mut self, total: i128, upper: bool) {
        let half = total.div_euclid(2);
        (self.before, self.after) = if upper { (half, total - half) } else { (total - half, half) };
    }
}

/// A list with `len` entries, each at least `least`, which is also the default.
pub fn per_axis(c: &Call, name: &str, len: usize, least: i64) -> Result<Vec<i128>> {
    match c.ints(name)?.filter(|list| !list.is_empty()) {
        None => Ok(vec![least.into(); len]),
        Some(list) if list.len() == len && list.iter().all(|value| (least..1 << 31).contains(value)) => {
            Ok(list.iter().map(|&value| value.into()).collect())
        }
        Some(list) => bail!(Value, "its {name} must be {len} numbers from {least} to 2^31, not {list:?}"),
    }
}

/// The node's attributes as they are written, for an input of this `shape`.
pub fn written(c: &Call, shape: &[usize], kernel: Option<&[usize]>) -> Result<Vec<Slide>> {
    let [_, _, sizes @ ..] = shape else { bail!(Shape, "it needs [batch, channels, ..], not {shape:?}") };
    let axes = sizes.len();
    let kernel = match kernel {
        Some(kernel) => kernel.iter().map(|&size| size as i128).collect(),
        None => per_axis(c, "kernel_shape", axes, 1)?,
    };
    if axes == 0 || kernel.len() != axes || !kernel.iter().all(|size| (1..1 << 31).contains(size)) {
        bail!(Shape, "a kernel of {kernel:?} does not suit an input of shape {shape:?}");
    }
    let (strides, dilations) = (per_axis(c, "strides", axes, 1)?, per_axis(c, "dilations", axes, 1)?);
    let pads = if c.text("auto_pad", "")? == "VALID" { vec![0; 2 * axes] } else { per_axis(c, "pads", 2 * axes, 0)? };
    let slide = |at: usize| Slide {
        size: sizes[at] as i128,
        kernel: kernel[at],
        stride: strides[at],
        dilation: dilations[at],
        before: pads[at],
        after: pads[axes + at],
        overhang: 0,
    };
    Ok((0..axes).map(slide).collect())
}

/// With `auto_pad` and `ceil_mode` worked into the padding.
pub fn slides(c: &Call, shape: &[usize], kernel: Option<&[usize]>) -> Result<Vec<Slide>> {
    let (mut slides, auto) = (written(c, shape, kernel)?, c.text("auto_pad", "NOTSET")?);
    for slide in &mut slides {
        let slack = slide.size + slide.before + slide.after - slide.reach();
        if auto.starts_with("SAME") {
            let last = (slide.size - 1).div_euclid(slide.stride) * slide.stride;
            slide.centre((last + slide.reach() - slide.size).max(0), auto == "SAME_UPPER");
        } else if c.flag("ceil_mode")? && auto != "VALID" {
            // A window that hangs over the end must start before the padding does.
            let overhang = (-slack).rem_euclid(slide.stride);
            slide.overhang = if slack + overhang < slide.size + slide.before { overhang } else { 0 };
        }
        if slide.outputs() < 1 {
            bail!(Shape, "a window that spans {} does not fit in an input of shape {shape:?}", slide.reach());
        }
    }
    Ok(slides)
}

/// Pads all but the first two axes by what `sides` gives.
pub fn padded(x: &Raw, slides: &[Slide], value: f64, sides: fn(&Slide) -> (i128, i128)) -> Result<Raw> {
    pad(x, &Vec::from_iter([(0, 0); 2].into_iter().chain(slides.iter().map(sides))), value)
}

pub fn all_padding(slide: &Slide) -> (i128, i128) {
    (slide.before, slide.after + slide.overhang)
}

/// The windows of an input that is padded already: `[batch, channels, outputs.., kernel..]`.
pub fn windows(x: &Raw, slides: &[Slide]) -> Result<Raw> {
    slides.iter().zip(2..).try_fold(x.clone(), |x, (slide, axis)| {
        let spans = x.unfold(axis, slide.reach() as usize, slide.stride as usize)?;
        spans.slice("windows", &Cut::Range { start: 0, end: None, step: slide.dilation }.along(x.rank()))
    })
}

/// A setting for the last two axes. A line is an image of one row, whose setting is `unused`.
pub fn pair(slides: &[Slide], unused: usize, setting: fn(&Slide) -> i128) -> [usize; 2] {
    [2, 1].map(|back| slides.len().checked_sub(back).map_or(unused, |at| setting(&slides[at]) as usize))
}

/// Runs `layer` on images, whose one row stands for a line.
pub fn as_images(x: &Raw, layer: impl FnOnce(&Raw) -> Result<Raw>) -> Result<Raw> {
    if x.rank() == 3 { layer(&x.unsqueeze(2)?)?.squeeze(2) } else { layer(x) }
}
