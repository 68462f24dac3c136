use tensor_core::prelude::*;

fn main() {
    let _ = Tensor::<i64>::ones([2]) * 0.5;
    let _ = Tensor::<u8>::ones([2]).gt(0.5f32);
}
