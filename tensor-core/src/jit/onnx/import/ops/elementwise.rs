//! Arithmetic, logic, activations and casts.

use super::super::call::Call;
use super::math::{Shaped, add, div, mul, op, plus, scaled, sub, widely};
use super::{Operator, operators};
use crate::dtype::{DType, Kind};
use crate::error::{Result, bail};
use crate::tensor::Raw;

pub const OPERATORS: &[Operator] = operators! { |c|
    "Identity/1" => c.value(0),
    "Add/2" => add(c.take(0), c.take(1)),
    "Sub/2" => sub(c.take(0), c.take(1)),
    "Mul/2" => mul(c.take(0), c.take(1)),
    "Div/2" => divide(c.take(0)?, c.take(1)?),
    "Mod/2 fmod=0|1" => match c.flag("fmod")? {
        true => op!(fmod, c.take(0), c.take(1)),
        false => op!(remainder, c.take(0), c.take(1)),
    },
    "Pow/2" => power(c),
    "Sum/*" => fold(c, add),
    "Mean/*" => div(fold(c, add), c.count()),
    "Max/*" => fold(c, |a, b| op!(maximum, a, b)),
    "Min/*" => fold(c, |a, b| op!(minimum, a, b)),
    "Clip/1+2 min max" => clip(c),
    "Neg/1" => op!(neg, c.take(0)),
    "Abs/1" => op!(abs, c.take(0)),
    // Ours makes 0 of a NaN, as PyTorch's does.
    "Sign/1" => match c.take(0)? {
        x if x.dtype().is_float() => op!(if_else, op!(is_nan, &x), &x, op!(sign, &x)),
        x => op!(sign, x),
    },
    "Reciprocal/1" => op!(reciprocal, c.take(0)),
    "Floor/1" => op!(floor, c.take(0)),
    "Ceil/1" => op!(ceil, c.take(0)),
    "Round/1" => op!(round, c.take(0)),
    "Sqrt/1" => op!(sqrt, c.take(0)),
    "Exp/1" => op!(exp, c.take(0)),
    "Expm1/1" => op!(expm1, c.take(0)),
    "Log/1" => op!(log, c.take(0)),
    "Log1p/1" => op!(log1p, c.take(0)),
    "Erf/1" => op!(erf, c.take(0)),
    "Sin/1" => op!(sin, c.take(0)),
    "Cos/1" => op!(cos, c.take(0)),
    "Tan/1" => op!(tan, c.take(0)),
    "Asin/1" => op!(asin, c.take(0)),
    "Acos/1" => op!(acos, c.take(0)),
    "Atan/1" => op!(atan, c.take(0)),
    "Sinh/1" => op!(sinh, c.take(0)),
    "Cosh/1" => op!(cosh, c.take(0)),
    "Tanh/1" => op!(tanh, c.take(0)),
    "Asinh/1" => op!(asinh, c.take(0)),
    "Acosh/1" => op!(acosh, c.take(0)),
    "Atanh/1" => op!(atanh, c.take(0)),

    "Equal/2" => op!(eq, c.take(0), c.take(1)),
    "Less/2" => op!(lt, c.take(0), c.take(1)),
    "LessOrEqual/2" => op!(le, c.take(0), c.take(1)),
    "Greater/2" => op!(gt, c.take(0), c.take(1)),
    "GreaterOrEqual/2" => op!(ge, c.take(0), c.take(1)),
    "IsNaN/1" => op!(is_nan, c.take(0)),
    "IsInf/1 detect_negative detect_positive" => match (c.int("detect_negative", 1)?, c.int("detect_positive", 1)?) {
        (0, 0) => super::math::full(DType::Bool, c.peek(0)?.shape(), 0.0),
        (0, _) => op!(eq, c.take(0)?.widened(), f64::INFINITY),
        (_, 0) => op!(eq, c.take(0)?.widened(), f64::NEG_INFINITY),
        _ => op!(is_inf, c.take(0)),
    },
    "Where/3" => op!(if_else, c.take(0), c.take(1), c.take(2)),
    "And/2" => op!(bitwise_and, c.take(0), c.take(1)),
    "Or/2" => op!(bitwise_or, c.take(0), c.take(1)),
    "Xor/2" => op!(bitwise_xor, c.take(0), c.take(1)),
    "Not/1" => op!(bitwise_not, c.take(0)),
    "BitwiseAnd/2" => op!(bitwise_and, c.take(0), c.take(1)),
    "BitwiseOr/2" => op!(bitwise_or, c.take(0), c.take(1)),
    "BitwiseXor/2" => op!(bitwise_xor, c.take(0), c.take(1)),
    "BitwiseNot/1" => op!(bitwise_not, c.take(0)),
    "BitShift/2 direction=LEFT|RIGHT" => match c.text("direction", "")? {
        "LEFT" => op!(shift_left, c.take(0), c.take(1)),
        _ => op!(shift_right, c.take(0), c.take(1)),
    },

    "Relu/1" => activate(c),
    "Sigmoid/1" => activate(c),
    "LeakyRelu/1 alpha" => activate(c),
    "ThresholdedRelu/1 alpha" => activate(c),
    "Elu/1 alpha" => activate(c),
    "HardSigmoid/1 alpha beta" => activate(c),
    "Softsign/1" => activate(c),
    "Softplus/1" => activate(c),
    "HardSwish/1" => op!(hardswish, c.take(0)),
    "PRelu/2" => {
        let x = c.take(0)?;
        op!(if_else, op!(lt, &x, 0), mul(&x, c.take(1)), x)
    },
    "Selu/1 alpha gamma" => widely(c.take(0)?, |x| {
        mul(op!(elu, x, c.float("alpha", 1.673_263_2)?), c.float("gamma", 1.050_701)?)
    }),
    "Celu/1 alpha" => widely(c.take(0)?, |x| {
        let alpha = c.float("alpha", 1.0)?;
        op!(if_else, op!(gt, &x, 0), &x, mul(op!(expm1, div(&x, alpha)), alpha))
    }),
    "Mish/1" => widely(c.take(0)?, |x| mul(op!(tanh, op!(softplus, &x)), x)),
    "Shrink/1 bias lambd" => {
        let (dtype, bias, limit) = (c.peek(0)?.dtype(), c.float("bias", 0.0)?, c.float("lambd", 0.5)?);
        let x = c.take(0)?.cast(if dtype.is_integer() { DType::Float64 } else { dtype })?;
        let above = op!(if_else, op!(gt, &x, limit), sub(&x, bias), 0);
        op!(if_else, op!(lt, &x, -limit), add(&x, bias), above)?.cast(dtype)
    },
    "Swish/1 alpha" => swish(c.take(0)?, c.float("alpha", 1.0)?),
    "SwiGLU/2 alpha" => widely(c.take(0)?, |x| mul(swish(x, c.float("alpha", 1.0)?), c.take(1)?.widened())),
    "Gelu/1 approximate=none|tanh" => gelu(c.take(0)?, c),
    "GeGLU/2 approximate=none|tanh" => widely(c.take(0)?, |x| mul(gelu(x, c), c.take(1)?.widened())),
    "ms.Gelu/1" => op!(gelu, c.take(0)),
    "ms.BiasGelu/2" => op!(gelu, add(c.take(0), c.take(1))),
    "ms.FastGelu/2" => op!(gelu_tanh, plus(c.take(0)?, c.optional(1)?)),
    "ms.QuickGelu/1 alpha" => swish(c.take(0)?, c.float("alpha", 1.702)?),

    "Cast/1 to saturate round_mode" => cast(c.take(0)?, c.dtype("to", None)?, c),
    "CastLike/2 saturate round_mode" => cast(c.take(0)?, c.peek(1)?.dtype(), c),
    "BitCast/1 to" => {
        let (x, to) = (c.input(0)?, c.dtype("to", None)?);
        c.untraced()?;
        match to {
            _ if to.size() != x.dtype().size() => bail!(DType, "{} and {to} differ in size", x.dtype()),
            DType::Bool => Raw::from(x.array.reinterpret(Kind::of(DType::UInt8))?).cast(to),
            _ => Ok(x.array.reinterpret(Kind::of(to))?.into()),
        }
    },
};

