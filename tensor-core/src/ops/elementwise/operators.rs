//! The operators. They take owned or borrowed tensors, and reuse the buffer of an owned, unshared one.
//!
//! Each is implemented for every dtype and puts the class in a bound on the right operand. A class bound
//! on the impl itself would get rustc's "no implementation for `+`" in place of our message.

use super::apply::assign;
use super::*;
use crate::dtype::{Bitwise, Differentiable, Element, Integer, Number, Real};
use crate::error::OrPanic;
use crate::tensor::{Operand, Tensor, argument};
use std::ops;

macro_rules! class_bounds {
    ($($bound:ident: $class:ident, $note:tt;)*) => {$(
        #[diagnostic::on_unimplemented(
            message = "this operator can't take a tensor of dtype `{T}` and `{Self}`",
            label = $note,
            note = "dtypes never mix by themselves: of two tensors, cast one, as in `.cast::<{T}>()`, or both with `promote(&a, &b)`"
        )]
        pub trait $bound<T>: Operand<T> {}
        impl<T: $class, R: Operand<T>> $bound<T> for R {}
    )*};
}
class_bounds! {
    NumberOperand: Number, "needs one dtype other than bool, and a float one beside a float number: cast, as in `.float()`";
    FractionOperand: Differentiable, "needs one float or complex dtype: cast, as in `.float()`, or use `floor_divide`";
    RealOperand: Real, "needs one integer or float dtype, and a float one beside a float number: cast, as in `.float()`";
    BitsOperand: Bitwise, "needs one integer or bool dtype: cast, as in `.long()`";
    ShiftOperand: Integer, "needs one integer dtype: cast, as in `.long()`";
}

macro_rules! binary {
    ($($symbol:literal $op:ident: $bound:ident, $Trait:ident::$method:ident, $Assign:ident::$assign:ident;)*) => {$(
        binary!(@receiver Tensor<T>, $op, $bound, $Trait::$method);
        binary!(@receiver &Tensor<T>, $op, $bound, $Trait::$method);

        impl<T: Element, R: $bound<T>> ops::$Assign<R> for Tensor<T> {
            #[track_caller]
            fn $assign(&mut self, other: R) {
                assign(concat!("`", $symbol, "=`"), $op::kernel::<T>(), &mut self.raw, argument(other)).or_panic();
            }
        }
    )*};
    (@receiver $receiver:ty, $op:ident, $bound:ident, $Trait:ident::$method:ident) => {
        impl<T: Element, R: $bound<T>> ops::$Trait<R> for $receiver {
            type Output = Tensor<T>;

            #[track_caller]
            fn $method(self, other: R) -> Tensor<T> {
                apply($op::kernel::<T>(), &mut [argument::<T>(self), argument(other)]).typed()
            }
        }
    };
}

binary! {
    "+" add: NumberOperand, Add::add, AddAssign::add_assign;
    "-" sub: NumberOperand, Sub::sub, SubAssign::sub_assign;
    "*" mul: NumberOperand, Mul::mul, MulAssign::mul_assign;
    "/" div: FractionOperand, Div::div, DivAssign::div_assign;
    "%" remainder: RealOperand, Rem::rem, RemAssign::rem_assign;
    "&" bitwise_and: BitsOperand, BitAnd::bitand, BitAndAssign::bitand_assign;
    "|" bitwise_or: BitsOperand, BitOr::bitor, BitOrAssign::bitor_assign;
    "^" bitwise_xor: BitsOperand, BitXor::bitxor, BitXorAssign::bitxor_assign;
    "<<" shift_left: ShiftOperand, Shl::shl, ShlAssign::shl_assign;
    ">>" shift_right: ShiftOperand, Shr::shr, ShrAssign::shr_assign;
}

/// A number on the left is an f64 or an i64: with one choice each, a literal needs no suffix.
macro_rules! number_first {
    ($($number:ty, $class:ident: $($op:ident $Trait:ident::$method:ident),*;)*) => {$($(
        number_first!(@tensor Tensor<T>, $number, $class, $op, $Trait::$method);
        number_first!(@tensor &Tensor<T>, $number, $class, $op, $Trait::$method);
    )*)*};
    (@tensor $tensor:ty, $number:ty, $class:ident, $op:ident, $Trait:ident::$method:ident) => {
        impl<T: $class> ops::$Trait<$tensor> for $number {
            type Output = Tensor<T>;

            #[track_caller]
            fn $method(self, other: $tensor) -> Tensor<T> {
                $op::run::<T>(self, other)
            }
        }
    };
}

number_first! {
    f64, Differentiable: add Add::add, sub Sub::sub, mul Mul::mul, div Div::div;
    i64, Number: add Add::add, sub Sub::sub, mul Mul::mul;
    i64, Differentiable: div Div::div;
    i64, Integer: shift_left Shl::shl, shift_right Shr::shr;
}

/// Nothing implements it, so the operators that it bounds are never picked, and a literal is still inferred.
#[diagnostic::on_unimplemented(
    message = "an `{Self}` can't stand on the left of a tensor",
    label = "a number on the left must be an `f64` or an `i64`",
    note = "put the tensor first, as in `&x * scale`, or widen the number, as in `f64::from(scale) * &x`"
)]
pub trait LeftOperand<T> {}

macro_rules! refused_first {
    ($($Trait:ident::$method:ident),*) => {$(
        refused_first!(@tensor Tensor<T>, $Trait::$method);
        refused_first!(@tensor &Tensor<T>, $Trait::$method);
    )*};
    (@tensor $tensor:ty, $Trait:ident::$method:ident) => {
        #[doc(hidden)]
        impl<T: Differentiable> ops::$Trait<$tensor> for f32
        where
            f32: LeftOperand<T>,
        {
            type Output = Tensor<T>;

            fn $method(self, other: $tensor) -> Tensor<T> {
                ops::$Trait::$method(f64::from(self), other)
            }
        }
    };
}
refused_first!(Add::add, Sub::sub, Mul::mul, Div::div);

macro_rules! unary {
    ($($receiver:ty, $class:ident, $op:ident, $Trait:ident::$method:ident;)*) => {$(
        impl<T: $class> ops::$Trait for $receiver {
            type Output = Tensor<T>;

            #[track_caller]
            fn $method(self) -> Tensor<T> {
                $op::run::<T>(self)
            }
        }
    )*};
}

unary! {
    Tensor<T>, Number, neg, Neg::neg;
    &Tensor<T>, Number, neg, Neg::neg;
    Tensor<T>, Bitwise, bitwise_not, Not::not;
    &Tensor<T>, Bitwise, bitwise_not, Not::not;
}
