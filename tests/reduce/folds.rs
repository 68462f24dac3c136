//! Values, dtypes, shapes and errors of the primitive reductions, softmax and scans.

use crate::{assert_panics, noise};
use tensor_core::prelude::*;

const INF: f64 = f64::INFINITY;
const NAN: f64 = f64::NAN;

#[test]
fn half_types_accumulate_in_f32() {
    assert_eq!(Tensor::<f16>::ones([3000]).sum(..).float().item(), 3000.0);
    assert_eq!(Tensor::<bf16>::ones([3000]).sum(..).float().item(), 3008.0);
    assert_eq!(Tensor::<f16>::ones([3000, 130]).sum(0).float().to_vec(), [3000.0; 130]);
    assert_eq!(Tensor::<f16>::full([1000], 100).mean(..).float().item(), 100.0);
    assert_eq!(Tensor::<f16>::ones([3000]).cumsum(0).float().to_vec()[2999], 3000.0);
    assert_eq!(to_tensor::<f16>([512.0, 512.0, 0.001953125]).prod(..).float().item(), 512.0);
    assert_eq!(Tensor::<f16>::zeros([3000]).softmax(0).float().to_vec(), [0.000_333_309_17; 3000]);
    assert_eq!(Tensor::<f16>::zeros([3000, 2]).softmax(0).float().to_vec(), [0.000_333_309_17; 6000]);
}

#[test]
fn long_sums_do_not_drift() {
    let x = Tensor::<f32>::full([1_000_000], 0.1);
    assert_close!(x.sum(..), 100_000, rtol = 0, atol = 0.1);
    assert_close!(x.reshape([500_000, 2]).sum(0), [50_000, 50_000], rtol = 0, atol = 0.05);
    assert!((x.cumsum(0).to_vec()[999_999] - 100_000.0).abs() <= 0.1);
}

#[test]
fn integers_sum_to_64_bits_and_wrap_there() {
    assert_eq!(Tensor::new([200u8, 100]).sum(..).item(), 300i64);
    assert_eq!(Tensor::new([200u8, 100]).prod(..).item(), 20_000i64);
    assert_eq!(Tensor::new([true, false, true]).cumsum(0).to_vec(), [1i64, 1, 2]);
    assert_eq!(Tensor::new([-128i8, -128, 3]).cumprod(0).to_vec(), [-128i64, 16_384, 49_152]);
    assert_eq!(Tensor::new([u64::MAX - 1, 1]).sum(..).item(), u64::MAX);
    assert_eq!(Tensor::new([i64::MAX, 1]).sum(..).item(), i64::MIN);
    assert_eq!(Tensor::new([i64::MAX, 2]).prod(..).item(), -2);
}

#[test]
fn every_set_of_axes_matches_a_plain_loop() {
    let shape = [3, 2, 1, 4, 2];
    let x = (noise(&shape) * 100).long();
    let values = x.to_vec();
    for set in 0..1 << shape.len() {
        let axes: Vec<usize> = (0..shape.len()).filter(|axis| set >> axis & 1 == 1).collect();
        let kept: Vec<usize> =
            (0..shape.len()).map(|axis| if axes.contains(&axis) { 1 } else { shape[axis] }).collect();
        let mut groups = vec![Vec::new(); kept.iter().product()];
        for (flat, &value) in values.iter().enumerate() {
            let index = |axis: usize| flat / shape[axis + 1..].iter().product::<usize>() % shape[axis] % kept[axis];
            groups[(0..shape.len()).fold(0, |at, axis| at * kept[axis] + index(axis))].push(value);
        }
        let each = |fold: &dyn Fn(&[i64]) -> i64| groups.iter().map(|group| fold(group)).collect::<Vec<_>>();
        let first =
            |group: &[i64], wanted: Option<&i64>| group.iter().position(|value| Some(value) == wanted).unwrap() as i64;
        assert_eq!(x.sum(Keep(&axes)).shape(), kept);
        assert_eq!(x.sum(&axes).rank(), shape.len() - axes.len());
        assert_eq!(x.sum(&axes).to_vec(), each(&|group| group.iter().sum()), "{axes:?}");
        assert_eq!(x.half().sum(&axes).to_vec(), x.sum(&axes).half().to_vec(), "{axes:?}");
        assert_eq!(x.prod(&axes).to_vec(), each(&|group| group.iter().fold(1, |a, &b| a.wrapping_mul(b))));
        assert_eq!(x.max(&axes).to_vec(), each(&|group| *group.iter().max().unwrap()));
        assert_eq!(x.float().min(&axes).long().to_vec(), each(&|group| *group.iter().min().unwrap()));
        assert_eq!(x.argmax(&axes).to_vec(), each(&|group| first(group, group.iter().max())));
        assert_eq!(x.bfloat16().argmin(&axes).to_vec(), each(&|group| first(group, group.iter().min())));
        assert_eq!(x.gt(-99).all(&axes).long().to_vec(), each(&|group| group.iter().all(|&v| v > -99).into()));
        assert_eq!(x.gt(99).any(&axes).long().to_vec(), each(&|group| group.iter().any(|&v| v > 99).into()));
    }
}

