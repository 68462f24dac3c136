//! Between floats and quantized values, and the operators that pass through floats on their way.

use super::super::call::{Call, axis_of, dims};
use super::elementwise::{activation, cast};
use super::index::take;
use super::math::{Shaped, add, along, cat, div, full, mul, narrow, op, plus, reduce, softmax, stack, sub};
use super::pool::{average_pool, whole};
use super::shape::as_matrix;
use super::{Operator, operators};
use crate::dtype::DType;
use crate::error::{Result, bail};
use crate::ir::Reducer;
use crate::tensor::Raw;

pub const OPERATORS: &[Operator] = operators! { |c|
    "QuantizeLinear/1+2 axis block_size output_dtype precision saturate" => quantize(c),
    "ms.QuantizeLinear/1+2 axis" => quantize(c),
    "DequantizeLinear/1+2 axis block_size output_dtype" => dequantize(c),
    "ms.DequantizeLinear/1+2 axis" => dequantize(c),
    "DynamicQuantizeLinear/1/3" => dynamically(c.take(0)?).map(Vec::from),

    "ms.QLinearAdd/1+7" => requantized(c, 6, add(real(c, 0), real(c, 3))),
    "ms.QLinearMul/1+7" => requantized(c, 6, mul(real(c, 0), real(c, 3))),
    "ms.QLinearSigmoid/1+4" => requantized(c, 3, op!(sigmoid, real(c, 0))),
    "ms.QLinearLeakyRelu/1+4 alpha" => requantized(c, 3, activation("LeakyRelu", real(c, 0)?, [c.optional_float("alpha")?, None])),
    "ms.QLinearSoftmax/1+4 axis opset" => {
        let (x, axis) = (real(c, 0)?, c.axis(c.peek(0)?, -1)?);
        let rows = if c.int("opset", 13)? < 13 { softmax(&as_matrix(&x, axis)?, 1, false) } else { softmax(&x, axis, false) };
        requantized(c, 3, rows?.shaped(x.shape()))
    },
    "ms.QLinearGlobalAveragePool/1+4 channels_last=0" => requantized(c, 3, whole(&real(c, 0)?, Reducer::Mean)),
    "ms.QLinearAveragePool/1+4 auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER ceil_mode count_include_pad kernel_shape pads \
     strides channels_last=0" => requantized(c, 3, average_pool(c, real(c, 0)?)),
    "ms.QLinearConcat/0+* axis" => {
        let parts = (2..c.count()).step_by(3).map(|at| real(c, at)).collect::<Result<Vec<_>>>()?;
        requantized(c, 0, cat(&parts, c.int("axis", 0)?.into()))
    },

    "ms.MatMulNBits/1+5 K N bits=2|4|8 block_size accuracy_level weight_prepacked=0" => {
        let weight = c.once(&[1, 2, 3, 4], || block_weight(c).map(|weight| vec![weight]))?;
        c.input(0)?.linear(&weight[0], c.optional(5)?.as_ref())
    },
    "ms.GatherBlockQuantized/2+2 bits=2|4|8 block_size gather_axis quantize_axis" => gather_blocks(c),
};

/// `(x - zero) * scale`, in the dtype that the scale computes in.
pub fn dequantized(x: &Raw, scale: &Raw, zero: Option<Raw>) -> Result<Raw> {
    let (scale, dtype) = (scale.widened()?, scale.dtype().compute());
    mul(zero.map_or(x.cast(dtype), |zero| sub(x.cast(dtype), zero.cast(dtype))), scale)
}

/// Rounds `steps`, a number of scales, adds `zero`, and saturates.
pub fn quantized(steps: Result<Raw>, zero: Option<Raw>, dtype: DType) -> Result<Raw> {
    if !dtype.is_integer() {
        bail!(DType, "it can't quantize to {dtype}");
    }
    let (rounded, (least, most)) = (op!(round, steps?.widened())?, dtype.integer_range());
    let zero = zero.map(|zero| zero.cast(rounded.dtype())).transpose()?;
    op!(clamp, plus(rounded, zero), least, most)?.cast(dtype)
}

/// The value of the input `at`, whose scale and zero point follow it.
fn real(c: &Call, at: usize) -> Result<Raw> {
    dequantized(&c.input(at)?, &c.input(at + 1)?, c.optional(at + 2)?)
}

/// `x` by the scale at this input, and the zero point after it.
pub fn requantized(c: &Call, scale: usize, x: Result<Raw>) -> Result<Raw> {
    let zero = c.optional(scale + 1)?;
    let dtype = zero.as_ref().unwrap_or(c.peek(0)?).dtype();
    quantized(div(x, c.input(scale)?.widened()), zero, dtype)
}

/// Each of `blocks` for `size` positions along `axis`, of which there are `len`.
fn spread(blocks: &Raw, axis: usize, size: usize, len: usize) -> Result<Raw> {
    narrow(&blocks.repeat_interleave(size.min(len), axis as i128)?, axis, 0, len)
}

