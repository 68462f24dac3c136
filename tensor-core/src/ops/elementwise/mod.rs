//! The tables of elementwise ops, and how one is applied to tensors.
//!
//! `define_builtin_ops!` is `define_ops!` with a little more:
//! - The kernels of an op, which has one dtype parameter, are compiled here for its whole class.
//! - A `pub` or `pub(crate)` op is a method. Every op has `name::run`, which takes owned operands too and
//!   reuses their buffers, and `name::kernels()` for [`apply_raw`].
//! - `#[primitive]`: the body is plain Rust on one element, and the gradient must be stated.
//! - `#[grad(where T: Float, ..)]`: the gradients are written for a narrower class than the op has.
//! - `#[tuned(method)]`: each kernel passes through this `const` method, which may replace a loop.
//! - `#[basic]`, `#[partial]`, `#[complex_only]` and `#[compares]`: see `formula::Info`.

mod activation;
mod apply;
mod arithmetic;
mod compare;
mod complex_parts;
mod gradient;
mod logic;
mod operators;
mod transcendental;

pub use activation::*;
pub use apply::{apply, apply_all, apply_raw};
pub use arithmetic::*;
pub use compare::*;
pub use complex_parts::*;
pub use logic::*;
pub use transcendental::*;
