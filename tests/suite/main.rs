//! Dtypes, casts, op definitions and autograd, as an outside crate uses them.
#![forbid(unsafe_code)]

mod autograd;
mod casts;
mod creation;
mod define_ops;
mod display;
mod dtypes;
mod elementwise;
mod float8;
mod large;
mod quantized;
mod soundness;
mod support;
