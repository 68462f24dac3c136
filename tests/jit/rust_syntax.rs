//! `#[to_static]` on ordinary Rust: moves, shadowing, patterns, methods and generics.
#![allow(clippy::assign_op_pattern, reason = "plain assignment is one of the forms under test")]

use crate::{any, harness::agree};
use tensor_core::prelude::*;

fn agree_on_vectors(name: &str, function: &dyn Fn(&Tensor<f32>) -> Tensor<f32>) {
    let cases = [Tensor::new([1.0, 2.0]), Tensor::new([-3.0, 0.5, -1.0]), Tensor::new([40.0])];
    agree(name, &[0], &cases, &|x| any![function(x)]);
}

#[to_static]
fn moves_in_both_branches<T: Float>(x: &Tensor<T>) -> Tensor<T> {
    let (y, pair) = (x * 2, (x + 1, x - 1));
    if x.sum(..).gt(0).item() { y * pair.0 } else { Tensor::cat(&[y, pair.0, pair.1], 0) }
}

#[to_static]
fn shadows_what_it_carries(x: &Tensor<f32>) -> Tensor<f32> {
    let mut y = x.abs();
    loop {
        y = y * 2;
        let y = y.sum(..).gt(20);
        if y.item() {
            break;
        }
    }
    y
}

#[to_static]
fn breaks_with_a_value(x: &Tensor<f32>) -> Tensor<f32> {
    let mut y = x.abs();
    let (scaled, total) = loop {
        let next = if y.sum(..).gt(30).item() { break (y.clone(), y.sum(..)) } else { &y * 3 };
        if next.max(..).gt(17).item() {
            break (next, Tensor::new(0.0));
        }
        y = next;
    };
    scaled + total
}

#[to_static]
fn assigns_late(x: &Tensor<f32>) -> Tensor<f32> {
    let (mut a, mut b) = (x.clone(), x * 3);
    let scale;
    if x.sum(..).lt(0).item() {
        scale = x.min(..);
        (a, b) = (b, a);
    } else if x.sum(..).lt(10).item() {
        scale = x.max(..);
        std::mem::swap(&mut a, &mut b);
    } else {
        scale = Tensor::new(1.0);
    }
    (a - b * 2) * scale
}

struct Refiner {
    rate: f64,
    bias: Option<Tensor<f32>>,
    passes: usize,
}

impl Refiner {
    #[to_static]
    fn forward(&self, x: &Tensor<f32>) -> Tensor<f32> {
        let mut parts = Vec::new();
        let mut passes = 0;
        // No tensor decides when this loop ends, so it is plain Rust.
        loop {
            let mut y = x.clone();
            while self.passes > 0 && y.abs().max(..).gt(1).item() {
                y *= self.rate;
                let Some(bias) = &self.bias else { continue };
                match passes {
                    0 => break,
                    _ => y += bias,
                }
            }
            parts.push(y);
            passes += 1;
            if passes == self.passes {
                break;
            }
        }
        let pick = |y: &Tensor<f32>| if y.sum(..).gt(0).item() { y.clone() } else { -y };
        Tensor::cat(&parts.iter().map(pick).collect::<Vec<_>>(), 0)
    }
}

#[test]
fn functions() {
    agree_on_vectors("moves", &moves_in_both_branches);
    agree_on_vectors("shadows", &shadows_what_it_carries);
    agree_on_vectors("break-value", &breaks_with_a_value);
    agree_on_vectors("assigns-late", &assigns_late);
}

#[test]
fn methods_mix_plain_and_captured_control_flow() {
    for (name, bias) in [("method", None), ("method-bias", Some(Tensor::new(0.125)))] {
        let refiner = Refiner { rate: 0.5, bias, passes: 2 };
        agree_on_vectors(name, &|x| refiner.forward(x));
    }
}

#[test]
fn gradients_flow_outside_a_trace() {
    let x = Tensor::<f32>::new([1.0, -2.0]).with_grad();
    shadows_what_it_carries(&x).sum(..).backward();
    assert_eq!(x.grad().unwrap().to_vec(), [8.0, -8.0]);
}

#[allow(dead_code)]
mod hostile_names {
    use tensor_core::prelude::{Tensor, to_static};

    struct Option;
    struct Result;
    struct Some;

    #[to_static]
    pub fn run(frame: &Tensor<f32>) -> Tensor<f32> {
        let (mut value, mut result, outcome, codec0) = (frame.abs(), frame.clone(), 2.0, 1.0);
        for item in 0..4 {
            if value.sum(..).gt(9).item() {
                break;
            }
            value = value * outcome + codec0;
            result += item;
        }
        value + result
    }
}

#[test]
fn generated_code_takes_none_of_the_users_names() {
    agree_on_vectors("names", &hostile_names::run);
}
