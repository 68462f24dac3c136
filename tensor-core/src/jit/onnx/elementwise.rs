//! The elementwise primitives. Half types never get here: formulas compute them in f32.

use super::builder::{Symbol, bits, is_unsigned};
use super::math;
use crate::DType;
use crate::formula::ScalarOp;
use std::f64::consts::{LN_2, LN_10};

/// The operands have dtypes that the primitive takes, and none is complex.
pub(super) fn primitive<'a>(op: ScalarOp, operands: &[Symbol<'a>]) -> Symbol<'a> {
    use ScalarOp::*;
    let (a, b) = (operands[0], operands[operands.len() - 1]);
    let (is_bool, is_float, unsigned) = (a.dtype == DType::Bool, a.dtype.is_float(), is_unsigned(a.dtype));
    let single_or = |op, double: fn(Symbol) -> Symbol| if a.dtype == DType::Float64 { double(a) } else { a.unary(op) };
    // In f64, so that the formula's own roundings don't show in an f32 result.
    let composed = |formula: fn(Symbol) -> Symbol| formula(a.convert(DType::Float64)).convert(a.dtype);
    let fmod = || a.op("Mod", &[b], vec![("fmod", 1.into())]);
    match op {
        Add => a + b,
        Sub => a - b,
        Mul => a * b,
        Div => a / b,
        Neg => -a,
        Abs => a.abs(),
        // ONNX's `Sign` keeps NaN.
        Sign => a.gt(0).convert(a.dtype) - a.lt(0).convert(a.dtype),
        Pow if is_float => a.binary("Pow", b),
        Pow => integer_power(a, b),
        // `floor(a / b)` would be wrong where the quotient rounds up to a whole number.
        FloorDivide if is_float => {
            let rest = fmod();
            let quotient = (a - rest) / b - opposes(rest, b).convert(a.dtype);
            let floor = quotient.unary("Floor");
            let whole = floor + (quotient - floor).gt(0.5).convert(a.dtype);
            (whole.unless(b.eq(0), a / b)).unless(quotient.eq(0), 0)
        }
        FloorDivide if unsigned => a / b,
        // `MIN / -1` would kill the process.
        FloorDivide => {
            let divisor = b.unless(b.eq(-1), 1);
            let quotient = a / divisor;
            (quotient - opposes(a - quotient * divisor, b).convert(a.dtype)).unless(b.eq(-1), -a)
        }
        Remainder if is_float => {
            let rest = fmod();
            rest.unless(opposes(rest, b), rest + b)
        }
        Remainder if unsigned => a.binary("Mod", b),
        Remainder => a.binary("Mod", b.unless(b.eq(-1), 1)),
        Floor | Ceil | Trunc | Round if !is_float => a,
        Floor => a.unary("Floor"),
        Ceil => a.unary("Ceil"),
        Trunc => a.unary("Ceil").unless(a.gt(0), a.unary("Floor")),
        Round => a.unary("Round"),

        Eq | Ne | Lt | Le | Gt | Ge if is_bool => primitive(op, &[a.widen(), b.widen()]),
        Eq => a.eq(b),
        Ne => !a.eq(b),
        Lt => a.lt(b),
        Le => a.compare("LessOrEqual", b),
        Gt => a.gt(b),
        Ge => a.compare("GreaterOrEqual", b),
        IsNan | IsInf if !is_float => a.builder.int(DType::Bool, 0).expand(a.shape()),
        IsNan => a.is_nan(),
        IsInf => a.is_inf(),
        Maximum | BitwiseOr if is_bool => a | b,
        Maximum if is_float => a.binary("Max", b),
        Maximum => a.unless(a.lt(b), b),
        Minimum | BitwiseAnd if is_bool => a & b,
        Minimum if is_float => a.binary("Min", b),
        Minimum => a.unless(a.gt(b), b),

        BitwiseAnd => a.binary("BitwiseAnd", b),
        BitwiseOr => a.binary("BitwiseOr", b),
        BitwiseXor if is_bool => a ^ b,
        BitwiseXor => a.binary("BitwiseXor", b),
        BitwiseNot if is_bool => !a,
        BitwiseNot => a.unary("BitwiseNot"),
        ShiftLeft => shift(a, b, "LEFT"),
        ShiftRight if unsigned => shift(a, b, "RIGHT"),
        ShiftRight => {
            let sign = -a.lt(0).convert(a.dtype);
            shift(a.binary("BitwiseXor", sign), b, "RIGHT").binary("BitwiseXor", sign)
        }
        IfElse => b.unless(a, operands[1]),

        Sqrt => a.unary("Sqrt"),
        Exp => a.unary("Exp"),
        Exp2 => a.widened(|x| x.like(2).binary("Pow", x)),
        Expm1 => composed(math::expm1),
        Log => a.unary("Log"),
        Log1p => composed(math::log1p),
        Log2 => composed(|x| x.unary("Log") / LN_2),
        Log10 => composed(|x| x.unary("Log") / LN_10),
        Erf => single_or("Erf", math::erf),
        Sin => a.unary("Sin"),
        Cos => a.unary("Cos"),
        Tan => single_or("Tan", math::tan),
        Asin => single_or("Asin", math::asin),
        Acos => single_or("Acos", math::acos),
        Atan => single_or("Atan", math::atan),
        Atan2 => math::atan2(a, b),
        Sinh => composed(math::sinh),
        Cosh => composed(math::cosh),
        Tanh => a.unary("Tanh"),
        Asinh => single_or("Asinh", math::asinh),
        Acosh => single_or("Acosh", math::acosh),
        Atanh => single_or("Atanh", math::atanh),

        Conj => a,
        Imag => a.like(0).expand(a.shape()),
        Complex => unreachable!("a complex value has been refused"),
    }
}

/// Whether a remainder of truncating division has the wrong sign.
fn opposes<'a>(rest: Symbol<'a>, divisor: Symbol<'a>) -> Symbol<'a> {
    !rest.eq(0) & (rest.lt(0) ^ divisor.lt(0))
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
