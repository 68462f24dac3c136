//! Attention for a few queries, with split keys, against f64.

use super::attend;
use super::cases::{Placing, implementations, limit, placed, relative_error};
use crate::support::{gpu, is_apart, launches};
use tensor_core::nn::{KvCache, Masks};
use tensor_core::prelude::*;

/// Also with the threads in the other order, and with blocks that end at guard pages.
fn in_both_orders(test: impl Fn()) {
    let other = [("STAND_IN_REVERSED", "1"), ("TENSOR_CORE_DEVICE_CACHE", "0")];
    if std::env::var_os("STAND_IN").is_some() && is_apart(&other) || std::env::var_os("TEST_APART").is_none() {
        test();
    }
}

fn tolerance<T: Float>() -> f64 {
    if T::DTYPE == DType::Float32 { 2e-6 } else { limit::<T>() }
}

/// Holds the result to f64 and to its own bits, and gives it. Each mask is a function of the device.
#[track_caller]
fn check<T: Float>(inputs: [&Tensor<f32>; 3], placing: Placing, masks: &dyn Fn(Device) -> Masks) -> Tensor<f64> {
    let [query, key, value] = inputs.map(|x| x.cast::<T>());
    let moved = [&query, &key, &value].map(|x| placed(&x.to(gpu()), placing));
    let run = || attend(&moved[0], &moved[1], &moved[2], &masks(gpu())).cpu().cast::<f64>();
    let (got, profile) = tensor_core::profile(run);
    assert_eq!(implementations(&profile), ["split keys"]);
    let wanted = attend::<f64>(&query.cast(), &key.cast(), &value.cast(), &masks(Device::Cpu));
    let error = relative_error(&got, &wanted);
    assert!(error < tolerance::<T>(), "an error of {error} for {:?}", inputs.map(|x| x.shape()));
    assert!(got.to_vec().into_iter().map(f64::to_bits).eq(run().to_vec().into_iter().map(f64::to_bits)));
    got
}

fn random<T: Float>(query: &[usize], key: &[usize], width: usize, placing: Placing, causal: bool) {
    let value = [&key[..key.len() - 1], &[width]].concat();
    let inputs = [query, key, &value].map(Tensor::<f32>::randn);
    _ = check::<T>(inputs.each_ref(), placing, &|_| if causal { Masks::causal() } else { Masks::none() });
}

#[test]
#[ignore = "needs a CUDA device"]
fn any_length_heads_and_layout() {
    in_both_orders(|| {
        manual_seed(2);
        // The last has more splits than the join takes at once, and longer ones.
        for keys in [1, 128, 129, 4400] {
            random::<bf16>(&[1, 4, 1, 64], &[1, 1, keys, 64], 64, Placing::Aligned, false);
        }
        random::<bf16>(&[2, 4, 2, 64], &[2, 2, 130, 64], 64, Placing::Aligned, false);
        random::<bf16>(&[2, 4, 2, 64], &[1, 2, 130, 64], 64, Placing::Aligned, true);
        random::<bf16>(&[4, 64], &[3, 9, 64], 64, Placing::Aligned, true);
        // Eleven queries are two tiles of rows.
        random::<f16>(&[1, 11, 1, 80], &[1, 1, 70, 80], 24, Placing::Aligned, false);
        for placing in [Placing::Misaligned, Placing::ByColumns] {
            random::<f32>(&[2, 1, 5], &[2, 1100, 5], 3, placing, false);
            random::<bf16>(&[1, 301], &[20, 301], 299, placing, false);
        }
    });
}

#[test]
#[ignore = "needs a CUDA device"]
fn masks_hide_a_nan_and_whole_splits() {
    in_both_orders(|| {
        manual_seed(3);
        let [query, mut key, mut value] = [[3, 2, 2, 64], [3, 1, 300, 64], [3, 1, 300, 64]].map(Tensor::<f32>::randn);
        key.slice_assign((.., .., 5, 1), f32::NAN);
        value.slice_assign((.., .., 200, 2..4), Tensor::<f32>::new([f32::NAN, f32::INFINITY]));
        // The first batch sees neither, the second only the bad value, and the third no key at all.
        let mut padding = Tensor::<bool>::zeros([3, 300]);
        padding.slice_assign((0, ..256), true);
        padding.slice_assign((1, 5), true);
        padding.slice_assign(2, true);
        let bias = Tensor::<f32>::randn([2, 2, 300]);
        let masks = |device| Masks::none().padding(&padding.to(device)).bias(&bias.to(device));
        let got = check::<f16>([&query, &key, &value], Placing::Aligned, &masks);
        assert_eq!(got.is_finite().cast::<i64>().sum([1, 2, 3]).to_vec(), [256, 248, 256]);
        assert!(got.select(0, 2).equal(&Tensor::zeros([2, 2, 64])));

        // Scores of about 1e12, where two keys of different splits tie.
        let mut key = Tensor::<f32>::randn([1, 1, 300, 64]) * 1e6;
        let query = key.slice((.., .., ..1)).expand([1, 4, 1, 64]).contiguous();
        key.slice_assign((0, 0, 299), &query.slice((0, 0, 0)));
        _ = check::<bf16>([&query, &key, &Tensor::randn([1, 1, 300, 64])], Placing::Aligned, &|_| Masks::none());
    });
}

#[test]
#[ignore = "needs a CUDA device"]
fn a_cache_is_read_in_place() {
    fn steps<T: Float, S: Float>(most_launches: usize) {
        manual_seed(4);
        let inputs = [4, 2, 2].map(|heads| Tensor::<S>::randn([1, heads, 132, 64]).cast::<T>());
        let wanted = attend::<f64>(&inputs[0].cast(), &inputs[1].cast(), &inputs[2].cast(), &Masks::causal());
        let (moved, mut cache) = (inputs.map(|x| x.to(gpu())), KvCache::<T>::stored_as::<S>());
        _ = cache.append(&moved[1].narrow(2, 0, 125), &moved[2].narrow(2, 0, 125));
        for (at, count) in [(125, 2), (127, 2), (129, 1), (130, 2)] {
            let ([query, key, value], mut got) = (moved.each_ref().map(|x| x.narrow(2, at, count)), None);
            let step =
                || got = Some(cache.attend(&query, &key, &value, &Masks::causal()).transpose(1, 2).flatten(2, 3));
            let count_of_launches = launches(step);
            // The first step makes more room.
            assert!(at == 125 || count_of_launches <= most_launches, "{count_of_launches} launches");
            let wanted = wanted.narrow(2, at, count).transpose(1, 2).flatten(2, 3);
            assert!(relative_error(&got.unwrap().cpu().cast(), &wanted) < tolerance::<T>());
        }
    }
    steps::<bf16, bf16>(3);
    // The new key and value are rounded first.
    steps::<f32, f16>(5);
}
