//! `slice_assign`: in place when it can be, and never seen by another tensor.

use crate::support::{assert_holds, attempt, counting};
use tensor_core::prelude::*;

fn address<T: Element>(x: &Tensor<T>) -> *const T {
    x.as_slice().unwrap().as_ptr()
}

#[test]
fn a_cache_is_updated_in_place() {
    let mut cache = Tensor::<f32>::zeros([2, 4, 3]);
    let before = address(&cache);
    for step in 0..4 {
        cache.slice_assign((.., step..step + 1), Tensor::ones([2, 1, 3]));
        assert_eq!(cache.narrow(1, 0, step + 1).sum(..).item(), 6.0 * (step + 1) as f32);
        assert_eq!(address(&cache), before);
    }
}

#[test]
fn a_recorded_write_is_in_place_too() {
    let source = Tensor::<f32>::new([1.0, 2.0]).with_grad();
    let mut rows = Tensor::<f32>::zeros([3, 2]);
    let before = address(&rows);
    for row in [0, 1, 1] {
        rows.slice_assign(row, &source * (row + 1));
        assert_eq!(address(&rows), before);
    }
    rows.sum(..).backward();
    assert_eq!(source.grad().unwrap().to_vec(), [3.0, 3.0]);
}

#[test]
fn views_share_memory_until_one_is_written() {
    let mut x = counting(&[2, 3]);
    let (mut row, column) = (x.select(0, 0), x.select(1, 0));
    for view in [row.clone(), x.reshape(-1), x.unsqueeze(1), x.t().t(), x.contiguous(), x.split(1, 0).remove(0)] {
        assert_eq!(address(&view), address(&x));
    }
    row.slice_assign(0, 7);
    x.slice_assign((.., 0), 9);
    assert_eq!((x.to_vec(), row.to_vec(), column.to_vec()), (vec![9, 1, 2, 9, 4, 5], vec![7, 1, 2], vec![0, 3]));
}

#[test]
fn a_source_may_overlap_its_target() {
    let mut x = counting(&[5]);
    x.slice_assign(1.., x.slice(..4));
    assert_eq!(x.to_vec(), [0, 0, 1, 2, 3]);
}

#[test]
fn unshared_views_are_written_where_their_elements_are() {
    let mut repeated = Tensor::new([1, 2]).expand([2, 2]);
    repeated.slice_assign((0, 0), 9);
    assert_eq!(repeated.to_vec(), [9, 2, 1, 2]);

    let mut strided = counting(&[3, 3]).slice((1.., 1..)).t();
    strided.slice_assign(0, Tensor::new([[[-1, -2]]]));
    assert_holds(strided, &[2, 2], &[-1, -2, 5, 8]);
}

#[test]
fn a_write_leaves_saved_tensors_and_indices_alone() {
    let x = Tensor::<f32>::new([1.0, 2.0]).with_grad();
    let (mut factor, mut index) = (Tensor::new([3f32, 4.0]), Tensor::new([0i64, 0]));
    let y = (x.index_select(0, &index) * &factor).sum(..);
    factor.slice_assign(.., 0);
    index.slice_assign(.., 1);
    y.backward();
    assert_eq!(x.grad().unwrap().to_vec(), [7.0, 0.0]);
}

#[test]
fn a_leaf_is_written_only_without_gradients_and_stays_itself() {
    let mut x = Tensor::<f32>::new([1.0, 2.0]).with_grad();
    let clone = x.clone();
    assert!(attempt(|| x.slice_assign(0, 5)).unwrap_err().contains("no_grad"));
    no_grad(|| x.slice_assign(0, 5));
    (&x * &x).sum(..).backward();
    assert_eq!((clone.to_vec(), clone.grad().unwrap().to_vec()), (vec![1.0, 2.0], vec![10.0, 4.0]));
}

#[test]
fn a_failed_write_changes_nothing() {
    let mut x = Tensor::<u8>::new([1, 2, 3]);
    assert!(x.try_slice_assign(3, 0).is_err());
    assert!(x.try_slice_assign(.., 256).is_err());
    assert!(x.try_slice_assign(1.., Tensor::zeros([3])).is_err());
    assert!(x.try_slice_assign(.., Tensor::zeros([2, 3])).is_err());
    assert_eq!(x.to_vec(), [1, 2, 3]);
}
