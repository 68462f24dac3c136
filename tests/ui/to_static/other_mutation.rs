use tensor_core::prelude::*;

#[to_static]
fn collects(x: &Tensor<f32>) -> Vec<Tensor<f32>> {
    let (mut y, mut history) = (x.clone(), Vec::new());
    while y.sum(..).gt(1).item() {
        y *= 0.5;
        history.push(y.clone());
    }
    history
}

fn main() {}
