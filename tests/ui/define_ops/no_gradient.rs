use tensor_core::prelude::*;

define_ops! {
    fn no_body<T: Float>(x: T) -> T;
    fn closure(x: f32) -> f32 { (|y| y)(x) }
    fn opaque(x: f32) -> f32 { unsafe { x } }
}

fn main() {}
