//! Fourier transforms, windows and mel filters. A complex number is a last axis of two.

use super::super::call::{Call, axis_of, dims, size};
use super::math::{add, cat, list, mul, narrow, op, pad_along, positions, stack, sub, widely};
use super::{Operator, operators};
use crate::Complex;
use crate::dtype::DType;
use crate::error::{Result, bail};
use crate::ops::fft::{fft, ifft};
use crate::tensor::Raw;
use std::f64::consts::TAU;

pub const OPERATORS: &[Operator] = operators! { |c|
    "DFT/1+2 axis inverse onesided" => widely(c.input(0)?, |x| dft(c, &x)),
    "STFT/1+3 onesided" => widely(c.input(0)?, |x| {
        let (window, signal) = (c.optional(2)?, if x.rank() == 2 { x.unsqueeze(2)? } else { x });
        let whole = window.as_ref().map_or(dims::<3>(&signal)?[1], |window| window.array.numel());
        let len = size(c.number_or(3, whole as i64)?)?;
        let mut frames = signal.unfold(1, len, size(c.number(1)?)?)?.transpose(2, 3)?;
        if let Some(window) = window {
            frames = mul(frames, window.widened()?.unsqueeze(1))?;
        }
        transform(c, &frames, 2, false, c.int("onesided", 1)? != 0)
    }),
    "HannWindow/0+1 output_datatype periodic" => window(c, [0.5, 0.5, 0.0]),
    "BlackmanWindow/0+1 output_datatype periodic" => window(c, [0.42, 0.5, 0.08]),
    "HammingWindow/0+1 output_datatype periodic alpha beta" => {
        let alpha = if c.node.opset < 29 { 25.0 / 46.0 } else { 0.54 };
        window(c, [c.float("alpha", alpha)?, c.float("beta", 1.0 - alpha)?, 0.0])
    },
    "MelWeightMatrix/0+5 output_datatype" => mel_weights(c),
};

fn dft(c: &Call, x: &Raw) -> Result<Raw> {
    let axis = axis_of(x, if c.node.opset < 20 { c.int("axis", 1)? } else { c.number_or(2, -2)? })?;
    let (inverse, one_sided, given) = (c.flag("inverse")?, c.flag("onesided")?, x.shape()[axis] as i64);
    let resized = |len: usize| pad_along(x, axis, (0, len as i128 - i128::from(given)), 0.0);
    if !(inverse && one_sided) {
        return transform(c, &resized(size(c.number_or(1, given)?)?)?, axis, inverse, one_sided);
    }
    // The other half of a real signal's spectrum is the mirrored conjugate.
    let len = size(c.number_or(1, 2 * (given - 1))?)?;
    let half = resized(len / 2 + 1)?;
    let mirrored = narrow(&half, axis, 1, len.saturating_sub(1) / 2)?.flip(&[axis as i128])?;
    let whole = cat(&[half, mul(mirrored, list(vec![1.0, -1.0])?.cast(x.dtype()))?], axis as i128)?;
    narrow(&transform(c, &whole, axis, true, false)?, x.rank() - 1, 0, 1)
}

/// A spectrum is computed in f64, so that a bin that cancels comes out as 0, and has no phase made of rounding errors.
fn transform(c: &Call, x: &Raw, axis: usize, inverse: bool, one_sided: bool) -> Result<Raw> {
    c.untraced()?;
    let len = x.shape()[axis];
    if len == 0 || axis + 1 == x.rank() || !matches!(x.shape().last(), Some(1 | 2)) {
        bail!(Shape, "axis {axis} of shape {:?} is no signal, whose last axis has one part or two", x.shape());
    }
    let imaginary = if x.shape()[x.rank() - 1] == 2 { x.select(-1, 1) } else { super::math::full(x.dtype(), &[], 0.0) };
    let signal = op!(complex, x.select(-1, 0), imaginary)?;
    let spectrum = match signal.dtype() {
        DType::Complex64 if inverse => ifft(&signal.typed::<Complex<f32>>(), axis).raw,
        _ if inverse => ifft(&signal.typed::<Complex<f64>>(), axis).raw,
        _ => fft(&signal.cast(DType::Complex128)?.typed::<Complex<f64>>(), axis).raw,
    };
    let spectrum = narrow(&spectrum, axis, 0, if one_sided { len / 2 + 1 } else { len })?;
    stack(&[spectrum.cast(x.dtype())?, op!(imag, spectrum)?.cast(x.dtype())?], -1)
}

/// A sum of cosines with alternating signs.
fn window(c: &Call, [constant, first, second]: [f64; 3]) -> Result<Raw> {
    let len = size(c.number(0)?)?;
    let period = len as f64 - if c.int("periodic", 1)? == 0 { 1.0 } else { 0.0 };
    let angles = mul(positions(len)?.cast(DType::Float64), TAU / period)?;
    let sum = add(sub(constant, mul(op!(cos, &angles), first)), mul(op!(cos, mul(angles, 2)), second))?;
    sum.cast(c.dtype("output_datatype", DType::Float32)?)
}

/// Triangles between the bins at equal steps of the mel scale.
fn mel_weights(c: &Call) -> Result<Raw> {
    let (count, len, rate) = (size(c.number(0)?)?, size(c.number(1)?)?, c.number::<f64>(2)?);
    let [low, high] = [c.number::<f64>(3)?, c.number(4)?].map(|hertz| 2595.0 * (1.0 + hertz / 700.0).log10());
    let mels =
        add(mul(positions(count.saturating_add(2))?.cast(DType::Float64), (high - low) / (count as f64 + 2.0)), low);
    let hertz = mul(sub(op!(pow, 10, mul(mels, 1.0 / 2595.0)), 1), 700);
    let edges = op!(floor_divide, mul(hertz, len + 1), rate)?;
    let [left, centre, right] =
        [narrow(&edges, 0, 0, count)?, narrow(&edges, 0, 1, count)?, narrow(&edges, 0, 2, count)?];
    let bins = positions(len / 2 + 1)?.cast(DType::Float64)?.unsqueeze(1)?;
    let slope = |foot: &Raw| super::math::div(sub(&bins, foot), sub(&centre, foot));
    let sides = op!(if_else, op!(lt, &bins, &centre), slope(&left), slope(&right));
    let is_inside = op!(bitwise_and, op!(gt, &bins, &left), op!(lt, &bins, &right));
    let weights = op!(if_else, op!(eq, &bins, &centre), 1, op!(if_else, is_inside, sides, 0))?;
    weights.cast(c.dtype("output_datatype", DType::Float32)?)
}
