//! Distributions and generators. Each statistic gets five standard errors.

use crate::support::assert_panics;
use std::collections::{BTreeMap, BTreeSet};
use tensor_core::{Generator, prelude::*};

const N: usize = 40_000;

#[track_caller]
fn assert_share(hits: usize, trials: usize, p: f64) {
    let (expected, error) = (trials as f64 * p, (trials as f64 * p * (1.0 - p)).sqrt());
    assert!((hits as f64 - expected).abs() <= 5.0 * error, "{hits} of {trials}, where {expected} were expected");
}

fn below(values: &[f64], limit: f64) -> usize {
    values.iter().filter(|&&value| value < limit).count()
}

fn tally(rows: &Tensor<i64>) -> BTreeMap<Vec<i64>, usize> {
    let mut counts = BTreeMap::new();
    rows.to_vec().chunks(rows.size(-1)).for_each(|row| *counts.entry(row.to_vec()).or_default() += 1);
    counts
}

#[test]
fn seed_zero_starts_with_the_published_philox_words() {
    let words = [0x6627e8d5u32, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8];
    manual_seed(0);
    assert_eq!(Tensor::<f32>::rand([4]).to_vec(), words.map(|word| (word >> 8) as f32 / 16777216.0));
    manual_seed(0);
    assert_eq!(Tensor::<f64>::rand(()).item(), (0xe169c58d_6627e8d5u64 >> 11) as f64 / 2f64.powi(53));
}

#[test]
fn rand_is_uniform_and_stays_below_one() {
    manual_seed(1);
    let complex = Tensor::<Complex<f32>>::rand([N]);
    let halves = [Tensor::<f16>::rand([N]).double(), Tensor::<bf16>::zeros([N]).rand_like().double()];
    let others = [Tensor::<f32>::rand([N]).double(), Tensor::rand([N]), complex.double(), complex.imag().double()];
    for values in halves.iter().chain(&others).map(Tensor::to_vec) {
        assert!(values.iter().all(|value| (0.0..1.0).contains(value)));
        for limit in [1.0 / 64.0, 0.25, 0.5, 63.0 / 64.0] {
            assert_share(below(&values, limit), N, limit);
        }
    }
}

#[test]
fn randn_is_normal_with_independent_neighbours() {
    manual_seed(2);
    let complex = Tensor::<Complex<f64>>::randn([N]) * 2f64.sqrt();
    let reals =
        [Tensor::<f16>::randn([N]).double(), Tensor::<f32>::zeros([N]).randn_like().double(), Tensor::randn([N])];
    for values in reals.iter().chain(&[complex.real(), complex.imag()]).map(Tensor::to_vec) {
        for (limit, p) in [(-3.0, 0.0013499), (-1.0, 0.1586553), (0.0, 0.5), (0.5, 0.6914625), (2.0, 0.9772499)] {
            assert_share(below(&values, limit), N, p);
        }
        assert_share(values.chunks(2).filter(|pair| pair[0] > 1.0 && pair[1] > 0.0).count(), N / 2, 0.1586553 / 2.0);
    }
}

#[test]
fn randint_covers_its_range_evenly() {
    manual_seed(3);
    let counts = tally(&Tensor::<i8>::randint(-2, 3, [N, 1]).long());
    assert!(counts.keys().flatten().eq(&[-2, -1, 0, 1, 2]));
    counts.values().for_each(|&count| assert_share(count, N, 0.2));
    assert_share(below(&Tensor::<u64>::randint(0, 1u128 << 64, [N]).double().to_vec(), 2f64.powi(62)), N, 0.25);
    assert_share(below(&Tensor::<i64>::randint(i64::MIN, 1i64 << 62, [N]).double().to_vec(), 0.0), N, 2.0 / 3.0);
    assert_eq!(Tensor::<f32>::randint(-7, -6, [2]).to_vec(), [-7.0, -7.0]);
    assert_panics("4..4 is empty", || Tensor::<i32>::randint(4, 4, [1]));
    assert_panics("0 to 256 does not fit uint8", || Tensor::<u8>::randint(0, 257, [1]));
    assert_panics("does not fit bfloat16", || Tensor::<bf16>::randint(0, 1000, [1]));
    assert_panics("whole numbers", || Tensor::<f32>::randint(0.5, 3, [1]));
}

