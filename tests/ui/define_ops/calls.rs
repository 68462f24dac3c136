use tensor_core::prelude::*;

define_ops! {
    fn product<T: Float>(x: T, y: T) -> T { x * y }

    fn too_few<T: Float>(x: T) -> T { product(x) }
    fn too_many<T: Float>(x: [T]) -> [T] { product(x, x, x) }
    fn one_too_many<T: Float>(x: T) -> T { x.exp(1) }
    fn one_bound<T: Float>(x: T) -> T { x.clamp(0) }

    fn itself<T: Float>(x: T) -> T { itself(x) * 2 }
    fn ping<T: Float>(x: T) -> T { pong(x) + 1 }
    fn pong<T: Float>(x: T) -> T { ping(x) }
}

fn main() {}
