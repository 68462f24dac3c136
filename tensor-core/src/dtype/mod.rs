//! The dtype table, the classes, conversions and the maths of one element.

pub mod arithmetic;
mod classes;
#[allow(unsafe_code, reason = "`to_int_unchecked` is the only truncation that vectorises")]
pub mod convert;
pub mod dispatch;
mod float8;
mod kind;
pub mod level;
pub mod math;
mod names;
mod quantization;
mod scalar;
mod table;

pub use classes::{Bitwise, Differentiable, Element, Float, Integer, Mask, Number, Ordered, Promote, Real};
pub use float8::{f8e4m3, f8e5m2};
pub use kind::{Bits, Kind, bitcast, kind};
pub use quantization::Quantization;
pub use scalar::{Scalar, ToScalar};
pub use table::{DType, match_dtype, types};
pub(crate) use table::{conversions, table, with_own_types};

use table::{COUNT, FACTS};

#[derive(Clone, Copy, PartialEq)]
enum Family {
    Bool,
    Unsigned,
    Signed,
    /// Floats that only store.
    Float8,
    Float,
    Complex,
}

struct Facts {
    /// The dtype's name, then its other spellings.
    names: &'static [&'static str],
    family: Family,
    size: usize,
    compute: DType,
    part: DType,
    sum: DType,
    codes: Codes,
    /// Of a real float.
    precision: Option<Precision>,
}

/// What files and kernels call a dtype. `None` where a format lacks it.
#[derive(Clone, Copy)]
pub(crate) struct Codes {
    /// Its type in a GPU kernel.
    pub device: &'static str,
    pub safetensors: Option<&'static str>,
    pub numpy: Option<&'static str>,
    pub onnx: i64,
}

#[derive(Clone, Copy)]
pub(crate) struct Precision {
    /// The bits of the significand, the implied one included.
    pub digits: u32,
    /// The greatest finite value.
    pub max: f64,
    /// PyTorch's `rtol` and `atol` in `assert_close`.
    pub tolerance: (f64, f64),
}

impl DType {
    const fn facts(self) -> &'static Facts {
        &FACTS[self as usize]
    }

    /// The bytes in one element.
    pub const fn size(self) -> usize {
        self.facts().size
    }

    /// Whether this is a real float, float8 included.
    pub const fn is_float(self) -> bool {
        matches!(self.facts().family, Family::Float8 | Family::Float)
    }

    /// Whether it is a float that has no arithmetic.
    pub(crate) const fn is_float8(self) -> bool {
        matches!(self.facts().family, Family::Float8)
    }

    /// Whether this is complex.
    pub const fn is_complex(self) -> bool {
        matches!(self.facts().family, Family::Complex)
    }

    /// Whether this is an integer, signed or not. `Bool` is not.
    pub const fn is_integer(self) -> bool {
        matches!(self.facts().family, Family::Unsigned | Family::Signed)
    }

    /// Whether this has negative values.
    pub const fn is_signed(self) -> bool {
        !matches!(self.facts().family, Family::Bool | Family::Unsigned)
    }

    /// Whether tensors of this dtype can have gradients: floats and complex numbers.
    pub const fn is_differentiable(self) -> bool {
        self.is_float() || self.is_complex()
    }

    /// The dtype that arithmetic is done in: f32 for the half types and float8, else the same.
    pub(crate) const fn compute(self) -> DType {
        self.facts().compute
    }

    /// Whether it computes in f32 without being f32.
    pub(crate) const fn is_narrow(self) -> bool {
        self as u8 != self.compute() as u8
    }

    /// The dtype of a real part: itself unless it is complex.
    pub(crate) const fn part(self) -> DType {
        self.facts().part
    }

    /// What it sums to.
    pub(crate) const fn summed(self) -> DType {
        self.facts().sum
    }

    pub(crate) const fn codes(self) -> Codes {
        self.facts().codes
    }

    /// The dtype whose codes pass `test`.
    pub(crate) fn with_code(test: impl Fn(Codes) -> bool) -> Option<DType> {
        DType::ALL.iter().copied().find(|dtype| test(dtype.codes()))
    }

    /// Of a float, or of the parts of a complex number.
    pub(crate) const fn precision(self) -> Option<Precision> {
        self.part().facts().precision
    }
}

/// One entry for each dtype of a class, made by `table!`.
///
/// As a `static`, a table has its kernels compiled in this crate. A generic method reaches its entry
/// at an offset that is known at compile time, and so tests no dtype.
pub struct Table<V>([Option<V>; COUNT]);

impl<V> Table<V> {
    pub(crate) const fn new(entries: [Option<V>; COUNT]) -> Table<V> {
        Table(entries)
    }

    /// The entry of `T`, whose bounds put it in the table's class.
    #[inline(always)]
    pub(crate) const fn of<T: Element>(&self) -> &V {
        self.at(T::DTYPE)
    }

    /// The entry of a dtype that is known to be in the table's class.
    #[inline(always)]
    pub(crate) const fn at(&self, dtype: DType) -> &V {
        self.get(dtype).expect("the dtype is in the table's class")
    }

    #[inline(always)]
    pub(crate) const fn get(&self, dtype: DType) -> Option<&V> {
        self.0[dtype as usize].as_ref()
    }
}

/// The least and the greatest square that can be summed, inverted and differentiated in the compute dtype with no scale.
pub fn safe_squares(dtype: DType) -> [f64; 2] {
    if dtype.part() == DType::Float64 { [1e-180, 1e180] } else { [1e-22, 1e22] }
}
