use tensor_core::prelude::*;

struct Block {
    weight: Tensor<f32>,
}

#[derive(Module)]
struct Net {
    blocks: Vec<Block>,
}

fn main() {}
