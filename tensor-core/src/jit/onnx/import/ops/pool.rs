//! Pooling.

use super::super::call::Call;
use super::math::{Shaped, add, div, full, mul, op, positions, reduce, widely};
use super::sliding::{Slide, all_padding, as_images, padded, pair, slides, windows, written};
use super::{Operator, operators};
use crate::dtype::DType;
use crate::error::{Result, bail};
use crate::ir::{Layer, Reducer, Window};
use crate::tensor::Raw;

pub const OPERATORS: &[Operator] = operators! { |c|
    "MaxPool/1/2 auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER ceil_mode dilations kernel_shape pads storage_order \
     strides" => max_pool(c),
    "AveragePool/1 auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER ceil_mode count_include_pad dilations kernel_shape \
     pads strides" => average_pool(c, c.input(0)?),
    "LpPool/1 auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER ceil_mode dilations kernel_shape p pads strides" => {
        let slides = slides(c, c.peek(0)?.shape(), None)?;
        p_norm(c, |powers| pooled(&padded(&powers, &slides, 0.0, all_padding)?, &slides, Reducer::Sum))
    },
    "GlobalAveragePool/1" => whole(c.peek(0)?, Reducer::Mean),
    "GlobalMaxPool/1" => whole(c.peek(0)?, Reducer::Max),
    "GlobalLpPool/1 p" => p_norm(c, |powers| whole(&powers, Reducer::Sum)),
    "MaxUnpool/2+1 kernel_shape pads strides" => {
        let x = c.input(0)?;
        let len = |slide: &Slide| ((slide.size - 1) * slide.stride + slide.kernel - slide.before - slide.after) as usize;
        let sizes = Vec::from_iter(written(c, x.shape(), None)?.iter().map(len));
        let shape = if c.has(2) { c.shape(2)? } else { [&x.shape()[..2], &sizes].concat() };
        let zeros = full(x.dtype(), &[crate::layout::count(&shape)?], 0.0)?.to(c.device)?;
        let places = c.input(1)?.cast(DType::Int64)?.flatten(0, -1)?;
        zeros.scatter("unpool", 0, &places, &x.flatten(0, -1)?, false)?.shaped(&shape)
    },
};

pub fn whole(x: &Raw, reducer: Reducer) -> Result<Raw> {
    reduce(x, reducer, 2..x.rank(), true)
}

/// Of an input that is padded already.
fn pooled(x: &Raw, slides: &[Slide], reducer: Reducer) -> Result<Raw> {
    reduce(&windows(x, slides)?, reducer, x.rank()..x.rank() + slides.len(), false)
}

fn p_norm(c: &Call, sum: impl FnOnce(Raw) -> Result<Raw>) -> Result<Raw> {
    let p = c.positive("p", 2)? as f64;
    widely(c.input(0)?, |x| op!(pow, sum(op!(pow, op!(abs, x), p)?), p.recip()))
}

/// The window of our own layers, if they can take these slides.
fn window(slides: &[Slide]) -> Option<Window> {
    let window = Window {
        kernel: pair(slides, 1, |slide| slide.kernel),
        stride: pair(slides, 1, |slide| slide.stride),
        padding: pair(slides, 0, |slide| slide.before),
        dilation: pair(slides, 1, |slide| slide.dilation),
        ceil: slides.iter().any(|slide| slide.overhang > 0),
    };
    let is_plain = |slide: &Slide| slide.before == slide.after && slide.before <= slide.kernel / 2;
    (slides.len() <= 2 && slides.iter().all(is_plain)).then_some(window)
}

fn max_pool(c: &Call) -> Result<Vec<Raw>> {
    let (dtype, slides) = (c.peek(0)?.dtype(), slides(c, c.peek(0)?.shape(), None)?);
    let x = if dtype.size() == 1 { c.input(0)?.cast(DType::Float32)? } else { c.input(0)? };
    if !x.dtype().is_float() {
        bail!(DType, "it can't take {dtype}");
    }
    let layer = |x: &Raw, window| as_images(x, |x| Layer::MaxPool(window).apply_one("max_pool2d", &[x]));
    let with_padding = || padded(&x, &slides, f64::NEG_INFINITY, all_padding);
    let inner = Vec::from_iter(slides.iter().map(|&slide| Slide { before: 0, after: 0, overhang: 0, ..slide }));
    let greatest = match (window(&slides), window(&inner)) {
        (Some(window), _) => layer(&x, window),
        (_, Some(window)) => layer(&with_padding()?, window),
        _ => pooled(&with_padding()?, &slides, Reducer::Max),
    };
    let mut results = vec![greatest?.cast(dtype)?];
    if c.wants(1) {
        let (rank, sizes) = (x.rank() as i128, &x.shape()[2..]);
        let (len, mut places) = (sizes.iter().product::<usize>(), positions(sizes.iter().product())?);
        if c.flag("storage_order")? {
            let reversed = Vec::from_iter(sizes.iter().rev().copied());
            places = places.shaped(&reversed)?.permute(&Vec::from_iter((0..rank - 2).rev()))?;
        }
        let planes = positions(x.shape()[0] * x.shape()[1])?.unsqueeze(1);
        let places = add(mul(planes, len), places.shaped(&[len]))?.shaped(x.shape())?.to(x.device())?;
        let taps = |x: &Raw| windows(x, &slides)?.flatten(rank, -1);
        let best = reduce(&taps(&with_padding()?)?, Reducer::ArgMax, [x.rank()], true)?;
        results
            .push(taps(&padded(&places, &slides, -1.0, all_padding)?)?.gather("max_pool", rank, &best)?.squeeze(rank)?);
    }
    Ok(results)
}

pub fn average_pool(c: &Call, x: Raw) -> Result<Raw> {
    let (slides, count_padding) = (slides(c, x.shape(), None)?, c.flag("count_include_pad")?);
    if let Some(window) = window(&slides).filter(|window| window.dilation == [1; 2]) {
        return as_images(&x, |x| Layer::AvgPool { window, count_padding }.apply_one("avg_pool2d", &[x]));
    }
    widely(x, |x| {
        let ones = full(x.dtype(), &[&[1, 1], &x.shape()[2..]].concat(), 1.0)?;
        let counted = padded(&ones, &slides, u8::from(count_padding).into(), |slide| (slide.before, slide.after))?;
        // PyTorch and ONNX Runtime never count what hangs over. ONNX's own tests do, for the dilated windows that PyTorch lacks.
        let beyond = u8::from(count_padding && slides.iter().any(|slide| slide.dilation > 1)).into();
        let counts = pooled(&padded(&counted, &slides, beyond, |slide| (0, slide.overhang))?, &slides, Reducer::Sum);
        div(pooled(&padded(&x, &slides, 0.0, all_padding)?, &slides, Reducer::Sum), op!(clamp_min, counts, 1))
    })
}
