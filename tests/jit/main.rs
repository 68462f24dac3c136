//! Static mode: tracing, `#[to_static]`, and programs saved as ONNX.

mod control;
mod files;
mod harness;
mod models;
mod ops;
mod refusals;
mod rust_syntax;
