use tensor_core::prelude::*;

define_ops! {
    fn scaled<T: Float>(x: [T], by: T) -> [T] { x * by }
    fn bump<T: Float>(x: &mut T) { *x += 1; }

    fn has_no_row<T: Float>(x: T) -> T { scaled(x, 2) }
    fn row_for_a_value<T: Float>(x: [T]) -> [T] { scaled(x, x) }
    fn gets_a_row<T: Float>(x: [T]) -> T { scaled(x, 2) }
    fn does_not_lend<T: Float>(x: T) -> T { bump(x) }
}

fn main() {}
