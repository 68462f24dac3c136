//! What generated code names. None of it is public API.

pub use crate::backend::{Kernel, kernel};
pub use crate::dtype::dispatch::outside_class;
pub use crate::dtype::{Differentiable, Element, Float, Table, kind};
pub use crate::dtype::{match_dtype, types};
pub use crate::formula::{
    CastTo, Formula, Gate, Info, List, Mode, Value, accumulate, adjoint_of, constant, if_differentiable, integer,
    or_zero, reads_through, retyped,
};
pub use crate::nn::fields::Field;
pub use crate::nn::{Module, Visitor, VisitorMut};
pub use crate::ops::elementwise::{apply, apply_all};
pub use crate::ops::{Expected, Tolerance};
pub use crate::tensor::{Operand, Tensor, argument};

/// The run-time half of `#[to_static]`.
pub mod control {
    pub use crate::jit::control::{
        Condition, Exit, Late, State, branch, is_tracing, repeat, result, reuse, unroll, variable,
    };
}

/// The ops that a formula calls as operators and methods.
pub mod built_in_ops {
    pub use crate::formula::detach;
    pub use crate::ops::cast::conversions::*;
    pub use crate::ops::elementwise::in_formulas::*;
    pub use crate::ops::elementwise::*;
}

/// Puts the dtype back on a result of an op.
#[inline(always)]
pub fn tensor<T: Element>(result: crate::tensor::Raw) -> Tensor<T> {
    result.typed()
}
