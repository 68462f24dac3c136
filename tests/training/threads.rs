//! Many threads on one model.

use std::sync::Barrier;
use tensor_core::{nn, prelude::*};

#[test]
fn eight_threads_add_their_gradients_into_shared_weights() {
    const ROUNDS: usize = 50;
    let (layer, start) = (nn::Linear::<f64>::new(3, 2), Barrier::new(8));
    std::thread::scope(|scope| {
        for thread in 1..=8 {
            let (layer, start) = (&layer, &start);
            scope.spawn(move || {
                start.wait();
                for _ in 0..ROUNDS {
                    let x = to_tensor::<f64>([[thread, 1, 0], [thread, 0, -2]]);
                    (layer.forward(&x) * Tensor::new([1.0, 3.0])).sum(..).backward();
                    assert!(!no_grad(|| layer.forward(&x)).requires_grad());
                }
            });
        }
    });
    // Whole numbers add exactly in any order.
    let total = |per_round: f64| per_round * ROUNDS as f64;
    assert_eq!(layer.weight.grad().unwrap().to_vec(), [72.0, 8.0, -16.0, 216.0, 24.0, -48.0].map(total));
    assert_eq!(layer.bias.unwrap().grad().unwrap().to_vec(), [16.0, 48.0].map(total));
}
