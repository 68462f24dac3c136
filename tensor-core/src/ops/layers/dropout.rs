//! Dropout.

use crate::backend::{Draw, profile};
use crate::dtype::Float;
use crate::error::OrPanic;
use crate::ops::random::draw;
use crate::tensor::{Raw, Tensor};

tensor_core_macros::define_builtin_ops! {
    // A product, so that NaN passes as it does in PyTorch. The scale is always a plain number.
    #[grad(x = grad * if keep { scale } else { 0 }, scale = 0)]
    fn dropout_mask<T: Float>(x: T, keep: bool, scale: T) -> T {
        x * if keep { scale } else { 0 }
    }
}

#[track_caller]
pub fn check(p: f64) {
    assert!((0.0..=1.0).contains(&p), "dropout: the probability must be from 0 to 1, but it is {p}");
}

/// If `training`, zeroes each element with probability `p` and divides the rest by `1 - p`.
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
    let keep: Tensor<bool> = Raw::from(draw("dropout", kept, x.device(), x.raw.shape()).or_panic()).typed();
    dropout_mask::run(x, keep, scale)
}
