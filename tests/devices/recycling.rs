//! A backward pass writes over a saved tensor that nothing else holds, and over no other.

use crate::support::{assert_close_on_both, gpu};
use tensor_core::{autograd, nn, prelude::*};

const SHAPE: [usize; 2] = [64, 1000];

fn inputs() -> (Tensor<f32>, Tensor<i64>) {
    (Tensor::rand(SHAPE).with_grad(), Tensor::randint(0, 1000, [64]))
}

#[test]
fn the_gradient_of_logits_takes_their_place() {
    let (x, labels) = gpu().scope(inputs);
    let losses: [&dyn Fn(&Tensor<f32>) -> Tensor<f32>; 3] =
        [&|logits| nn::cross_entropy(logits, &labels), &|x| x.sin().sum(..), &|x| x.softmax(1).sum(..)];
    for loss in losses {
        x.set_grad(None);
        let loss = loss(&(&x + 1));
        gpu().reset_peak_memory();
        let before = gpu().stats().memory;
        loss.backward();
        assert!(gpu().stats().peak_memory - before < SHAPE[0] * SHAPE[1]);
    }
}

#[test]
fn what_is_still_held_keeps_its_values() {
    assert_close_on_both(1e-6, || {
        let (x, labels) = inputs();
        // The user holds the logits, or a view of them.
        let (logits, other) = (&x * 2, &x * 3);
        let row = other.select(0, 5);
        (nn::cross_entropy(&logits, &labels) + nn::cross_entropy(&other, &labels)).backward();
        drop(other);
        // The graph is kept, or two ops have saved one tensor, or one op has saved it twice.
        let loss = {
            let shared = &x + 1;
            nn::cross_entropy(&shared, &labels) + shared.sin().mean(..) + (&shared * &shared).mean(..)
        };
        let kept = [(); 2].map(|()| no_grad(|| autograd::grad(&loss, &x)));
        loss.backward();
        [vec![logits, row, x.grad().unwrap()], kept.to_vec()].concat()
    });
}
