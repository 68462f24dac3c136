//! Typed tensors and autograd for the CPU.
#![deny(unsafe_code)]
#![warn(missing_docs)]

// Generated code names this crate, here as in any other.
extern crate self as tensor_core;

pub mod autograd;
mod dtype;
mod error;
mod formula;
pub mod io;
pub mod jit;
mod kernel;
mod layout;
pub mod nn;
mod ops;
pub mod optim;
mod tensor;

#[doc(hidden)]
#[path = "private.rs"]
pub mod __private;

pub use autograd::no_grad;
pub use dtype::{
    Bitwise, DType, Differentiable, Element, Float, Integer, Mask, Number, Ordered, Promote, Real, ToScalar,
};
pub use error::{Error, ErrorKind, Result};
#[doc(no_inline)]
pub use half::{bf16, f16};
pub use layout::{Axes, Axis, Keep, Shape, Slices, Step};
#[doc(no_inline)]
pub use num_complex::Complex;
pub use ops::random::{Generator, manual_seed};
pub use ops::{TensorOperand, promote, to_tensor, try_to_tensor};
pub use tensor::{AnyTensor, Data, Operand, Tensor, TensorMap};

/// Defines elementwise ops as formulas.
pub use tensor_core_macros::define_ops;

/// Threads, vector instructions and memory. The defaults suit most programs.
pub mod cpu {
    pub use crate::kernel::level::Level;
    pub use crate::kernel::set_cache_limit;
    pub use crate::kernel::threads::{num_threads, set_num_threads};
}

/// What most programs use: `use tensor_core::prelude::*;`.
pub mod prelude {
    #[doc(no_inline)]
    pub use crate::nn::Module;
    #[doc(no_inline)]
    pub use crate::optim::Optimizer;
    #[doc(no_inline)]
    pub use crate::{
        AnyTensor, DType, Keep, Step, Tensor, TensorMap, define_ops, manual_seed, no_grad, promote, to_tensor,
    };
    #[doc(no_inline)]
    pub use crate::{Complex, Differentiable, Element, Float, Integer, Number, Real, bf16, f16};
}
