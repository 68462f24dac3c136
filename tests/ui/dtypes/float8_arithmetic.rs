use tensor_core::prelude::*;

fn main() {
    let x = Tensor::<f8e4m3>::ones([2, 2]);
    let _ = &x + &x;
    let _ = &x * 2.0;
    let _ = x.matmul(&x);
}
