//! Users' ops, against plain Rust and finite differences.

use crate::checks::{Random, assert_panics, at_every_level};
use tensor_core::autograd::grad;
use tensor_core::prelude::*;

const SLOPE: f64 = 0.3;

mod elsewhere {
    tensor_core::define_ops! {
        /// Both results of a rotation.
        pub fn rotate<T: tensor_core::Float>(x: T, y: T, angle: T) -> (T, T) {
            let (sin, cos) = (angle.sin(), angle.cos());
            (x * cos - y * sin, x * sin + y * cos)
        }
    }
}

define_ops! {
    fn branchy<T: Float>(x: T, y: T, z: T) -> T {
        let (a, b) = elsewhere::rotate(x, y, z);
        let (low, high): (T, T) = if a < b { (a, b) } else { (b, a) };
        if low > 0.0 && !(high > 3) {
            if z > 0 { low.sqrt() * z.log() } else { low.log() / high }
        } else if high < -0.5 || x == y {
            (-high).sqrt()
        } else {
            { let x = x * SLOPE; x.tanh() + std::f64::consts::PI * z.pow(2) }
        }
    }

    #[grad(x = grad.0 * out.0 + grad.1 * 2)]
    fn partly_stated<T>(x: T, y: T) -> (T, T) where T: Float {
        (x.exp() * y, x * 2 + y * y)
    }

    fn value_and_root<T: Float>(x: T) -> (T, T, bool) { (x * 3, x.sqrt(), x > 1) }

    fn mixed<T: Float, U: Float>(x: T, y: U, count: u8, flip: bool) -> (U, i64) {
        let sum = x.cast::<U>() * y * count.cast();
        (if flip { -sum } else { sum }, count.long() << 40)
    }

    fn safe_quotient<T: Integer>(a: T, b: T) -> T {
        if b != 0 && a % b == 0 { a.floor_divide(b) } else { 0 }
    }

    fn unsafe_quotient(a: i32, b: i32) -> i32 { if a > 0 { a.floor_divide(b) } else { 0 } }
    fn scaled_quotient(x: f64, a: i32, b: i32) -> f64 { if b != 0 { x * x * a.floor_divide(b).double() } else { x } }
    fn through_half(x: f32) -> f32 { x.half().float() }
    fn straight_through<T: Float>(x: T) -> T { x + (x.round() - x).detach() }
    fn is_tenth<T: Float>(x: T, tenth: T) -> (bool, bool) { (x == 0.1, x == tenth) }
    fn one_rounding<T: Float>(x: T) -> T { (x + 1) - x }
    fn first<T: Element>(a: T, _b: T) -> T { a }
    fn energy<T: Differentiable>(z: T) -> T::Part { (z * z.conj()).real() }
    fn widen<T: Float>(code: i8) -> T { code.cast() }
    fn calls_with_turbofish(code: i8) -> f64 { widen::<bf16>(code).double() }

    fn many<T: Float>(a: T, b: T, c: T, d: T, e: T, f: T, g: T, h: T, i: T, j: T, k: T, l: T, m: T, n: T) -> T {
        a * b + c * d + e * f + g * h + i * j + k * l + m * n
    }

    fn overflows_f16<T: Float>(x: T, limit: T) -> (bool, bool) { (x * x > 100000, x * x > limit) }

    #[grad(x = grad)]
    fn snapped<T: Float>(x: T) -> T { x.round() }
    fn snapped_square<T: Float>(x: T) -> T { snapped(x) * snapped(x) }

    #[cfg(any())]
    fn left_out(x: NoSuchType) -> NoSuchType { x }
}

fn branchy_in_rust([x, y, z]: [f64; 3]) -> f64 {
    let (a, b) = (x * z.cos() - y * z.sin(), x * z.sin() + y * z.cos());
    match (a.min(b), a.max(b)) {
        (low, high) if low > 0.0 && high <= 3.0 && z > 0.0 => low.sqrt() * z.ln(),
        (low, high) if low > 0.0 && high <= 3.0 => low.ln() / high,
        (_, high) if high < -0.5 => (-high).sqrt(),
        _ => (x * SLOPE).tanh() + std::f64::consts::PI * z * z,
    }
}

/// The derivative along each of `axes` in turn, by central differences of fourth order.
fn difference(point: [f64; 3], axes: &[usize]) -> f64 {
    let Some((&axis, rest)) = axes.split_first() else { return branchy_in_rust(point) };
    let moved = |by: f64| difference(std::array::from_fn(|i| point[i] + if i == axis { by } else { 0.0 }), rest);
    (8.0 * (moved(2e-5) - moved(-2e-5)) - (moved(4e-5) - moved(-4e-5))) / 24e-5
}

