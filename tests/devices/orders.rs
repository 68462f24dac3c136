//! Scans, sorts, searches and draws by weight. Those of `kernels` are small enough for Oclgrind, and take each path once.

use crate::support::{
    assert_close_on_both, assert_equal_on_both, assert_says, gpu, is_apart, launches, message, whole, with_gradients,
};
use tensor_core::{Reduce, nn, prelude::*};

/// Few distinct values, with NaN, both zeros and both infinities among them.
fn awkward(shape: &[usize]) -> Tensor<f32> {
    let values = Tensor::<f32>::new([f32::NAN, f32::INFINITY, f32::NEG_INFINITY, -0.0, 0.0, 1e-40, -2.5, 7.0]);
    let picked = values.index(Tensor::<i64>::randint(0, 8, shape));
    Tensor::<f32>::rand(shape).lt(0.3).if_else(picked, Tensor::<f32>::rand(shape) * 8 - 4)
}

/// The bits, so that a NaN equals itself and the zeros differ.
fn bits(x: &Tensor<f32>) -> Tensor<i64> {
    let bits = x.to_vec().iter().map(|x| if x.is_nan() { -1 } else { x.to_bits().into() }).collect();
    Tensor::from_vec(bits, x.shape())
}

/// The same values, with gaps and an offset.
fn strided<T: Element>(x: &Tensor<T>) -> Tensor<T> {
    Tensor::stack(&[x.zeros_like(), x.clone()], -1).select(-1, 1)
}

fn waits(work: impl FnOnce()) -> usize {
    gpu().synchronize().unwrap();
    let before = gpu().stats().downloads;
    work();
    gpu().stats().downloads - before
}

fn scans(shape: &[usize]) {
    assert_equal_on_both(|| {
        let x = whole::<f32>(shape).with_grad();
        with_gradients(strided(&x).cumsum(1), &[&x])
    });
    assert_equal_on_both(|| {
        // The extreme of a random walk keeps moving, and has ties.
        let walk = whole::<i64>(shape).cumsum(1);
        let spoilt = walk.float().masked_fill(&walk.arange_along(1).eq(shape[1] * 3 / 4).unsqueeze(1), f32::NAN);
        let (greatest, least) = (strided(&spoilt).cummax(1), spoilt.cummin(1));
        vec![bits(&greatest.0), greatest.1, bits(&least.0), least.1, spoilt.argmin(1), walk.float().argmax(1), walk]
    });
}

fn sorts(shape: &[usize], k: usize) {
    assert_equal_on_both(|| {
        let x = strided(&awkward(shape));
        [x.sort(1), x.sort_descending(1), x.topk(k, 1)].into_iter().flat_map(|(x, at)| [bits(&x), at]).collect()
    });
}

fn draws(shape: &[usize]) {
    assert_equal_on_both(|| {
        let weights = strided(&(Tensor::<f32>::rand(shape) - 0.3).clamp_min(0));
        vec![weights.multinomial(7, true), weights.multinomial(1, false), weights.multinomial(3, false)]
    });
}

mod kernels {
    use super::*;

    #[test]
    fn scans_of_rows_and_of_columns() {
        scans(&[3, 77, 1]);
        scans(&[1, 261, 17]);
    }

    #[test]
    fn selection_in_two_launches() {
        assert_equal_on_both(|| {
            let (best, at) = strided(&awkward(&[8195])).topk(5, 0);
            vec![bits(&best), at]
        });
    }

    #[test]
    fn a_radix_sort() {
        assert_equal_on_both(|| vec![Tensor::<i8>::randint(-128, 128, [8195]).sort_descending(0).1]);
    }

    #[test]
    fn draws_by_weight() {
        draws(&[2, 131]);
    }

