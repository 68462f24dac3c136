//! Reductions.

use super::Primitive;
use crate::autograd::{Backward, Op};
use crate::dtype::{Differentiable, Element};
use crate::error::{OrPanic, Result};
use crate::kernel::Array;
use crate::layout::{Dims, Layout};
use crate::tensor::{Raw, Tensor};

/// A reduction, as a trace keeps it.
pub enum Reduction {
    Sum,
}

impl<T: Element> Tensor<T> {
    /// The sum of all elements.
    #[track_caller]
    pub fn sum(&self, _: std::ops::RangeFull) -> Tensor<T>
    where
        T: Differentiable,
    {
        self.raw.sum_to(&[]).or_panic().typed()
    }
}

impl Raw {
    /// Undoes a broadcast from `shape`, for a gradient.
    #[track_caller]
    pub(crate) fn sum_to(&self, shape: &[usize]) -> Result<Raw> {
        if self.shape() == shape {
            return Ok(self.clone());
        }
        let mut sum = self.array.clone();
        let kept = Layout::contiguous(shape)?.broadcast_to(self.shape())?;
        for axis in (0..self.rank()).filter(|&axis| kept.strides().get(axis) == Some(&0) && self.array.numel() > 0) {
            let part = |i| Raw::from(sum.view(sum.layout().slice(axis, i, 1, 1)));
            sum = (1..sum.shape()[axis]).try_fold(part(0), |total, i| total.accumulate(part(i)))?.array;
        }
        let sum = if sum.numel() == 0 { Array::zeros(self.kind(), shape)? } else { sum.reshape(shape)? };
        Ok(Op::new("sum", &[self]).traced_as(|| Primitive::Reduction(Reduction::Sum)).finish(sum, |_| {
            let from = Dims::from_slice(self.shape());
            move |back: &Backward| back.each(|_| back.grad().expand(&from))
        }))
    }
}
