//! Ops that give another view of the same memory.

use super::Primitive;
use crate::autograd::{Backward, Op};
use crate::dtype::Element;
use crate::error::{OrPanic, Result};
use crate::layout::{Dims, Shape, sizes_of};
use crate::tensor::{Raw, Tensor};

/// A view, as a trace keeps it.
pub enum View {
    Reshape(Vec<i128>),
    Expand(Vec<i128>),
}

impl<T: Element> Tensor<T> {
    /// The same elements in the same order, under another shape.
    #[track_caller]
    pub fn reshape(&self, shape: impl Shape) -> Tensor<T> {
        self.raw.reshape(&sizes_of("reshape", &shape.written_sizes()).or_panic()).or_panic().typed()
    }
}

impl Raw {
    /// To a shape with as many elements.
    #[track_caller]
    pub(crate) fn reshape(&self, shape: &[usize]) -> Result<Raw> {
        let primitive = || Primitive::View(View::Reshape(shape.iter().map(|&size| size as i128).collect()));
        Ok(Op::new("reshape", &[self]).traced_as(primitive).finish(self.array.reshape(shape)?, |_| {
            let from = Dims::from_slice(self.shape());
            move |back: &Backward| back.each(|_| back.grad().reshape(&from))
        }))
    }

    /// Broadcasts to `shape`.
    #[track_caller]
    pub(crate) fn expand(&self, shape: &[usize]) -> Result<Raw> {
        let primitive = || Primitive::View(View::Expand(shape.iter().map(|&size| size as i128).collect()));
        Ok(Op::new("expand", &[self]).traced_as(primitive).finish(self.array.broadcast_to(shape)?, |_| {
            let from = Dims::from_slice(self.shape());
            move |back: &Backward| back.each(|_| back.grad().sum_to(&from))
        }))
    }
}
