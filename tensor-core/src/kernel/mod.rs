//! Vector loops, math functions, threads and matmul: the only layer that may use `unsafe`.
#![allow(unsafe_code)]

mod array;
mod buffer;
mod cache;
pub mod cast;
pub mod convert;
mod copy;
mod elementwise;
mod f16;
pub mod formula_loops;
pub mod fused;
pub mod index;
mod kind;
pub mod layers;
pub mod level;
pub mod loops;
pub mod math;
pub mod matmul;
mod memory;
pub mod random;
pub mod reduce;
pub mod scalar;
pub mod threads;

pub use array::Array;
pub use cache::set_cache_limit;
pub use fused::Kernel;
pub use kind::{Bits, Kind, kind};
