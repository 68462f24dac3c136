//! Tensors and plain numbers as the operands of an op.

use super::{Raw, Tensor};
use crate::dtype::{Differentiable, Element, Number, Scalar, ToScalar, f8e4m3, f8e5m2};

/// An operand without its type.
pub enum Argument<'a> {
    Borrowed(&'a Raw),
    /// The op may reuse its buffer.
    Owned(Raw),
    Number(Scalar),
}

impl Argument<'_> {
    #[inline]
    pub(crate) fn raw(&self) -> Option<&Raw> {
        match self {
            Argument::Borrowed(raw) => Some(raw),
            Argument::Owned(raw) => Some(raw),
            Argument::Number(_) => None,
        }
    }

    /// The same operand, whose buffer is not for reuse.
    pub(crate) fn lend(&self) -> Argument<'_> {
        match self {
            Argument::Borrowed(raw) => Argument::Borrowed(raw),
            Argument::Owned(raw) => Argument::Borrowed(raw),
            Argument::Number(number) => Argument::Number(*number),
        }
    }

    /// A number has no axes.
    #[inline]
    pub(crate) fn shape(&self) -> &[usize] {
        self.raw().map_or(&[], Raw::shape)
    }
}

/// Seals [`Operand`].
pub trait IntoArgument {
    fn into_argument<'a>(this: Self) -> Argument<'a>
    where
        Self: 'a;
}

/// A `Tensor<T>`, owned or borrowed, or a plain number that can stand beside one.
///
/// A number has no dtype of its own. An integer goes with every number dtype that it fits, and a float
/// with the float and complex dtypes. Beside a half type it keeps f32 precision, except in comparisons.
#[diagnostic::on_unimplemented(
    message = "`{Self}` can't be an operand beside a tensor of dtype `{T}`",
    label = "expected a `Tensor<{T}>` or a plain number",
    note = "dtypes never mix by themselves: cast one side, as in `.cast::<{T}>()`, or both with `promote(&a, &b)`",
    note = "a float number needs a float tensor: cast first, as in `.float()`"
)]
pub trait Operand<T>: IntoArgument {}

/// Erases an operand's type.
#[inline(always)]
pub fn argument<'a, T>(operand: impl Operand<T> + 'a) -> Argument<'a> {
    IntoArgument::into_argument(operand)
}

macro_rules! tensors {
    ($($ty:ty: |$this:ident| $argument:expr;)*) => {$(
        impl<T: Element> IntoArgument for $ty {
            #[inline(always)]
            fn into_argument<'a>($this: Self) -> Argument<'a> where Self: 'a {
                $argument
            }
        }

        #[diagnostic::do_not_recommend]
        impl<T: Element> Operand<T> for $ty {}
    )*};
}
tensors! {
    Tensor<T>: |this| Argument::Owned(this.raw);
    &Tensor<T>: |this| Argument::Borrowed(&this.raw);
    &&Tensor<T>: |this| Argument::Borrowed(&this.raw);
}

macro_rules! numbers {
    (beside $class:ident: $($ty:ty),*) => {$(
        numbers!(@one $ty, [T: $class] T);
        // Float8 has no arithmetic, but is compared with numbers and filled with them.
        #[diagnostic::do_not_recommend]
        impl Operand<f8e4m3> for $ty {}
        #[diagnostic::do_not_recommend]
        impl Operand<f8e5m2> for $ty {}
    )*};
    (beside their own dtype: $($ty:ty),*) => {$(numbers!(@one $ty, [] $ty);)*};
    (@one $ty:ty, [$($generics:tt)*] $dtype:ty) => {
        impl IntoArgument for $ty {
            #[inline(always)]
            fn into_argument<'a>(this: Self) -> Argument<'a> {
                Argument::Number(this.to_scalar())
            }
        }

        #[diagnostic::do_not_recommend]
        impl<$($generics)*> Operand<$dtype> for $ty {}
    };
}
numbers!(beside Number: u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize);
numbers!(beside Differentiable: f32, f64);
crate::dtype::with_own_types!(numbers!(beside their own dtype: bool,));
