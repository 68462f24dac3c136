use tensor_core::prelude::*;

#[to_static]
fn returns(x: &Tensor<f32>) -> Tensor<f32> {
    if x.sum(..).gt(0).item() {
        return x.clone();
    }
    -x
}

#[to_static]
fn asks(x: &Tensor<f32>) -> tensor_core::Result<Tensor<f32>> {
    let mut y = x.try_reshape([-1])?;
    while y.sum(..).gt(1).item() {
        y = y.try_reshape([-1])? * 0.5;
    }
    Ok(y)
}

#[to_static]
async fn waits(x: &Tensor<f32>) -> Tensor<f32> {
    if x.sum(..).gt(0).item() { async { -x }.await } else { x.clone() }
}

fn main() {}