#[test]
fn values_and_two_orders_of_gradient_follow_the_branches() {
    let mut random = Random(3);
    let points: Vec<[f64; 3]> = (0..150).map(|_| [(); 3].map(|()| random.between(-2.5, 2.5))).collect();
    let check = |got: Tensor<f64>, axes: &[usize], tolerance: f64| {
        for (&point, got) in points.iter().zip(got.to_vec()) {
            let expected = difference(point, axes);
            assert!(
                (got - expected).abs() <= tolerance * (1.0 + expected.abs()),
                "{axes:?} at {point:?}: {got}, {expected}"
            );
        }
    };
    at_every_level(|_| {
        let inputs =
            [0, 1, 2].map(|i| Tensor::new(points.iter().map(|point| point[i]).collect::<Vec<_>>()).with_grad());
        let result = branchy(&inputs[0], &inputs[1], &inputs[2]);
        for (i, first) in grad(&result.sum(..), &inputs).into_iter().enumerate() {
            grad(&first.sum(..), &inputs).into_iter().enumerate().for_each(|(j, second)| check(second, &[i, j], 1e-4));
            check(first, &[i], 1e-5);
        }
        result.sum(..).backward();
        inputs.iter().enumerate().for_each(|(i, input)| check(input.grad().unwrap(), &[i], 1e-5));
        check(result, &[], 1e-13);
    });
}

#[test]
fn a_gradient_that_is_not_stated_is_derived() {
    let (x, y) = (Tensor::new(0f64).with_grad(), Tensor::new(3f64).with_grad());
    let (a, b) = partly_stated(&x, &y);
    let loss = a * 10 + b;
    let (dx, dy) = grad(&loss, (&x, &y));
    loss.backward();
    assert_eq!([dx.item(), dy.item(), x.grad().unwrap().item(), y.grad().unwrap().item()], [32.0, 16.0, 32.0, 16.0]);
}

#[test]
fn an_unused_result_sends_no_nan() {
    let x = Tensor::<f32>::new([0.0, -1.0, 4.0]).with_grad();
    let (value, _, large) = value_and_root(&x);
    value.sum(..).backward();
    assert_eq!((x.grad().unwrap().to_vec(), large.to_vec()), (vec![3.0; 3], vec![false, false, true]));
    assert!(!large.requires_grad());
}

#[test]
fn inputs_of_mixed_dtypes_broadcast_and_get_their_own_gradients() {
    let (x, y) = (to_tensor::<f16>([[1], [2]]).with_grad(), Tensor::<f64>::new([10.0, 20.0]).with_grad());
    let (sum, count) = mixed(&x, &y, 3, Tensor::new([false, true]));
    assert_eq!((sum.to_vec(), count.to_vec()), (vec![30.0, -60.0, 60.0, -120.0], vec![3 << 40; 4]));
    let (dx, dy) = grad(&sum.sum(..), (&x, &y));
    sum.sum(..).backward();
    for (dx, dy) in [(dx, dy), (x.grad().unwrap(), y.grad().unwrap())] {
        assert_eq!((dx.shape(), dx.int().to_vec(), dy.to_vec()), (&[2, 1][..], vec![-30, -30], vec![9.0, -9.0]));
    }
    assert_eq!(calls_with_turbofish(&Tensor::new(-5)).item(), -5.0);
}

#[test]
fn a_zero_divisor_is_an_error_only_where_its_branch_is_taken() {
    assert_eq!(safe_quotient(&Tensor::new([6i16, 7, 8]), Tensor::new([-3, 2, 0])).to_vec(), [-2, 0, 0]);
    assert_eq!(unsafe_quotient(&Tensor::new([-1, 7]), Tensor::new([0, 2])).to_vec(), [0, 3]);
    assert_panics(&["unsafe_quotient", "zero"], || unsafe_quotient(&Tensor::new([1]), 0));
    let x = Tensor::new([1.0, 1.0]).with_grad();
    assert_eq!(grad(&scaled_quotient(&x, 7, Tensor::new([2, 0])).sum(..), &x).to_vec(), [6.0, 1.0]);
}

#[test]
fn half_types_round_at_the_end_at_casts_and_for_comparisons() {
    assert_eq!(one_rounding(&to_tensor::<bf16>(1024)).float().item(), 1.0);
    assert_eq!(through_half(&Tensor::new([1026.5, 65520.0])).to_vec(), [1026.0, f32::INFINITY]);
    let (literal, number) = is_tenth(&to_tensor::<f16>(0.1), 0.1);
    assert!(literal.item() && number.item());
}

