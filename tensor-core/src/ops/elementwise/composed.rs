//! Short formulas that keep an edge case or an overflow from their caller.

use super::{apply, pow};
use crate::dtype::math::FloatMath;
use crate::dtype::{Differentiable, Element, Float, Number, Real};
use crate::tensor::{Argument, Operand, Tensor, argument};
use std::f64::consts::LN_2;

tensor_core_macros::define_builtin_ops! {
    /// `log(e^a + e^b)`, without overflow.
    #[grad(a = grad * (a - b).sigmoid(), b = grad * (b - a).sigmoid())]
    pub fn logaddexp<T: Float>(a: T, b: T) -> T {
        if a == b && a.is_inf() { a } else { a.maximum(b) + (-(a - b).abs()).exp().log1p() }
    }

    /// `log(sigmoid(x))`, which stays finite at very negative `x`.
    #[doc(alias = "log_sigmoid")]
    #[grad(x = grad * (-x).sigmoid())]
    pub fn logsigmoid<T: Float>(x: T) -> T { x.minimum(0) - (-x.abs()).exp().log1p() }

    /// `x / 6 + 0.5`, limited to `0..=1`.
    #[grad(x = if x > -3 && x < 3 { grad / 6 } else { 0 })]
    pub fn hardsigmoid<T: Float>(x: T) -> T { (x + 3).clamp(0, 6) / 6 }

    /// `x * hardsigmoid(x)`.
    #[grad(x = if x <= -3 { 0 } else if x < 3 { grad * (x / 3 + 0.5) } else { grad })]
    pub fn hardswish<T: Float>(x: T) -> T { x * (x + 3).clamp(0, 6) / 6 }

    /// `x * log(y)`, and 0 where `x` is 0 and `y` is no NaN.
    #[grad(x = if x == 0 && y <= 0 { 0 } else { grad * y.log() }, y = grad * x / y)]
    pub fn xlogy<T: Float>(x: T, y: T) -> T {
        if x == 0 && !y.is_nan() { 0 } else { x * y.log() }
    }

    /// `sqrt(a² + b²)`, with neither overflow nor underflow on the way.
    #[grad(a = grad * (a / out), b = grad * (b / out))]
    pub fn hypot<T: Float>(a: T, b: T) -> T {
        let (long, short) = (a.abs().maximum(b.abs()), a.abs().minimum(b.abs()));
        let ratio = if long == 0 { 0 } else { short / long };
        if a.is_inf() || b.is_inf() { f64::INFINITY } else { long * (1 + ratio * ratio).sqrt() }
    }

    /// The remainder with the sign of `x`, like `%` on Rust's numbers. An integer zero divisor is an error.
    #[grad(where T: Float, x = grad, divisor = -grad * (x / divisor).trunc())]
    pub fn fmod<T: Real>(x: T, divisor: T) -> T {
        let alike = if (x < 0) == (divisor < 0) { divisor } else { -divisor };
        // The least integer is its own negative.
        if x >= 0 && alike < 0 { x } else { x.remainder(alike) }
    }

    /// The magnitude of `x` with the sign of `sign`. -0 counts as negative, and NaN as positive.
    #[grad(x = if x == 0 { 0 } else { grad * (out / x).detach() }, sign = 0)]
    pub fn copysign<T: Float>(x: T, sign: T) -> T {
        if sign < 0 || 1 / sign < 0 { -x.abs() } else { x.abs() }
    }

    /// `2^x`, within 2 ULP, and exact at whole numbers.
    #[primitive]
    #[grad(x = grad * out * LN_2)]
    pub fn exp2<T: Float>(x: T) -> T { FloatMath::exp2::<__M::Isa>(x) }

    /// Where `a == b`, or `|a - b|` is finite and at most `atol + rtol * |b|`. PyTorch's defaults are 1e-5 and 1e-8.
    #[doc(alias = "is_close")]
    pub fn isclose<T: Differentiable>(a: T, b: T, rtol: T::Part, atol: T::Part) -> bool {
        let distance = (a - b).abs();
        a == b || distance.is_finite() && distance <= atol + rtol * b.abs()
    }
}

impl<T: Element> Tensor<T> {
    /// `base` to the power of this tensor: `x.rpow(10)` is Python's `10 ** x`.
    #[doc(alias = "exp10")]
    #[track_caller]
    pub fn rpow(&self, base: impl Operand<T>) -> Tensor<T>
    where
        T: Number,
    {
        apply(pow::kernel::<T>(), &mut [argument(base), Argument::Borrowed(&self.raw)]).typed()
    }
}