#[test]
fn scalars_reduce_to_themselves() {
    let x = Tensor::new(-2.5f32);
    for reduced in [x.sum(..), x.mean(Keep(..)), x.prod(()), x.max(..), x.min(..), x.logsumexp(..), -x.norm(..)] {
        assert_close!(reduced, x);
    }
    assert_eq!((x.argmax(..).item(), x.all(..).item(), x.var_with(.., 0).item()), (0, true, 0.0));
}

#[test]
fn empty_axes_give_the_identity_or_an_error() {
    let x = Tensor::<f32>::zeros([0, 2]);
    assert_close!(x.sum(0), [0, 0]);
    assert_close!(x.half().prod(0), [1, 1]);
    assert_close!(x.mean(0), [NAN, NAN], equal_nan = true);
    assert_close!(x.var(0), [NAN, NAN], equal_nan = true);
    assert_close!(x.logsumexp(0), [-INF, -INF]);
    assert_close!(x.norm(0), [0, 0]);
    assert_eq!((x.all(0).to_vec(), x.any(0).to_vec()), (vec![true; 2], vec![false; 2]));
    assert_eq!((x.half().max(1).shape(), x.argmin(1).shape()), (&[0][..], &[0][..]));
    assert_panics("max: axis 0 of shape [0, 2] is empty", || x.max(0));
    assert_panics("argmax: axis 0 of shape [0, 2] is empty", || x.argmax(..));
    assert_panics("norm: p = inf needs elements", || x.norm_p(INF, 0));
}

#[test]
fn empty_tensors_have_gradients() {
    for shape in [[0, 2], [2, 0]] {
        for axis in [0, 1] {
            let x = Tensor::<f64>::zeros(shape).with_grad();
            let reduced = [x.sum(axis), x.mean(axis), x.prod(axis), x.std(axis), x.norm(axis), x.logsumexp(axis)];
            let along = [x.softmax(axis), x.log_softmax(axis), x.cumsum(axis), x.cumprod(axis), x.sort(axis).0];
            assert!(along.iter().all(|y| y.shape() == shape));
            for y in reduced.iter().chain(&along) {
                x.zero_grad();
                y.sum(..).backward();
                assert_eq!(x.grad().unwrap().shape(), shape);
            }
        }
    }
}

#[test]
fn wrong_axes_are_named() {
    let x = Tensor::<f32>::zeros([2, 3]);
    assert_panics("mean: axis 2 is out of range for shape [2, 3]", || x.mean(2));
    assert_panics("sum: axes [1, -1] name axis 1 of shape [2, 3] twice", || x.sum([1, -1]));
    assert_panics("log_softmax: axis -3 is out of range", || x.log_softmax(-3));
    assert_panics("cumsum: axis 0 is out of range for shape []", || x.sum(..).cumsum(0));
    assert_panics("std: axis 5", || x.std(5));
}

#[test]
fn infinities_and_nan_in_softmax_and_logsumexp() {
    let x = Tensor::new([[1000.0, 1000.0], [-INF, 3.0], [-INF, -INF], [INF, 0.0], [0.0, NAN], [NAN, 0.0]]);
    let expected = Tensor::new([[0.5, 0.5], [0.0, 1.0], [NAN; 2], [NAN; 2], [NAN; 2], [NAN; 2]]);
    assert_close!(x.softmax(1), expected, equal_nan = true);
    assert_close!(x.log_softmax(1), expected.log(), equal_nan = true);
    assert_close!(x.transpose(0, 1).softmax(0), expected.transpose(0, 1), equal_nan = true);
    assert_close!(x.transpose(0, 1).log_softmax(0), expected.log().transpose(0, 1), equal_nan = true);
    assert_close!(x.logsumexp(1), [1000.0 + 2f64.ln(), 3.0, -INF, INF, NAN, NAN], equal_nan = true);
    assert_close!(Tensor::new([0f32, -200.0]).log_softmax(0), [0, -200]);
}

#[test]
fn scans_run_along_any_axis() {
    let x = Tensor::new([[1.0, 2.0, 3.0], [4.0, 0.0, -1.0]]);
    assert_close!(x.cumsum(0), [[1, 2, 3], [5, 2, 2]]);
    assert_close!(x.cumsum(-1), [[1, 3, 6], [4, 4, 3]]);
    assert_close!(x.cumprod(0), [[1, 2, 3], [4, 0, -3]]);
    assert_close!(x.transpose(0, 1).cumprod(0), [[1, 4], [2, 0], [6, 0]]);
    let i = Complex::new(0f32, 1.0);
    assert_close!(Tensor::new([i, i, i]).cumprod(0), [i, i * i, -i]);
    assert_close!(Tensor::<Complex<f32>>::full([21], i).prod(..), i);
}
