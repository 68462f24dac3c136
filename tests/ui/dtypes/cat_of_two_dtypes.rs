use tensor_core::prelude::*;

fn main() {
    let _ = Tensor::cat(&[Tensor::<f32>::ones([2]), Tensor::<f64>::ones([2])], 0);
}
