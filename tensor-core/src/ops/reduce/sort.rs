//! Sorting. The values are gathered by their positions, and get their gradient from that.

use crate::backend::{self, Array, profile};
use crate::dtype::{Element, Ordered};
use crate::error::{OrPanic, Result, bail};
use crate::ir::{Primitive, Reduction};
use crate::layout::{Axis, axis_index};
use crate::tensor::{Op, Raw, Tensor};

impl<T: Element> Tensor<T> {
    /// The elements in ascending order along `axis`, and the positions that they came from.
    ///
    /// Equal elements keep their order, and NaN counts as the greatest.
    #[doc(alias = "argsort")]
    #[track_caller]
    pub fn sort(&self, axis: impl Axis) -> (Tensor<T>, Tensor<i64>)
    where
        T: Ordered,
    {
        self.sorted("sort", axis.written(), false, None)
    }

    /// Like [`sort`](Self::sort), with the greatest first. Equal elements still keep their order.
    #[track_caller]
    pub fn sort_descending(&self, axis: impl Axis) -> (Tensor<T>, Tensor<i64>)
    where
        T: Ordered,
    {
        self.sorted("sort_descending", axis.written(), true, None)
    }

    /// The first `k` of [`sort_descending`](Self::sort_descending), without sorting the rest.
    ///
    /// # Panics
    /// If the axis has fewer than `k` elements.
    #[doc(alias = "top_k")]
    #[track_caller]
    pub fn topk(&self, k: usize, axis: impl Axis) -> (Tensor<T>, Tensor<i64>)
    where
        T: Ordered,
    {
        self.sorted("topk", axis.written(), true, Some(k))
    }

    #[inline]
    #[track_caller]
    fn sorted(&self, op: &'static str, axis: i128, descending: bool, count: Option<usize>) -> (Tensor<T>, Tensor<i64>) {
        let _op = profile::op(op);
        let (axis, values, positions) = sort(op, &self.raw, axis, descending, count, true).or_panic();
        let values = match values {
            Some(values) => self.raw.gathered(op, axis, &positions, values),
            None => self.raw.gather(op, axis as i128, &positions),
        };
        (values.or_panic().typed(), positions.typed())
    }
}

#[track_caller]
pub fn argsort(op: &'static str, x: &Raw, axis: i128, descending: bool, count: Option<usize>) -> Result<Raw> {
    let _op = profile::op(op);
    Ok(sort(op, x, axis, descending, count, false)?.2)
}

/// The index of the axis, the values if they are wanted and the device has found them, and the positions.
#[track_caller]
fn sort(
    op: &'static str,
    x: &Raw,
    axis: i128,
    descending: bool,
    count: Option<usize>,
    wants_values: bool,
) -> Result<(usize, Option<Array>, Raw)> {
    let axis = axis_index(op, axis, x.shape())?;
    let len = x.shape()[axis];
    if let Some(count) = count.filter(|&count| count > len) {
        bail!(Shape, "{op}: can't take {count} elements from axis {axis} of shape {:?}", x.shape());
    }
    let (values, positions) = backend::sort(&x.array, axis, count.unwrap_or(len), descending, wants_values)
        .map_err(|error| error.within(op))?;
    let primitive = || Primitive::Reduction(Reduction::Argsort { axis, descending, count });
    Ok((axis, values, Op::new(op, &[x]).traced_as(primitive).finish_untracked(positions)))
}