fn fold(c: &mut Call, combine: fn(Raw, Raw) -> Result<Raw>) -> Result<Raw> {
    let first = c.take(0)?;
    (1..c.count()).try_fold(first, |so_far, at| combine(so_far, c.take(at)?))
}

/// Integers are rounded towards zero.
pub fn divide(a: Raw, b: Raw) -> Result<Raw> {
    if a.dtype().is_integer() { op!(floor_divide, sub(&a, op!(fmod, &a, &b)), b) } else { div(a, b) }
}

fn power(c: &mut Call) -> Result<Raw> {
    let (x, exponent) = (c.take(0)?, c.input(1)?);
    let dtype = x.dtype();
    match c.known::<f64>(1).filter(|_| exponent.rank() <= x.rank()) {
        Some(2.0) => op!(square, x),
        Some(3.0) => op!(cube, x),
        _ if dtype.is_integer() && exponent.dtype().is_float() => {
            op!(pow, x.cast(DType::Float64), exponent.cast(DType::Float64))?.cast(dtype)
        }
        _ if dtype == exponent.dtype() => op!(pow, x, exponent),
        _ => widely(x, |x| op!(pow, x, exponent.cast(dtype.compute()))),
    }
}

fn clip(c: &mut Call) -> Result<Raw> {
    let x = c.take(0)?;
    let bound = |name, at| match c.optional_float(name)? {
        Some(value) => super::math::full(x.dtype(), &[], value).map(Some),
        None => c.optional(at)?.map(|bound| bound.shaped(&[])).transpose(),
    };
    match (bound("min", 1)?, bound("max", 2)?) {
        (Some(min), Some(max)) => op!(clamp, x, min, max),
        (Some(min), None) => op!(clamp_min, x, min),
        (None, Some(max)) => op!(clamp_max, x, max),
        (None, None) => Ok(x),
    }
}

