//! The op tables, and the ops that are not elementwise: a file per family.

mod axes;
pub mod cast;
mod create;
mod diagonals;
pub(crate) mod einsum;
mod elements;
pub mod elementwise;
#[cfg(feature = "fft")]
pub mod fft;
pub(crate) mod fuse;
mod grouped_matmul;
mod histogram;
mod index;
mod indices;
mod join;
pub mod layers;
#[cfg(feature = "linalg")]
pub mod linalg;
mod masked;
mod matmul;
mod pick;
mod products;
mod quantized;
pub(crate) mod random;
mod rearrange;
pub(crate) mod reduce;
mod replay;
pub(crate) mod scaled_matmul;
mod scatter_reduce;
mod search;
mod sequence;
mod slice;
mod transfer;
mod unfold;
mod view;
pub(crate) mod working;
mod write;

pub(crate) use cast::position;
pub use cast::promote;
pub use create::{to_tensor, try_to_tensor};
pub use indices::Indices;
pub use matmul::TensorOperand;
pub use quantized::Quantized;
pub use reduce::{Expected, Tolerance};
pub use scaled_matmul::ScaledFactor;
pub use scatter_reduce::Reduce;
