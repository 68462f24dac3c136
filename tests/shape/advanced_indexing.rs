#![allow(clippy::needless_borrows_for_generic_args, reason = "index tensors are usually borrowed")]

use crate::seeded::{assert_fails, assert_panics, tests};
use tensor_core::{Reduce, jit, prelude::*};

fn counting(shape: [usize; 2]) -> Tensor<i64> {
    Tensor::arange(0, shape[0] * shape[1], 1).reshape(shape)
}

#[test]
fn a_write_to_unshared_memory_is_in_place() {
    let (mut x, rows) = (counting([3, 4]), Tensor::<u8>::new([2, 0]));
    let before = x.as_slice().unwrap().as_ptr();
    x.index_put(&rows, 7);
    x.index_put((&rows, Step(.., 2)), Tensor::<i64>::new([1, 2]));
    x.index_put(x.eq(7), 0);
    x.as_mut_slice().unwrap()[5] = 9;
    assert_eq!(x.as_slice().unwrap().as_ptr(), before);
    assert!(x.iter().eq([1, 0, 2, 0, 4, 9, 6, 0, 1, 0, 2, 0]));
}

#[test]
fn a_mutable_slice_is_this_tensors_alone() {
    let x = counting([2, 2]);
    let mut transposed = x.t();
    transposed.as_mut_slice().unwrap()[1] = 9;
    assert_eq!((x.to_vec(), transposed.iter().rev().collect()), (vec![0, 1, 2, 3], vec![3, 1, 9, 0]));
    assert_panics("use `no_grad", || x.float().with_grad().as_mut_slice().is_some());
}

#[test]
fn a_lookup_takes_no_memory_for_the_rest_of_the_axis() {
    let huge = Tensor::<f32>::ones([1]).expand([1usize << 40]);
    assert_eq!(huge.index(&Tensor::<i64>::new([5, -1])).to_vec(), [1.0, 1.0]);
}

