//! Views that keep every element: reshapes, transposes and broadcasts.

use crate::backend::iota;
use crate::dtype::{Element, Scalar, kind};
use crate::error::{OrPanic, Result, bail};
use crate::ir::{Movement, Primitive, View};
use crate::layout::{Axis, Dims, Shape, axis_index, count, inverse_order, stretches_to};
use crate::tensor::{Backward, Op, Raw, Tensor, trace};

impl<T: Element> Tensor<T> {
    /// The same elements in the same order, under another shape. One size may be -1, and is inferred. Beside a
    /// `usize` that takes a tuple, since an array has one type: `x.reshape((batch, -1))`.
    ///
    /// The result is a view where strides allow it, and else a copy.
    #[doc(alias = "view")]
    #[track_caller]
    pub fn reshape(&self, shape: impl Shape) -> Tensor<T> {
        self.try_reshape(shape).or_panic()
    }

    /// [`reshape`](Self::reshape), or an error.
    #[track_caller]
    pub fn try_reshape(&self, shape: impl Shape) -> Result<Tensor<T>> {
        Ok(self.raw.reshape_written(&shape.written_sizes())?.typed())
    }

    /// [`reshape`](Self::reshape) to the shape of `other`, whose axes may be free in a trace.
    #[doc(alias = "view_as")]
    #[track_caller]
    pub fn reshape_as<U: Element>(&self, other: &Tensor<U>) -> Tensor<T> {
        self.raw.reshape_as(&other.raw).or_panic().typed()
    }

    /// Merges the axes from `start` to `end`, both included. `flatten(0, -1)` gives any tensor one axis.
    #[doc(alias = "ravel")]
    #[track_caller]
    pub fn flatten(&self, start: impl Axis, end: impl Axis) -> Tensor<T> {
        self.raw.flatten(start.written(), end.written()).or_panic().typed()
    }

    /// Splits an axis into several of these sizes. One of them may be -1, and is inferred.
    #[track_caller]
    pub fn unflatten(&self, axis: impl Axis, sizes: impl Shape) -> Tensor<T> {
        self.raw.unflatten(axis.written(), &sizes.written_sizes()).or_panic().typed()
    }

    /// Removes an axis if its size is 1, and else changes nothing.
    #[track_caller]
    pub fn squeeze(&self, axis: impl Axis) -> Tensor<T> {
        self.raw.squeeze(axis.written()).or_panic().typed()
    }

    /// Inserts an axis of size 1, which is `axis` of the result.
    #[doc(alias = "expand_dims", alias = "newaxis")]
    #[track_caller]
    pub fn unsqueeze(&self, axis: impl Axis) -> Tensor<T> {
        self.raw.unsqueeze(axis.written()).or_panic().typed()
    }

    /// Swaps two axes.
    #[doc(alias = "swapaxes", alias = "swapdims", alias = "mT")]
    #[track_caller]
    pub fn transpose(&self, a: impl Axis, b: impl Axis) -> Tensor<T> {
        self.raw.transpose(a.written(), b.written()).or_panic().typed()
    }

    /// Transposes a matrix. A tensor with fewer axes stays as it is.
    ///
    /// # Panics
    /// If there are more than two axes.
    #[track_caller]
    pub fn t(&self) -> Tensor<T> {
        self.raw.t().or_panic().typed()
    }

    /// Reorders the axes: axis `i` of the result is axis `order[i]`.
    #[track_caller]
    pub fn permute(&self, order: impl Shape) -> Tensor<T> {
        self.raw.permute(&order.written_sizes()).or_panic().typed()
    }

    /// Broadcasts to `shape` without a copy. -1 keeps the size of an axis, and new axes go in front.
    #[doc(alias = "broadcast_to")]
    #[track_caller]
    pub fn expand(&self, shape: impl Shape) -> Tensor<T> {
        self.raw.expand_written("expand", &shape.written_sizes()).or_panic().typed()
    }

    /// [`expand`](Self::expand) to the shape of `other`, whose axes may be free in a trace.
    #[doc(alias = "broadcast_as")]
    #[track_caller]
    pub fn expand_as<U: Element>(&self, other: &Tensor<U>) -> Tensor<T> {
        self.raw.expand_as(&other.raw).or_panic().typed()
    }

