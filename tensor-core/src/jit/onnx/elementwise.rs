//! The elementwise primitives. Half types never get here: formulas compute them in f32.

use super::builder::{Symbol, bits, is_unsigned};
use super::math;
use crate::DType;
use std::f64::consts::{LN_2, LN_10};

/// `None` for a name that is not a primitive of these operands.
pub(super) fn primitive<'a>(name: &str, operands: &[Symbol<'a>]) -> Option<Symbol<'a>> {
    match *operands {
        [x] if x.dtype.is_float() => float_function(name, x).or_else(|| unary(name, x)),
        [x] => unary(name, x),
        [a, b] if a.dtype == DType::Bool => logic(name, a, b),
        [a, b] if a.dtype.is_float() => float_binary(name, a, b).or_else(|| binary(name, a, b)),
        [a, b] => integer_binary(name, a, b).or_else(|| binary(name, a, b)),
        [condition, a, b] if name == "if_else" => Some(b.unless(condition, a)),
        _ => None,
    }
}

fn unary<'a>(name: &str, x: Symbol<'a>) -> Option<Symbol<'a>> {
    Some(match name {
        "neg" => -x,
        "abs" => x.abs(),
        // ONNX's `Sign` keeps NaN.
        "sign" => x.gt(0).convert(x.dtype) - x.lt(0).convert(x.dtype),
        "bitwise_not" if x.dtype == DType::Bool => !x,
        "bitwise_not" => x.unary("BitwiseNot"),
        "conj" | "floor" | "ceil" | "trunc" | "round" => x,
        "imag" => x.like(0).expand(x.shape()),
        "is_nan" | "is_inf" => x.builder.int(DType::Bool, 0).expand(x.shape()),
        _ => return None,
    })
}

fn float_function<'a>(name: &str, x: Symbol<'a>) -> Option<Symbol<'a>> {
    let single_or = |op, double: fn(Symbol) -> Symbol| if x.dtype == DType::Float64 { double(x) } else { x.unary(op) };
    // In f64, so that the formula's own roundings don't show in an f32 result.
    let composed = |formula: fn(Symbol) -> Symbol| formula(x.convert(DType::Float64)).convert(x.dtype);
    Some(match name {
        "exp" => x.unary("Exp"),
        "log" => x.unary("Log"),
        "sqrt" => x.unary("Sqrt"),
        "sin" => x.unary("Sin"),
        "cos" => x.unary("Cos"),
        "tanh" => x.unary("Tanh"),
        "floor" => x.unary("Floor"),
        "ceil" => x.unary("Ceil"),
        "round" => x.unary("Round"),
        "trunc" => x.unary("Ceil").unless(x.gt(0), x.unary("Floor")),
        "expm1" => composed(math::expm1),
        "log1p" => composed(math::log1p),
        "log2" => composed(|x| x.unary("Log") / LN_2),
        "log10" => composed(|x| x.unary("Log") / LN_10),
        "tan" => single_or("Tan", math::tan),
        "asin" => single_or("Asin", math::asin),
        "acos" => single_or("Acos", math::acos),
        "atan" => single_or("Atan", math::atan),
        "sinh" => composed(math::sinh),
        "cosh" => composed(math::cosh),
        "asinh" => single_or("Asinh", math::asinh),
        "acosh" => single_or("Acosh", math::acosh),
        "atanh" => single_or("Atanh", math::atanh),
        "exp2" => x.widened(|x| x.like(2).binary("Pow", x)),
        "erf" => single_or("Erf", math::erf),
        "is_nan" => x.is_nan(),
        "is_inf" => x.is_inf(),
        _ => return None,
    })
}

fn binary<'a>(name: &str, a: Symbol<'a>, b: Symbol<'a>) -> Option<Symbol<'a>> {
    Some(match name {
        "add" => a + b,
        "sub" => a - b,
        "mul" => a * b,
        "eq" => a.eq(b),
        "ne" => !a.eq(b),
        "lt" => a.lt(b),
        "gt" => a.gt(b),
        "le" => a.compare("LessOrEqual", b),
        "ge" => a.compare("GreaterOrEqual", b),
        _ => return None,
    })
}

