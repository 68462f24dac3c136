//! Running sums, running products and recurrences.

use crate::support::{SHAPES, assert_alike, assert_fails, leaf, on_device, order, stepwise};
use tensor_core::{autograd::grad, prelude::*};

define_ops! {
    fn totals<T: Element>(x: [T]) -> ([T::Sum], [T::Sum]) { (x.cumsum(), x.cumprod()) }
    fn shares<T: Float>(x: [T], y: [T]) -> [T] { (x.exp().cumsum() / x.exp().sum() + (y / 50 + 1).cumprod()).cumsum() }
    fn both_ways<T: Differentiable>(x: [T], a: [T], b: T) -> [T] { x.recurrence(a).recurrence_reverse(b) * x }
    fn of_prefix<T: Float>(x: [T], a: [T], end: i64) -> [T] {
        if x.positions() < end { x.log().recurrence(a) + a.cumprod() + x.sqrt().cumsum() } else { 0 }
    }
    fn geometric<T: Float>(a: [T], first: T, wanted: bool) -> T { if wanted { first.recurrence(a).sum() } else { 0 } }
}

/// The same by doubling, for rows too long to step along.
fn doubled(x: &Tensor<f64>, a: &Tensor<f64>) -> Tensor<f64> {
    let (mut x, mut a, mut step) = (x.clone(), a.expand(x.shape()), 1);
    while step < x.shape()[x.rank() - 1] as isize {
        x = &a * x.pad([step, -step], 0) + &x;
        a = &a * a.pad([step, -step], 0);
        step *= 2;
    }
    x
}

#[test]
fn scans_among_reductions() {
    on_device(|| {
        for (i, shape) in SHAPES.into_iter().enumerate().filter(|(i, _)| i % 2 == 0) {
            let (x, y) = (leaf(&shape, i / 2), leaf(&shape[i % 3..], i / 2 + 1));
            let plain = || (x.exp().cumsum(-1) / x.exp().sum(Keep(-1)) + (&y / 50 + 1).cumprod(-1)).cumsum(-1);
            let share = |all: Tensor<f64>| all / shape[2];
            assert_alike(&[&x, &y], order(shape).min(2), [&|| share(shares(&x, &y)), &|| share(plain())]);
        }
    });
}

#[test]
fn recurrences_in_both_directions() {
    on_device(|| {
        for (i, shape @ [_, rows, len]) in SHAPES.into_iter().enumerate() {
            let factors: [&[usize]; 3] = [&shape, &[len], &[rows, 1]];
            let (x, a, b) = (leaf(&shape, i), leaf(factors[(i + 1) % 3], i), leaf(&[rows], 0));
            // Factors of either sign, and some that are 0.
            let (a_of, b_of) = (|| a.sin() * a.lt(1).double() * 0.9, || b.sin() * 0.5);
            let plain = || doubled(&doubled(&x, &a_of()).flip(-1), &b_of().unsqueeze(-1)).flip(-1) * &x;
            let order = if len == 8 { 3 } else { order(shape).min(2) };
            assert_alike(&[&x, &a, &b], order, [&|| both_ways(&x, a_of(), b_of()), &plain]);
        }
    });
}

#[test]
fn complex_scans() {
    on_device(|| {
        let (re, im) = (leaf(&[3, 6], 0), leaf(&[3, 6], 1));
        let z = || re.cdouble() + im.cdouble() * Complex::new(0.0, 0.3);
        let (a, b) = (|| z().sin() * 0.5, || z().select(1, 2));
        let plain = || (stepwise(&stepwise(&z(), &a(), false), &b().unsqueeze(-1), true) * z()).abs();
        assert_alike(&[&re, &im], 2, [&|| both_ways(&z(), a(), b()).abs(), &plain]);
        assert_alike(&[&re, &im], 2, [&|| totals(&z()).1.real(), &|| z().cumprod(1).real()]);
    });
}

#[test]
fn products_have_gradients_at_zeros() {
    on_device(|| {
        let x = Tensor::<f64>::new([[2.0, 0.0, 3.0, 4.0], [0.0, 5.0, 0.0, 1.0]]).with_grad();
        assert_eq!(grad(&totals(&x).1.sum(..), &x).to_vec(), [1.0, 32.0, 0.0, 0.0, 6.0, 0.0, 0.0, 0.0]);
        let plain = || stepwise(&x.narrow(1, 0, 1).pad([0, 3], 0), &x, false);
        assert_alike(&[&x], 3, [&|| totals(&x).1, &plain]);
    });
}

