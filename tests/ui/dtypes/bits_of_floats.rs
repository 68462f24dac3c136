use tensor_core::prelude::*;

fn main() {
    let x = Tensor::<f32>::ones([2]);
    let _ = &x & &x;
    let _ = &x << 1;
    let _ = x.bitcast::<u64>();
}
