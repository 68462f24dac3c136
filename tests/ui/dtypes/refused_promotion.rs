use tensor_core::prelude::*;

fn main() {
    let _ = promote(&Tensor::<u16>::ones([2]), &Tensor::<i32>::ones([2]));
}
