use tensor_core::prelude::*;

fn plain(x: f32) -> f32 {
    x
}

define_ops! {
    fn calls_plain_rust(x: f32) -> f32 { plain(x) }
    fn unknown_method(x: f32) -> f32 { x.mish() }
}

fn main() {}