fn logic<'a>(name: &str, a: Symbol<'a>, b: Symbol<'a>) -> Option<Symbol<'a>> {
    Some(match name {
        "bitwise_and" | "minimum" => a & b,
        "bitwise_or" | "maximum" => a | b,
        "bitwise_xor" => a ^ b,
        "eq" | "ne" | "lt" | "gt" | "le" | "ge" => return binary(name, a.widen(), b.widen()),
        _ => return None,
    })
}

/// Whether a remainder of truncating division has the wrong sign.
fn opposes<'a>(rest: Symbol<'a>, divisor: Symbol<'a>) -> Symbol<'a> {
    !rest.eq(0) & (rest.lt(0) ^ divisor.lt(0))
}

fn float_binary<'a>(name: &str, a: Symbol<'a>, b: Symbol<'a>) -> Option<Symbol<'a>> {
    let fmod = || a.op("Mod", &[b], vec![("fmod", 1.into())]);
    Some(match name {
        "div" => a / b,
        "pow" => a.binary("Pow", b),
        "maximum" => a.binary("Max", b),
        "minimum" => a.binary("Min", b),
        "atan2" => math::atan2(a, b),
        "remainder" => {
            let rest = fmod();
            rest.unless(opposes(rest, b), rest + b)
        }
        // `floor(a / b)` would be wrong where the quotient rounds up to a whole number.
        "floor_divide" => {
            let rest = fmod();
            let quotient = (a - rest) / b - opposes(rest, b).convert(a.dtype);
            let floor = quotient.unary("Floor");
            let whole = floor + (quotient - floor).gt(0.5).convert(a.dtype);
            (whole.unless(b.eq(0), a / b)).unless(quotient.eq(0), 0)
        }
        _ => return None,
    })
}

fn integer_binary<'a>(name: &str, a: Symbol<'a>, b: Symbol<'a>) -> Option<Symbol<'a>> {
    let unsigned = is_unsigned(a.dtype);
    Some(match name {
        "maximum" => a.unless(a.lt(b), b),
        "minimum" => a.unless(a.gt(b), b),
        "bitwise_and" => a.binary("BitwiseAnd", b),
        "bitwise_or" => a.binary("BitwiseOr", b),
        "bitwise_xor" => a.binary("BitwiseXor", b),
        "floor_divide" if unsigned => a / b,
        "remainder" if unsigned => a.binary("Mod", b),
        // `MIN / -1` would kill the process.
        "floor_divide" => {
            let divisor = b.unless(b.eq(-1), 1);
            let quotient = a / divisor;
            (quotient - opposes(a - quotient * divisor, b).convert(a.dtype)).unless(b.eq(-1), -a)
        }
        "remainder" => a.binary("Mod", b.unless(b.eq(-1), 1)),
        "pow" => integer_power(a, b),
        "shift_left" => shift(a, b, "LEFT"),
        "shift_right" if unsigned => shift(a, b, "RIGHT"),
        "shift_right" => {
            let sign = -a.lt(0).convert(a.dtype);
            shift(a.binary("BitwiseXor", sign), b, "RIGHT").binary("BitwiseXor", sign)
        }
        _ => return None,
    })
}

/// A logical shift, which gives 0 for a count that is negative or too large.
fn shift<'a>(a: Symbol<'a>, count: Symbol<'a>, direction: &'static str) -> Symbol<'a> {
    let count = count.convert(DType::UInt64);
    let outside = count.gt(bits(a.dtype) - 1);
    let bits =
        a.convert(DType::UInt64).op("BitShift", &[count.unless(outside, 0)], vec![("direction", direction.into())]);
    bits.convert(a.dtype).unless(outside, 0)
}

/// Squares and multiplies, as ONNX Runtime's `Pow` goes through f64 and does not wrap.
fn integer_power<'a>(base: Symbol<'a>, exponent: Symbol<'a>) -> Symbol<'a> {
    let builder = base.builder;
    let start = [base.like(1), base, exponent.convert(DType::UInt64)];
    let power = builder.repeat(builder.index(bits(base.dtype) as i64), &start, |_, state| {
        let [power, square, rest] = [state[0], state[1], state[2]];
        vec![power.unless(rest.binary("Mod", 2).eq(1), power * square), square * square, rest / 2]
    })[0];
    // A negative power truncates to 0, except of 1 and -1, where only its parity counts.
    if is_unsigned(base.dtype) { power } else { power.unless(exponent.lt(0) & !base.abs().eq(1), 0) }
}
