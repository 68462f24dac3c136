//! The op tables, and the ops that are not elementwise: a file per family.

mod cast;
mod create;
pub mod elementwise;
mod matmul;
pub(crate) mod random;
mod reduce;
mod sequence;
mod view;
mod write;

pub use cast::promote;
pub use create::{to_tensor, try_to_tensor};
pub use matmul::{Product, TensorOperand};
pub use reduce::{Expected, Reducer, Reduction, Tolerance};
pub use view::View;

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
    Reduction(Reduction),
}
