//! Elementwise ops on untyped tensors, for the formulas of this family.

use crate::dtype::Scalar;
use crate::error::Result;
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
pub(in crate::ops) use op;

/// `value` where `mask` is true, and `x` elsewhere.
#[track_caller]
pub fn masked(x: Raw, mask: &Raw, value: f64) -> Result<Raw> {
    apply_raw(if_else::kernels().at(x.dtype()), &mut [mask.term(), value.term(), x.term()])
}

#[track_caller]
pub fn conjugate(x: Raw) -> Result<Raw> {
    if x.dtype().is_complex() { op!(conj, x) } else { Ok(x) }
}

/// The values alone, for ops that neither autograd nor a trace should see.
pub fn untracked_values(x: &Raw) -> Raw {
    x.array.clone().into()
}
