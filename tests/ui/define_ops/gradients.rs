use tensor_core::prelude::*;

define_ops! {
    #[grad(z = grad)]
    fn mul<T: Float>(a: T, b: T) -> T { a * b }

    #[grad(x = grad, x = 0)]
    fn stated_twice(x: f32) -> f32 { x }

    #[grad(code = grad)]
    fn of_an_integer(code: i8) -> f32 { code.float() }

    #[grad(x = grad)]
    fn hidden(x: f32, out: f32) -> f32 { x + out }

    #[grad(grad * 2)]
    fn unnamed(x: f32) -> f32 { x }

    #[grad(x = gard)]
    fn misspelt(x: f32) -> f32 { x }
}

fn main() {}
