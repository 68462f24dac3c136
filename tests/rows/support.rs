use std::panic::{AssertUnwindSafe, catch_unwind};
use tensor_core::{autograd::grad, prelude::*};

/// Runs a test with one seed on the chosen device.
pub fn on_device(test: impl FnOnce()) {
    manual_seed(12);
    crate::device::chosen().scope(test);
}

/// Short rows in groups, long ones in pieces, and ones too long to keep.
pub const SHAPES: [[usize; 3]; 9] = [
    [2, 3, 1],
    [3, 70, 8],
    [1, 5, 37],
    [2, 1, 64],
    [3, 7, 255],
    [2, 9, 300],
    [1, 3, 2111],
    [2, 2, 4170],
    [1, 2, 66_000],
];

/// Random values of a shape, in one of several layouts.
pub fn leaf(shape: &[usize], layout: usize) -> Tensor<f64> {
    let (last, mut other) = (shape.len() - 1, shape.to_vec());
    match layout % 4 {
        0 => Tensor::randn(shape),
        1 => {
            other.swap(last.saturating_sub(1), last);
            Tensor::randn(&other[..]).transpose(last.saturating_sub(1), last)
        }
        2 => {
            other[last] += 3;
            Tensor::randn(&other[..]).narrow(last, 1, shape[last])
        }
        _ => Tensor::randn(&[shape, &[2]].concat()[..]).select(-1, 1),
    }
    .with_grad()
}

pub fn order(shape: [usize; 3]) -> usize {
    if shape[2] < 64 {
        3
    } else if shape[2] == 300 {
        2
    } else {
        1
    }
}

/// The recurrence along the last axis, one place at a time in plain ops.
pub fn stepwise<T: Differentiable>(x: &Tensor<T>, a: &Tensor<T>, reverse: bool) -> Tensor<T> {
    let shape = (x * a).shape().to_vec();
    let [mut x, mut a] = [x, a].map(|all| all.expand(&shape[..]).unstack(-1));
    if reverse {
        x.reverse();
        a.reverse();
    }
    for i in 1..x.len() {
        x[i] = &a[i] * &x[i - 1] + &x[i];
    }
    if reverse {
        x.reverse();
    }
    Tensor::stack(&x, -1)
}

/// `work` panics with these words, by the next read of a device at the latest.
#[track_caller]
pub fn assert_fails<R>(work: impl FnOnce() -> R, words: &[&str]) {
    let outcome = catch_unwind(AssertUnwindSafe(|| drop(work())));
    let message = match outcome {
        Ok(()) => Device::current().synchronize().expect_err("it should fail").to_string(),
        Err(panic) => *panic.downcast::<String>().unwrap(),
    };
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
}

/// Two ways to one result agree, and so do their gradients up to this order, by `backward` and by `grad`.
#[track_caller]
pub fn assert_alike(leaves: &[&Tensor<f64>], order: usize, ways: [&dyn Fn() -> Tensor<f64>; 2]) {
    let seed = ways[1]().rand_like();
    let [fused, plain] = ways.map(|way| {
        let mut all = vec![way()];
        all[0].backward_with(&seed);
        all.extend(leaves.iter().map(|leaf| leaf.grad().unwrap_or_else(|| leaf.zeros_like())));
        leaves.iter().for_each(|leaf| leaf.set_grad(None));
        // Each leaf is part of each total, even one that the gradient before does not depend on.
        let anchor = || leaves.iter().map(|leaf| leaf.sin().sum(..)).reduce(|a, b| a + b).unwrap();
        let mut total = (way() * &seed).sum(..);
        for _ in 0..if order > 1 { order } else { 0 } {
            let tied = total + anchor();
            let slopes: Vec<_> = leaves.iter().map(|&leaf| grad(&tied, leaf)).collect();
            total = slopes.iter().map(|slope| slope.atan().sum(..)).reduce(|a, b| a + b).unwrap();
            all.extend(slopes);
        }
        all
    });
    for (fused, plain) in fused.iter().zip(&plain) {
        assert_close!(fused, plain, rtol = 1e-8, atol = 1e-9);
    }
}
