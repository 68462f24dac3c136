//! Formulas over rows on the CPU, at every vector level and at the lengths where their loops change.

use crate::kernels::at_every_level;
use crate::noise;
use tensor_core::prelude::*;

define_ops! {
    fn mixed<T: Float>(x: [T], y: [T], by: T) -> ([T], [T], [bool]) {
        let chosen = if x < y { (by - x) / y } else if x >= by { y.maximum(x) } else { by / (x * y).round() };
        let other = if !(y > by) { -x.abs().sqrt() } else if x == y { by } else { x.minimum(by) + y * y };
        (chosen, other, (x - y <= by) ^ (x != by))
    }

    fn folded<T: Float>(x: [T], y: [T]) -> (T, T, T, T, T) {
        ((x * y).sum(), (x - y).square().sum(), (x + y).max(), x.abs().max(), (x * 3).min())
    }

    fn scanned<T: Float>(x: [T], factor: [T]) -> ([T], [T], [T]) {
        (x.cumsum(), factor.cumprod(), x.recurrence_reverse(factor))
    }
}

const SHAPES: [[usize; 2]; 11] =
    [[67, 1], [70, 4], [19, 8], [18, 13], [9, 40], [7, 64], [9, 100], [6, 320], [5, 832], [9, 1100], [1, 8500]];

/// The bits of each element, with one pattern for every NaN.
fn bits<T: Float>(x: &Tensor<T>) -> Vec<u64> {
    x.double().to_vec().into_iter().map(|x| if x.is_nan() { u64::MAX } else { x.to_bits() }).collect()
}

/// Noise with zeros of both signs, ties, infinities and NaN in it.
fn corners<T: Float>(shape: &[usize], period: usize) -> Tensor<T> {
    let special = [0.0, -0.0, 0.5, 1.0, f64::INFINITY, f64::NAN, f64::NEG_INFINITY];
    let mut values = noise(&[shape.iter().product::<usize>() + period]).to_vec().split_off(period);
    values.iter_mut().step_by(period).zip(special.iter().cycle()).for_each(|(value, special)| *value = *special);
    Tensor::from_vec(values, shape).cast()
}

#[test]
fn arithmetic_has_the_bits_of_plain_ops() {
    fn check<T: Float>(shape: [usize; 2]) {
        let inputs = [corners::<T>(&shape, 2), corners(&shape, 3), corners(&shape[..1], 5)];
        let [x, y, by] = [inputs[0].wide(), inputs[1].wide(), inputs[2].wide().unsqueeze(1)];
        let chosen = x.lt(&y).if_else((&by - &x) / &y, x.ge(&by).if_else(y.maximum(&x), &by / (&x * &y).round()));
        let other = y.gt(&by).if_else(x.eq(&y).if_else(&by, x.minimum(&by) + &y * &y), -x.abs().sqrt());
        let expected = (bits(&chosen.cast::<T>()), bits(&other.cast::<T>()), ((&x - &y).le(&by) ^ x.ne(&by)).to_vec());
        at_every_level(|| {
            let (chosen, other, flags) = mixed(&inputs[0], &inputs[1], &inputs[2]);
            assert!((bits(&chosen), bits(&other), flags.to_vec()) == expected, "{} {shape:?}", T::DTYPE);
        });
    }
    for shape in SHAPES {
        [check::<f32>, check::<f64>, check::<bf16>, check::<f16>].iter().for_each(|check| check(shape));
    }
    // Large enough to be prefetched.
    check::<f64>([2, 320_000]);
}

#[test]
fn a_fold_depends_on_its_row_alone() {
    fn check<T: Float>(shape @ [rows, len]: [usize; 2]) {
        let both = noise(&[2, rows, len]).cast::<T>();
        let (x, y) = (both.select(0, 0), both.select(0, 1));
        let all = |x: &Tensor<T>, y: &Tensor<T>| Tensor::stack(&<[_; 5]>::from(folded(x, y)).each_ref(), 1);
        let (found, a, b) = (all(&x, &y), x.double(), y.double());
        let exact = [(&a * &b).sum(1), (&a - &b).square().sum(1), (&a + &b).max(1), a.abs().max(1), (&a * 3).min(1)];
        let epsilon: f64 = T::EPSILON.into();
        let atol = 4.0 * epsilon * (len as f64).sqrt();
        assert_close!(found.double(), Tensor::stack(&exact.each_ref(), 1), rtol = 4.0 * epsilon, atol = atol);
        at_every_level(|| {
            assert_eq!(bits(&all(&x, &y)), bits(&found), "{shape:?}");
            assert_eq!(bits(&all(&x.t().contiguous().t(), &y)), bits(&found), "{shape:?}");
            assert_eq!(bits(&all(&x.narrow(0, 0, 1), &y.narrow(0, 0, 1))), bits(&found)[..5], "{shape:?}");
            for column in [0, len / 2, len - 1] {
                let at = Tensor::<i64>::arange(0, len, 1).eq(column);
                assert!(all(&x.masked_fill(&at, f64::NAN), &y).is_nan().all(..).item(), "{shape:?} {column}");
            }
        });
    }
    SHAPES.into_iter().for_each(check::<f32>);
    SHAPES.into_iter().for_each(check::<f64>);
}

#[test]
fn a_scan_is_the_plain_loop_in_double_precision() {
    fn check<T: Float>(shape @ [rows, len]: [usize; 2]) {
        let (x, last) = (noise(&shape).cast::<T>(), Tensor::<i64>::arange(0, len, 1).eq(len - 1));
        // A recurrence never reads its first factor.
        let factor = (noise(&shape).sin() * 0.01 - 1).cast::<T>().masked_fill(&last, f64::NAN);
        let (mut sums, mut products, factors) =
            (x.double().to_vec(), factor.double().to_vec(), factor.double().to_vec());
        let mut states = sums.clone();
        for (row, i) in (0..rows).flat_map(|row| (1..len).map(move |i| (row * len, i))) {
            let (up, down) = (row + i, row + len - 1 - i);
            sums[up] += sums[up - 1];
            products[up] *= products[up - 1];
            states[down] += factors[down] * states[down + 1];
        }
        let expected = [sums, products, states].map(|values| bits(&Tensor::from_vec(values, shape).cast::<T>()));
        at_every_level(|| {
            assert!(<[_; 3]>::from(scanned(&x, &factor)).each_ref().map(bits) == expected, "{} {shape:?}", T::DTYPE)
        });
    }
    SHAPES.into_iter().for_each(check::<f32>);
    SHAPES.into_iter().for_each(check::<f64>);
}
