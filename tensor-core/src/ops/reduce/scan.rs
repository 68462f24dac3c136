//! Running sums and products.

use super::compose::{conjugate, op};
use super::fold::may_have_zero;
use crate::backend::{Array, Scan, profile, scan};
use crate::dtype::{Element, Scalar};
use crate::error::{Error, OrPanic, Result};
use crate::ir::{Primitive, Reduction};
use crate::layout::{Axis, Dims, axis_index};
use crate::tensor::{Backward, Op, Raw, Tensor};
use smallvec::smallvec;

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
}

#[track_caller]
pub fn cumsum(x: &Raw, axis: i128, reverse: bool) -> Result<Raw> {
    let _op = profile::op("cumsum");
    let (axis, x) = (axis_index("cumsum", axis, x.shape())?, x.cast(x.dtype().summed())?);
    let result = scan(Scan::Sum, &x.array, None, axis, reverse)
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
    let result = scan(Scan::Product, &x.array, None, axis, reverse)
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
        let carried = recurrence(Scan::Recurrence, &shifted(&x, axis, !reverse, 0)?, &grad, axis, !reverse)?;
        op!(mul, carried, shifted(&y, axis, reverse, 1)?)?
    } else {
        op!(div, cumsum(&op!(mul, grad, y)?, axis as i128, !reverse)?, x)?
    };
    gradient.cast(back.grad().dtype())
}

/// `y[i] = a[i] * y[i - 1] + b[i]`, for a compute dtype. Its gradient is the same op in the other
/// direction, which gives products their gradients of every order without a division.
pub fn recurrence(kind: Scan, a: &Raw, b: &Raw, axis: usize, reverse: bool) -> Result<Raw> {
    let result = scan(kind, &b.array, Some(&a.array), axis, reverse).map_err(named)?;
    Ok(Op::new("cumprod", &[a, b]).finish(result, |save| {
        save.tensor(a);
        save.result(0);
        move |back: &Backward| {
            let links = shifted(&conjugate(back.saved(0).clone())?, axis, !reverse, 0)?;
            let of_b = recurrence(kind, &links, back.grad(), axis, !reverse)?;
            let of_a = op!(mul, conjugate(shifted(back.saved(1), axis, reverse, 0)?)?, &of_b)?;
            Ok(smallvec![Some(of_a), Some(of_b)])
        }
    }))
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
