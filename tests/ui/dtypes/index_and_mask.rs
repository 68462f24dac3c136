use tensor_core::prelude::*;

fn main() {
    let x = Tensor::<f32>::ones([2]);
    let _ = x.index_select(0, &x);
    let _ = x.masked_fill(&x.byte(), 0);
    let _ = x.if_else(&x, 0);
}
