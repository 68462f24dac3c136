use tensor_core::prelude::*;

fn main() {
    let (x, mask) = (Tensor::<i32>::ones([2]), Tensor::<bool>::ones([2]));
    let _ = x.with_grad();
    x.backward();
    let _ = x.exp();
    let _ = mask.mean(..);
    let _ = &x / &x;
    let _ = mask.sum(..) / 3;
    let _ = &mask + &mask;
}
