//! Several threads, and several devices.

use crate::support::{assert_says, gpu, is_apart, message};
use std::thread;
use tensor_core::prelude::*;

#[test]
fn threads_get_their_own_results_and_errors() {
    let shared = Tensor::<i64>::arange(0, 50, 1).to(gpu());
    thread::scope(|scope| {
        for own in 0..4i64 {
            let shared = &shared;
            scope.spawn(move || {
                for round in 0..30 {
                    let bad = own == 0 && round % 3 == 0;
                    let picked =
                        (shared * own).index_select(0, &shared.narrow(0, 0, 1).full_like(if bad { 50 } else { round }));
                    assert_eq!(picked.try_item().ok(), (!bad).then_some(own * round));
                }
            });
        }
    });
}

#[test]
fn an_error_follows_its_result_to_another_thread() {
    let x = Tensor::<i64>::new([3]).to(gpu());
    let spoiled = thread::scope(|scope| scope.spawn(|| x.gather(0, &x) + 1).join().unwrap());
    assert_eq!(x.to_vec(), [3]);
    assert_says(message(|| (spoiled * 2).to_vec()), &["gather: index 3"]);
}

#[test]
#[ignore = "needs two GPUs"]
fn tensors_and_gradients_cross_between_two_gpus() {
    if !is_apart(&[("POCL_DEVICES", "pthread pthread")]) {
        return;
    }
    let other = Device::available().into_iter().find(|&device| device != Device::Cpu && device != gpu());
    let other = other.expect("it needs two GPUs");
    let x = Tensor::<f32>::new([[1.0, 2.0]]).to(gpu()).with_grad();
    let y = x.square().to(other);
    assert_says(message(|| &x + &y), &[&gpu().to_string(), &other.to_string()]);
    y.matmul(y.t()).sum(..).backward();
    assert_eq!((x.grad().unwrap().device(), x.grad().unwrap().to_vec()), (gpu(), vec![4.0, 32.0]));
}