tests! {
    fn a_write_changes_no_other_tensor() {
        let x = counting([2, 2]);
        let (mut copy, mut broadcast) = (x.clone(), x.select(0, 0).expand([2, 2]));
        copy.index_put(&Tensor::<i32>::new([1, 0]), &x);
        broadcast.index_put((&Tensor::<i32>::new([1, 1]), 0), Tensor::<i64>::new([5, 6]));
        assert_eq!([x, copy, broadcast].map(|x| x.to_vec()), [[0, 1, 2, 3], [2, 3, 0, 1], [0, 1, 6, 1]]);
    }

    fn a_bad_index_is_named_and_writes_nothing() {
        let (mut x, [good, bad]) = (counting([3, 4]), [[0, 1], [0, -5]].map(Tensor::<i64>::new));
        assert_fails("index: index -5 is out of range for axis 1 of shape [3, 4]", x.try_index((&good, &bad)));
        assert_fails("index 18446744073709551615 is out", x.try_index(&Tensor::new([u64::MAX])));
        assert_fails("index_put: index -5 is out of range for axis 1", x.try_index_put((&good, &bad), 9));
        assert_fails("shape [3] can't broadcast to [2, 4]", x.try_index_put(&good, Tensor::<i64>::zeros([3])));
        assert_fails("a mask of shape [4] does not match", x.try_index_put(&Tensor::new([true; 4]), 9));
        assert_fails("only one `Ellipsis`", x.try_index((Ellipsis, &good, Ellipsis)));
        assert_fails("3 axes are indexed", x.try_index((0, 0, &good)));
        assert!(x.equal(&counting([3, 4])));
    }

    fn an_index_on_the_cpu_goes_with_any_device() {
        let (rows, mask) = Device::Cpu.scope(|| (Tensor::<i64>::new([-1]), Tensor::new([true, false, true])));
        let mut x = counting([2, 3]);
        x.index_put((&rows, &mask), 0);
        x.index_put((1.., &rows), 8);
        assert_eq!((x.index((.., &mask)).to_vec(), x.index(&rows).device()), (vec![0, 2, 0, 8], x.device()));
        assert_eq!(x.take_along_dim(&rows.unsqueeze(0), 1).to_vec(), [2, 8]);
    }

    fn a_leaf_is_written_only_inside_no_grad() {
        let (mut x, first) = (Tensor::<f32>::ones([2]).with_grad(), Tensor::<i64>::new([0]));
        assert_fails("can't write to a tracked leaf", x.try_index_put(&first, 3));
        no_grad(|| x.index_put(&first, 3));
        x.square().sum(..).backward();
        assert_eq!(x.grad().unwrap().to_vec(), [6.0, 2.0]);
    }

    /// The inputs are large enough for several threads, and the references are plain loops.
    fn long_searches_agree_with_loops() {
        let x = Tensor::<i32>::randint(-500, 500, [4, 5000]);
        let (values, groups) = (x.to_vec(), Tensor::<i64>::randint(0, 7, [4, 5000]));
        let (medians, peaks) = (x.median(1).to_vec(), x.cummax(1).0.to_vec());
        let places = x.sort(1).0.searchsorted(&x).to_vec();
        let least = Tensor::zeros([4, 7]).scatter_reduce(1, &groups, &x, Reduce::Min, false).to_vec();
        for (k, (row, groups)) in values.chunks(5000).zip(groups.to_vec().chunks(5000)).enumerate() {
            let mut sorted = row.to_vec();
            sorted.sort();
            assert_eq!(medians[k], sorted[2499]);
            for at in (0..5000).step_by(97) {
                assert_eq!(Some(&peaks[k * 5000 + at]), row[..=at].iter().max());
                assert_eq!(places[k * 5000 + at] as usize, row.iter().filter(|&&other| other < row[at]).count());
            }
            let third = row.iter().zip(groups).filter(|(_, group)| **group == 3).map(|(value, _)| value);
            assert_eq!(Some(&least[k * 7 + 3]), third.min());
        }
    }

    fn many_points_have_their_distances_in_blocks() {
        let (a, b) = (Tensor::<f64>::randn([2, 20, 70]), Tensor::<f64>::randn([300, 70]));
        assert_close!(a.cdist(&b, 1), (a.unsqueeze(2) - &b).abs().sum(-1));
        assert_close!(a.cdist(&b, f64::INFINITY), (a.unsqueeze(2) - &b).abs().max(-1));
    }

    fn every_nan_is_distinct() {
        let (values, counts) = Tensor::<f32>::new([f32::NAN, 1.0, f32::NAN, 1.0]).unique_counts();
        assert_eq!(Tensor::<f32>::new([f32::NAN, -0.0, f32::NAN, 0.0]).unique().numel(), 3);
        assert_eq!((values.is_nan().to_vec(), counts.to_vec()), (vec![false, true, true], vec![2, 1, 1]));
    }

    fn a_trace_refuses_by_name_what_reads_values() {
        let counts = || jit::Input::new(&Tensor::<i64>::new([1, 2]));
        assert_fails("`bincount`", jit::trace(counts(), |x| x.bincount(0)));
        assert_fails("`histc`", jit::trace(counts(), |x| x.float().histc(2, 0, 0)));
        assert_fails("`repeat_interleave_with`", jit::trace(counts(), |x| x.repeat_interleave_with(x, 0)));
    }

    fn the_compilers_advice_for_minus_one_is_corrected() {
        let (x, batch) = (counting([2, 3]), 2usize);
        assert_fails("write a tuple, as in `(batch, -1)`", x.try_reshape([batch, usize::MAX]));
        assert_panics("write a tuple", || x.unflatten(0, [batch, usize::MAX]));
        assert_panics("write a tuple", || x.expand([batch, usize::MAX]));
        assert_eq!(x.reshape((batch, -1)).shape(), [2, 3]);
    }
}
