use tensor_core::prelude::*;

#[to_static]
struct Model;

#[to_static(input_spec = [2, 3])]
fn with_arguments(x: &Tensor<f32>) -> Tensor<f32> {
    -x
}

#[to_static]
const fn constant() {}

fn main() {}
