//! `arange`, `linspace` and `eye`.

use tensor_core::prelude::*;

#[test]
fn arange_is_exact_for_integers() {
    assert_eq!(Tensor::<i64>::arange(5, -2, -3).to_vec(), [5, 2, -1]);
    assert_eq!(Tensor::<u8>::arange(254, 256, 1).to_vec(), [254, 255]);
    assert_eq!(Tensor::<u8>::arange(2, -1, -1).to_vec(), [2, 1, 0]);
    assert_eq!(Tensor::<i32>::arange(0, 2.5, 1.0).to_vec(), [0, 1, 2]);
    assert_eq!(Tensor::<u64>::arange(u64::MAX - 2, u64::MAX, 1).to_vec(), [u64::MAX - 2, u64::MAX - 1]);
    assert_eq!(Tensor::<i64>::arange(i64::MIN, i64::MAX, i64::MAX).to_vec(), [i64::MIN, -1, i64::MAX - 1]);
    assert_eq!(Tensor::<i8>::arange(300, 300, -1).shape(), [0]);
}

#[test]
fn arange_rounds_floats_once() {
    assert_eq!(Tensor::<f32>::arange(1, 2.5, 0.5).to_vec(), [1.0, 1.5, 2.0]);
    assert_eq!(Tensor::<f32>::arange(0, 1, 0.1).to_vec(), [0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]);
    assert_eq!(Tensor::<f16>::arange(2048, 2052, 1).float().to_vec(), [2048.0, 2048.0, 2050.0, 2052.0]);
    assert_eq!(Tensor::<f64>::arange(1, 1, -1).shape(), [0]);
    assert_eq!(Tensor::<f64>::arange(0, 1e-300, 1e300).to_vec(), [0.0]);
}

#[test]
fn bad_sequences_name_the_cause() {
    let cases = [
        (Tensor::<u8>::try_arange(0, 5, 0).err(), "arange: the step is zero"),
        (Tensor::<u8>::try_arange(5, 0, 1).err(), "leads from 5 away from 0"),
        (Tensor::<f32>::try_arange(0, 1, -0.5).err(), "away from 1"),
        (Tensor::<u8>::try_arange(0, 257, 1).err(), "256 does not fit uint8"),
        (Tensor::<i32>::try_arange(0, 3, 0.5).err(), "whole start and step"),
        (Tensor::<f32>::try_arange(0, f64::NAN, 1).err(), "finite"),
        (Tensor::<f64>::try_arange(0, 1e300, 1).err(), "too many"),
        (Tensor::<f16>::try_linspace(0, 1e5, 3).err(), "linspace: 100000 does not fit"),
        (Tensor::<f32>::try_eye(usize::MAX).err(), "eye: "),
    ];
    for (error, expected) in cases {
        let message = error.expect(expected).to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn linspace_hits_both_ends() {
    assert_eq!(Tensor::<f32>::linspace(3, 10, 5).to_vec(), [3.0, 4.75, 6.5, 8.25, 10.0]);
    assert_eq!(Tensor::<i32>::linspace(-10, 10, 4).to_vec(), [-10, -3, 3, 10]);
    assert_eq!(Tensor::<f64>::linspace(2, 9, 1).to_vec(), [2.0]);
    assert_eq!(Tensor::<f64>::linspace(2, 9, 0).shape(), [0]);
    assert_eq!(Tensor::<f64>::linspace(f64::MIN, f64::MAX, 3).to_vec(), [f64::MIN, 0.0, f64::MAX]);
    assert_eq!(Tensor::<Complex<f32>>::linspace(1, Complex::new(0.0f32, 2.0), 3).to_vec()[1], Complex::new(0.5, 1.0));
    let symmetric = Tensor::<f64>::linspace(-0.7, 0.7, 12);
    assert_eq!((-symmetric.flip(0)).to_vec(), symmetric.to_vec());
}

#[test]
fn eye_has_any_dtype_and_size() {
    assert_eq!(Tensor::<bool>::eye(2).to_vec(), [true, false, false, true]);
    assert_eq!(Tensor::<bf16>::eye(3).int().to_vec(), [1, 0, 0, 0, 1, 0, 0, 0, 1]);
    assert_eq!(Tensor::<f32>::eye(0).shape(), [0, 0]);
}
