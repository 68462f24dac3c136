use tensor_core::prelude::*;

fn main() {
    let (wide, narrow, codes) = (Tensor::<f32>::ones([2, 2]), Tensor::<f8e4m3>::ones([2, 2]), Tensor::<i8>::ones([2, 2]));
    let scale = Tensor::<f32>::new(1.0);
    let _: Tensor<f32> = wide.scaled_matmul(&wide, &scale, &scale);
    let _: Tensor<f32> = narrow.scaled_matmul(&codes, &scale, &scale);
    let _: Tensor<i32> = codes.scaled_matmul(&codes, &scale, &scale);
    let _: Tensor<f32> = narrow.scaled_matmul(&narrow, &scale.double(), &scale);
}
