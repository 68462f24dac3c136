//! Matrices from their diagonals, and the trace.

use crate::dtype::Element;
use crate::error::OrPanic;
use crate::layout::Axis;
use crate::tensor::Tensor;

impl<T: Element> Tensor<T> {
    /// The square matrix with this vector on a diagonal, or that diagonal of this matrix.
    ///
    /// The main diagonal is 0, and those above it are positive.
    ///
    /// # Panics
    /// Unless there are one or two axes.
    #[track_caller]
    pub fn diag(&self, offset: impl Axis) -> Tensor<T> {
        match self.raw.shape() {
            [_] => self.diag_embed(offset),
            [_, _] => self.diagonal(offset, 0, 1),
            shape => panic!("diag: needs a vector or a matrix, not shape {shape:?}; see `diag_embed` and `diagonal`"),
        }
    }

    /// Turns each vector along the last axis into a square matrix that has it on a diagonal, and zeros elsewhere.
    #[track_caller]
    pub fn diag_embed(&self, offset: impl Axis) -> Tensor<T> {
        assert!(self.rank() > 0, "diag_embed: needs at least one axis, but the shape is []");
        // Column `j` holds what is on the diagonal there.
        let (offset, mut pads) = (offset.written(), vec![(0, 0); self.rank()]);
        pads[self.rank() - 1] = (offset.max(0), (-offset).max(0));
        let zero = Tensor::number(T::default()).raw;
        let columns = self.raw.pad(&pads, &zero).map_err(|error| error.within("diag_embed")).or_panic().typed::<T>();
        let positions = columns.arange_along(-1);
        (positions.unsqueeze(1) + offset).eq(positions).if_else(columns.unsqueeze(-2), T::default())
    }

    /// The sum of a matrix's diagonal, in the dtype of [`sum`](Self::sum).
    ///
    /// # Panics
    /// Unless there are two axes.
    #[track_caller]
    pub fn trace(&self) -> Tensor<T::Sum> {
        let shape = self.raw.shape();
        assert!(shape.len() == 2, "trace: needs a matrix, not shape {shape:?}; use `diagonal(0, -2, -1).sum(-1)`");
        self.diagonal(0, 0, 1).sum(0)
    }
}
