//! The operators.

use super::{unshared, written};
use crate::compare::{EXACT, Tolerance, ulps};
use crate::row::rows;
use tensor_core::{Bitwise, prelude::*};

const PRODUCT: Tolerance = EXACT.complex(2, 2);
const QUOTIENT: Tolerance = ulps(0, 2).complex(3, 6);

/// A number on the left is an f64 beside floats and complex numbers, and an i64 beside integers.
macro_rules! number_first {
    ($call:ident, $operator:tt $x:ident) => {
        typed!(T::DTYPE, U: Differentiable => AnyTensor::from($call.get::<f64>("n") $operator $x.cast::<U>()),
            else AnyTensor::from($call.get::<i64>("n") $operator $x))
    };
}

rows! {
    "add": Number, EXACT, |a, b| a + b;
    "add/number": Number, EXACT, |a; c| a + c.number::<T>("n");
    "add/number_first": Number, EXACT, |a; c| number_first!(c, + a);
    "add/owned": Number, EXACT, |a, b| unshared(a) + unshared(b);
    "add/assign": Number, EXACT, |a, b| written(a, |a| *a += b);

    "sub": Number, EXACT, |a, b| a - b;
    "sub/number": Number, EXACT, |a; c| a - c.number::<T>("n");
    "sub/number_first": Number, EXACT, |a; c| number_first!(c, - a);
    "sub/owned": Number, EXACT, |a, b| unshared(a) - unshared(b);
    "sub/assign": Number, EXACT, |a, b| written(a, |a| *a -= b);

    "mul": Number, PRODUCT, |a, b| a * b;
    "mul/number": Number, PRODUCT, |a; c| a * c.number::<T>("n");
    "mul/number_first": Number, PRODUCT, |a; c| number_first!(c, * a);
    "mul/owned": Number, PRODUCT, |a, b| unshared(a) * unshared(b);
    "mul/assign": Number, PRODUCT, |a, b| written(a, |a| *a *= b);

    "div": Differentiable, QUOTIENT, |a, b| a / b;
    "div/number": Differentiable, QUOTIENT, |a; c| a / c.number::<T>("n");
    "div/number_first": Differentiable, QUOTIENT, |a; c| c.get::<f64>("n") / a;
    "div/owned": Differentiable, QUOTIENT, |a, b| unshared(a) / unshared(b);
    "div/assign": Differentiable, QUOTIENT, |a, b| written(a, |a| *a /= b);

    "remainder/operator": Real, EXACT, |a, b| a % b;
    "remainder/assign": Real, EXACT, |a, b| written(a, |a| *a %= b);
    "bitwise_and/operator": Bitwise, EXACT, |a, b| a & b;
    "bitwise_and/assign": Bitwise, EXACT, |a, b| written(a, |a| *a &= b);
    "bitwise_or/operator": Bitwise, EXACT, |a, b| a | b;
    "bitwise_or/assign": Bitwise, EXACT, |a, b| written(a, |a| *a |= b);
    "bitwise_xor/operator": Bitwise, EXACT, |a, b| a ^ b;
    "bitwise_xor/assign": Bitwise, EXACT, |a, b| written(a, |a| *a ^= b);
    "shift_left/operator": Integer, EXACT, |a, b| a << b;
    "shift_left/assign": Integer, EXACT, |a, b| written(a, |a| *a <<= b);
    "shift_left/number_first": Integer, EXACT, |a; c| c.get::<i64>("n") << a;
    "shift_right/operator": Integer, EXACT, |a, b| a >> b;
    "shift_right/assign": Integer, EXACT, |a, b| written(a, |a| *a >>= b);
    "shift_right/number_first": Integer, EXACT, |a; c| c.get::<i64>("n") >> a;

    "neg/operator": Number, EXACT, |x| -x;
    "neg/owned": Number, EXACT, |x| -unshared(x);
    "bitwise_not/operator": Bitwise, EXACT, |x| !x;
}