    #[test]
    fn searches_and_counts() {
        assert_equal_on_both(|| {
            let (table, x) = (strided(&awkward(&[2, 37]).sort(1).0), awkward(&[2, 45]));
            let (few, many) = (Tensor::<u8>::randint(0, 9, [301]), Tensor::<i32>::randint(4090, 4101, [77]));
            let counts = [strided(&few).bincount(11), many.bincount(0), x.histc(5, -2, 3).long()];
            [
                vec![table.searchsorted(&x), table.searchsorted_right(&x), table.select(0, 1).searchsorted(&x)],
                counts.into(),
            ]
            .concat()
        });
    }

    #[test]
    fn true_elements_of_several_parts() {
        assert_equal_on_both(|| vec![strided(&whole::<i8>(&[3, 1401]).gt(1)).nonzero()]);
    }

    #[test]
    fn scattered_extremes() {
        for len in [9, 171] {
            assert_equal_on_both(|| {
                let (base, source) = (awkward(&[2, 25, 3]), awkward(&[2, len, 3]));
                let index = Tensor::<i64>::randint(0, 24, [2, len, 3]);
                let ways = [(Reduce::Max, true), (Reduce::Min, false)];
                ways.map(|(reduce, own)| bits(&base.scatter_reduce(1, &index, &source, reduce, own))).into()
            });
        }
    }

    #[test]
    fn resizing_and_distances() {
        assert_close_on_both(1e-5, || {
            let x = Tensor::<f32>::rand([1, 5, 7, 9]).with_grad();
            let cubic = nn::Upsample::to_size([11, 4], nn::Interpolation::Bicubic).antialias(true);
            let (a, b) = (strided(&Tensor::<f32>::rand([2, 33, 35])), Tensor::<f32>::rand([3, 35]));
            [with_gradients(cubic.forward(&strided(&x)), &[&x]), vec![a.cdist(&b, 1), b.cdist(&a, f64::INFINITY)]]
                .concat()
        });
    }

    #[test]
    fn gradients_of_distances() {
        assert_equal_on_both(|| {
            let (a, b) = (whole::<f32>(&[2, 1, 19, 3]).with_grad(), whole::<f32>(&[2, 5, 3]).with_grad());
            with_gradients(strided(&a).cdist(&b, 1), &[&a, &b])
        });
    }

    #[test]
    fn scattered_integers_carry_and_wrap() {
        assert_equal_on_both(|| {
            let (index, source) =
                (Tensor::<i64>::randint(0, 5, [2, 77, 3]), Tensor::<i64>::randint(i64::MIN, i64::MAX, [2, 77, 3]));
            let (base, small) = (whole::<i64>(&[2, 5, 3]), whole::<i64>(&[2, 77, 3]));
            let words = base.int().scatter_add(1, &index, strided(&source).int()).long();
            vec![base.scatter_add(1, &index, strided(&source)), base.scatter_add(1, &index, small), words]
        });
    }

    #[test]
    fn masked_writes_and_stacks() {
        assert_equal_on_both(|| {
            let parts = Vec::from_iter((0..7).map(|_| whole::<i16>(&[5, 9]).slice(1..)));
            let (mut rows, mut each) = (Tensor::stack(&parts, 0), Tensor::stack(&parts, 2).transpose(0, 1));
            let before = rows.clone();
            rows.index_put(whole::<i8>(&[7]).gt(0), 9);
            each.index_put(whole::<i8>(each.shape()).gt(0), before.max(..));
            vec![before, rows, each]
        });
    }
}

#[test]
fn long_scans() {
    for shape in &[[1, 70_001, 1], [3, 9001, 2], [700, 33, 1]] {
        scans(shape);
    }
    assert_equal_on_both(|| vec![whole::<f32>(&[2, 0, 3]).cumsum(1), whole::<f32>(&[0, 5]).cummax(1).0]);
    let x = Tensor::<f32>::rand([2, 20_001]) * 60 - 30 + Tensor::<f32>::arange(0, 20_001, 1) / 100;
    let exact = x.double().exp().cumsum(1).log();
    assert_close!(x.to(gpu()).logcumsumexp(1).cpu().double(), exact, rtol = 1e-6, atol = 1e-5);
    assert_close_on_both(1e-9, || {
        let x = (Tensor::<f64>::rand([9001]) * 9).with_grad();
        with_gradients(x.logcumsumexp(0), &[&x])
    });
}

