//! `equal`, `allclose` and `assert_close!`.

use crate::assert_panics;
use tensor_core::prelude::*;

#[test]
fn equal_needs_the_same_shape_and_no_nan() {
    let x = Tensor::new([0f32, 1.0]);
    assert!(x.equal(&Tensor::new([-0.0, 1.0])) && Tensor::<u8>::zeros([0]).equal(&Tensor::zeros([0])));
    assert!(!x.equal(&x.reshape([1, 2])) && !x.equal(&(&x * 2)) && !(&x / &x).equal(&(&x / &x)));
}

#[test]
fn allclose_is_relative_to_the_other_and_broadcasts() {
    let (small, large) = (Tensor::new([1.0, 1.0]), Tensor::new(2.0));
    assert!(small.allclose(&large, 0.5, 0.0) && !large.allclose(&small, 0.5, 0.0) && large.allclose(&small, 0.5, 0.5));
    let (infinity, nan) = (Tensor::new(f64::INFINITY), Tensor::new(f64::NAN));
    assert!(
        infinity.allclose(&infinity, 0.0, 0.0) && !large.allclose(&infinity, 1.0, 1.0) && !nan.allclose(&nan, 1.0, 1.0)
    );
    assert!(!Tensor::new(i64::MAX).allclose(&Tensor::new(i64::MAX - 1), 0.0, 0.5));
    assert_panics("allclose: shapes [2] and [3] don't broadcast", || small.allclose(&Tensor::zeros([3]), 0.0, 0.0));
    assert_panics("rtol must be 0 or more", || small.allclose(&small, -1.0, 0.0));
}

#[test]
fn the_default_tolerance_follows_the_dtype() {
    let x = Tensor::new([1.0, 100.0]);
    assert_close!(&x.bfloat16(), &(&x * 1.01).bfloat16());
    assert_close!(x.float(), (&x * 1.000_001).float());
    assert_close!(x, &x * 1.01, atol = 0, rtol = 0.01);
    assert_panics("2 of 2 elements differ", || assert_close!(x, &x * 1.000_001));
    assert_panics("1 of 2 elements differ", || assert_close!(x.int(), [1, 101]));
}

#[test]
fn a_failure_names_the_worst_element() {
    let x = Tensor::new([[1.0, 2.0], [3.0, 4.0]]);
    assert_panics("the worst, at [1, 0], is 3 where 3.5 was expected", || assert_close!(x, [[1.1, 2.0], [3.5, 4.2]]));
    assert_panics("at [0, 1], is 2 where NaN", || assert_close!(x, [[9.0, f64::NAN], [3.0, 4.0]]));
    assert_panics("the shape is [2, 2], but [4] was expected", || assert_close!(x, [1, 2, 3, 4]));
}
