use tensor_core::prelude::*;

fn main() {
    let z = Tensor::<Complex<f32>>::ones([2]).with_grad();
    let _ = z.lt(&z);
    let _ = z.max(..);
    z.sum(..).backward();
}
