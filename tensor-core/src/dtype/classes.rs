//! The sealed dtype classes. The dtype table says who belongs to which.

use super::arithmetic::{Arithmetic, Basics, Bits, Order, RealMath, Shift};
use super::convert::Convert;
use super::math::{Analytic, FloatMath};
use super::{DType, ToScalar};
use crate::Operand;
use std::fmt::{Debug, Display};
use std::ops::{Add, Div, Mul, Neg, Sub};

/// Any of the 17 dtypes.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a dtype",
    note = "the dtypes are bool, u8 to u64, i8 to i64, f8e4m3, f8e5m2, f16, bf16, f32, f64, Complex<f32> and Complex<f64>"
)]
pub trait Element:
    Copy + Debug + Display + Default + PartialEq + Send + Sync + 'static + Operand<Self> + ToScalar + Convert
{
    /// The dtype's run-time name.
    const DTYPE: DType;
    /// What it sums to: i64 for bool and the integers, except u64; f32 for float8; and else itself.
    type Sum: Number;
    /// What it computes in: f32 for the narrower floats, and else itself. It is a [`Float`] if `Self` is one.
    type Wide: Element;

    #[doc(hidden)]
    const IS_COMPLEX: bool = Self::DTYPE.is_complex();
    /// What arithmetic is done in: f32 for the half types and float8, else itself.
    #[doc(hidden)]
    type Compute: Element<Compute = Self::Compute> + Basics;
    /// Equal for dtypes of one size.
    #[doc(hidden)]
    type Bytes;
    /// Itself if it is a float. It lets an op on all reals state a gradient that only floats have.
    #[doc(hidden)]
    type AsFloat: Float;
    #[doc(hidden)]
    type AsDifferentiable: Differentiable;
}

/// Every dtype but bool and float8.
#[diagnostic::on_unimplemented(
    message = "this op needs a number dtype, but the dtype is `{Self}`",
    note = "cast first, as in `.long()` or `.float()`; masks combine with `&`, `|`, `^` and `!`"
)]
pub trait Number: Element<Compute: Arithmetic> {
    /// The dtype of a real part or a magnitude: f32 for `Complex<f32>`, and a real dtype itself.
    type Part: Real;
}

/// The dtypes that have an order: all but the complex ones.
#[diagnostic::on_unimplemented(
    message = "this op needs an ordered dtype, but the dtype is `{Self}`",
    note = "complex numbers have no order: compare `.abs()` or `.real()`"
)]
pub trait Ordered: Element<Compute: Order> + PartialOrd {}

/// The dtypes with bit operations: bool and the integers.
#[diagnostic::on_unimplemented(
    message = "bit operations need an integer or bool dtype, but the dtype is `{Self}`",
    note = "cast first, as in `.long()`, or reach the bits of a float with `.bitcast()`"
)]
pub trait Bitwise: Ordered + Element<Compute: Bits> {}

/// The integers and the [`Float`]s.
#[diagnostic::on_unimplemented(
    message = "this op needs an integer or float dtype, but the dtype is `{Self}`",
    note = "cast first, as in `.float()`; of complex numbers take `.abs()` or `.real()`"
)]
pub trait Real: Number<Part = Self> + Ordered + Element<Compute: RealMath> {}

/// The eight integers.
#[diagnostic::on_unimplemented(
    message = "this op needs an integer dtype, but the dtype is `{Self}`",
    note = "cast first, as in `.long()`"
)]
pub trait Integer: Real + Bitwise + Element<Compute: Shift, Wide = Self> + Ord {}

/// The dtypes that can be leaves: the [`Float`]s and complex numbers.
#[diagnostic::on_unimplemented(
    message = "this op needs a float or complex dtype, but the dtype is `{Self}`",
    note = "cast first, as in `.float()`; to divide integers, use `floor_divide`"
)]
pub trait Differentiable:
    Number<Part = <Self as Differentiable>::FloatPart>
    + Element<Sum = Self, Compute: Analytic>
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
{
    /// `Part`, known to be a float. A bound on `Part` itself would be a cycle.
    #[doc(hidden)]
    type FloatPart: Float;
    /// `i`, and 0 for a real dtype.
    #[doc(hidden)]
    const UNIT: Self;
}

/// f16, bf16, f32 and f64. `T: Float` is all that a generic model needs.
#[diagnostic::on_unimplemented(
    message = "this op needs a float dtype, but the dtype is `{Self}`",
    note = "cast first, as in `.float()`; of complex numbers take `.abs()` or `.real()`"
)]
pub trait Float:
    Real + Differentiable<FloatPart = Self> + Element<Compute: FloatMath, Wide = <Self as Float>::WideFloat> + Into<f64>
{
    /// The least finite value.
    const MIN: Self;
    /// The greatest finite value.
    const MAX: Self;
    /// The step from 1 to the next value.
    const EPSILON: Self;

    /// The narrowest complex dtype that holds it.
    #[doc(hidden)]
    type Complex: Differentiable;
    /// `Wide`, known to be a float. A second such link, through another class, crashes rustdoc on a field of `T::Wide`.
    #[doc(hidden)]
    type WideFloat: Float<WideFloat = Self::WideFloat>;
}

/// Only bool.
#[diagnostic::on_unimplemented(
    message = "a mask must have dtype `bool`, but the dtype is `{Self}`",
    note = "compare, as in `.ne(0)`, or cast with `.bool()`"
)]
pub trait Mask: Bitwise {}

/// The pairs of dtypes that [`promote`](crate::promote) takes.
#[diagnostic::on_unimplemented(
    message = "`{Self}` and `{Other}` have no common dtype",
    note = "as in PyTorch, u16, u32 and u64 promote only with floats; cast one side, as in `.long()`"
)]
pub trait Promote<Other: Element>: Element {
    /// The dtype in PyTorch's `promote_types` table.
    type Output: Element;
}
