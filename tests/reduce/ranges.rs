//! Statistics of huge, tiny, constant and offset values, against exact arithmetic.
//!
//! Each sample is whole numbers times a power of two, so its sums are exact in i128.

use crate::device;
use tensor_core::{nn, prelude::*};

struct Sample {
    whole: Vec<i128>,
    exponent: i32,
}

fn scaled(x: f64, exponent: i32) -> f64 {
    let third = exponent / 3;
    x * 2f64.powi(third) * 2f64.powi(third) * 2f64.powi(exponent - 2 * third)
}

/// The digits of a dtype, and the exponents of its least step and of its overflow.
fn format(dtype: DType) -> (i32, i32, i32) {
    match dtype {
        DType::Float16 => (11, -24, 16),
        DType::BFloat16 => (8, -133, 128),
        DType::Float32 => (24, -149, 128),
        _ => (53, -1074, 1024),
    }
}

fn samples(dtype: DType, len: usize) -> Vec<Sample> {
    let ((digits, least, most), mut state) = (format(dtype), 0x9e37_79b9_7f4a_7c15_u64);
    let top = (1i128 << digits) - 1;
    let mut draw = |span: i128| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        i128::from(state >> 8) % span
    };
    let mut all = Vec::new();
    for exponent in [least, least / 2 - digits, -digits, most / 2 - digits / 2, most - digits] {
        type Kind<'a> = &'a mut dyn FnMut(usize, &mut dyn FnMut(i128) -> i128) -> i128;
        let kinds: [Kind; 6] = [
            &mut |_, _| top,
            &mut |_, _| top / 10 * 7,
            &mut |i, draw| top - if i == 0 { 5 } else { draw(4) },
            &mut |_, draw| (draw(2 * top) - top) | 1,
            &mut |i, _| if i == 0 { -top } else { top },
            &mut |i, draw| if i == 0 { 9 } else { 1 + draw(7) },
        ];
        all.extend(kinds.map(|kind| Sample {
            whole: (0..len).map(|i| kind(i, &mut draw)).collect(),
            exponent: exponent.max(least),
        }));
    }
    all
}

impl Sample {
    fn mean(&self) -> f64 {
        self.whole.iter().sum::<i128>() as f64 / self.whole.len() as f64
    }

    /// In units of the power of two.
    fn deviations(&self) -> Vec<f64> {
        let (count, sum) = (self.whole.len() as i128, self.whole.iter().sum::<i128>());
        self.whole.iter().map(|k| (count * k - sum) as f64 / count as f64).collect()
    }

    fn squares(&self) -> f64 {
        let (count, first) = (self.whole.len() as i128, self.whole[0]);
        let [sum, squares] = [1, 2].map(|power| self.whole.iter().map(|k| (k - first).pow(power)).sum::<i128>());
        (count * squares - sum * sum) as f64 / count as f64
    }
}

/// What a statistic should give, and the size that its errors are measured against.
type Exact = (Vec<f64>, f64);

fn exact(values: impl IntoIterator<Item = f64>, exponent: i32) -> Exact {
    let values: Vec<f64> = values.into_iter().map(|value| scaled(value, exponent)).collect();
    let size = values.iter().fold(0.0, |most: f64, value| most.max(value.abs()));
    (values, size)
}

/// Runs `op` on all samples as the rows of a tensor, together and each alone, and checks the results and the gradient
/// for an upstream one of `seed`.
fn check<T: Float>(
    name: &str,
    op: &dyn Fn(&Tensor<T>) -> Tensor<T>,
    seed: &dyn Fn(usize) -> f64,
    expected: &dyn Fn(&Sample) -> [Exact; 2],
) {
    let (digits, least, most) = format(T::DTYPE);
    let mut failures = Vec::new();
    for len in [2, 3, 48, 150] {
        let all = samples(T::DTYPE, len);
        let alone = all.chunks(1).filter(|_| Device::current() == Device::Cpu);
        for group in alone.chain([&all[..]]) {
            let values = group.iter().flat_map(|s| s.whole.iter().map(|&k| scaled(k as f64, s.exponent))).collect();
            let x = Tensor::<f64>::from_vec(values, [group.len(), len]).cast::<T>().with_grad();
            let y = op(&x).reshape([group.len() as i64, -1]);
            let seeds = Tensor::<f64>::from_vec((0..y.size(1)).map(seed).collect(), [y.size(1)]);
            y.backward_with(&seeds.cast::<T>().expand_as(&y));
            let found = [y, x.grad().unwrap()].map(|found| found.double().to_vec());
            for (i, sample) in group.iter().enumerate() {
                for ((what, found), (wanted, size)) in ["value", "gradient"].iter().zip(&found).zip(expected(sample)) {
                    // Half types round once. The others have the error of a sum of up to 150 terms.
                    let ulps = if digits < 24 { 1.0 } else { 24.0 };
                    let limit = scaled(ulps, 1 - digits) * size + scaled(2.0, least);
                    let fits = size <= scaled(1.0 - scaled(1.0, -digits), most);
                    let found = &found[i * wanted.len()..][..wanted.len()];
                    let close = |(found, wanted): &(&f64, &f64)| (*found - *wanted).abs() <= limit;
                    if let Some((found, wanted)) = found.iter().zip(&wanted).find(|pair| fits && !close(pair)) {
                        let Sample { whole, exponent } = sample;
                        let (first, rows) = (&whole[..2], group.len());
                        failures.push(format!(
                            "{what} {found:e}, not {wanted:e}: {len} of {first:?} * 2^{exponent}, {rows} rows"
                        ));
                    }
                }
            }
        }
    }
    assert!(failures.is_empty(), "{name} in {}:\n{}", T::DTYPE, failures.join("\n"));
}

