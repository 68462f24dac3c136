//! The layers' paths that only large inputs reach, and their memory.

use crate::score_cases::{Passes, of_every_kind};
use crate::support::{
    assert_close_on_both, assert_equal_on_both, assert_says, gpu, message, peak, whole, with_gradients,
};
use tensor_core::nn::{Masks, scaled_dot_product_attention_with as attend};
use tensor_core::{autograd, nn, prelude::*};

#[test]
fn long_attention_with_masks_and_dropout() {
    assert_close_on_both(1e-10, || {
        let [query, key, value] =
            [[2, 2, 257, 4], [2, 1, 260, 4], [1, 2, 260, 3]].map(|shape| Tensor::<f64>::rand(shape).with_grad());
        let masks =
            Masks::causal().padding(&Tensor::<f32>::rand([2, 260]).lt(0.5)).bias(&Tensor::<f64>::rand([257, 260]));
        let result = attend(&query, &key, &value, &masks, 0.25, None);
        let slope = autograd::grad(&result.square().sum(..), &query);
        let curve = autograd::grad(&slope.square().sum(..), &key);
        [vec![slope, curve, Tensor::rand([3])], with_gradients(result, &[&query, &key, &value])].concat()
    });
}

#[test]
fn attention_with_windows_documents_and_formulas() {
    // Each case compiles kernels of its own, so the short form of `scripts/test_devices.sh` takes two.
    let cases = of_every_kind();
    for case in if std::env::var_os("CONFORMANCE_DTYPES").is_some() { &cases[2..4] } else { &cases[..] } {
        let ways = case.check::<f64>(gpu(), Passes::Backward, 1e-12);
        assert!(ways.iter().all(|way| way.contains("blocks of queries")), "{ways:?}");
    }
}

#[test]
fn attention_takes_memory_in_proportion_to_the_length() {
    let [short, long] = [512, 2048].map(|len| {
        let x = gpu().scope(|| Tensor::<f32>::rand([len, 4])).with_grad();
        peak(|| attend(&x, &x, &x, &Masks::causal(), 0.1, None).sum(..).backward())
    });
    assert!(long < 5 * short && long < 2048 * 2048 * 4, "{short} and {long} bytes");
}

#[test]
fn convolution_works_in_bands() {
    // Unfolded whole, each would take 70 MB or more.
    for shape in [[1, 2, 290, 270], [5, 2, 130, 130]] {
        let convolve = || {
            let (x, weight) = (whole::<f32>(&shape).with_grad(), whole::<f32>(&[1, 2, 11, 11]).with_grad());
            with_gradients(nn::conv2d(&x, &weight, None, &nn::ConvOptions::new()), &[&x, &weight])
        };
        assert!(peak(|| assert_equal_on_both(convolve)) < 40 << 20);
    }
}

#[test]
fn lengths_may_be_on_either_side() {
    let (mut lstm, x) = (nn::Lstm::<f32>::new(3, 4), Tensor::<f32>::rand([2, 5, 3]));
    let lengths = Tensor::<i64>::new([5, 2]);
    let wanted = lstm.forward_with_lengths(&x, &lengths, None).0;
    lstm.move_to(gpu());
    let x = x.to(gpu());
    assert_close!(lstm.forward_with_lengths(&x, &lengths, None).0, wanted);
    assert_close!(lstm.forward_with_lengths(&x, &lengths.to(gpu()), None).0, wanted);
    let late = message(|| lstm.forward_with_lengths(&x, &(lengths.to(gpu()) * 3 - 7), None).0.to_vec());
    assert_says(late, &["lstm: sequence 0 has length 8, but the input has 5 steps"]);
}

#[test]
fn a_cache_lives_where_its_keys_are() {
    assert_close_on_both(1e-5, || {
        let (mut cache, x) = (nn::KvCache::<f32>::new(), Tensor::<f32>::rand([1, 2, 70, 4]));
        let steps = x.split_sizes([3, 1, 66], 2);
        steps.iter().map(|x| cache.attend(x, x, x, &Masks::causal())).collect()
    });
}

#[test]
fn half_types_lose_no_more_than_their_rounding() {
    // Their products may run on a card's matrix units.
    assert_equal_on_both(|| {
        let [x, weight] = [[4, 16, 12, 12], [32, 16, 3, 3]].map(|shape| whole::<f16>(&shape).with_grad());
        with_gradients(nn::conv2d(&x, &weight, None, &nn::ConvOptions::new()), &[&x, &weight])
    });
    assert_close_on_both(1.0 / 128.0, || {
        let [query, key, value] = [(); 3].map(|()| Tensor::<bf16>::rand([2, 2, 136, 32]).with_grad());
        with_gradients(attend(&query, &key, &value, &Masks::causal(), 0.0, None), &[&query, &key, &value])
    });
}