#[test]
fn long_sorts() {
    sorts(&[2, 66_001], 1000);
    sorts(&[3, 600, 2], 150);
    sorts(&[5, 37], 2);
    sorts(&[0, 5000], 3);
    sorts(&[2, 0], 0);
    assert_equal_on_both(|| {
        let (x, short) = (awkward(&[33_001]), Tensor::<i16>::randint(-30_000, 30_000, [17_001]));
        // Every key of the last is the same, and all that is left is the position.
        let ties = Tensor::<f32>::full([17_001], f32::NAN).topk(9, 0).1;
        vec![x.bfloat16().sort(0).1, x.half().sort_descending(0).1, short.sort(0).1, short.topk(9, 0).1, ties]
    });
}

/// Past 1,024 tiles, a group takes several.
#[test]
#[ignore = "needs half a minute"]
fn parts_of_several_tiles() {
    let len = 1024 * 4096 + 5;
    // A permutation of the bytes, over and over.
    let x = gpu().scope(|| (Tensor::<i64>::arange(0, len, 1) * 77).cast::<u8>());
    let (values, mut order) = (x.to_vec(), Vec::from_iter(0..len as i64));
    assert!(x.lt(9).nonzero().to_vec().into_iter().eq((0..len as i64).filter(|&at| values[at as usize] < 9)));
    order.sort_by_key(|&at| values[at as usize]);
    assert!(x.sort(0).1.to_vec() == order);
    let sums = values.iter().scan(0, |sum, &value| Some(*sum + i64::from(value)).inspect(|&next| *sum = next));
    assert!(x.long().cumsum(0).to_vec().into_iter().eq(sums));
}

#[test]
fn many_positions_are_scattered_in_order() {
    assert_equal_on_both(|| {
        let (index, source) = (Tensor::<i64>::randint(0, 700, [17_001]), Tensor::<f32>::rand([17_001, 2]));
        let (base, each) = (Tensor::<f32>::rand([700, 2]), index.unsqueeze(1).expand([17_001, 2]));
        vec![base.index_add(0, &index, &source), base.scatter(0, &each, &source)]
    });
}

#[test]
fn draws_are_the_cpus_at_any_scale() {
    draws(&[3, 9001]);
    draws(&[300, 64]);
    assert_equal_on_both(|| {
        let weights = Tensor::<f64>::rand([2, 300]);
        let mut all = Vec::from([1e308, 1e-315].map(|scale| (&weights * scale).multinomial(50, true)));
        all.extend([
            weights.bfloat16().multinomial(9, true),
            weights.multinomial(0, true),
            weights.slice(..0).multinomial(2, false),
        ]);
        all.push(nn::Sampler::new().temperature(0.8).top_k(50).top_p(0.9).sample(&Tensor::<f32>::rand([5, 2001])));
        all
    });
}

#[test]
fn draws_need_no_f64() {
    if is_apart(&[("TENSOR_CORE_DEVICE_F64", "0")]) {
        // Their sum is past the range of an f32.
        assert_equal_on_both(|| {
            let weights = whole::<f32>(&[2, 131]).abs() * 1e38;
            vec![weights.multinomial(9, true), weights.multinomial(3, false)]
        });
        let bad = Tensor::<f32>::new([1.0, -0.5]).to(gpu());
        assert_says(bad.try_multinomial(1, true).unwrap_err(), &["row 0 has -0.5"]);
    }
}

