//! Typed calls under plain names, for `dispatch.py` to follow through their machine code.

use std::hint::black_box;
use tensor_core::prelude::*;

define_ops! {
    fn gated<T: Float>(x: T, y: T) -> T {
        x * y.sigmoid()
    }
}

macro_rules! calls {
    ($($name:ident: |$x:ident| $call:expr;)*) => {
        $(
            #[unsafe(no_mangle)]
            #[inline(never)]
            fn $name($x: &Tensor<f32>) {
                drop(black_box($call));
            }
        )*

        fn main() {
            // Run twice, since the first call picks the vector level.
            let x = black_box(Tensor::ones([64, 64]));
            for _ in 0..2 {
                $($name(&x);)*
            }
        }
    };
}

calls! {
    typed_add: |x| x + x;
    typed_scale: |x| x * 0.5;
    typed_broadcast: |x| x + x.select(0, 0);
    typed_exp: |x| x.exp();
    typed_cast: |x| x.byte();
    typed_fused: |x| gated(x, x);
    typed_sum: |x| x.sum(..);
    typed_matmul: |x| x.matmul(x);
    untyped_cast: |x| AnyTensor::from(x).to_dtype(black_box(DType::UInt8));
}
