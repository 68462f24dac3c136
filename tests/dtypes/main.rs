//! Dtypes, casts, quantized formats, and how tensors are made and printed.
#![forbid(unsafe_code)]

mod api;
mod auto_traits;
mod casts;
#[path = "../support/checks.rs"]
mod checks;
mod creation;
mod display;
mod dtypes;
mod float8;
mod quantized;
mod soundness;
