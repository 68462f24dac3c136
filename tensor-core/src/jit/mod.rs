//! Static mode: tracing, and programs saved as ONNX.
//!
//! [`trace`] runs a function on example inputs and returns a [`Program`], which runs without its source:
//! here, or in any ONNX runtime. [`#[to_static]`](crate::to_static) lets it keep an `if` or a loop that
//! depends on a tensor's values.

pub(crate) mod control;
mod display;
mod fuse;
mod map;
mod onnx;
mod op;
mod passes;
mod port;
mod program;
mod run;
mod stored;
mod text;
mod trace;
mod trainable;

pub use port::{Port, Size};
pub use program::Program;
pub use trace::{Input, Inputs, Outputs, trace};
pub use trainable::Trainable;
