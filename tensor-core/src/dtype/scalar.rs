//! Plain numbers, which have no dtype of their own.

use super::convert::convert;
use super::{DType, Element};
use crate::error::{Result, bail};
use num_complex::Complex;
use std::fmt;

/// A value of any dtype, held exactly.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scalar {
    Integer(i128),
    Float(f64),
    Complex(f64, f64),
}

impl Scalar {
    /// Casts by the rules of `Tensor::cast`.
    #[inline(always)]
    pub fn to<T: Element>(self) -> T {
        match self {
            Scalar::Integer(value) => match (i64::try_from(value), u64::try_from(value)) {
                (Ok(value), _) => T::cast_from_i64(value),
                (_, Ok(value)) => T::cast_from_u64(value),
                _ => T::cast_from_f64(value as f64),
            },
            Scalar::Float(value) => T::cast_from_f64(value),
            Scalar::Complex(re, im) => T::cast_from_parts(re, im),
        }
    }

    /// Casts a value that fits `T`: one that truncates into an integer's range, stays finite as a
    /// float, and loses no imaginary part. Anything fits bool.
    #[inline]
    pub fn fit<T: Element>(self) -> Result<T> {
        let cast = self.to::<T>();
        self.check(T::DTYPE, cast.to_scalar()).map(|()| cast)
    }

    /// Whether this value fits `dtype`, in which it is `cast`.
    pub(crate) fn check(self, dtype: DType, cast: Scalar) -> Result<()> {
        let ((re, im), (cast_re, cast_im)) = (self.parts(), cast.parts());
        let cause = if dtype == DType::Bool {
            return Ok(());
        } else if im != 0.0 && !dtype.is_complex() {
            "it has an imaginary part".to_owned()
        } else if dtype.is_integer() {
            let (low, high) = dtype.integer_range();
            let whole = if let Scalar::Integer(value) = self { value } else { re as i128 };
            if !re.is_nan() && (low..=high).contains(&whole) {
                return Ok(());
            }
            format!("its range is {low} to {high}")
        } else if (re.is_finite() && !cast_re.is_finite()) || (im.is_finite() && !cast_im.is_finite()) {
            "it would become infinite".to_owned()
        } else {
            return Ok(());
        };
        bail!(Value, "{self} does not fit {dtype}: {cause}")
    }

    pub(crate) fn parts(self) -> (f64, f64) {
        match self {
            Scalar::Integer(value) => (value as f64, 0.0),
            Scalar::Float(value) => (value, 0.0),
            Scalar::Complex(re, im) => (re, im),
        }
    }
}

impl DType {
    /// The least and greatest value of an integer dtype.
    pub(crate) const fn integer_range(self) -> (i128, i128) {
        let bits = 8 * self.size() as u32;
        if self.is_signed() { (-1 << (bits - 1), (1 << (bits - 1)) - 1) } else { (0, (1 << bits) - 1) }
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A value that came from an f32 reads best with an f32's digits, unless they hide its whole part.
        let short = |x: f64| match x {
            _ if x.fract() == 0.0 && x.abs() < 1e16 => format!("{x}"),
            _ if f64::from(x as f32) == x => format!("{:?}", x as f32),
            _ => format!("{x:?}"),
        };
        match *self {
            Scalar::Integer(value) => write!(f, "{value}"),
            Scalar::Float(value) => f.write_str(&short(value)),
            Scalar::Complex(re, im) => {
                write!(f, "{}{}{}i", short(re), if im.is_sign_negative() { "-" } else { "+" }, short(im.abs()))
            }
        }
    }
}

/// A plain number of any Rust type, or a bool.
#[diagnostic::on_unimplemented(message = "`{Self}` is not a plain number")]
pub trait ToScalar: Copy {
    #[doc(hidden)]
    fn to_scalar(self) -> Scalar;
}

macro_rules! to_scalar {
    (|$x:ident| $scalar:expr, for $($ty:ty),*) => {$(
        #[allow(clippy::useless_conversion, reason = "the widest type of each row is converted like the others")]
        impl ToScalar for $ty {
            #[inline(always)]
            fn to_scalar(self) -> Scalar {
                let $x = self;
                $scalar
            }
        }
    )*};
}
to_scalar!(|x| Scalar::Integer(x.into()), for bool, u8, u16, u32, u64, i8, i16, i32, i64, i128);
to_scalar!(|x| Scalar::Integer(x as i128), for usize, isize);
to_scalar!(|x| i128::try_from(x).map_or(Scalar::Float(x as f64), Scalar::Integer), for u128);
to_scalar!(|x| Scalar::Float(convert(x)), for f32, f64);
super::with_own_types!(to_scalar!(|x| of_float_or_complex(x), for));

#[inline(always)]
fn of_float_or_complex<T: Element>(x: T) -> Scalar {
    let z: Complex<f64> = convert(x);
    if T::IS_COMPLEX { Scalar::Complex(z.re, z.im) } else { Scalar::Float(z.re) }
}
