//! Typed calls under plain names, for reading their machine code.

use std::hint::black_box;
use tensor_core::prelude::*;

#[unsafe(no_mangle)]
#[inline(never)]
fn add_f32(a: &Tensor<f32>, b: &Tensor<f32>) -> Tensor<f32> {
    a + b
}

#[unsafe(no_mangle)]
#[inline(never)]
fn f32_to_u8(x: &Tensor<f32>) -> Tensor<u8> {
    x.byte()
}

fn main() {
    let x = black_box(Tensor::ones([64]));
    black_box((add_f32(&x, &x), f32_to_u8(&x)));
}
