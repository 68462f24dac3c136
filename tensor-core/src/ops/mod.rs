//! The op tables, and the ops that are not elementwise: a file per family.

pub mod cast;
mod create;
mod einsum;
pub mod elementwise;
mod index;
mod join;
pub mod layers;
mod masked;
mod matmul;
mod quantized;
pub(crate) mod random;
mod rearrange;
mod reduce;
mod replay;
mod sequence;
mod slice;
mod transfer;
mod view;
mod write;

pub(crate) use cast::position;
pub use cast::promote;
pub use create::{to_tensor, try_to_tensor};
pub use matmul::TensorOperand;
pub use quantized::Quantized;
pub use reduce::{Expected, Tolerance};
