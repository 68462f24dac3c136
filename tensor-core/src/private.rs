//! What generated code names. None of it is public API.

pub use crate::backend::{Kernel, kernel, row_kernel};
pub use crate::dtype::dispatch::outside_class;
pub use crate::dtype::{Differentiable, Element, Float, Table};
pub use crate::dtype::{match_dtype, types};
pub use crate::formula::{
    Call, CastTo, Count, Declaration, Fit, Formula, Like, List, Mode, Parts, ScalarOp, Signature, Value, accumulate,
    adjoint_of, constant, counter, draw, either, if_differentiable, in_arm, integer, loop_bound, merge, only, or_zero,
    quiet, reads_through, retyped, takes,
};
pub use crate::nn::fields::Field;
pub use crate::nn::{Module, Visitor, VisitorMut};
pub use crate::ops::cast::BitcastTo;
pub use crate::ops::elementwise::{apply, apply_all, apply_in_place, target};
pub use crate::ops::{Expected, Tolerance};
pub use crate::tensor::{Operand, Tensor, argument};

/// The run-time half of `#[to_static]`.
pub mod control {
    pub use crate::jit::control::{
        Condition, Exit, Late, State, branch, is_tracing, repeat, result, reuse, unroll, variable,
    };
}

/// The ops that a formula calls as operators and methods.
pub mod methods {
    pub use crate::formula::rows::*;
    pub use crate::formula::{detach, wide};
    pub use crate::ops::cast::conversions::*;
    pub use crate::ops::elementwise::in_formulas::*;
    pub use crate::ops::elementwise::*;
    pub use crate::ops::reduce::softmax::{log_softmax, logsumexp, softmax};
}

/// Puts the dtype back on a result of an op.
#[inline(always)]
pub fn tensor<T: Element>(result: crate::tensor::Raw) -> Tensor<T> {
    result.typed()
}
