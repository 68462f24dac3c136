//! The op tables, and the ops that are not elementwise: a file per family.

mod cast;
mod create;
mod einsum;
pub mod elementwise;
mod index;
mod join;
mod masked;
mod matmul;
mod movement;
pub(crate) mod random;
mod rearrange;
mod reduce;
mod sequence;
mod slice;
mod view;
mod write;

pub(crate) use cast::position;
pub use cast::promote;
pub use create::{to_tensor, try_to_tensor};
pub use matmul::{Product, TensorOperand};
pub use movement::{Movement, View};
pub use reduce::{Expected, Reducer, Reduction, Tolerance};

use crate::dtype::Scalar;
use crate::kernel::Kernel;

/// What a trace keeps of an op. The op's inputs and results give the dtypes.
pub enum Primitive {
    /// A plain number is an input with no axes, in the compute dtype.
    Elementwise(&'static Kernel),
    Cast,
    Product(Product),
    /// A tensor of this value, with the input's shape.
    FullLike(Scalar),
    View(View),
    Movement(Movement),
    Reduction(Reduction),
    Layer(crate::nn::Layer),
}
