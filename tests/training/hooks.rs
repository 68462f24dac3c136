//! Hooks on gradients. The expected values are worked out by hand.

use crate::support::assert_panics;
use std::sync::{Arc, Mutex};
use tensor_core::{autograd, prelude::*};

#[test]
fn hooks_see_the_whole_gradient_once_and_in_order() {
    let (x, seen) = (Tensor::<f64>::new(2.0).with_grad(), Arc::new(Mutex::new(Vec::new())));
    let watch = |tensor: &Tensor<f64>| {
        let seen = seen.clone();
        tensor.register_hook(move |grad| (seen.lock().unwrap().push(grad.item()), None).1)
    };
    let y = &x * 3;
    y.retain_grad();
    watch(&y);
    let doubling = y.register_hook(|grad| Some(grad * 2));
    watch(&y);
    watch(&x);
    let loss = &y * &y + &y;
    assert_eq!(autograd::grad(&loss, &y).item(), 26.0);
    let slope = autograd::grad(&loss, &x);
    doubling.remove();
    assert_eq!([slope.item(), autograd::grad(&slope, &x).item()], [78.0, 36.0]);
    seen.lock().unwrap().clear();
    y.register_hook(|grad| Some(-grad));
    loss.backward();
    assert_eq!(*seen.lock().unwrap(), [13.0, 13.0, -39.0]);
    assert_eq!([y.grad().unwrap().item(), x.grad().unwrap().item()], [-13.0, -39.0]);
}

#[test]
fn hooks_run_once_inside_and_around_a_checkpoint() {
    let x = Tensor::<bf16>::ones([1]).with_grad();
    x.register_hook(|grad| Some(grad + 1));
    let y = autograd::checkpoint(&x, |x| {
        let y = x + x + x;
        y.register_hook(|grad| Some(grad * 2));
        y
    });
    y.sum(..).backward();
    assert_eq!(x.grad().unwrap().float().item(), 7.0);
}

#[test]
fn a_failed_hook_changes_no_gradient() {
    let [x, y] = [(); 2].map(|()| Tensor::<f32>::ones([2]).with_grad());
    let wrong = x.register_hook(|grad| Some(grad.sum(..)));
    let message = (&x + &y).sum(..).try_backward().unwrap_err().to_string();
    assert!(message.contains("hook from tests/training/hooks.rs") && message.contains("of shape []"), "{message}");
    wrong.remove();
    x.register_hook(|_| panic!("not finite"));
    assert_panics("not finite", || (&x + &y).sum(..).backward());
    assert!(x.grad().is_none() && y.grad().is_none());
    assert_panics("tracks no gradient", || x.detach().register_hook(|_| None));
}
