//! Running sums and products, and linear recurrences.

use super::compose::{conjugate, op};
use super::fold::may_have_zero;
use crate::backend::{Array, Kernel, Scan, profile, scan};
use crate::dtype::{Differentiable, Element, Scalar};
use crate::error::{Error, OrPanic, Result};
use crate::ir::{Primitive, Reduction};
use crate::layout::{Axis, Dims, axis_index, broadcast};
use crate::ops::elementwise::{OpLabel, apply_rows};
use crate::tensor::{Argument, Backward, Op, Operand, Raw, Tensor, argument};

tensor_core_macros::define_builtin_ops! {
    fn recurrence<T: Differentiable>(x: [T], a: [T]) -> [T] {
        x.recurrence(a)
    }

    fn recurrence_reverse<T: Differentiable>(x: [T], a: [T]) -> [T] {
        x.recurrence_reverse(a)
    }
}

impl<T: Element> Tensor<T> {
    /// The running sum along `axis`, in the dtype of [`sum`](Self::sum). Floats add up in f64, so it does not drift.
    #[track_caller]
    pub fn cumsum(&self, axis: impl Axis) -> Tensor<T::Sum> {
        cumsum(&self.raw, axis.written(), false).or_panic().typed()
    }

    /// The running product along `axis`, in the dtype of [`sum`](Self::sum). Its gradients are right at zeros too.
    #[track_caller]
    pub fn cumprod(&self, axis: impl Axis) -> Tensor<T::Sum> {
        cumprod(&self.raw, axis.written(), false).or_panic().typed()
    }

    /// `h[i] = a[i] * h[i - 1] + x[i]` along `axis`, from `h[0] = x[0]`. The factors `a` broadcast with `x`, and may be a number.
    ///
    /// ```
    /// # use tensor_core::prelude::*;
    /// let x = Tensor::<f32>::new([8.0, 0.0, 1.0]);
    /// assert_eq!(x.recurrence(0.5, 0).to_vec(), [8.0, 4.0, 3.0]);
    /// assert_eq!(x.recurrence_reverse(&Tensor::new([1.0, -2.0, 7.0]), 0).to_vec(), [6.0, -2.0, 1.0]);
    /// ```
    #[doc(alias = "associative_scan", alias = "selective_scan", alias = "lfilter")]
    #[track_caller]
    pub fn recurrence(&self, a: impl Operand<T>, axis: impl Axis) -> Tensor<T>
    where
        T: Differentiable,
    {
        recur(recurrence::kernel::<T>(), &self.raw, argument(a), axis.written()).or_panic().typed()
    }

    /// [`recurrence`](Self::recurrence) from the end: `h[i] = a[i] * h[i + 1] + x[i]`, as in discounted returns.
    #[track_caller]
    pub fn recurrence_reverse(&self, a: impl Operand<T>, axis: impl Axis) -> Tensor<T>
    where
        T: Differentiable,
    {
        recur(recurrence_reverse::kernel::<T>(), &self.raw, argument(a), axis.written()).or_panic().typed()
    }
}

/// Runs a recurrence along an axis of the shape that `x` and `a` broadcast to.
#[track_caller]
fn recur(kernel: &'static Kernel, x: &Raw, a: Argument, axis: i128) -> Result<Raw> {
    let name = kernel.info.name;
    let shape = broadcast([x.shape(), a.shape()].into_iter()).map_err(|error| error.within(name))?;
    let (axis, mut args) = (axis_index(name, axis, &shape)?, [Argument::Borrowed(x), a]);
    let moved = Some(axis).filter(|_| axis + 1 < shape.len());
    for arg in args.iter_mut().filter(|arg| moved.is_some() && !arg.shape().is_empty()) {
        let mut raw = arg.raw().expect("a number has no axes").clone();
        while raw.rank() < shape.len() {
            raw = raw.unsqueeze(0)?;
        }
        *arg = Argument::Owned(raw.axes_last(name, &[axis]).0);
    }
    apply_rows(kernel, &mut args, OpLabel { axis: moved, ..OpLabel::of(name) })?.last_axis_to(name, moved)
}

#[track_caller]
pub fn cumsum(x: &Raw, axis: i128, reverse: bool) -> Result<Raw> {
    let _op = profile::op("cumsum");
    let (axis, x) = (axis_index("cumsum", axis, x.shape())?, x.cast(x.dtype().summed())?);
    let result = scan(Scan::Sum, &x.array, axis, reverse)
        .and_then(|sums| sums.cast(x.dtype()))
        .map_err(|error| error.within("cumsum"))?;
    let primitive = || Primitive::Reduction(Reduction::Cumsum { axis, reverse });
    Ok(Op::new("cumsum", &[&x])
        .traced_as(primitive)
        .finish(result, |_| move |back: &Backward| back.each(|_| cumsum(back.grad(), axis as i128, !reverse))))
}

#[track_caller]
pub fn cumprod(x: &Raw, axis: i128, reverse: bool) -> Result<Raw> {
    let _op = profile::op("cumprod");
    let (axis, x) = (axis_index("cumprod", axis, x.shape())?, x.cast(x.dtype().summed())?);
    let result = scan(Scan::Product, &x.array, axis, reverse)
        .and_then(|products| products.cast(x.dtype()))
        .map_err(|error| error.within("cumprod"))?;
    let primitive = || Primitive::Reduction(Reduction::Cumprod { axis, reverse });
    Ok(Op::new("cumprod", &[&x]).traced_as(primitive).finish(result, |save| {
        save.tensor(&x);
        save.result(0);
        move |back: &Backward| back.each(|_| cumprod_gradient(back, axis, reverse))
    }))
}

fn cumprod_gradient(back: &Backward, axis: usize, reverse: bool) -> Result<Raw> {
    let (x, y, grad) = (back.saved(0).widened()?, back.saved(1), back.grad().widened()?);
    // A half result may have underflowed where the gradient does not.
    let y = if y.dtype() == x.dtype() { y.clone() } else { cumprod(&x, axis as i128, reverse)? };
    let (x, y) = (conjugate(x)?, conjugate(y)?);
    let gradient = if may_have_zero(&x)? {
        let back = if reverse { recurrence::kernels() } else { recurrence_reverse::kernels() }.at(x.dtype());
        let totals = recur(back, &grad, Argument::Owned(shifted(&x, axis, !reverse, 0)?), axis as i128)?;
        op!(mul, totals, shifted(&y, axis, reverse, 1)?)?
    } else {
        op!(div, cumsum(&op!(mul, grad, y)?, axis as i128, !reverse)?, x)?
    };
    gradient.cast(back.grad().dtype())
}

/// For the steps that several ops share.
fn named(error: Error) -> Error {
    error.within("a running total")
}

/// Moves the elements one place on in the direction of a scan, and puts `first` in the gap.
pub fn shifted(x: &Raw, axis: usize, reverse: bool, first: i128) -> Result<Raw> {
    if x.array.numel() == 0 {
        return Ok(x.clone());
    }
    let mut shape = Dims::from_slice(x.shape());
    let len = std::mem::replace(&mut shape[axis], 1);
    let gap = Raw::full(x.device(), x.kind(), &shape, Scalar::Integer(first)).map_err(named)?.array;
    let rest = x.array.view(x.array.layout().slice(axis, reverse.into(), len - 1, 1));
    let result = Array::concatenate(x.kind(), x.shape(), axis, &if reverse { [&rest, &gap] } else { [&gap, &rest] })
        .map_err(named)?;
    Ok(Op::new("cumprod", &[x])
        .finish(result, |_| move |back: &Backward| back.each(|_| shifted(back.grad(), axis, !reverse, 0))))
}
