use tensor_core::prelude::*;

define_ops! {
    fn no_input() -> f32 { 1.0 }
    fn no_result(x: f32) { x }
    fn no_class<T>(x: T) -> T { x }
    fn not_a_dtype<const N: usize>(x: f32) -> f32 { x }
    fn odd_where<T: Float>(x: T) -> T where f32: Copy { x }
    fn whole_tensors<T: Float>(x: &Tensor<T>) -> Tensor<T> { x }
    fn pattern((a, b): (f32, f32)) -> f32 { a }
    fn twice(x: f32, x: f32) -> f32 { x }
    async fn not_plain(x: f32) -> f32 { x }
    fn too_many_results(x: f32) -> (
        f32, f32, f32, f32, f32, f32, f32, f32, f32, f32, f32, f32, f32, f32, f32, f32, f32,
        f32, f32, f32, f32, f32, f32, f32, f32, f32, f32, f32, f32, f32, f32, f32, f32,
    ) { (x, x, x, x, x, x, x, x, x, x, x, x, x, x, x, x, x, x, x, x, x, x, x, x, x, x, x, x, x, x, x, x, x) }
    struct NotAnOp;
}

fn main() {}
