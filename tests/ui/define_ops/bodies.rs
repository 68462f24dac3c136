use tensor_core::prelude::*;

define_ops! {
    fn no_else(x: f32) -> f32 { if x > 0 { x } }
    fn loops(x: f32) -> f32 { loop {} }
    fn matches(x: i32) -> i32 { match x { _ => 1 } }
    fn returns(x: f32) -> f32 { return x }
    fn assigns(x: f32) -> f32 { let y = x; y += 1; y }
    fn borrows(x: f32) -> f32 { x.pow(&x) + *x }
    fn casts(x: i32) -> f32 { x as f32 }
    fn semicolon(x: f32) -> f32 { x + 1; }
    fn no_value(x: f32) -> f32 { let y = x; }
    fn declares(x: f32) -> f32 { let y; x }
    fn destructures(x: f32) -> f32 { let [y] = x; x }
    fn text(x: f32) -> f32 { x + "one" }
    fn huge(x: f32) -> f32 { x + 999999999999999999999999999999999999999999 }
    fn undefined(x: f32) -> f32 { x + y }
    fn field(x: f32) -> f32 { x.0 }
    fn turbofish(x: f32) -> f32 { x.exp::<f32>() }
    fn rust_name(x: f32) -> f32 { x.max(0.0) }
    fn too_few(x: f32) -> (f32, f32) { x }
    fn prints(x: f32) -> f32 { println!("{x}"); x }
}

fn main() {}