/// The scale and the zero point, in shapes that broadcast to the first input.
fn parameters(c: &Call) -> Result<(Raw, Option<Raw>)> {
    let x = c.peek(0)?;
    let fitted = |given: Raw| match c.int("block_size", 0)? {
        _ if given.array.numel() == 1 => given.shaped(&[]),
        0 => along(given, c.axis(x, 1)?, x.rank()),
        _ => spread(&given, c.axis(x, 1)?, c.positive("block_size", None)?, x.shape()[c.axis(x, 1)?]),
    };
    Ok((fitted(c.input(1)?)?, c.optional(2)?.map(fitted).transpose()?))
}

fn quantize(c: &Call) -> Result<Raw> {
    let (scale, zero) = parameters(c)?;
    let dtype = c.dtype("output_dtype", zero.as_ref().map_or(DType::UInt8, Raw::dtype))?;
    let precision = c.dtype("precision", if scale.dtype().is_float() { scale.dtype() } else { DType::Float32 })?;
    let steps = div(c.input(0)?.cast(precision), scale.cast(precision));
    if dtype.is_float8() { cast(steps?, dtype, c) } else { quantized(steps, zero, dtype) }
}

fn dequantize(c: &Call) -> Result<Raw> {
    let (scale, zero) = parameters(c)?;
    dequantized(&c.input(0)?, &scale, zero)?.cast(c.dtype("output_dtype", scale.dtype())?)
}

/// As u8 by its own range, with the scale and the zero point.
pub fn dynamically(x: Raw) -> Result<[Raw; 3]> {
    let end = |reducer| match x.array.numel() {
        0 => full(x.dtype(), &[], 0.0),
        _ => reduce(&x.detached(), reducer, 0..x.rank(), false),
    };
    let (least, most) = (op!(clamp_max, end(Reducer::Min), 0)?, op!(clamp_min, end(Reducer::Max), 0)?);
    let scale = op!(if_else, op!(eq, &most, &least), 1, div(sub(most, &least), 255))?;
    let zero = quantized(div(op!(neg, least), &scale), None, DType::UInt8)?;
    Ok([quantized(div(x, &scale), Some(zero.clone()), DType::UInt8)?, scale, zero])
}

/// The first `len` codes of `bits` each in the bytes along the last axis, the low bits first.
fn unpacked(bytes: &Raw, bits: usize, len: usize) -> Result<Raw> {
    let code = |shift: usize| op!(bitwise_and, op!(shift_right, bytes, shift), (1 << bits) - 1);
    let codes = stack(&(0..8).step_by(bits).map(code).collect::<Result<Vec<_>>>()?, -1)?.flatten(-2, -1)?;
    narrow(&codes, codes.rank() - 1, 0, len)
}

/// The weight of `MatMulNBits`, as `[N, K]`.
fn block_weight(c: &Call) -> Result<Raw> {
    let (rows, len, bits, block) =
        (c.positive("N", None)?, c.positive("K", None)?, c.positive("bits", 4)?, c.positive("block_size", None)?);
    let by_rows = |at| c.input(at)?.reshape_written(&[rows as i128, -1]);
    let scales = by_rows(2)?;
    let [_, blocks] = dims(&scales)?;
    let zeros = match c.optional(3)? {
        Some(zeros) if zeros.dtype() == DType::UInt8 => unpacked(&by_rows(3)?, bits, blocks)?,
        Some(_) => by_rows(3)?,
        None => full(DType::UInt8, scales.shape(), f64::from(1 << (bits - 1)))?.to(c.device)?,
    };
    let each =
        |blocks: &Raw| c.optional(4)?.map_or_else(|| spread(blocks, 1, block, len), |groups| take(blocks, 1, &groups));
    dequantized(&unpacked(&by_rows(1)?, bits, len)?, &each(&scales)?, Some(each(&zeros)?))?.cast(scales.dtype())
}

fn gather_blocks(c: &Call) -> Result<Raw> {
    let (data, ids, bits) = (c.peek(0)?, c.input(1)?, c.positive("bits", 4)?);
    let (from, blocked) = (axis_of(data, c.int("gather_axis", 0)?)?, axis_of(data, c.int("quantize_axis", 1)?)?);
    if from >= blocked || blocked + 1 != data.rank() {
        bail!(Value, "its blocks must lie along the last axis, and it must gather along another");
    }
    let picked = |at| c.input(at).and_then(|table| take(&table, axis_of(&table, from as i64)?, &ids));
    let (mut codes, scales, mut zeros) = (picked(0)?, picked(2)?, c.has(3).then(|| picked(3)).transpose()?);
    let last = codes.rank() - 1;
    if !c.node.four_bit {
        codes = unpacked(&codes, bits, codes.shape()[last] * (8 / bits))?;
        zeros = Some(match zeros {
            Some(zeros) => unpacked(&zeros, bits, scales.shape()[axis_of(&scales, -1)?])?,
            None => full(DType::UInt8, scales.shape(), f64::from(1 << (bits - 1)))?,
        });
    }
    let each = |blocks: Raw| spread(&blocks, last, c.positive("block_size", 128)?, codes.shape()[last]);
    dequantized(&codes, &each(scales.clone())?, zeros.map(each).transpose()?)?.cast(scales.dtype())
}
