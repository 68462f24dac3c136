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

#[to_static]
fn drains(x: &Tensor<f32>) -> Tensor<f32> {
    let (mut y, mut factors) = (x.clone(), [2.0, 3.0, 4.0].into_iter());
    for factor in factors.by_ref().take(2) {
        y *= factor;
        if y.sum(..).gt(5).item() {
            break;
        }
    }
    y + factors.len()
}

#[to_static]
fn carries_a_tuple(x: &Tensor<f32>) -> Tensor<f32> {
    let mut state = (x.clone(), x.clone());
    while state.0.sum(..).lt(9).item() {
        state = (&state.0 + &state.1, state.0.clone());
    }
    state.0
}

fn main() {}
