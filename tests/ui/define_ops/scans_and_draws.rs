use tensor_core::prelude::*;

const HALF: f32 = 0.5;
const MANY: usize = 1000;

define_ops! {
    fn axis<T: Float>(x: [T]) -> [T] { x.cumsum(-1) }
    fn axis_after_factors<T: Float>(x: [T], a: [T]) -> [T] { x.recurrence(a, -1) }
    fn no_row<T: Float>(x: T, a: T) -> T { x.recurrence(a) }
    fn integers(x: [i32]) -> [i32] { x.recurrence(x) }
    fn random_integer(x: i32) -> i32 { x.rand_like() }
    fn scaled<T: Float>(x: T) -> T { x.randn_like(2) }
    fn noise<T: Float>(x: T) -> T { x.rand_like() }
    #[grad(x = grad * x.rand_like())]
    fn draws_in_gradient<T: Float>(x: T) -> T { x }
    #[grad(x = noise(grad))]
    fn callee_draws_in_gradient<T: Float>(x: T) -> T { x }
    fn other_size(x: f32) -> i64 { x.bitcast::<i64>() }
    fn float_bound(mut x: f32) -> f32 { for _ in 0..HALF { x *= x; } x }
    fn too_long(mut x: f32) -> f32 { for _ in 0..MANY { x *= x; } x }
}

fn main() {}
