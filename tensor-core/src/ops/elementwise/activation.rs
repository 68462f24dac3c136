//! Activation functions.

use crate::dtype::{Differentiable, Float, Real};
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

/// `sqrt(2 / π)`.
const GELU_SCALE: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const GELU_CUBIC: f64 = 0.044715;

tensor_core_macros::define_builtin_ops! {
    /// `max(x, 0)`. NaN passes, and the gradient at 0 is 0.
    #[grad(x = if out <= 0 { 0 } else { grad })]
    pub fn relu<T: Real>(x: T) -> T { x.maximum(0) }

    /// `x` where it is positive, else `x * slope`. PyTorch's default slope is 0.01.
    pub fn leaky_relu<T: Float>(x: T, slope: T) -> T {
        if x > 0 { x } else { x * slope }
    }

    /// `x` where it is positive, else `alpha * (e^x - 1)`. PyTorch's default alpha is 1.
    #[grad(x = if x <= 0 { grad * alpha * x.exp() } else { grad }, alpha = if x <= 0 { grad * x.expm1() } else { 0 })]
    pub fn elu<T: Float>(x: T, alpha: T) -> T {
        if x > 0 { x } else { alpha * x.expm1() }
    }

    /// `1 / (1 + e^-x)`.
    #[grad(x = grad * ((1 - out) * out).conj())]
    pub fn sigmoid<T: Differentiable>(x: T) -> T { 1 / (1 + (-x).exp()) }

    /// `x * sigmoid(x)`.
    #[doc(alias = "swish")]
    #[grad(x = { let gate = x.sigmoid(); grad * gate * (1 + x * (1 - gate)) })]
    pub fn silu<T: Float>(x: T) -> T { x / (1 + (-x).exp()) }

    /// `log(1 + e^x)`, and, as in PyTorch, `x` itself above 20.
    #[grad(x = if x > 20 { grad } else { grad * x.sigmoid() })]
    pub fn softplus<T: Float>(x: T) -> T {
        if x > 20 { x } else { x.exp().log1p() }
    }

    /// `x` times the normal distribution function of `x`.
    #[grad(x = grad * (0.5 * (1 + (x * FRAC_1_SQRT_2).erf()) + x * (x * x * -0.5).exp() * (GELU_SCALE * 0.5)))]
    pub fn gelu<T: Float>(x: T) -> T { x * 0.5 * (1 + (x * FRAC_1_SQRT_2).erf()) }

    /// [`gelu`](Self::gelu) by its tanh approximation, as in GPT-2.
    #[doc(alias = "gelu_new")]
    pub fn gelu_tanh<T: Float>(x: T) -> T {
        // `(1 + tanh(u)) / 2` is `sigmoid(2u)`, which is faster and does not cancel for negative `u`.
        x * ((x + x * x * x * GELU_CUBIC) * (GELU_SCALE * 2)).sigmoid()
    }
}
