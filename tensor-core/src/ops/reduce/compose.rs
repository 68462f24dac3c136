//! Elementwise ops on untyped tensors, for the formulas of this family.

use crate::dtype::{DType, Scalar};
use crate::error::Result;
use crate::kernel::Array;
use crate::kernel::cast::CASTS;
use crate::ops::elementwise::{apply_raw, if_else};
use crate::tensor::{Argument, Raw};

/// A tensor, owned so that its buffer may be reused or else borrowed, or a number.
pub trait Term<'a> {
    fn term(self) -> Argument<'a>;
}

impl<'a> Term<'a> for Raw {
    fn term(self) -> Argument<'a> {
        Argument::Owned(self)
    }
}

impl<'a> Term<'a> for &'a Raw {
    fn term(self) -> Argument<'a> {
        Argument::Borrowed(self)
    }
}

impl<'a> Term<'a> for f64 {
    fn term(self) -> Argument<'a> {
        Argument::Number(Scalar::Float(self))
    }
}

/// `op!(mul, &a, 2.0)` applies an elementwise op, in the dtype of its first operand.
macro_rules! op {
    ($name:ident, $($term:expr),+) => {{
        let mut terms = [$($crate::ops::reduce::compose::Term::term($term)),+];
        let dtype = terms[0].raw().expect("the first operand is a tensor").dtype();
        $crate::ops::elementwise::apply_raw($crate::ops::elementwise::$name::kernels().at(dtype), &mut terms)
    }};
}
pub(super) use op;

/// `value` where `mask` is true, and `x` elsewhere.
#[track_caller]
pub fn masked(x: Raw, mask: &Raw, value: f64) -> Result<Raw> {
    apply_raw(if_else::kernels().at(x.dtype()), &mut [mask.term(), value.term(), x.term()])
}

#[track_caller]
pub fn conjugate(x: Raw) -> Result<Raw> {
    if x.dtype().is_complex() { op!(conj, x) } else { Ok(x) }
}

/// A half type as f32, so that a formula rounds once.
#[track_caller]
pub fn widened(x: &Raw) -> Result<Raw> {
    x.cast(x.dtype().compute())
}

/// The values alone, for ops that neither autograd nor a trace should see.
pub fn bare(x: &Raw) -> Raw {
    x.array.clone().into()
}

#[inline]
pub fn converted(array: Array, to: DType) -> Result<Array> {
    if array.dtype() == to { Ok(array) } else { CASTS.at(array.dtype()).at(to).run(&array) }
}

/// Contiguous and in its compute dtype, as most kernels take it.
pub fn dense(array: &Array) -> Result<Array> {
    converted(array.clone(), array.dtype().compute())?.contiguous()
}

/// What a dtype sums to.
pub fn summed(dtype: DType) -> DType {
    if dtype.is_differentiable() || dtype == DType::UInt64 { dtype } else { DType::Int64 }
}
