use tensor_core::prelude::*;

define_ops! {
    fn bits(x: f32) -> u32 { x.to_bits() }
    fn dropped(x: f32) -> f32 { x.dropout(0.1) }
    fn coin(p: f32) -> bool { p.bernoulli() }
    fn noisy(x: f32) -> f32 { x + rand() }
}

fn main() {}
