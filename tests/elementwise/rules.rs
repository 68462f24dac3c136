//! The rules that all elementwise ops share. Each op's own values are in the conformance suite.

use crate::checks::{assert_panics, at_every_level};
use tensor_core::prelude::*;

fn address<T: Element>(x: &Tensor<T>) -> *const T {
    x.as_slice().unwrap().as_ptr()
}

#[test]
fn every_length_and_route_gives_each_element_its_own_result() {
    fn check<T: Real>() {
        for columns in [1, 3, 15, 16, 17, 63, 64, 65, 130, 1025, 4099] {
            let rows = 20_000 / columns % 37 + 2;
            let make = |len: usize, step: usize| (0..len).map(|i| (i * step % 23) as i64).collect::<Vec<_>>();
            let (full, row, column) = (make(rows * columns, 5), make(columns, 3), make(rows, 7));
            let x = to_tensor::<T>(&full).reshape([rows, columns]);
            let mut y = (&x + to_tensor::<T>(&row)) * 2 + to_tensor::<T>(&column).reshape([rows, 1]);
            y += to_tensor::<T>(&full).reshape([columns, rows]).transpose(0, 1);
            let at = |i: usize| {
                (full[i] + row[i % columns]) * 2 + column[i / columns] + full[i % columns * rows + i / columns]
            };
            assert!(
                y.long().to_vec() == (0..rows * columns).map(at).collect::<Vec<_>>(),
                "{} {rows} x {columns}",
                T::DTYPE
            );
        }
    }
    at_every_level(|_| {
        check::<u8>();
        check::<bf16>();
        check::<f16>();
        check::<f32>();
        check::<i64>();
    });
}

#[test]
fn bf16_arithmetic_rounds_once_and_keeps_every_nan() {
    // Every bit pattern, in an odd count and from an odd place, against a shuffle of them.
    let a: Vec<bf16> = (0..=u16::MAX).chain([0x3f80, 0x7fff]).map(bf16::from_bits).collect();
    let b: Vec<bf16> = a.iter().map(|a| bf16::from_bits(a.to_bits().wrapping_mul(40_503).rotate_left(3))).collect();
    let (x, y) = (Tensor::new(&a).slice(1..), Tensor::new(&b).slice(..-1));
    type Exact = fn(f32, f32) -> f32;
    at_every_level(|level| {
        let ops: [(_, Exact); 6] = [
            (&x + &y, |a, b| a + b),
            (&x - &y, |a, b| a - b),
            (&x * &y, |a, b| a * b),
            (&x / &y, |a, b| a / b),
            (x.maximum(&y), |a, b| if a.is_nan() || b.is_nan() { f32::NAN } else { a.max(b) }),
            (x.minimum(&y), |a, b| if a.is_nan() || b.is_nan() { f32::NAN } else { a.min(b) }),
        ];
        for (op, (found, exact)) in ops.into_iter().enumerate() {
            for ((found, a), b) in found.to_vec().into_iter().zip(&a[1..]).zip(&b) {
                let expected = bf16::from_f32(exact(a.to_f32(), b.to_f32()));
                assert!(found == expected || found.is_nan() && expected.is_nan(), "op {op} of {a} and {b} at {level}");
            }
        }
    });
}

#[test]
fn a_number_keeps_its_precision_until_it_is_compared() {
    assert_eq!((to_tensor::<f16>([0.001]) * 1e5).float().to_vec(), [100.0625]);
    assert_eq!(to_tensor::<f16>([0.1]).eq(0.1).to_vec(), [true]);
    assert_eq!(to_tensor::<f32>([0.1]).le(0.1).to_vec(), [true]);
    assert_eq!((2 / to_tensor::<bf16>(8) - 1).float().item(), -0.75);
    assert_eq!((10 - Tensor::new(3u8)).item(), 7);
}

#[test]
fn a_number_must_fit_an_integer_op() {
    let mut x = Tensor::new([1u8, 2]);
    assert_panics(&["add", "300", "uint8"], || &x + 300);
    assert_panics(&["gt", "-1", "uint8"], || x.gt(-1));
    assert_panics(&["256"], || x += 256);
    assert_eq!((x + 255).to_vec(), [0, 1]);
}

#[test]
fn a_fill_value_must_fit() {
    fn lowest<T: Float>(x: &Tensor<T>) -> f64 {
        x.masked_fill(&x.gt(0), T::MIN).item().into()
    }
    let x = to_tensor::<f16>(1);
    assert_panics(&["masked_fill", "float16"], || x.masked_fill(&x.gt(0), -1e9));
    assert_eq!(lowest(&x), -65504.0);
}

#[test]
fn integer_division_never_kills_the_process() {
    let least = Tensor::new(i32::MIN);
    assert_eq!((least.floor_divide(-1).item(), least.remainder(-1).item()), (i32::MIN, 0));
    let mut x = Tensor::new([7, 8]);
    assert_panics(&["floor_divide", "zero"], || x.floor_divide(0));
    assert_panics(&["remainder", "zero"], || x %= Tensor::new([3, 0]));
    assert_eq!(x.to_vec(), [7, 8]);
    assert_eq!(Tensor::<i32>::zeros([0]).floor_divide(0).shape(), [0]);
}

#[test]
fn shapes_that_do_not_broadcast_are_named() {
    let (mut x, y) = (Tensor::<f32>::ones([2, 3]), Tensor::<f32>::ones([4]));
    assert_panics(&["mul", "[2, 3]", "[4]"], || &x * &y);
    assert_panics(&["+=", "[5, 2, 3]", "[2, 3]"], || x += Tensor::ones([5, 2, 3]));
    assert_eq!(x.to_vec(), [1.0; 6]);
}

#[test]
fn an_unshared_buffer_is_reused_and_a_shared_one_is_left_alone() {
    for len in [4, 30_000] {
        let x = Tensor::<bf16>::ones([len]);
        let before = address(&x);
        let mut y = -(2.0 * (x + 1));
        y *= &Tensor::full([len], 3);
        assert_eq!((address(&y), y.int().to_vec()), (before, vec![-12; len]));
        let kept = y.clone();
        y += 1;
        assert_eq!(((kept.clone() + 5).int().to_vec()[0], kept.int().to_vec()[0], y.int().to_vec()[0]), (-7, -12, -11));
    }
}

#[test]
fn a_write_to_a_broadcast_or_transposed_tensor_reaches_each_element_once() {
    let mut x = Tensor::new([1, 2]).expand([3, 2]);
    x += Tensor::new([[10], [20], [30]]);
    assert_eq!(x.to_vec(), [11, 12, 21, 22, 31, 32]);
    let mut x = Tensor::new([[1, 2], [3, 4]]).transpose(0, 1);
    x *= Tensor::new([1, 10]);
    assert_eq!((x.is_contiguous(), x.to_vec()), (false, vec![1, 30, 2, 40]));
}

#[test]
fn a_huge_angle_takes_the_slow_path() {
    let mut angles = vec![0.5f32; 100];
    angles[37] = 1e22;
    at_every_level(|_| {
        let sines = Tensor::new(&angles).sin().to_vec();
        assert!(angles.iter().zip(sines).all(|(&x, y)| (f64::from(x).sin() - f64::from(y)).abs() < 2e-7));
    });
}
