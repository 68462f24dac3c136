//! Our cast rules in ONNX, whose own `Cast` leaves floats out of range undefined and may round twice.

use super::builder::{Symbol, bits, is_unsigned};
use crate::DType::{self, BFloat16, Bool, Float32, Float64, Int32, Int64, UInt64};

pub(super) fn cast(x: Symbol, to: DType) -> Symbol {
    match (x.dtype, to) {
        (from, _) if from == to => x,
        (from, _) if from.is_narrow() => cast(x.convert(Float32), to),
        (Float64, _) if to.is_narrow() => round_once(x, to),
        (Int64 | UInt64, BFloat16) => round_once(with_sticky_bit(x).convert(Float64), to),
        (from, BFloat16) if !from.is_float() && bits(from) == 32 => round_once(x.convert(Float64), to),
        _ if to.is_narrow() => narrow(x, to),
        (from, _) if !from.is_float() || to.is_float() || to == Bool => x.convert(to),
        (_, UInt64) => {
            // The upper half of the range has the bits of the same number less 2^64.
            let upper = !x.lt(2f64.powi(63)) & x.lt(2f64.powi(64));
            truncate(x.unless(upper, x - 2f64.powi(64)), Int64).convert(to)
        }
        _ if is_unsigned(to) || to == Int64 => truncate(x, Int64).convert(to),
        _ => truncate(x, Int32).convert(to),
    }
}

/// Through f32. ONNX Runtime makes a NaN of what rounds up to the infinity of e5m2, so that is made infinite first.
fn narrow(x: Symbol, to: DType) -> Symbol {
    let x = x.convert(Float32);
    if to == DType::Float8E5M2 { x.unless(!x.abs().lt(61440.0), x * f64::INFINITY) } else { x }.convert(to)
}

/// NaN and whatever is out of range become `MIN`.
fn truncate(x: Symbol, to: DType) -> Symbol {
    let limit = 2f64.powi(bits(to) as i32 - 1);
    x.unless(!x.abs().lt(limit), -limit).convert(to)
}

/// Rounding to f32 first goes wrong only by landing on a tie of the narrow type. The next f32 towards
/// `x` then rounds to the other neighbour, so the answer is the nearer of the two.
fn round_once(x: Symbol, to: DType) -> Symbol {
    let single = x.convert(Float32).convert(Float64);
    let one_ulp = (single.abs() * (0.75 * f64::from(f32::EPSILON))).binary("Max", f64::from(f32::from_bits(1)));
    let next = single + (x - single).unary("Sign") * one_ulp;
    let [first, second] = [single, next].map(|value| narrow(value, to).convert(Float32));
    let distance = |candidate| (x - Symbol::convert(candidate, Float64)).abs();
    first.unless(distance(second).lt(distance(first)), second).convert(to)
}

/// Folds the bits that an f64 would round away into one that it keeps.
fn with_sticky_bit(x: Symbol) -> Symbol {
    let low = x.binary("BitwiseAnd", 0xfff);
    let wide = x.convert(Float64).abs().gt(2f64.powi(52));
    x.unless(wide & low.gt(0), x - low + 0x800)
}
