//! Each way in which a kernel scans a row, draws numbers, or moves groups of neighbours.

use crate::support::{assert_close_on_both, assert_equal_on_both, gpu, launches, whole, with_gradients};
use tensor_core::prelude::*;

define_ops! {
    fn recur<T: Float>(x: [T], a: [T]) -> [T] {
        x.recurrence(a)
    }

    fn there_and_back<T: Float>(x: [T], a: [T], gain: T) -> ([T], T) {
        let back = (x.cumsum() - x.max()).sign().detach() * x * gain;
        (back.recurrence_reverse(a), x.cumsum()[x.argmax()])
    }

    fn products<T: Real>(x: [T]) -> [T] {
        x.cumprod().cast::<T>()
    }

    fn noisy<T: Float>(x: T, gain: T) -> T {
        x + gain * x.randn_like()
    }

    fn drop_and_centre<T: Float>(x: [T]) -> [T] {
        let kept = if x.rand_like() < 0.5 { 0 } else { x };
        kept - kept.max()
    }

    fn turn<T: Float>(x: [[T; 2]], by: [T]) -> [[T; 2]] {
        let [a, b] = x;
        [a * by - b, b * by + a]
    }
}

/// Each is -1, 0 or 1, and few are 0, so that totals reach far along a row and stay exact.
fn factors(shape: &[usize]) -> Tensor<f32> {
    (whole::<f32>(shape) + 0.5).sign() * Tensor::<f32>::rand(shape).gt(0.001).float()
}

fn scans(shape: &[usize], shared: &[usize], laid: fn(Tensor<f32>) -> Tensor<f32>) {
    assert_equal_on_both(|| {
        let [x, a] = [laid(whole(shape)), factors(shared)].map(|x| x.with_grad());
        let (back, picked) = there_and_back(&x, &a, &whole::<f32>(&shape[..shape.len() - 1]));
        [with_gradients(recur(&x, &a), &[&x, &a]), vec![back, picked]].concat()
    });
}

#[test]
fn scan_short_rows_and_rows_in_registers() {
    for len in [1, 5, 63, 72, 301] {
        scans(&[3, len], &[3, len], |x| x);
    }
}

#[test]
fn rows_of_several_batches_and_cut_ones_are_scanned() {
    for len in [4096, 9001, 140_004] {
        scans(&[2, len], &[2, len], |x| x);
    }
}

#[test]
fn scans_take_any_strides_and_broadcast_factors() {
    for len in [20, 50, 300] {
        scans(&[70, len], &[len], |x| x);
        scans(&[40, len], &[40, 1], |x| x.t().contiguous().t());
        scans(&[2, 3, len], &[3, len], |x| x);
    }
    scans(&[3, 5000], &[5000], |x| x);
}

#[test]
fn a_stretch_of_factors_may_leave_the_range() {
    let steps = |values: [f32; 3]| Tensor::cat(&values.map(|value| Tensor::<f32>::full([200], value)), 0).to(gpu());
    // The totals are zero until the factors, whose product is 2^2000 by then, are 1.
    let totals = recur(&steps([0.0, 0.0, 1.0]), &steps([32.0, -32.0, 1.0]));
    assert_eq!(totals.to_vec(), Vec::from_iter((0..600).map(|i| (i - 399).max(0) as f32)));

    let mut factors = vec![1.0; 100];
    factors[..2].fill(2f64.powi(-500));
    factors[16..20].fill(2f64.powi(500));
    let totals = products(&Tensor::<f64>::from_vec(factors, [100]).to(gpu())).to_vec();
    assert_eq!([totals[15], totals[99]], [2f64.powi(-1000), 2f64.powi(1000)]);
    assert_equal_on_both(|| vec![products(&(whole::<i64>(&[2, 70]) * 2 + 1))]);
}

#[test]
fn draw_as_they_read() {
    fn check<T: Float>(shape: &[usize], laid: fn(Tensor<T>) -> Tensor<T>, tolerance: f64) {
        assert_close_on_both(tolerance, || {
            let [x, gain] = [laid(whole(shape)), whole(&shape[1..])].map(|x| x.with_grad());
            [with_gradients(noisy(&x, &gain), &[&gain]), vec![drop_and_centre(&x)]].concat()
        });
    }
    check::<f32>(&[3, 7], |x| x, 1e-5);
    check::<f32>(&[3, 72], |x| x, 1e-5);
    check::<f32>(&[5, 70], |x| x.t().contiguous().t(), 1e-5);
    check::<f64>(&[3, 72], |x| x, 1e-12);
    check::<bf16>(&[3, 72], |x| x, 1e-2);
}

#[test]
fn move_groups_of_neighbours() {
    fn check<T: Float>(len: usize) {
        assert_equal_on_both(|| {
            let [x, by] = [whole::<T>(&[2, 4200 / len, 2 * len]), whole(&[4200 / len, len])].map(|x| x.with_grad());
            with_gradients(turn(&x, &by), &[&x, &by])
        });
    }
    [3, 16, 72].into_iter().for_each(check::<f32>);
    check::<bf16>(32);
}

#[test]
fn each_is_one_launch() {
    gpu().scope(|| {
        let (x, by) = (whole::<f32>(&[4, 16_384]), whole::<f32>(&[8192]));
        assert_eq!([launches(|| recur(&x, &x)), launches(|| noisy(&x, 2)), launches(|| turn(&x, &by))], [1; 3]);
    });
}
