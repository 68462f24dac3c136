//! The dtype table, the classes and promotion.

mod classes;
mod names;
mod scalar;
mod table;

pub use classes::{Bitwise, Differentiable, Element, Float, Integer, Mask, Number, Ordered, Promote, Real};
pub use scalar::{Scalar, ToScalar};
pub(crate) use table::table;
pub use table::{DType, conversions};

use table::{COUNT, FACTS};

#[derive(Clone, Copy, PartialEq)]
enum Family {
    Bool,
    Unsigned,
    Signed,
    Float,
    Complex,
}

struct Facts {
    /// The dtype's name, then its other spellings.
    names: &'static [&'static str],
    family: Family,
    size: usize,
    compute: DType,
}

impl DType {
    const fn facts(self) -> &'static Facts {
        &FACTS[self as usize]
    }

    /// The bytes in one element.
    pub const fn size(self) -> usize {
        self.facts().size
    }

    /// Whether this is one of the four real floats.
    pub const fn is_float(self) -> bool {
        matches!(self.facts().family, Family::Float)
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

    /// The dtype that arithmetic is done in: f32 for the half types, else the same.
    pub(crate) const fn compute(self) -> DType {
        self.facts().compute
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
