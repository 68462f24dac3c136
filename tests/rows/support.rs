use std::panic::{AssertUnwindSafe, catch_unwind};
use tensor_core::{autograd::grad, prelude::*};

/// Runs a test with one seed on the chosen device.
pub fn on_device(test: impl FnOnce()) {
    manual_seed(12);
    crate::device::chosen().scope(test);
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
