//! Reductions, softmax, scans and sorting, and the autograd tools for users' own functions.

mod close;
mod custom;
#[path = "../support/device.rs"]
mod device;
mod folds;
mod formulas;
mod gradcheck;
mod gradients;
mod kernels;
mod order;
mod ranges;
mod statistics;

use std::panic::{AssertUnwindSafe, catch_unwind};
use tensor_core::prelude::*;

/// Irregular values in -2 to 2 that f32 holds exactly, the same on every run.
fn noise(shape: &[usize]) -> Tensor<f64> {
    let mut state = 0x2545_f491_4f6c_dd1d_u64;
    let mut next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 40) as f64 / f64::from(1 << 22) - 2.0
    };
    Tensor::from_vec((0..shape.iter().product()).map(|_| next()).collect(), shape)
}

fn complex_noise(shape: &[usize]) -> Tensor<Complex<f64>> {
    noise(shape).complex((noise(shape) * 7).sin())
}

/// The gradient of the sum of `function` at `values`.
fn slope(values: &[f64], function: impl Fn(&Tensor<f64>) -> Tensor<f64>) -> Tensor<f64> {
    let x = Tensor::new(values).with_grad();
    function(&x).sum(..).backward();
    x.grad().unwrap()
}

#[track_caller]
fn assert_panics<R>(expected: &str, work: impl FnOnce() -> R) {
    let Err(panic) = catch_unwind(AssertUnwindSafe(work)) else { panic!("no panic with {expected:?}") };
    let message = panic.downcast_ref::<String>().expect("a formatted message");
    assert!(message.contains(expected), "{message:?} lacks {expected:?}");
}