/// Along the last axis, the first, and two that lie apart.
fn along_any_axis<T: Float>(
    name: &str,
    op: fn(&Tensor<T>, &[i64]) -> Tensor<T>,
    exact: &dyn Fn(&Sample) -> [Exact; 2],
) {
    check(name, &|x| op(x, &[1]), &|_| 4.0, exact);
    check(name, &|x| op(&x.t().contiguous(), &[0]), &|_| 4.0, exact);
    let parts = |x: &Tensor<T>| if x.size(1).is_multiple_of(3) { 3 } else { 2 };
    check(name, &|x| op(&x.unflatten(1, [parts(x), -1]).transpose(0, 1), &[0, 2]), &|_| 4.0, exact);
}

fn mean(sample: &Sample) -> [Exact; 2] {
    let (len, largest) = (sample.whole.len(), sample.whole.iter().map(|k| k.abs()).max().unwrap());
    let value = (exact([sample.mean()], sample.exponent).0, scaled(largest as f64, sample.exponent));
    [value, exact(vec![4.0 / len as f64; len], 0)]
}

fn norm(sample: &Sample, p: f64) -> [Exact; 2] {
    let magnitudes = || sample.whole.iter().map(|k| k.abs() as f64);
    let unit = magnitudes().reduce(if p > 0.0 { f64::max } else { f64::min }).unwrap();
    let norm = magnitudes().map(|k| (k / unit).powf(p)).sum::<f64>().powf(1.0 / p) * unit;
    let slopes = sample.whole.iter().map(|&k| 4.0 * k.signum() as f64 * (k.abs() as f64 / norm).powf(p - 1.0));
    let (slopes, size) = exact(slopes, 0);
    // A power multiplies the error of its base.
    [exact([norm], sample.exponent), (slopes, size * p.abs().max(2.0) / 2.0)]
}

fn reductions<T: Float>() {
    along_any_axis::<T>("mean", |x, axes| x.mean(axes), &mean);
    check::<T>("nanmean", &|x| x.pad([1, 0], f64::NAN).nanmean(1), &|_| 4.0, &mean);
    check::<T>("adaptive_avg_pool1d", &|x| nn::adaptive_avg_pool1d(x, 1), &|_| 4.0, &mean);
    check::<T>("avg_pool1d", &|x| nn::avg_pool1d(x, x.size(1)), &|_| 4.0, &mean);
    let free = |sample: &Sample| sample.whole.len() as f64 - 1.0;
    let variance = |s: &Sample| {
        [
            exact([s.squares() / free(s)], 2 * s.exponent),
            exact(s.deviations().iter().map(|d| 8.0 * d / free(s)), s.exponent),
        ]
    };
    along_any_axis::<T>("var", |x, axes| x.var(axes), &variance);
    let each_row = |op: fn(&Tensor<T>) -> Tensor<T>| {
        move |x: &Tensor<T>| Tensor::stack(&Vec::from_iter(x.unstack(0).iter().map(op)), 0)
    };
    check::<T>("cov", &each_row(|row| row.cov()), &|_| 4.0, &|s| {
        // A covariance that overflows has no gradient to speak of.
        let [value, slopes] = variance(s);
        let size = if value.1 < scaled(1.0, format(T::DTYPE).2) { slopes.1 } else { f64::INFINITY };
        [value, (slopes.0, size)]
    });
    check::<T>("mse_loss", &each_row(|row| nn::mse_loss(row, &row.zeros_like())), &|_| 4.0, &|s| {
        let (count, terms) = (s.whole.len() as f64, s.whole.iter().map(|&k| k as f64));
        [
            exact([terms.clone().map(|k| k * k).sum::<f64>() / count], 2 * s.exponent),
            exact(terms.map(|k| 8.0 * k / count), s.exponent),
        ]
    });
    along_any_axis::<T>("std", |x, axes| x.std(axes), &|s| {
        let deviation = (s.squares() / free(s)).sqrt();
        let slope = |d: &f64| if deviation == 0.0 { 0.0 } else { 4.0 * d / (deviation * free(s)) };
        [exact([deviation], s.exponent), exact(s.deviations().iter().map(slope), 0)]
    });
    along_any_axis::<T>("norm", |x, axes| x.norm(axes), &|s| norm(s, 2.0));
    check::<T>("norm_p(3)", &|x| x.norm_p(3, 1), &|_| 4.0, &|s| norm(s, 3.0));
    check::<T>("norm_p(40)", &|x| x.norm_p(40, 1), &|_| 4.0, &|s| norm(s, 40.0));
    check::<T>("norm_p(-2)", &|x| x.norm_p(-2, 1), &|_| 4.0, &|s| norm(s, -2.0));
}

