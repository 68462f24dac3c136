//! Static mode: tracing, `#[to_static]`, and programs saved as ONNX.

mod api;
mod control;
mod exports;
mod files;
mod fused;
mod harness;
mod models;
mod ops;
mod random;
mod refusals;
mod rows;
mod rust_syntax;
mod trainable;