#[test]
fn randperm_gives_each_order_equally_often() {
    manual_seed(4);
    let orders: Vec<_> = (0..3000).flat_map(|_| Tensor::<i64>::randperm(3).into_vec()).collect();
    let counts = tally(&Tensor::from_vec(orders, [3000, 3]));
    assert_eq!(counts.len(), 6);
    counts.values().for_each(|&count| assert_share(count, 3000, 1.0 / 6.0));
    assert_eq!(BTreeSet::from_iter(Tensor::<u8>::randperm(256).to_vec()).len(), 256);
    assert_eq!(Tensor::<u8>::randperm(0).shape(), [0]);
    assert!(Tensor::<u8>::try_randperm(257).is_err());
}

#[test]
fn bernoulli_follows_each_probability() {
    manual_seed(5);
    let draws = Tensor::<f32>::new([0.0, 0.3, 1.0]).with_grad().expand([N, 3]).bernoulli();
    assert!(!draws.requires_grad());
    for (hits, p) in draws.sum(0).to_vec().into_iter().zip([0.0, 0.3, 1.0]) {
        assert_share(hits as usize, N, p);
    }
    assert_panics("one is 1.5", || Tensor::<f32>::new([1.5]).bernoulli());
    assert_panics("one is NaN", || Tensor::new([f64::NAN]).bernoulli());
}

#[test]
fn multinomial_draws_in_proportion() {
    manual_seed(6);
    let weights = Tensor::<f64>::new([0.0, 1.0, 3.0, 0.0, 4.0, 0.0]);
    let share = |position: i64| weights.to_vec()[position as usize] / 8.0;
    for scale in [1.0, 4e307, 5e-324] {
        let counts = tally(&(&weights * scale).multinomial(N, true).unsqueeze(1));
        assert_eq!(counts.len(), 3);
        counts.iter().for_each(|(draw, &count)| assert_share(count, N, share(draw[0])));
    }
    let pairs = tally(&weights.expand([8000, 6]).multinomial(2, false));
    assert_eq!(pairs.len(), 6);
    for (pair, count) in pairs {
        assert_share(count, 8000, share(pair[0]) * share(pair[1]) / (1.0 - share(pair[0])));
    }
    assert_eq!(Tensor::<f16>::eye(3).multinomial(1, false).to_vec(), [0, 1, 2]);
    assert_eq!(Tensor::<f32>::ones([0, 3]).multinomial(2, false).shape(), [0, 2]);
    assert_panics("has 3 weights above zero", || weights.multinomial(4, false));
    assert_panics("row 1 are all zero", || Tensor::<f32>::new([[1.0], [0.0]]).multinomial(1, true));
    assert_panics("row 0 has -1", || Tensor::<f32>::new([2.0, -1.0]).multinomial(1, true));
    assert_panics("shape is []", || Tensor::<f32>::new(1.0).multinomial(1, true));
}

#[test]
fn draws_never_overlap_and_may_be_empty() {
    manual_seed(7);
    let bits: BTreeSet<_> = (0..40).flat_map(|len| Tensor::<f64>::rand([len]).bitcast::<u64>().into_vec()).collect();
    assert_eq!(bits.len(), (0..40).sum::<usize>());
    let before = Generator::current();
    assert!(Tensor::<f32>::try_randn([usize::MAX, 2]).is_err() && Tensor::<f32>::try_rand([-1]).is_err());
    assert_eq!(Generator::current(), before);
}

#[test]
fn threads_have_streams_of_their_own() {
    manual_seed(8);
    let draw = || Tensor::<f64>::rand(()).item().to_bits();
    let mut firsts: BTreeSet<_> = (0..8).map(|_| std::thread::spawn(draw).join().unwrap()).collect();
    std::thread::spawn(|| manual_seed(9)).join().unwrap();
    assert_eq!(Generator::current(), Generator::new(8));
    firsts.insert(draw());
    assert_eq!(firsts.len(), 9);
}

#[test]
fn a_scope_advances_its_generator_alone_even_in_a_panic() {
    manual_seed(10);
    let expected = Tensor::<f32>::rand([8]).to_vec();
    let (own, mut generator) = (Generator::current(), Generator::new(10));
    assert_panics("is empty", || generator.scope(|| (Tensor::<f32>::rand([4]), Tensor::<u8>::randint(0, 0, [1]))));
    assert_eq!(generator.scope(|| Tensor::<f32>::rand([4])).to_vec(), expected[4..]);
    assert_eq!(Generator::current(), own);
}

#[test]
fn a_wrong_generator_state_is_refused() {
    assert!(Generator::from_state(&Tensor::new([2, 0, 0, 0])).unwrap_err().to_string().contains("version 2"));
    assert!(Generator::from_state(&Tensor::new([1, 0])).unwrap_err().to_string().contains("not [2]"));
    assert!(Generator::from_state(&Tensor::zeros([0])).is_err());
}
