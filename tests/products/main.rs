//! `matmul`, `dot`, `outer` and `einsum`.

mod errors;
mod matmul;
mod recorded;
