//! Static mode: tracing, and programs saved as ONNX.
//!
//! [`trace`] runs a function on example inputs and returns a [`Program`], which runs without its source:
//! here, or in any ONNX runtime. [`#[to_static]`](crate::to_static) lets it keep an `if` or a loop that
//! depends on a tensor's values.

pub(crate) mod control;
mod display;
mod graph;
mod hooks;
mod map;
mod onnx;
mod op;
mod passes;
mod program;
mod recording;
mod run;
mod sizes;
mod text;
mod trace;

pub(crate) use hooks::{is_free, is_skipping, read_size, read_values, record, refuse, tolerates_value_errors};
pub use program::Program;
pub(crate) use recording::{Home, Traced};
pub use trace::{Input, Inputs, Outputs, trace};