#[test]
fn bad_weights_have_the_cpus_message() {
    for (value, count) in [(-0.1, 1), (f32::NAN, 1), (f32::INFINITY, 2), (0.0, 1), (1.0, 2), (1.0, 400)] {
        let mut weights = Tensor::<f32>::zeros([4, 301]);
        weights.index_put(0, 1);
        weights.index_put((1.., 200), value);
        let (expected, there) = (weights.try_multinomial(count, false).unwrap_err().to_string(), weights.to(gpu()));
        assert_says(message(|| there.multinomial(count, false).to_vec()), &[&expected, "queued on"]);
        let before = tensor_core::Generator::current();
        assert_says(there.try_multinomial(count, false).unwrap_err(), &[&expected]);
        assert_eq!(before, tensor_core::Generator::current());
    }
}

#[test]
fn few_launches_and_no_waits() {
    gpu().scope(|| {
        let (mut x, parts) = (Tensor::<f32>::rand([2, 9001]), vec![Tensor::<f32>::rand([5]); 16]);
        let (mask, long) = (x.gt(0.5), x.flatten(0, 1));
        assert_eq!(launches(|| x.topk(50, 1)), 2);
        assert_eq!(launches(|| x.narrow(1, 0, 2048).argmax(1)), 1);
        assert_eq!(launches(|| x.narrow(1, 0, 2048).cummax(1)), 1);
        assert_eq!(launches(|| long.cumsum(0)), 3);
        assert_eq!(launches(|| x.multinomial(1, true)), 3);
        assert_eq!(launches(|| long.searchsorted(&x)), 1);
        assert_eq!(launches(|| Tensor::stack(&parts, 0)), 1);
        assert_eq!(waits(|| drop((nn::Sampler::new().top_k(9).sample(&x), x.histc(9, 0, 1)))), 0);
        assert_eq!(waits(|| x.index_put(&mask, 0)), 0);
        assert_eq!(waits(|| drop(long.long().bincount(0))), 1);
    });
}

#[test]
fn a_recurrent_step_is_two_launches_each_way() {
    gpu().scope(|| {
        let (lstm, gru) = (nn::Lstm::<f32>::new(8, 8), nn::Gru::<f32>::new(8, 8));
        let both_ways = |steps: usize| {
            let x = Tensor::<f32>::rand([4, steps, 8]);
            launches(|| (lstm.forward(&x, None).0 + gru.forward(&x, None).0).sum(..).backward())
        };
        both_ways(3);
        assert_eq!(both_ways(5) - both_ways(4), 8);
    });
}

#[test]
fn normal_numbers_are_the_cpus() {
    assert_close_on_both(1e-6, || vec![Tensor::<f32>::randn([20_001])]);
}

#[test]
fn recurrent_layers_with_lengths_and_states() {
    for (bias, hidden) in [(true, 5), (false, 8)] {
        assert_close_on_both(1e-11, || {
            let lstm = nn::Lstm::<f64>::builder(3, hidden).bidirectional(true).bias(bias).build();
            let gru = nn::Gru::<f64>::builder(3, hidden).bidirectional(true).bias(bias).build();
            let lengths = Tensor::<i64>::new([4, 0, 2]);
            let padding = Tensor::<i64>::arange(0, 4, 1).ge(lengths.unsqueeze(1)).unsqueeze(2);
            let x = Tensor::<f64>::rand([3, 4, 3]).masked_fill(&padding, f64::NAN).with_grad();
            let [h, c] = [(); 2].map(|()| Tensor::<f64>::rand([2, 3, hidden]).with_grad());
            let (output, (last, cell)) = lstm.forward_with_lengths(&strided(&x), &lengths, Some((&h, &c)));
            let (other, state) = gru.forward_with_lengths(&x, &lengths, Some(&h));
            // Only the last state of this one has a gradient.
            let alone = gru.forward(&x.slice(..1), None).1;
            let all = Tensor::cat(&[output, last, cell, other, state, alone].map(|x| x.flatten(0, -1)), 0);
            let mut results = with_gradients(all, &[&x, &h, &c]);
            for gradients in [lstm.gradients(), gru.gradients()] {
                results.extend(gradients.iter().map(|(_, gradient)| gradient.cast::<f64>()));
            }
            results
        });
    }
}