#[test]
fn a_number_beside_a_computed_half_value_is_not_rounded() {
    let (literal, number) = overflows_f16(&to_tensor::<f16>([300, 400]), 100_000);
    assert_eq!([literal.to_vec(), number.to_vec()], [[false, true]; 2]);
}

#[test]
fn a_callees_stated_gradient_holds_at_every_order() {
    let x = to_tensor::<f16>(2.75).with_grad();
    let first = grad(&snapped_square(&x), &x);
    assert_eq!([first.float().item(), grad(&first, &x).float().item()], [6.0, 2.0]);

    // Through `1 / (1 + e^-x)` instead of sigmoid's own gradient, these would be NaN.
    let x = Tensor::<f32>::new([-11.0, -100.0, -1000.0, 1000.0]).with_grad();
    for op in [Tensor::gelu_tanh, Tensor::silu, Tensor::softplus] {
        let second = grad(&grad(&op(&x).sum(..), &x).sum(..), &x).to_vec();
        assert!(second[0].abs() < 2e-4 && second[1..].iter().all(|tail| tail.abs() < 1e-30), "{second:?}");
    }
}

#[test]
fn detach_stops_the_gradient() {
    let x = Tensor::<f32>::new(1.25).with_grad();
    let y = straight_through(&x);
    assert_eq!((y.item(), grad(&y.square(), &x).item()), (1.0, 2.0));
    y.backward();
    assert_eq!(x.grad().unwrap().item(), 1.0);
}

#[test]
fn an_ignored_input_still_shapes_the_result() {
    let (a, b) = (Tensor::new(2f32).with_grad(), Tensor::<f32>::zeros([3]).with_grad());
    let result = first(&a, &b);
    let (da, db) = grad(&result.sum(..), (&a, &b));
    assert_eq!((result.to_vec(), da.item(), db.to_vec()), (vec![2.0; 3], 3.0, vec![0.0; 3]));
    assert_eq!(first(&Tensor::new(true), Tensor::zeros([0, 2])).shape(), [0, 2]);
}

#[test]
fn derived_complex_gradients_are_conjugate() {
    let z = Tensor::new(Complex::new(3f32, -4.0)).with_grad();
    let result = energy(&z);
    result.backward();
    assert_eq!((result.item(), z.grad().unwrap().item()), (25.0, Complex::new(6.0, -8.0)));
}

#[test]
fn many_inputs_in_many_layouts() {
    let inputs: [Tensor<f16>; 14] = std::array::from_fn(|i| match i % 3 {
        0 => Tensor::full([70, 90], i).with_grad(),
        1 => Tensor::full([90, 70], i).transpose(0, 1).with_grad(),
        _ => Tensor::full([70, 1], i).with_grad(),
    });
    let [a, b, c, d, e, f, g, h, i, j, k, l, m, n] = &inputs;
    let result = many(a, b, c, d, e, f, g, h, i, j, k, l, m, n);
    assert_eq!(result.int().to_vec(), vec![6 + 20 + 42 + 72 + 110 + 156; 6300]);
    result.backward_with(&result.ones_like());
    for (i, input) in inputs.iter().enumerate() {
        let expected = (i as i32 ^ 1) * if i % 3 == 2 { 90 } else { 1 };
        assert_eq!(input.grad().unwrap().int().to_vec(), vec![expected; input.numel()], "input {i}");
    }
}

macro_rules! scaled_by {
    ($name:ident, $dtype:ty, $factor:expr) => {
        define_ops! { fn $name(x: $dtype) -> $dtype { x * $factor } }
    };
}
scaled_by!(tripled, f32, 1.0 + 2.0);

/// Generated code must not depend on what is in scope, or collide with the user's names.
#[allow(dead_code, non_camel_case_types)]
#[no_implicit_prelude]
mod hostile {
    struct Option;
    struct Result;
    struct Some;
    struct None;
    struct bool;
    struct u128;
    mod core {}

    ::tensor_core::define_ops! {
        #[grad(mode = grad * _value0)]
        pub fn add<M: ::tensor_core::Float>(mode: M, _value0: M, _result0: M) -> M {
            let r#type = mode * _value0;
            if r#type > 0 { r#type } else { _result0 }
        }
    }
}

#[test]
fn generated_code_is_hygienic() {
    assert_eq!(hostile::add(&Tensor::new([2f32, -1.0]), 3, 7).to_vec(), [6.0, 7.0]);
    assert_eq!(tripled(&Tensor::new(2.0)).item(), 6.0);
}
