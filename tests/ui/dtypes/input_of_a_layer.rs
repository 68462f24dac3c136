use tensor_core::{nn, prelude::*};

fn main() {
    let _ = nn::Linear::<f32>::new(2, 2).forward(&Tensor::<bf16>::ones([2]));
}