    /// This tensor if it is [contiguous](Self::is_contiguous), and else a copy that is.
    #[doc(alias = "ascontiguousarray")]
    #[track_caller]
    pub fn contiguous(&self) -> Tensor<T> {
        self.raw.contiguous().or_panic().typed()
    }

    /// The size of an axis, as a tensor with no axes. Unlike [`size`](Self::size), a trace follows it along a
    /// free axis.
    #[track_caller]
    pub fn size_tensor(&self, axis: impl Axis) -> Tensor<i64> {
        self.raw.size_tensor(axis.written()).or_panic().typed()
    }

    /// The positions 0, 1, 2 and so on of an axis. Unlike `arange` up to [`size`](Self::size), a trace follows
    /// it along a free axis.
    ///
    /// ```
    /// use tensor_core::prelude::*;
    ///
    /// let positions = Tensor::<u32>::new([[7, 9]]).arange_along(1);
    /// let causal = positions.le(positions.unsqueeze(1));
    /// assert_eq!(causal.to_vec(), [true, false, true, true]);
    /// ```
    #[track_caller]
    pub fn arange_along(&self, axis: impl Axis) -> Tensor<i64> {
        self.raw.arange_along(axis.written()).or_panic().typed()
    }
}

/// The compiler suggests `usize::MAX` for the -1 of `[batch, -1]`.
const NOT_MINUS_ONE: &str =
    "the element count overflows; to put -1 beside a `usize`, write a tuple, as in `(batch, -1)`";

/// Sizes that multiply to `total`, with the one that is -1 worked out. The error is only the cause.
fn infer(written: &[i128], total: usize) -> Result<Dims, String> {
    let (mut sizes, mut open) = (Dims::new(), None);
    for (axis, &size) in written.iter().enumerate() {
        match usize::try_from(size) {
            Ok(usize::MAX) if total != 0 => return Err(NOT_MINUS_ONE.into()),
            Ok(size) => sizes.push(size),
            Err(_) if size != -1 => return Err(format!("{size} is not a size")),
            Err(_) if open.replace(axis).is_some() => return Err("only one size may be -1".into()),
            Err(_) => sizes.push(1),
        }
    }
    let known = count(&sizes).map_err(|_| "the element count overflows")?;
    match open {
        None if known == total => {}
        None => return Err(format!("{total} elements are not {known}")),
        Some(_) if known == 0 => return Err("-1 can't be inferred beside a size of 0".into()),
        Some(axis) if total.is_multiple_of(known) => sizes[axis] = total / known,
        Some(_) => return Err(format!("{total} elements are not a multiple of {known}")),
    }
    Ok(sizes)
}

/// The index that a new axis has once it is inserted into `shape`.
pub(super) fn new_axis_index(op: &str, axis: i128, shape: &[usize]) -> Result<usize> {
    let rank = shape.len() as i128 + 1;
    if !(-rank..rank).contains(&axis) {
        bail!(
            Shape,
            "{op}: axis {axis} is out of range for a new axis of shape {shape:?}, which is {} to {}",
            -rank,
            rank - 1
        );
    }
    Ok((if axis < 0 { axis + rank } else { axis }) as usize)
}

/// The indices of `axes`, none of which may be named twice.
pub(super) fn distinct_axes(op: &str, axes: &[i128], shape: &[usize]) -> Result<Dims> {
    let mut indices = Dims::new();
    for &axis in axes {
        let index = axis_index(op, axis, shape)?;
        if indices.contains(&index) {
            bail!(Shape, "{op}: the axes {axes:?} name axis {index} of shape {shape:?} twice");
        }
        indices.push(index);
    }
    Ok(indices)
}

fn written(shape: &[usize]) -> Vec<i128> {
    shape.iter().map(|&size| size as i128).collect()
}

/// The first input under `shape`, which has as many elements. A second input is untracked.
#[track_caller]
fn reshaped(op: &'static str, inputs: &[&Raw], shape: &[usize], view: impl FnOnce() -> View) -> Result<Raw> {
    let result = inputs[0].array.reshape(shape).map_err(|error| error.within(op))?;
    trace::note_copy(inputs[0], &result);
    Ok(Op::new(op, inputs).traced_as(|| Primitive::View(view())).finish(result, |_| {
        let from = Dims::from_slice(inputs[0].shape());
        move |back: &Backward| back.each(|_| back.grad().reshape(&from))
    }))
}

