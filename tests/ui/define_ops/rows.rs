use tensor_core::prelude::*;

define_ops! {
    fn axis<T: Float>(x: T) -> T { x - x.mean(Keep(-1)) }
    fn axis_of_row<T: Float>(x: [T]) -> T { x.max(-1) }
    fn no_row<T: Float>(x: T) -> T { x.sum() }
    fn reduced_twice<T: Float>(x: [T]) -> T { x.sum().mean() }
    fn not_reduced<T: Float>(x: [T]) -> T { x * 2 }
    fn row_from_nothing<T: Float>(x: T) -> [T] { x }
    fn lacks<T: Float>(x: [T]) -> T { x.var() }
    fn indexes_a_value<T: Float>(x: [T], y: T) -> T { x.sum() + y[0] }
    fn index_is_a_row<T: Float>(x: [T]) -> T { x[x.positions()] }
    fn float_index<T: Float>(x: [T], at: T) -> T { x[at] }
    fn negative<T: Float>(x: [T]) -> T { x[-1] }
    fn part<T: Float>(x: [T]) -> [T] { x[1..] }
    fn not_a_dtype<T: Float>(x: [T], n: usize) -> T { x.sum() / n }
    fn complex<T: Float>(x: T) -> Complex<T> { x.cast() }
}

fn main() {}
