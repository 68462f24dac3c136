use tensor_core::prelude::*;

define_ops! {
    fn mixes<T: Float>(x: T, code: i8) -> T { x * code }
    fn wrong_result<T: Float>(x: T) -> T { x > 0 }
    fn not_a_condition<T: Float>(x: T) -> T { if x { x } else { 0 } }
    fn class_too_wide<T: Real>(x: T) -> T { x.exp() }
    fn float_literal(x: i32) -> i32 { x * 0.5 }
    fn narrow_constant<T: Float>(x: T) -> T::Wide { x.wide() + T::EPSILON }
}

fn main() {}