/// The first input, broadcast to `shape`. A second input is untracked.
#[track_caller]
fn expanded(op: &'static str, inputs: &[&Raw], shape: &[usize], view: impl FnOnce() -> View) -> Result<Raw> {
    let result = inputs[0].array.broadcast_to(shape).map_err(|error| error.within(op))?;
    Ok(Op::new(op, inputs).traced_as(|| Primitive::View(view())).finish(result, |_| {
        let from = Dims::from_slice(inputs[0].shape());
        move |back: &Backward| back.each(|_| back.grad().sum_to(&from))
    }))
}

impl Raw {
    /// To a shape with as many elements. A trace keeps the sizes as they are.
    #[track_caller]
    pub(crate) fn reshape(&self, shape: &[usize]) -> Result<Raw> {
        reshaped("reshape", &[self], shape, || View::Reshape(written(shape)))
    }

    #[track_caller]
    pub(crate) fn reshape_written(&self, sizes: &[i128]) -> Result<Raw> {
        match infer(sizes, self.array.numel()) {
            Ok(shape) => reshaped("reshape", &[self], &shape, || View::Reshape(sizes.to_vec())),
            Err(cause) => bail!(Shape, "reshape: shape {:?} can't become {sizes:?}: {cause}", self.shape()),
        }
    }

    #[track_caller]
    pub(crate) fn reshape_as(&self, like: &Raw) -> Result<Raw> {
        let (from, to, have, need) = (self.shape(), like.shape(), self.array.numel(), like.array.numel());
        if have != need {
            bail!(Shape, "reshape_as: shape {from:?} can't become {to:?}: {have} elements are not {need}");
        }
        reshaped("reshape_as", &[self, &like.detached()], to, || View::ReshapeAs)
    }

    #[track_caller]
    pub(crate) fn flatten(&self, start: i128, end: i128) -> Result<Raw> {
        let from = self.shape();
        if from.is_empty() && matches!((start, end), (-1..=0, -1..=0)) {
            return self.unsqueeze(0);
        }
        let (first, last) = (axis_index("flatten", start, from)?, axis_index("flatten", end, from)?);
        if first > last {
            bail!(Shape, "flatten: axis {start} comes after axis {end} in shape {from:?}");
        }
        let mut shape = Dims::from_slice(from);
        shape[first] *= shape.drain(first + 1..=last).product::<usize>();
        reshaped("flatten", &[self], &shape, || View::Flatten { start: first, end: last })
    }

    #[track_caller]
    pub(crate) fn unflatten(&self, axis: i128, sizes: &[i128]) -> Result<Raw> {
        let from = self.shape();
        let axis = axis_index("unflatten", axis, from)?;
        let parts = match if sizes.is_empty() { Err("there are no sizes".into()) } else { infer(sizes, from[axis]) } {
            Ok(parts) => parts,
            Err(cause) => bail!(Shape, "unflatten: axis {axis} of shape {from:?} can't become {sizes:?}: {cause}"),
        };
        let shape: Dims = from[..axis].iter().chain(&parts).chain(&from[axis + 1..]).copied().collect();
        reshaped("unflatten", &[self], &shape, || View::Unflatten { axis, sizes: sizes.to_vec() })
    }

    #[track_caller]
    pub(crate) fn squeeze(&self, axis: i128) -> Result<Raw> {
        let axis = axis_index("squeeze", axis, self.shape())?;
        // The size decides the result's rank, which a program can't leave open.
        trace::read_size("squeeze", self, Some(axis));
        let mut shape = Dims::from_slice(self.shape());
        if shape.remove(axis) != 1 {
            return Ok(self.clone());
        }
        reshaped("squeeze", &[self], &shape, || View::Squeeze(axis))
    }

    #[track_caller]
    pub(crate) fn unsqueeze(&self, axis: i128) -> Result<Raw> {
        let axis = new_axis_index("unsqueeze", axis, self.shape())?;
        let mut shape = Dims::from_slice(self.shape());
        shape.insert(axis, 1);
        reshaped("unsqueeze", &[self], &shape, || View::Unsqueeze(axis))
    }

    #[track_caller]
    pub(crate) fn transpose(&self, a: i128, b: i128) -> Result<Raw> {
        let mut order: Dims = (0..self.rank()).collect();
        order.swap(axis_index("transpose", a, self.shape())?, axis_index("transpose", b, self.shape())?);
        Ok(self.permuted("transpose", &order))
    }