fn activate(c: &mut Call) -> Result<Raw> {
    activation(c.node.operator.name(), c.take(0)?, [c.optional_float("alpha")?, c.optional_float("beta")?])
}

/// How many of `alpha` and `beta` an [`activation`] takes.
pub fn parameters_of(activation: &str) -> usize {
    match activation {
        "Affine" | "ScaledTanh" | "HardSigmoid" | "Clip" => 2,
        "LeakyRelu" | "ThresholdedRelu" | "Elu" => 1,
        _ => 0,
    }
}

/// The activations that other operators name in an attribute.
pub fn activation(name: &str, x: Raw, [alpha, beta]: [Option<f64>; 2]) -> Result<Raw> {
    match name {
        "Relu" => op!(relu, x),
        "Tanh" => op!(tanh, x),
        "Sigmoid" => op!(sigmoid, x),
        "Softplus" => op!(softplus, x),
        "Softsign" => widely(x, |x| div(&x, add(op!(abs, &x), 1))),
        "LeakyRelu" => op!(leaky_relu, x, alpha.unwrap_or(0.01)),
        "ThresholdedRelu" => op!(if_else, op!(gt, &x, alpha.unwrap_or(1.0)), x, 0),
        "Elu" => op!(elu, x, alpha.unwrap_or(1.0)),
        "Affine" => add(mul(x, alpha.unwrap_or(1.0)), beta.unwrap_or(0.0)),
        "ScaledTanh" => mul(op!(tanh, mul(x, beta.unwrap_or(1.0))), alpha.unwrap_or(1.0)),
        "HardSigmoid" => widely(x, |x| op!(clamp, add(mul(x, alpha.unwrap_or(0.2)), beta.unwrap_or(0.5)), 0, 1)),
        "Clip" => op!(clamp, x, alpha.unwrap_or(f64::NEG_INFINITY), beta.unwrap_or(f64::INFINITY)),
        _ => bail!(Value, "the activation {name:?} is unknown"),
    }
}

fn swish(x: Raw, alpha: f64) -> Result<Raw> {
    if alpha == 1.0 { op!(silu, x) } else { widely(x, |x| mul(op!(sigmoid, scaled(x.clone(), alpha)), x)) }
}

fn gelu(x: Raw, c: &Call) -> Result<Raw> {
    if c.text("approximate", "none")? == "tanh" { op!(gelu_tanh, x) } else { op!(gelu, x) }
}

/// A cast to float8 saturates, unless the node says otherwise.
pub fn cast(x: Raw, to: DType, c: &Call) -> Result<Raw> {
    let Some(range) = to.precision().filter(|_| to.is_float8() && x.dtype() != to) else { return x.cast(to) };
    let wide = if x.dtype() == DType::Float64 { x } else { x.cast(DType::Float32)? };
    match to {
        _ if c.int("saturate", 1)? != 0 => op!(clamp, wide, -range.max, range.max),
        // It has no infinity, and our cast saturates. The step after its greatest value would be 32.
        DType::Float8E4M3 => op!(if_else, op!(gt, op!(abs, &wide), range.max + 16.0), f64::NAN, wide),
        _ => Ok(wide),
    }?
    .cast(to)
}
