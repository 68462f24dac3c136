//! Arithmetic and rounding. Integers wrap.

use super::apply_raw;
use crate::dtype::arithmetic::{Arithmetic, Basics, RealMath, Rounding};
use crate::dtype::math::Analytic;
use crate::dtype::{DType, Differentiable, Element, Float, Number, Real, Scalar};
use crate::error::{OrPanic, Result, bail};
use crate::formula::ZERO_DIVISOR;
use crate::tensor::{Argument, Operand, Raw, Tensor, argument};

tensor_core_macros::define_builtin_ops! {
    #[primitive]
    #[basic]
    #[grad(a = grad, b = grad)]
    fn add<T: Number>(a: T, b: T) -> T { a.plus(b) }

    #[primitive]
    #[basic]
    #[grad(a = grad, b = -grad)]
    fn sub<T: Number>(a: T, b: T) -> T { a.minus(b) }

    #[primitive]
    #[basic]
    #[grad(a = grad * b.conj(), b = grad * a.conj())]
    fn mul<T: Number>(a: T, b: T) -> T { a.times(b) }

    #[primitive]
    #[basic]
    #[grad(a = grad / b.conj(), b = -grad * (a / b / b).conj())]
    fn div<T: Differentiable>(a: T, b: T) -> T { Analytic::divide(a, b) }

    /// `-x`.
    #[primitive]
    #[grad(x = -grad)]
    pub fn neg<T: Number>(x: T) -> T { x.negated() }

    /// The magnitude, which is real for a complex number too. Its gradient at 0 is 0.
    #[primitive]
    #[grad(x = grad.cast::<T>() * x.sign())]
    pub fn abs<T: Number>(x: T) -> T::Part { x.magnitude::<__M::Isa>() }

    /// -1, 0 or 1, and 0 for NaN. For a complex number, `z / |z|`.
    #[doc(alias = "sgn")]
    #[primitive]
    #[grad(where T: Differentiable,
        x = if T::IS_COMPLEX && x != 0 { (grad - out * out * grad.conj()) / (x.abs().cast::<T>() * 2) } else { 0 })]
    pub fn sign<T: Number>(x: T) -> T { x.signum_or_zero::<__M::Isa>() }

    /// `1 / x`.
    #[grad(x = -grad * (out * out).conj())]
    pub fn reciprocal<T: Differentiable>(x: T) -> T { 1 / x }

    /// `x * x`.
    #[grad(x = grad * (x + x).conj())]
    pub fn square<T: Number>(x: T) -> T { x * x }

    fn cube<T: Number>(x: T) -> T { x * x * x }

    #[primitive]
    #[grad(where T: Differentiable,
        x = if exponent == 0 { 0 } else { grad * (exponent * x.pow(exponent - 1)).conj() },
        exponent = if x == 0 && exponent.real() >= 0 { 0 } else { grad * (out * x.log()).conj() })]
    fn pow<T: Number>(x: T, exponent: T) -> T { x.power::<__M::Isa>(exponent) }

    /// Divides and rounds down. An integer zero divisor is an error. The gradient is 0.
    #[primitive]
    #[grad(x = 0, divisor = 0)]
    pub fn floor_divide<T: Real>(x: T, divisor: T) -> T {
        mode.raise_if(const { T::DTYPE.is_integer() } && divisor == Default::default(), ZERO_DIVISOR);
        x.floor_quotient::<__M::Isa>(divisor)
    }

    /// What [`floor_divide`](Self::floor_divide) leaves, with the divisor's sign. `%` is the same, unlike on
    /// Rust's numbers. An integer zero divisor is an error.
    #[doc(alias = "mod")]
    #[primitive]
    #[grad(x = grad, divisor = -grad * x.floor_divide(divisor))]
    pub fn remainder<T: Real>(x: T, divisor: T) -> T {
        mode.raise_if(const { T::DTYPE.is_integer() } && divisor == Default::default(), ZERO_DIVISOR);
        x.floor_remainder(divisor)
    }

    /// Rounds down. The gradient is 0.
    #[primitive]
    #[grad(x = 0)]
    pub fn floor<T: Real>(x: T) -> T { x.round_to_integer::<__M::Isa>(Rounding::Down) }

    /// Rounds up. The gradient is 0.
    #[primitive]
    #[grad(x = 0)]
    pub fn ceil<T: Real>(x: T) -> T { x.round_to_integer::<__M::Isa>(Rounding::Up) }

    /// Rounds toward zero. The gradient is 0.
    #[primitive]
    #[grad(x = 0)]
    pub fn trunc<T: Real>(x: T) -> T { x.round_to_integer::<__M::Isa>(Rounding::TowardZero) }

    /// Rounds to the nearest whole number, and a tie to the even one. The gradient is 0.
    #[primitive]
    #[grad(x = 0)]
    pub fn round<T: Real>(x: T) -> T { x.round_to_integer::<__M::Isa>(Rounding::NearestEven) }

    /// `start + weight * (end - start)`, exact at weights 0 and 1.
    #[grad(start = grad * (1 - weight).conj(), end = grad * weight.conj(), weight = grad * (end - start).conj())]
    pub fn lerp<T: Differentiable>(start: T, end: T, weight: T) -> T {
        let span = end - start;
        if weight.abs() < 0.5 { start + weight * span } else { end - span * (1 - weight) }
    }

    /// Replaces NaN, infinity and negative infinity. [`cast_saturating`](Self::cast_saturating) gives the
    /// dtype's finite extremes for the infinities.
    pub fn nan_to_num<T: Float>(x: T, nan: T, infinity: T, negative_infinity: T) -> T {
        if x.is_nan() {
            nan
        } else if x == f64::INFINITY {
            infinity
        } else if x == f64::NEG_INFINITY {
            negative_infinity
        } else {
            x
        }
    }
}

impl<T: Element> Tensor<T> {
    /// Raises to a power.
    ///
    /// At base 0 the gradients are PyTorch's: 0 for the base where the exponent is 0, and 0 for an exponent
    /// that is not negative.
    ///
    /// # Panics
    /// If an integer tensor is raised to a plain negative number.
    #[doc(alias = "powf", alias = "powi")]
    #[track_caller]
    pub fn pow(&self, exponent: impl Operand<T>) -> Tensor<T>
    where
        T: Number,
    {
        power(&self.raw, T::DTYPE, argument(exponent)).or_panic().typed()
    }
}

/// As in PyTorch, the usual constant exponents take the op that is made for them.
#[inline]
#[track_caller]
fn power(base: &Raw, dtype: DType, exponent: Argument) -> Result<Raw> {
    let constant = if let Argument::Number(number) = exponent { Some(Scalar::parts(number)) } else { None };
    let kernels = match constant {
        Some((2.0, 0.0)) => square::kernels(),
        Some((3.0, 0.0)) => cube::kernels(),
        Some((..0.0, _)) if dtype.is_integer() => {
            bail!(Value, "pow: an integer can't take a negative power; cast to a float first")
        }
        Some((0.5, 0.0)) => super::sqrt::kernels(),
        Some((-0.5, 0.0)) => super::rsqrt::kernels(),
        Some((-1.0, 0.0)) => reciprocal::kernels(),
        _ => return apply_raw(pow::kernels().at(dtype), &mut [Argument::Borrowed(base), exponent]),
    };
    apply_raw(kernels.at(dtype), &mut [Argument::Borrowed(base)])
}
