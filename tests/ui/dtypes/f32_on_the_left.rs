use tensor_core::prelude::*;

fn main() {
    let (x, scale) = (Tensor::<f32>::ones([2]), 0.5f32);
    let _ = scale * &x;
    // A literal still needs no suffix, even before the dtype is known.
    let _: Tensor<f32> = (2.0 * Tensor::ones([2])).relu();
}