    #[track_caller]
    fn t(&self) -> Result<Raw> {
        match self.rank() {
            0 | 1 => Ok(self.clone()),
            2 => Ok(self.permuted("t", &[1, 0])),
            _ => bail!(Shape, "t: shape {:?} has more than two axes; use `transpose(-2, -1)`", self.shape()),
        }
    }

    #[track_caller]
    pub(crate) fn permute(&self, order: &[i128]) -> Result<Raw> {
        if order.len() != self.rank() {
            bail!(Shape, "permute: the order {order:?} must name each axis of shape {:?} once", self.shape());
        }
        Ok(self.permuted("permute", &distinct_axes("permute", order, self.shape())?))
    }

    /// `order` must be a permutation of the axes.
    #[track_caller]
    pub(crate) fn permuted(&self, op: &'static str, order: &[usize]) -> Raw {
        let result = self.array.view(self.array.layout().permute(order));
        Op::new(op, &[self]).traced_as(|| Primitive::View(View::Permute(order.to_vec()))).finish(result, |_| {
            let inverse = inverse_order(order);
            move |back: &Backward| back.each(|_| Ok(back.grad().permuted(op, &inverse)))
        })
    }

    /// Broadcasts to `shape`. A trace keeps the sizes as they are.
    #[track_caller]
    pub(crate) fn expand(&self, shape: &[usize]) -> Result<Raw> {
        expanded("expand", &[self], shape, || View::Expand(written(shape)))
    }

    #[track_caller]
    pub(crate) fn expand_written(&self, op: &'static str, sizes: &[i128]) -> Result<Raw> {
        let from = self.shape();
        let resolve = |(axis, &size): (usize, &i128)| match size {
            -1 => Some(from[(axis + from.len()).checked_sub(sizes.len())?]),
            _ => usize::try_from(size).ok(),
        };
        match sizes.iter().enumerate().map(resolve).collect::<Option<Dims>>() {
            Some(shape) if stretches_to(from, &shape) => expanded(op, &[self], &shape, || View::Expand(sizes.to_vec())),
            Some(shape) if shape.contains(&usize::MAX) => {
                bail!(Shape, "{op}: shape {from:?} can't broadcast to {sizes:?}: {NOT_MINUS_ONE}")
            }
            Some(_) => bail!(Shape, "{op}: shape {from:?} can't broadcast to {sizes:?}"),
            None => bail!(
                Shape,
                "{op}: shape {from:?} can't broadcast to {sizes:?}: the only negative size is -1, for an axis that exists"
            ),
        }
    }

    #[track_caller]
    pub(crate) fn expand_as(&self, like: &Raw) -> Result<Raw> {
        expanded("expand_as", &[self, &like.detached()], like.shape(), || View::ExpandAs)
    }

    #[track_caller]
    pub(crate) fn contiguous(&self) -> Result<Raw> {
        if self.array.layout().is_contiguous() && self.trace.is_none() {
            return Ok(self.clone());
        }
        let result = self.array.contiguous().map_err(|error| error.within("contiguous"))?;
        trace::note_copy(self, &result);
        Ok(Op::new("contiguous", &[self])
            .traced_as(|| Primitive::View(View::Contiguous))
            .finish(result, |_| |back: &Backward| back.each(|_| Ok(back.grad().clone()))))
    }

    #[track_caller]
    pub(crate) fn size_tensor(&self, axis: i128) -> Result<Raw> {
        let axis = axis_index("size_tensor", axis, self.shape())?;
        let size = Raw::full(self.device(), kind::<i64>(), &[], Scalar::Integer(self.shape()[axis] as i128))?.array;
        Ok(Op::new("size_tensor", &[self])
            .traced_as(|| Primitive::Movement(Movement::Size(axis)))
            .finish_untracked(size))
    }

    #[track_caller]
    pub(crate) fn arange_along(&self, axis: i128) -> Result<Raw> {
        let axis = axis_index("arange_along", axis, self.shape())?;
        let positions = iota(self.device(), self.shape()[axis], 0, 1).map_err(|error| error.within("arange_along"))?;
        let primitive = || Primitive::Movement(Movement::Positions(axis));
        Ok(Op::new("arange_along", &[self]).traced_as(primitive).finish_untracked(positions))
    }
}
