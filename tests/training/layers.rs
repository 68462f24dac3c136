//! Linear, Embedding and Dropout.

use crate::support::{assert_panics, fixture, under};
use tensor_core::{assert_close, autograd, nn, prelude::*};

fn replay<T: Float>(tolerance: f64) {
    let recorded = fixture("layers");
    let mut net = (nn::Embedding::<T>::with_padding(6, 3, 2), nn::Linear::new(3, 4), nn::Linear::without_bias(4, 2));
    assert_eq!(net.0.weight.select(0, 2).double().to_vec(), [0.0; 3]);
    net.load_state_dict(&under(&recorded, "state.")).unwrap();
    let output = net.2.forward(&net.1.forward(&net.0.forward(&recorded["ids"].cast::<u8>())));
    assert_close!(output.double(), recorded["output"].cast::<f64>(), rtol = tolerance, atol = tolerance);
    output.backward_with(&recorded["upstream"].cast());
    let gradients = net.gradients();
    for (key, expected) in &under(&recorded, "grad.") {
        assert_close!(gradients[key].cast::<f64>(), expected.cast::<f64>(), rtol = tolerance, atol = tolerance);
    }
}

#[test]
fn layers_match_pytorch() {
    replay::<f64>(1e-13);
    replay::<f32>(1e-5);
    replay::<f16>(5e-3);
    replay::<bf16>(4e-2);
}

#[test]
fn new_layers_have_pytorchs_distributions() {
    manual_seed(0);
    let linear = nn::Linear::<f64>::new(25, 400);
    for values in [&linear.weight, linear.bias.as_ref().unwrap()] {
        assert!((0.19..=0.2).contains(&values.max(..).item()) && (-0.2..-0.19).contains(&values.min(..).item()));
    }
    assert!((nn::Embedding::<f32>::new(100, 100).weight.std(..).item() - 1.0).abs() < 0.04);
    assert_eq!(nn::Linear::<f32>::new(0, 2).forward(&Tensor::zeros([1, 0])).to_vec(), [0.0, 0.0]);
}

#[test]
fn layers_refuse_what_does_not_fit() {
    let embedding = nn::Embedding::<f32>::new(4, 2);
    assert_eq!(embedding.forward(&Tensor::<i32>::new(3)).shape(), [2]);
    assert_eq!(embedding.forward(&Tensor::<i32>::zeros([3, 0])).shape(), [3, 0, 2]);
    assert_panics("embedding: index 4 is out of range", || embedding.forward(&Tensor::<i64>::new([4])));
    assert_panics("embedding: index -1 is out of range", || embedding.forward(&Tensor::<i64>::new([-1])));
    assert_panics("padding id 4", || nn::Embedding::<f32>::with_padding(4, 2, 4));
    assert_panics("needs a bias of [4]", || {
        nn::Linear::from_weights(embedding.weight.clone(), Some(Tensor::ones([2])))
    });
    assert_panics("but it is 1.5", || nn::Dropout::new(1.5));
}

#[test]
fn dropout_scales_what_it_keeps_and_so_does_its_gradient() {
    manual_seed(1);
    let (x, mut dropout) = (Tensor::<f32>::full([100, 201], 3).with_grad(), nn::Dropout::new(0.25));
    let y = dropout.forward(&x.transpose(0, 1)).transpose(0, 1);
    assert!(y.to_vec().iter().all(|&y| y == 0.0 || y == 4.0));
    assert!((y.eq(0).float().mean(..).item() - 0.25).abs() < 0.015);
    let slope = autograd::grad(&y.square().sum(..), &x);
    assert_close!(slope, y.square() * (2.0 / 3.0));
    slope.sum(..).backward();
    assert_close!(x.grad().unwrap(), y.square() * (2.0 / 9.0));
    assert!(!dropout.forward(&x).equal(&dropout.forward(&x)));
    dropout.eval();
    assert!(dropout.forward(&x).equal(&x));
    assert_eq!(nn::dropout(&Tensor::<bf16>::ones([3]), 1.0, true).float().to_vec(), [0.0; 3]);
    assert_eq!(nn::dropout(&Tensor::<f64>::ones([0, 2]), 0.5, true).shape(), [0, 2]);
}
