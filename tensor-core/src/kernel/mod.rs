//! Vector loops, math functions, threads and matmul: the only layer that may use `unsafe`.
pub mod level;
pub mod math;
pub mod matmul;
pub mod threads;