fn upstream(i: usize) -> f64 {
    (i * i % 5) as f64 - 1.5
}

/// `terms / sqrt(mean square + eps)`, where the terms are the deviations if it `centers`.
fn normalised(sample: &Sample, eps: f64, centers: bool) -> [Exact; 2] {
    let count = sample.whole.len() as f64;
    let terms = if centers { sample.deviations() } else { sample.whole.iter().map(|&k| k as f64).collect() };
    let root = (terms.iter().map(|term| term * term).sum::<f64>() / count).sqrt();
    // The divisor is `length * 2^unit`.
    let unit = if scaled(root, sample.exponent) > eps.sqrt() || eps == 0.0 { sample.exponent } else { 0 };
    let length = scaled(root, sample.exponent - unit).hypot(if eps == 0.0 { 0.0 } else { scaled(eps.sqrt(), -unit) });
    let values = exact(terms.iter().map(|term| term / length), sample.exponent - unit);
    let mean = |term: &dyn Fn(usize) -> f64| (0..terms.len()).map(term).sum::<f64>() / count;
    let (shift, moment) = (if centers { mean(&upstream) } else { 0.0 }, mean(&|i| upstream(i) * values.0[i]));
    let slopes = exact((0..terms.len()).map(|i| (upstream(i) - shift - values.0[i] * moment) / length), -unit);
    // No mean is finer than the least step of f64, or of f32 for the others, and dividing by `eps` magnifies that.
    let step = if sample.exponent < -149 { scaled(1.0, -1074 + 53) } else { scaled(1.0, -149 + 24) };
    [
        (values.0, values.1.max(step / eps.sqrt() / 24.0)),
        (slopes.0, if length == 0.0 { f64::INFINITY } else { scaled(4.0 / length, -unit) }),
    ]
}

/// The sample divided by its length, and the gradient of the product of that with `upstream`.
fn unit(sample: &Sample) -> [Exact; 2] {
    let length = sample.whole.iter().map(|&k| (k as f64).powi(2)).sum::<f64>().sqrt();
    let values = exact(sample.whole.iter().map(|&k| k as f64 / length), 0);
    let along: f64 = values.0.iter().enumerate().map(|(i, value)| upstream(i) * value).sum();
    let slopes = values.0.iter().enumerate().map(|(i, value)| (upstream(i) - value * along) / length);
    let slopes = (exact(slopes, -sample.exponent).0, scaled(4.0 / length, -sample.exponent));
    [values, slopes]
}

