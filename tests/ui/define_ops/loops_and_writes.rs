use tensor_core::prelude::*;

define_ops! {
    fn over_a_row(x: [f32]) -> f32 { let mut sum = 0; for i in 0..x.len() { sum += x[i]; } sum }
    fn too_long(mut x: f32) -> f32 { for _ in 0..1000 { x *= x; } x }
    fn until(mut x: f32) -> f32 { while x > 1 { x /= 2; } x }
    fn once_for_all_turns(mut x: f32) -> f32 { for _ in 0..3 { x += y; } x }
    fn read_only(x: f32) -> f32 { x = 1; x }
    fn no_star(x: &mut f32) { x = 1; }
    fn one_element(x: &mut [f32]) { x[0] = 1; }
    fn other_dtype<T: Float>(x: &mut T) { *x = x.wide(); }
}

fn main() {}
