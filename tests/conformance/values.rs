//! Tensors as plain data, so that building and comparing them leans on no op.

use std::fmt;
use tensor_core::{Operand, prelude::*};

/// One element. Every dtype widens to it exactly.
#[derive(Clone, Copy, Debug)]
pub enum Value {
    Integer(i128),
    Float(f64),
    Complex(f64, f64),
}

impl Value {
    /// Whether the bits are equal.
    pub fn is(self, other: Value) -> bool {
        match (self, other) {
            (Value::Integer(a), Value::Integer(b)) => a == b,
            (Value::Float(a), Value::Float(b)) => a.to_bits() == b.to_bits(),
            (Value::Complex(a, b), Value::Complex(c, d)) => a.to_bits() == c.to_bits() && b.to_bits() == d.to_bits(),
            _ => false,
        }
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Value::Integer(n) => write!(f, "{n}"),
            Value::Float(x) => write!(f, "{x:?}"),
            Value::Complex(re, im) => write!(f, "{re:?} + {im:?}i"),
        }
    }
}

/// A dtype that the harness can move in and out of tensors.
pub trait Host: Element {
    /// The type of a plain number beside such a tensor.
    type Plain: Operand<Self>;

    fn plain(text: &str) -> Self::Plain;
    fn from_value(value: Value) -> Self;
    fn value(self) -> Value;
    fn from_bytes(bytes: &[u8]) -> Self;
}

macro_rules! hosts {
    ($($($ty:ty),*: $plain:ty, $pattern:pat => $from:expr, |$x:ident| $value:expr, |$bytes:ident| $read:expr;)*) => {$($(
        impl Host for $ty {
            type Plain = $plain;

            fn plain(text: &str) -> $plain {
                text.parse().or_else(|_| (text != "0").to_string().parse()).expect("a number")
            }

            fn from_value(value: Value) -> Self {
                let $pattern = value else { panic!("{value:?} is no {}", Self::DTYPE) };
                $from
            }

            fn value(self) -> Value {
                let $x = self;
                $value
            }

            fn from_bytes($bytes: &[u8]) -> Self {
                $read
            }
        }
    )*)*};
}

hosts! {
    bool: bool, Value::Integer(n) => n != 0, |x| Value::Integer(x.into()), |bytes| bytes[0] != 0;
    u8, u16, u32, u64, i8, i16, i32, i64: i128, Value::Integer(n) => n as Self, |x| Value::Integer(x.into()),
        |bytes| Self::from_le_bytes(bytes.try_into().unwrap());
    f16, bf16: f64, Value::Float(x) => Self::from_f32(x as f32), |x| Value::Float(x.into()),
        |bytes| Self::from_le_bytes(bytes.try_into().unwrap());
    f32, f64: f64, Value::Float(x) => x as Self, |x| Value::Float(x as _),
        |bytes| Self::from_le_bytes(bytes.try_into().unwrap());
    Complex<f32>, Complex<f64>: f64, Value::Complex(re, im) => Self::new(re as _, im as _),
        |z| Value::Complex(z.re as _, z.im as _),
        |bytes| Self::new(Host::from_bytes(&bytes[..bytes.len() / 2]), Host::from_bytes(&bytes[bytes.len() / 2..]));
}

/// `typed!(dtype, T: Class => body)` is `body` with `T` as the type that `dtype` names. Outside the class it is the
/// expression after `else`, or a panic.
macro_rules! typed {
    ($dtype:expr, $T:ident: $class:ident => $body:expr) => {
        typed!($dtype, $T: $class => $body, else panic!("{} is not {}", $dtype, stringify!($class)))
    };
    ($dtype:expr, $T:ident: $class:ident => $body:expr, else $other:expr) => {
        typed!(@$class ($dtype, $T, $body, $other))
    };
    (@Element $call:tt) => {
        typed!(@$call bool, u8, u16, u32, u64, i8, i16, i32, i64, f16, bf16, f32, f64, Complex<f32>, Complex<f64>)
    };
    (@Number $call:tt) => {
        typed!(@$call u8, u16, u32, u64, i8, i16, i32, i64, f16, bf16, f32, f64, Complex<f32>, Complex<f64>)
    };
    (@Ordered $call:tt) => { typed!(@$call bool, u8, u16, u32, u64, i8, i16, i32, i64, f16, bf16, f32, f64) };
    (@Real $call:tt) => { typed!(@$call u8, u16, u32, u64, i8, i16, i32, i64, f16, bf16, f32, f64) };
    (@Bitwise $call:tt) => { typed!(@$call bool, u8, u16, u32, u64, i8, i16, i32, i64) };
    (@Integer $call:tt) => { typed!(@$call u8, u16, u32, u64, i8, i16, i32, i64) };
    (@Differentiable $call:tt) => { typed!(@$call f16, bf16, f32, f64, Complex<f32>, Complex<f64>) };
    (@Float $call:tt) => { typed!(@$call f16, bf16, f32, f64) };
    (@Part $call:tt) => { typed!(@$call f32, f64) };
    (@Mask $call:tt) => { typed!(@$call bool) };
    (@($dtype:expr, $T:ident, $body:expr, $other:expr) $($ty:ty),*) => {
        match $dtype {
            $(<$ty as Element>::DTYPE => {
                type $T = $ty;
                $body
            })*
            _ => $other,
        }
    };
}
pub(crate) use typed;

/// A tensor's elements in row-major order.
#[derive(Clone, Debug)]
pub struct Values {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub elements: Vec<Value>,
}

impl Values {
    pub fn of(tensor: &AnyTensor) -> Values {
        let elements = typed!(tensor.dtype(), T: Element => {
            tensor.downcast::<T>().unwrap().to_vec().into_iter().map(T::value).collect()
        });
        Values { dtype: tensor.dtype(), shape: tensor.shape().to_vec(), elements }
    }

    /// A contiguous, untracked tensor.
    pub fn tensor(&self) -> AnyTensor {
        typed!(self.dtype, T: Element => {
            Tensor::from_vec(self.elements.iter().map(|&x| T::from_value(x)).collect(), &self.shape[..]).into()
        })
    }

    /// The elements at `positions`, in a new shape.
    pub fn pick(&self, positions: &[usize], shape: &[usize]) -> Values {
        let elements = positions.iter().map(|&at| self.elements[at]).collect();
        Values { dtype: self.dtype, shape: shape.to_vec(), elements }
    }
}