fn layers<T: Float>() {
    check::<T>("normalize", &|x| nn::normalize(x, 2, 1, 0.0), &upstream, &unit);
    let towards = |len: usize| Vec::from_iter((0..len).map(upstream));
    let other = |len: usize| Tensor::<f64>::from_vec(towards(len), [len]).cast::<T>();
    check::<T>("cosine_similarity", &|x| nn::cosine_similarity(x, &other(x.size(1)), 1, 0.0), &|_| 1.0, &|sample| {
        let ([values, slopes], other) = (unit(sample), towards(sample.whole.len()));
        let length = other.iter().map(|x| x * x).sum::<f64>().sqrt();
        let cosine = values.0.iter().zip(&other).map(|(a, b)| a * b).sum::<f64>() / length;
        [(vec![cosine], 1.0), (slopes.0.iter().map(|slope| slope / length).collect(), slopes.1)]
    });
    for eps in [1e-5, 1e-12] {
        let exact = |sample: &Sample| normalised(sample, eps, true);
        let batch_norm = |x: &Tensor<T>| nn::batch_norm(x, None, None, None, eps);
        check::<T>("batch_norm of runs", &|x| batch_norm(&x.unsqueeze(0)), &upstream, &exact);
        check::<T>("batch_norm of columns", &|x| batch_norm(&x.t()).t(), &upstream, &exact);
        check::<T>("group_norm", &|x| nn::group_norm(&x.unsqueeze(1), 1, None, None, eps), &upstream, &exact);
        check::<T>("layer_norm", &|x| nn::layer_norm(x, [x.size(1)], None, None, eps), &upstream, &exact);
        let uncentred = |sample: &Sample| normalised(sample, eps, false);
        check::<T>("rms_norm", &|x| nn::rms_norm(x, [x.size(1)], None, eps), &upstream, &uncentred);
    }
}

macro_rules! at_every_dtype {
    ($($dtype:ident),*) => {$(
        mod $dtype {
            #[allow(unused_imports)]
            use tensor_core::{bf16, f16};

            #[test]
            fn reductions_keep_their_range() {
                super::device::chosen().scope(super::reductions::<$dtype>);
            }

            #[test]
            fn layers_keep_their_range() {
                super::device::chosen().scope(super::layers::<$dtype>);
            }
        }
    )*};
}
mod at {
    use super::{device, layers, reductions};
    at_every_dtype!(f16, bf16, f32, f64);
}

#[test]
fn one_term_may_overflow_where_the_mean_does_not() {
    device::chosen().scope(|| {
        let mut x = Tensor::<f32>::zeros([2, 64]);
        x.slice_assign((0, 0), 2f32.powi(66));
        x.slice_assign((1, 0), 2f32.powi(-60));
        assert_eq!(nn::mse_loss(&x, &x.zeros_like()).item(), 2f32.powi(125));
        let exact = Tensor::new([[126, 0], [0, -126]].map(|row| row.map(|power| 2f32.powi(power))));
        assert_close!(x.cov() / exact, [[1, 1], [1, 1]]);
    });
}

#[test]
fn complex_statistics_keep_their_range() {
    device::chosen().scope(|| {
        for size in [3e37f32, 1e-30] {
            let z =
                Tensor::new([Complex::new(3.0 * size, 4.0 * size), Complex::new(-3.0 * size, -4.0 * size)]).with_grad();
            assert_close!(z.norm(..) / size, 50f64.sqrt());
            assert_close!(z.std_with(.., 0) / size, 5);
            z.std_with(.., 0).backward();
            assert_close!(z.grad().unwrap(), [Complex::new(0.3, 0.4), Complex::new(-0.3, -0.4)]);
        }
        let z = Complex::new(f64::MAX, -1.5);
        assert_eq!(Tensor::new([z; 4]).mean(..).item(), z);
    });
}

#[test]
fn strided_reductions_have_the_bits_of_contiguous_ones() {
    manual_seed(3);
    // Each is cut into slabs in another way: by planes, by rows, by columns, and in the middle of an axis.
    for (shape, axes) in
        [([70, 90, 90], &[1][..]), ([2, 30, 9001], &[0, 1]), ([2, 70, 8300], &[1]), ([3, 7, 26_001], &[0, 1, 2])]
    {
        let reversed: Vec<usize> = shape.into_iter().rev().collect();
        let strided = Tensor::<f32>::rand(reversed).permute([2, 1, 0]);
        let dense = strided.contiguous();
        assert!(strided.sum(axes).equal(&dense.sum(axes)) && strided.var(axes).equal(&dense.var(axes)), "{shape:?}");
        // Half precision makes ties, of which the first must win.
        assert!(strided.half().argmax(axes).equal(&dense.half().float().argmax(axes)), "{shape:?}");
    }
}

#[test]
fn a_quantile_lies_between_distant_neighbours() {
    device::chosen().scope(|| {
        let x = Tensor::<f32>::new([3e38, -3e38]).with_grad();
        assert_eq!(x.quantile([0.0, 0.5, 1.0], 0).to_vec(), [-3e38, 0.0, 3e38]);
        x.quantile(0.25, 0).backward();
        assert_eq!(x.grad().unwrap().to_vec(), [0.25, 0.75]);
    });
}
