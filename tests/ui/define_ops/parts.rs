use tensor_core::prelude::*;

const N: usize = 2;

define_ops! {
    fn chunks<T: Float>(x: [T]) -> [T] { let (a, b) = x.chunk(2); a * b }
    fn joins<T: Float>(x: [T]) -> [T] { Tensor::cat(&[x, x], -1) }
    fn not_declared<T: Float>(x: [T]) -> [T] { let [a, b] = x; a * b }
    fn not_taken_apart<T: Float>(x: [[T]; 2]) -> [T] { x * 2 }
    fn too_many<T: Float>(x: [[T]; 2]) -> [T] { let [a, b, c] = x; a * b * c }
    fn not_built<T: Float>(x: [[T; 2]]) -> [[T; 2]] { x[0] }
    fn result_not_declared<T: Float>(x: [T]) -> [T] { [x, x] }
    fn past_the_last<T: Float>(x: [[T]; 2]) -> [T] { x[2] }
    fn field<T: Float>(x: [[T]; 2]) -> [T] { x.0 }
    fn fixed_length<T: Float>(x: [T; 4]) -> T { x.sum() }
    fn count_is_a_const<T: Float>(x: [[T]; N]) -> [T] { x[0] }
    #[grad(x = [grad, grad, grad])]
    fn gradient_of_three<T: Float>(x: [[T]; 2]) -> [T] { x[0] + x[1] }
}

fn main() {}
