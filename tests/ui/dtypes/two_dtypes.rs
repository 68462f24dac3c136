use tensor_core::prelude::*;

fn main() {
    let (a, b) = (Tensor::<f32>::ones([2]), Tensor::<f64>::ones([2]));
    let _ = &a + &b;
    let _ = a.lt(&b);
    let _ = a.matmul(&b);
    let mut c = a.clone();
    c *= b;
}
