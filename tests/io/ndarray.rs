//! The feature `ndarray`.

use ndarray::{Array2, ArrayD, arr0, array, s};
use tensor_core::prelude::*;

use crate::support::assert_fails;

#[test]
fn an_owned_buffer_moves_both_ways() {
    let array = array![[1f32, 2.0, 3.0], [4.0, 5.0, 6.0]];
    let (address, copy) = (array.as_ptr(), array.clone());
    let tensor = Tensor::from(array);
    assert_eq!((tensor.shape(), tensor.as_ndarray().unwrap().as_ptr()), (&[2, 3][..], address));
    let back = Array2::try_from(tensor).unwrap();
    assert_eq!((back.as_ptr(), back), (address, copy));
}

#[test]
fn arrays_of_any_layout_keep_their_logical_order() {
    let array = array![[0, 1], [2, 3], [4, 5i32]];
    assert_eq!(Tensor::from(array.t()).to_vec(), [0, 2, 4, 1, 3, 5]);
    assert_eq!(Tensor::from(array.clone().reversed_axes()).to_vec(), [0, 2, 4, 1, 3, 5]);
    assert_eq!(Tensor::from(array.slice(s![..;-2, 1])).to_vec(), [5, 1]);
    assert_eq!(Tensor::from(array.clone().slice_move(s![1..2, ..])).to_vec(), [2, 3]);
    assert_eq!(Tensor::from(array.slice_move(s![2..2, ..])).shape(), [0, 2]);
    assert_eq!(Tensor::from(&arr0(true)).shape(), [0usize; 0]);
}

#[test]
fn tensors_of_any_layout_keep_their_logical_order() {
    let tensor = Tensor::<u8>::new([[0, 1, 2], [3, 4, 5]]);
    assert_eq!(ArrayD::from(tensor.transpose(0, 1)), array![[0, 3], [1, 4], [2, 5]].into_dyn());
    assert!(tensor.transpose(0, 1).as_ndarray().is_none());
    let mut shared = ArrayD::from(&tensor);
    shared.fill(9);
    assert_eq!(tensor.to_vec(), [0, 1, 2, 3, 4, 5]);
    assert_fails(Array2::try_from(tensor.reshape([6])), &["[6]", "2 axes"]);
}
