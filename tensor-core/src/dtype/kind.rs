//! What untyped code needs to know about a dtype, as data.

use super::{DType, Element, Scalar, Table, table};
use crate::error::Result;

/// One element of any dtype, from the first byte on.
#[derive(Clone, Copy, Default, PartialEq)]
#[repr(C, align(16))]
pub struct Bits([u8; 16]);

impl Bits {
    pub const ZERO: Bits = Bits([0; 16]);

    #[allow(unsafe_code)]
    pub fn of<T: Element>(value: T) -> Bits {
        let mut bits = Bits::default();
        // SAFETY: no dtype is larger or more aligned than `Bits`, and none has padding.
        unsafe { bits.0.as_mut_ptr().cast::<T>().write(value) };
        bits
    }

    /// The element with these native-endian bytes.
    pub fn from_bytes(bytes: &[u8]) -> Bits {
        let mut bits = Bits::default();
        bits.0[..bytes.len()].copy_from_slice(bytes);
        bits
    }

    pub fn words(self) -> [u64; 2] {
        let both = u128::from_le_bytes(self.0);
        [both as u64, (both >> 64) as u64]
    }

    pub fn as_ptr(&self) -> *const u8 {
        self.0.as_ptr()
    }
}

/// The same bits as another dtype of the same size, which is not bool.
#[inline(always)]
#[allow(unsafe_code)]
pub fn bitcast<T: Element, U: Element>(value: T) -> U {
    assert!(const { size_of::<T>() == size_of::<U>() && !matches!(U::DTYPE, DType::Bool) });
    // SAFETY: the sizes are equal, no dtype has padding, and any bits are a value of any dtype but bool.
    unsafe { std::mem::transmute_copy(&value) }
}

/// A dtype's sizes and conversions. Arrays and kernels point to one, and so never match on a dtype.
pub struct Kind {
    pub dtype: DType,
    pub size: usize,
    pub align: usize,
    /// Whether it computes in f32 without being f32.
    pub is_narrow: bool,
    /// Casts a number to the dtype, and gives its bits and its exact value there.
    pub encode: fn(Scalar) -> (Bits, Scalar),
    /// A number as a loop takes it beside the dtype. It must fit an integer, and is rounded first if it is compared.
    pub encode_operand: fn(Scalar, bool) -> Result<Bits>,
}

static KINDS: Table<Kind> = table!(Element, |T| Kind {
    dtype: T::DTYPE,
    size: size_of::<T>(),
    align: align_of::<T>(),
    is_narrow: T::DTYPE.is_narrow(),
    encode: encode::<T>,
    encode_operand: encode_operand::<T>,
});

#[inline(never)]
fn encode<T: Element>(number: Scalar) -> (Bits, Scalar) {
    let value = number.to::<T>();
    (Bits::of(value), value.to_scalar())
}

fn encode_operand<T: Element>(number: Scalar, compared: bool) -> Result<Bits> {
    let number = if const { T::DTYPE.is_float() } && compared { encode::<T>(number).1 } else { number };
    let (bits, cast) = encode::<T::Compute>(number);
    if const { T::DTYPE.is_integer() } && cast != number {
        number.check(T::DTYPE, cast)?;
    }
    Ok(bits)
}

/// The kind of `T`.
#[inline(always)]
pub const fn kind<T: Element>() -> &'static Kind {
    KINDS.at(T::DTYPE)
}

impl Kind {
    /// The kind of a dtype that is only known at run time.
    #[inline]
    pub fn of(dtype: DType) -> &'static Kind {
        KINDS.at(dtype)
    }

    /// The kind that arithmetic is done in.
    #[inline]
    pub fn compute(&'static self) -> &'static Kind {
        if self.is_narrow { kind::<f32>() } else { self }
    }
}
