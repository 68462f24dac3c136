//! Loops, assignment, powers, and what an arm that is not taken may hold.

use crate::support::{assert_alike, on_device};
use tensor_core::{autograd::grad, prelude::*};

#[test]
fn counters_are_literals() {
    define_ops! {
        fn series<T: Float>(x: T) -> T {
            let (mut sum, mut term) = (0, 1);
            for i in 1..=12 {
                sum += term;
                term *= x / i;
            }
            sum
        }

        fn mixed<T: Float>(mut x: T) -> T {
            let mut other = x.sin();
            for i in (0..3).rev() {
                for j in 0..i + 1 {
                    let power = j + 1;
                    if i == j { x -= other.pow(power) } else if x > 0 { (x, other) = (other, x / (i + power)) }
                }
            }
            x
        }

        fn lengths<T: Float>(x: [T]) -> (T, i64, T) {
            let n = x.len();
            let mut first = 0;
            for i in 0..2 {
                first += if i < n { x[i] } else { 0 };
            }
            (if n > 1 { x.sum() / (n - 1) } else { n.sqrt() }, (x.positions() * n).sum(), first + n.cast::<T>())
        }
    }
    on_device(|| {
        let x = Tensor::<f64>::new([-0.2, 0.1, 0.3]).with_grad();
        assert_alike(&[&x], 2, [&|| series(&x), &|| x.exp()]);
        let plain = || {
            let (mut y, mut other) = (x.clone(), x.sin());
            for (i, j) in [(2, 0), (2, 1), (2, 2), (1, 0), (1, 1), (0, 0)] {
                (y, other) = match y.gt(0) {
                    _ if i == j => (y - other.pow(j + 1), other),
                    swaps => (swaps.if_else(&other, &y), swaps.if_else(&y / (i + j + 1), &other)),
                };
            }
            y
        };
        assert_alike(&[&x], 2, [&|| mixed(&x), &plain]);
        let of = |x: Tensor<f32>| {
            let (a, b, c) = lengths(&x);
            (a.item(), b.item(), c.item())
        };
        assert_eq!([of(Tensor::new([1.0, 2.0, 5.0])), of(Tensor::new([5.0]))], [(4.0, 9, 6.0), (1.0, 0, 6.0)]);
    });
}

#[test]
fn an_arm_that_is_not_taken_has_no_effect_on_any_gradient() {
    define_ops! {
        fn root_first<T: Float>(x: T) -> T { let r = x.sqrt(); if x > 0 { r } else { x } }
        fn tests_the_root<T: Float>(x: T) -> T { let r = x.sqrt().sin().asin(); if r > 0 { r } else { x } }
        fn both<T: Float>(x: T) -> (T, T) { (x.sqrt(), -(-x).sqrt().square()) }
        fn one_of_two<T: Float>(x: T) -> T { let (a, b) = both(x); if x > 0 { a } else { b } }
        fn assigned<T: Float>(x: T) -> T { let mut y = x.sqrt(); if !(x > 0) { y = x; } y }
        fn of_rows<T: Float>(x: [T]) -> [T] { let r = x.sqrt(); if x > 0 { r } else { x + 0 * x.sum() } }
    }
    on_device(|| {
        let ops = [root_first::<f64>, tests_the_root, one_of_two, assigned, of_rows];
        for op in ops {
            let x = Tensor::<f64>::new([-1.0, 0.25]).with_grad();
            op(&x).sum(..).backward();
            let first = grad(&op(&x).sum(..), &x);
            let second = grad(&first.sum(..), &x);
            let all = Tensor::stack(&[x.grad().unwrap(), first, grad(&second.sum(..), &x), second], 0);
            assert_close!(all, Tensor::new([[1.0, 1.0], [1.0, 1.0], [0.0, 12.0], [0.0, -2.0]]));
        }
    });
}

#[test]
fn a_power_has_the_tensor_methods_values_and_gradients() {
    const HALF: f64 = 0.5;
    macro_rules! powers {
        ($($power:expr),*) => {$({
            define_ops! { fn raised<T: Float>(x: T) -> T { x.pow($power) } }
            let x = Tensor::<f32>::new([f32::NEG_INFINITY, -2.5, -0.0, 0.0, 0.3, 7.0, f32::INFINITY, f32::NAN]).with_grad();
            let [ours, theirs] = [raised(&x), x.pow($power)].map(|y| Tensor::cat(&[grad(&y.sum(..), &x).slice(1..6), y], 0));
            let same = (&ours - &theirs).abs().le(theirs.abs() * 1e-6) | ours.eq(&theirs) | ours.is_nan() & theirs.is_nan();
            assert!(same.all(..).item(), "to the {}: {ours}, not {theirs}", $power);
        })*};
    }
    on_device(|| {
        powers!(0, 1, 2, 3, 4, 7, 16, 17, -1, -2, -3, 3.0, 0.5, -0.5, 1.5, HALF);
        define_ops! { fn whole(x: i32) -> (i32, i32) { (x.pow(5), x.pow(-1)) } }
        let (fifth, inverse) = whole(&Tensor::new([-3, 1]));
        assert_eq!((fifth.to_vec(), inverse.to_vec()), (vec![-243, 1], vec![0, 1]));
    });
}

#[test]
fn a_stated_gradient_names_the_bodys_lets() {
    const STEP: f64 = 100.0;
    define_ops! {
        #[grad(x = grad / (size * size))]
        fn softsign<T: Float>(x: T) -> T { let size = 1 + x.abs(); x / size }

        #[grad(x = grad * (x + out + STEP + twice))]
        fn shadowed<T: Float>(x: T) -> T {
            let twice = x * 2;
            let (x, out, grad, STEP) = (twice * 5, twice, twice, twice);
            x + out + grad + STEP
        }

        #[grad(x = grad / total)]
        fn shares<T: Float>(x: [T], scale: T) -> [T] { let total = x.sum(); x / total * scale }

        fn calls<T: Float>(x: [T]) -> [T] { shares(x * 3, x[0]) }
    }
    on_device(|| {
        let x = to_tensor::<bf16>(1023).with_grad();
        assert_close!(grad(&softsign(&x), &x).float() * 1025 * 1025, Tensor::new(1f32), rtol = 4e-3, atol = 0.0);
        let x = Tensor::<f32>::new(1.0).with_grad();
        assert_eq!(grad(&shadowed(&x), &x).item(), 1.0 + 16.0 + 100.0 + 2.0);
        let x = Tensor::<f32>::new([1.0, 3.0]).with_grad();
        assert_eq!(grad(&calls(&x).sum(..), &x).to_vec(), [1.25, 0.25]);
    });
}

#[test]
fn wide_is_what_a_dtype_computes_in() {
    fn doubled<T: Float>(x: &Tensor<T>) -> Tensor<T::Wide> {
        x.wide().sqrt().square() * 2
    }
    define_ops! { fn total<T: Float>(x: [T]) -> T::Wide { x.wide().sum() } }
    on_device(|| {
        let x = Tensor::<f16>::full([3001], 64).with_grad();
        let sum: Tensor<f32> = total(&x);
        assert_eq!((sum.item(), doubled(&x).sum(..).item()), (192_064.0, 384_128.0));
        assert!(grad(&sum, &x).equal(&x.ones_like()));
        let _: (Tensor<f64>, Tensor<i8>) = (Tensor::<f64>::ones([1]).wide(), Tensor::<i8>::ones([1]).wide());
    });
}
