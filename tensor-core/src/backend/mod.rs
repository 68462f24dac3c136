//! Memory, and all that computes on it: the only layer that may use `unsafe`.
#![allow(unsafe_code)]

mod array;
mod buffer;
pub mod cpu;
mod kernel;

pub use array::Array;
pub use kernel::{Compilable, Input, Kernel, kernel};
