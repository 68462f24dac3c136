//! Tensors made from a shape: constants, ranges and random numbers.

use super::super::call::{Call, dims, sizes};
use super::math::{Shaped, add, div, full, mul, op, positions, sub};
use super::{Operator, operators};
use crate::backend::Device;
use crate::dtype::DType;
use crate::error::{Result, bail};
use crate::tensor::{Raw, Tensor};

pub const OPERATORS: &[Operator] = operators! { |c|
    "ConstantOfShape/0+1 value" => match c.tensor("value")? {
        Some(value) => value.shaped(&[])?.expand(&c.shape(0)?),
        None => full(DType::Float32, &c.shape(0)?, 0.0),
    },
    "EyeLike/1 dtype k" => {
        let [rows, columns] = dims(c.peek(0)?)?.map(positions);
        op!(eq, sub(columns, rows?.unsqueeze(1)), c.int("k", 0)?)?.cast(c.dtype("dtype", c.peek(0)?.dtype())?)
    },
    "Range/0+3 stash_type" => range(c),
    "RandomUniform/0 dtype shape low high seed" => draw(c, false),
    "RandomUniformLike/1 dtype low high seed" => draw(c, false),
    "RandomNormal/0 dtype shape mean scale seed" => draw(c, true),
    "RandomNormalLike/1 dtype mean scale seed" => draw(c, true),
    "Bernoulli/1 dtype seed" => {
        let p = c.input(0)?;
        op!(lt, uniform(c, p.shape()), p.cast(DType::Float32))?.cast(c.dtype("dtype", p.dtype())?)
    },
    "Multinomial/1 dtype sample_size seed" => {
        c.eagerly()?;
        let weights = super::math::softmax(&c.input(0)?.cast(DType::Float32)?, 1, false)?.typed::<f32>();
        weights.try_multinomial(c.positive("sample_size", 1)?, true)?.raw.cast(c.dtype("dtype", DType::Int32)?)
    },
    "Dropout/1+2/2 ratio seed" => {
        let (x, ratio) = (c.input(0)?, c.number_or::<f64>(1, 0.5)?);
        if !c.number_or(2, false)? || ratio == 0.0 {
            let mask = full(if c.node.opset < 10 { x.dtype() } else { DType::Bool }, x.shape(), 1.0)?;
            return super::finish(Ok(vec![x, mask]));
        }
        let kept = op!(ge, uniform(c, x.shape()), ratio)?;
        Ok(vec![op!(if_else, &kept, div(x, 1.0 - ratio), 0)?, kept])
    },
};

fn range(c: &Call) -> Result<Raw> {
    let dtype = c.peek(0)?.dtype();
    if dtype.is_integer() {
        let [start, limit, step] = [c.number::<i64>(0)?, c.number(1)?, c.number(2)?];
        let span = (i128::from(limit) - i128::from(start)) * i128::from(step.signum());
        let (span, stride) = (span.max(0) as u128, u128::from(step.unsigned_abs()));
        let Some(Ok(len)) = (step != 0).then(|| usize::try_from(span.div_ceil(stride))) else {
            bail!(Value, "there is no range from {start} to {limit} in steps of {step}");
        };
        return Raw::from(crate::backend::iota(Device::Cpu, len, start, step)?).cast(dtype);
    }
    let [start, limit, step] = [c.number::<f64>(0)?, c.number(1)?, c.number(2)?];
    let len = ((limit - start) / step).ceil();
    if !len.is_finite() {
        bail!(Value, "there is no range from {start} to {limit} in steps of {step}");
    }
    add(mul(positions(len as usize)?.cast(DType::Float64), step), start)?.cast(dtype)
}

/// Draws come from this thread's generator. A node's `seed` is not used: no two runtimes agree on its numbers.
fn uniform(c: &Call, shape: &[usize]) -> Result<Raw> {
    c.eagerly()?;
    Ok(c.frame.session.device.scope(|| Tensor::<f32>::try_rand(shape))?.raw)
}

fn draw(c: &Call, normal: bool) -> Result<Raw> {
    c.eagerly()?;
    let (shape, dtype) = match c.has(0) {
        true => (c.peek(0)?.shape().to_vec(), c.peek(0)?.dtype()),
        false => (sizes(c.ints("shape")?.unwrap_or_default())?, DType::Float32),
    };
    let drawn = if normal {
        let standard = c.frame.session.device.scope(|| Tensor::<f32>::try_randn(&shape[..]))?;
        add(mul(standard.raw, c.float("scale", 1.0)?), c.float("mean", 0.0)?)
    } else {
        let (low, high) = (c.float("low", 0.0)?, c.float("high", 1.0)?);
        add(mul(uniform(c, &shape), high - low), low)
    };
    drawn?.cast(c.dtype("dtype", dtype)?)
}
