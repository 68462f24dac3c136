//! The methods of the primitive reductions.

use super::Along;
use super::fold::reduce;
use crate::dtype::{DType, Differentiable, Element, Ordered};
use crate::error::{OrPanic, Result};
use crate::ir::Reducer;
use crate::layout::Axes;
use crate::tensor::{Raw, Tensor};

impl<T: Element> Tensor<T> {
    /// The sum over `axes`: `..` for all, one axis, a list, or any of those in [`Keep`](crate::Keep).
    ///
    /// Integers and bool sum to i64, and u64 to u64. Floats add pairwise, half types in f32, with the same
    /// result for any strides, thread count and vector level. An empty list of axes reduces nothing.
    ///
    /// ```
    /// use tensor_core::prelude::*;
    ///
    /// let x = Tensor::<u8>::new([[200, 100], [1, 2]]);
    /// assert_eq!(x.sum(..).item(), 303i64);
    /// assert_eq!(x.sum(0).to_vec(), [201, 102]);
    /// assert_eq!(x.sum(Keep(-1)).shape(), [2, 1]);
    /// ```
    ///
    /// # Panics
    /// Like every reduction, if an axis is out of range or is named twice.
    #[doc(alias = "sum_dim", alias = "sum_all")]
    #[track_caller]
    pub fn sum(&self, axes: impl Axes) -> Tensor<T::Sum> {
        self.reduced(Reducer::Sum, axes)
    }

    /// The product over `axes`, in the dtype of [`sum`](Self::sum). Its gradients are right at zeros too.
    #[doc(alias = "product")]
    #[track_caller]
    pub fn prod(&self, axes: impl Axes) -> Tensor<T::Sum> {
        self.reduced(Reducer::Prod, axes)
    }

    /// The mean over `axes`: NaN over no elements. It is finite if they all are.
    #[doc(alias = "average")]
    #[track_caller]
    pub fn mean(&self, axes: impl Axes) -> Tensor<T>
    where
        T: Differentiable,
    {
        self.reduced(Reducer::Mean, axes)
    }

    /// The greatest element over `axes`; NaN if any is. Ties share the gradient.
    ///
    /// # Panics
    /// If one of the axes is empty.
    #[doc(alias = "amax")]
    #[track_caller]
    pub fn max(&self, axes: impl Axes) -> Tensor<T>
    where
        T: Ordered,
    {
        self.reduced(Reducer::Max, axes)
    }

    /// The least element over `axes`; NaN if any is. Ties share the gradient.
    ///
    /// # Panics
    /// If one of the axes is empty.
    #[doc(alias = "amin")]
    #[track_caller]
    pub fn min(&self, axes: impl Axes) -> Tensor<T>
    where
        T: Ordered,
    {
        self.reduced(Reducer::Min, axes)
    }

    /// The position of the first greatest element, or of the first NaN.
    ///
    /// Several axes count as one, flattened in row-major order.
    ///
    /// # Panics
    /// If one of the axes is empty.
    #[track_caller]
    pub fn argmax(&self, axes: impl Axes) -> Tensor<i64>
    where
        T: Ordered,
    {
        self.reduced(Reducer::ArgMax, axes)
    }

    /// Like [`argmax`](Self::argmax), for the least element.
    #[track_caller]
    pub fn argmin(&self, axes: impl Axes) -> Tensor<i64>
    where
        T: Ordered,
    {
        self.reduced(Reducer::ArgMin, axes)
    }

    /// Whether no element over `axes` is zero or false.
    #[track_caller]
    pub fn all(&self, axes: impl Axes) -> Tensor<bool> {
        self.to_bool().reduced(Reducer::All, axes)
    }

    /// Whether some element over `axes` is not zero or false.
    #[track_caller]
    pub fn any(&self, axes: impl Axes) -> Tensor<bool> {
        self.to_bool().reduced(Reducer::Any, axes)
    }

    /// `log(sum(exp(x)))` over `axes`, without overflow. Over no elements it is negative infinity.
    #[doc(alias = "log_sum_exp")]
    #[track_caller]
    pub fn logsumexp(&self, axes: impl Axes) -> Tensor<T>
    where
        T: Differentiable,
    {
        self.reduced(Reducer::LogSumExp, axes)
    }

    #[inline]
    #[track_caller]
    fn to_bool(&self) -> Tensor<bool> {
        to_bool(&self.raw).or_panic().typed()
    }

    #[inline]
    #[track_caller]
    fn reduced<U: Element>(&self, reducer: Reducer, axes: impl Axes) -> Tensor<U> {
        let along = Along::new(reducer.name(), &axes, &self.raw).or_panic();
        reduce(reducer, &self.raw, &along).or_panic().typed()
    }
}

/// A cast to bool, in which what is broadcast stays so.
#[track_caller]
fn to_bool(x: &Raw) -> Result<Raw> {
    if x.trace.is_some() || x.array.layout().is_contiguous() {
        return x.cast(DType::Bool);
    }
    Ok(Raw::from(x.array.unbroadcast()?).cast(DType::Bool)?.array.broadcast_to(x.shape())?.into())
}
