//! Python's `x[..]` with tensors among the entries, for reading and for writing.

mod entries;
mod plan;
mod write;

pub use entries::Indices;
pub(super) use plan::wrapped;

use crate::dtype::Element;
use crate::error::{OrPanic, Result};
use crate::tensor::{Operand, Tensor, argument};
use entries::Picks;
use plan::Plan;

impl<T: Element> Tensor<T> {
    /// Python's `x[..]`: a [`slice`](Self::slice) whose entries may also be tensors.
    ///
    /// An integer tensor lists positions along its axis, and a negative one counts from the end. A mask covers as
    /// many axes as it has, and stands for the positions where it is true. All these tensors broadcast together, and
    /// their shape takes the place of their axes, or comes first if other axes lie between them. As in
    /// PyTorch, plain integers are applied before that.
    ///
    /// ```
    /// use tensor_core::prelude::*;
    ///
    /// let x = Tensor::<i64>::arange(0, 12, 1).reshape([3, 4]);
    /// let (rows, columns) = (Tensor::<i64>::new([0, -1]), Tensor::<i32>::new([1, 3]));
    /// assert_eq!(x.index((&rows, &columns)).to_vec(), [1, 11]);
    /// assert_eq!(x.index((1.., &columns)).to_vec(), [5, 7, 9, 11]);
    /// assert_eq!(x.index(x.gt(9)).to_vec(), [10, 11]);
    /// ```
    ///
    /// # Panics
    /// If a position is out of range, a mask does not have the shape of its axes, or the tensors don't broadcast.
    #[track_caller]
    pub fn index(&self, indices: impl Indices) -> Tensor<T> {
        Plan::new("index", &self.raw, &Picks::picks(&indices)).or_panic().read(&self.raw).or_panic().typed()
    }

    /// [`index`](Self::index), or an error.
    #[track_caller]
    pub fn try_index(&self, indices: impl Indices) -> Result<Tensor<T>> {
        Ok(Plan::new("index", &self.raw, &Picks::picks(&indices))?.read(&self.raw)?.settled()?.typed())
    }

    /// Python's `x[..] = source`: writes a number, or a tensor that broadcasts, to what [`index`](Self::index) reads.
    ///
    /// Where a position repeats, the last element wins. Like [`slice_assign`](Self::slice_assign), it writes in place
    /// if nothing else shares the memory, and changes no other tensor.
    ///
    /// # Panics
    /// If `index` would, if `source` does not broadcast, or if this is a tracked leaf, outside
    /// [`no_grad`](crate::no_grad).
    #[doc(alias = "index_put_", alias = "index_copy", alias = "index_fill")]
    #[track_caller]
    pub fn index_put(&mut self, indices: impl Indices, source: impl Operand<T>) {
        self.raw.index_put(&Picks::picks(&indices), argument(source), false).or_panic();
    }

    /// [`index_put`](Self::index_put), or an error that leaves this tensor as it was.
    #[track_caller]
    pub fn try_index_put(&mut self, indices: impl Indices, source: impl Operand<T>) -> Result<()> {
        self.raw.index_put(&Picks::picks(&indices), argument(source), true)
    }
}