#[test]
fn totals_in_every_dtype() {
    fn check<T: Element>() {
        for shape in [[20, 7], [2, 2200]] {
            let x = Tensor::<i64>::randint(0, 40, shape).clamp_max(1).cast::<T>();
            let (sums, products) = totals(&x);
            assert!(sums.equal(&x.cumsum(-1)) && products.equal(&x.cumprod(-1)), "{}", T::DTYPE);
        }
    }
    on_device(|| {
        macro_rules! each { ($($t:ty),*) => { $(check::<$t>();)* } }
        each!(bool, u8, u64, i8, i32, f16, bf16, f32, f64, Complex<f32>);
        assert_eq!(totals(&Tensor::<i8>::new([-100, 100, 3])).1.to_vec(), [-100, -10_000, -30_000]);
        // A sum in f32 would have stopped at 2^24.
        let long = Tensor::cat(&[Tensor::<f32>::full([1], 1 << 24), Tensor::ones([70_000])], 0);
        assert_close!(totals(&long).0.select(0, -1), Tensor::new(16_847_216.0), rtol = 1e-6);
    });
}

#[test]
fn what_no_total_reads_has_no_effect() {
    on_device(|| {
        let (x, a) = ((Tensor::<f64>::rand([2, 4]) + 0.5).with_grad(), leaf(&[2, 4], 0));
        let padded = || of_prefix(&x.pad([0, 3], -1), a.pad([0, 3], f64::NAN), 4).narrow(1, 0, 4);
        let plain = || stepwise(&x.log(), &a, false) + a.cumprod(1) + x.sqrt().cumsum(1);
        assert_alike(&[&x, &a], 2, [&padded, &plain]);
        for (pads, reverse) in [([1, -1], false), ([-1, 1], true)] {
            let a_of = || a.pad(pads, f64::NAN);
            let fused = || if reverse { x.recurrence_reverse(a_of(), 1) } else { x.recurrence(a_of(), 1) };
            assert_alike(&[&x, &a], 2, [&fused, &|| stepwise(&x, &a.pad(pads, 0), reverse)]);
        }
        let first = leaf(&[2], 0);
        let a_of = || Tensor::<bool>::new([[true], [false]]).if_else::<f64>(&a, f64::NAN);
        let fused = || geometric(&a_of(), &first, Tensor::new([true, false]));
        let plain = || stepwise(&first.unsqueeze(1), &a, false).sum(1) * Tensor::new([1.0, 0.0]);
        assert_alike(&[&a, &first], 2, [&fused, &plain]);
    });
}

#[test]
fn a_tensor_has_recurrences_along_any_axis() {
    on_device(|| {
        let shapes: [[&[usize]; 2]; 4] =
            [[&[3, 4, 5], &[3, 4, 5]], [&[3, 4, 5], &[4, 1]], [&[5], &[3, 4, 1]], [&[3, 4, 5], &[5]]];
        for (i, [x, a]) in shapes.into_iter().enumerate() {
            let (x, a) = (leaf(x, i), leaf(a, i + 1));
            for (axis, reverse) in [(i as isize % 3, false), (-1 - i as isize % 2, true)] {
                let last = |all: &Tensor<f64>| all.expand([3, 4, 5]).transpose(axis, -1);
                let fused = || if reverse { x.recurrence_reverse(&a, axis) } else { x.recurrence(&a, axis) };
                assert_alike(&[&x, &a], 2, [&fused, &|| stepwise(&last(&x), &last(&a), reverse).transpose(axis, -1)]);
            }
        }
        let ones = Tensor::<bf16>::ones([300, 2]);
        assert!(ones.recurrence(1, 0).equal(&ones.cumsum(0)));
        for shape in [[0, 3], [3, 0]] {
            let x = leaf(&shape, 0);
            assert_eq!(grad(&(x.recurrence(&x, 0) + totals(&x).1).sum(..), &x).shape(), shape);
        }
        assert_fails(|| ones.recurrence(1, 2), &["recurrence: ", "axis 2", "[300, 2]"]);
        assert_fails(|| ones.recurrence_reverse(Tensor::ones([3]), 0), &["recurrence_reverse: ", "[3]", "[300, 2]"]);
    });
}
