//! Dropout.

use crate::backend::{Draw, profile};
use crate::dtype::{Float, Scalar};
use crate::error::OrPanic;
use crate::ops::elementwise::apply_drawn;
use crate::tensor::{Argument, Tensor};

tensor_core_macros::define_builtin_ops! {
    // A product, so that NaN passes as it does in PyTorch. The scale is always a plain number.
    #[grad(x = grad * if keep { scale } else { 0 }, scale = 0)]
    fn dropout_mask<T: Float>(x: T, scale: T, keep: bool) -> T {
        x * if keep { scale } else { 0 }
    }
}

#[track_caller]
pub fn check(p: f64) {
    assert!((0.0..=1.0).contains(&p), "dropout: the probability must be from 0 to 1, but it is {p}");
}

/// If `training`, zeroes each element with probability `p` and divides the rest by `1 - p`.
///
/// No mask is kept: the backward pass draws the same numbers again.
///
/// # Panics
/// If `p` is not in `0..=1`.
#[track_caller]
pub fn dropout<T: Float>(x: &Tensor<T>, p: f64, training: bool) -> Tensor<T> {
    let _op = profile::op("dropout");
    check(p);
    if !training || p == 0.0 {
        return x.clone();
    }
    let (kept, scale) = Draw::dropout(p);
    let args = &mut [Argument::Borrowed(&x.raw), Argument::Number(Scalar::Float(scale))];
    apply_drawn("dropout", dropout_mask::kernel::<T>(), args, kept).or_panic().typed()
}
