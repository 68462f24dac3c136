use tensor_core::prelude::*;

#[to_static]
fn counts(x: &Tensor<f32>) -> usize {
    let (mut y, mut steps) = (x.clone(), 0usize);
    while y.sum(..).gt(1).item() {
        y *= 0.5;
        steps += 1;
    }
    steps
}

#[to_static]
fn picks_a_number(x: &Tensor<f32>) -> f64 {
    if x.sum(..).gt(0).item() { 1.0 } else { 2.0 }
}

struct Token;

#[to_static]
fn gives_away(x: &Tensor<f32>, token: Token) {
    if x.sum(..).gt(0).item() {
        drop(token);
    }
}

fn main() {}
