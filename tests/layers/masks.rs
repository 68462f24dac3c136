//! Masks add up, and what they hide has no effect.

use crate::device;
use crate::support::{assert_near, padded};
use tensor_core::nn::{KvCache, Masks, MultiheadAttention, Transformer, scaled_dot_product_attention as attend};
use tensor_core::{autograd, jit, prelude::*};

const SPOILERS: [f64; 3] = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY];

#[test]
fn masks_of_one_kind_add_up() {
    device::chosen().scope(|| {
        manual_seed(1);
        let x = Tensor::<f64>::randn([2, 3, 4, 2]);
        let same = |given: Masks, merged: Masks| {
            assert_near(&format!("{given:?}"), &attend(&x, &x, &x, &given), &attend(&x, &x, &x, &merged), 1e-14);
        };
        let (a, b) = (Tensor::<bool>::ones([4, 4]).triu(2), Tensor::new([true, false, false, false]));
        same(Masks::none().hide(&a).hide(&b), Masks::none().hide(&(&a | &b)));
        let (a, b) = (padded([3, 2], 4), b.unsqueeze(0));
        same(Masks::none().padding(&a).padding(&b), Masks::none().padding(&(&a | &b)));

        let (model, x) = (Transformer::<f64>::builder(2, 1).feedforward(2).dropout(0.0), x.select(1, 0));
        let model = model.encoder_layers(1).decoder_layers(1).build();
        let [twice, once] =
            [Masks::none().source_padding(&a).source_padding(&b), Masks::none().source_padding(&(&a | &b))];
        assert_near("source padding", &model.forward(&x, &x, &twice), &model.forward(&x, &x, &once), 1e-14);

        let (a, b) = (Tensor::<f64>::randn([4, 4]).with_grad(), Tensor::<f32>::randn([3, 1, 4]));
        same(Masks::none().bias(&a).bias(&b), Masks::none().bias(&(&a + b.double())));
    });
}

/// The result of query `i` alone, from only the keys that it sees.
fn without_hidden([q, k, v]: &[Tensor<f64>; 3], hidden: &Tensor<bool>, i: usize) -> Tensor<f64> {
    let seen = (!hidden.select(0, i)).nonzero().squeeze(1);
    attend(&q.narrow(-2, i, 1), &k.index_select(-2, &seen), &v.index_select(-2, &seen), &Masks::none())
}

#[test]
fn a_hidden_key_has_no_effect() {
    device::chosen().scope(|| {
        manual_seed(2);
        for (len, spoiler) in [5, 5, 131].into_iter().zip(SPOILERS) {
            let last = Tensor::<i64>::arange(0, len, 1).eq(len - 1);
            let later = Tensor::<bool>::ones([len, len]).triu(1);
            let bias = |hidden: &Tensor<bool>| hidden.if_else(f64::NEG_INFINITY, Tensor::<f64>::zeros(()));
            let cases = [
                (Masks::none().padding(&last), last.expand([len, len])),
                (Masks::none().hide(&last), last.expand([len, len])),
                (Masks::causal(), later.clone()),
                (Masks::causal().bias(&later.if_else(spoiler, Tensor::<f64>::zeros(()))), later.clone()),
                (Masks::none().hide(&later), later.clone()),
                (Masks::none().bias(&bias(&later)), later.clone()),
                (Masks::none().bias(&bias(&later).with_grad()), later.clone()),
            ];
            for ((masks, hidden), spoilt) in cases.iter().flat_map(|case| [(case, 1), (case, 2)]) {
                let mut inputs = [0, 1, 2].map(|_| Tensor::<f64>::randn([2, len, 3]));
                inputs[spoilt].slice_assign((.., -1, 1), spoiler);
                let (inputs, what) = (inputs.map(|x| x.with_grad()), format!("{spoiler} in input {spoilt}, {masks:?}"));
                let expected = without_hidden(&inputs, hidden, len - 2);
                let all = attend(&inputs[0], &inputs[1], &inputs[2], masks);
                let actual = all.narrow(1, len - 2, 1);
                assert_near(&what, &actual, &expected, 1e-13);

                let sees_it = !hidden.slice((-1, -1)).item();
                if sees_it && spoilt == 2 {
                    assert_eq!(all.slice((0, -1)).is_finite().to_vec(), [true, false, true], "{what}");
                }
                // The last query's NaN rightly reaches the keys that it sees.
                let checked = &inputs[..if sees_it { 1 } else { 3 }];
                let [expected, recorded] = [&expected, &actual].map(|y| autograd::grad(&y.sin().sum(..), checked));
                actual.sin().sum(..).backward();
                for ((input, expected), recorded) in checked.iter().zip(expected).zip(recorded) {
                    for actual in [input.grad().unwrap(), recorded] {
                        let rows = len - usize::from(sees_it);
                        assert_near(&what, &actual.narrow(1, 0, rows), &expected.narrow(1, 0, rows), 1e-13);
                    }
                }
            }
        }
    });
}

#[test]
fn a_program_leaves_hidden_keys_out_too() {
    let (x, masks) = (Tensor::<f64>::randn([4, 2]), Masks::causal());
    let program = jit::trace(jit::Input::new(&x), |x| attend(x, x, x, &masks)).unwrap();
    let mut spoilt = x.clone();
    spoilt.slice_assign(3, f64::NAN);
    let actual = program.run(&[spoilt.into()]).unwrap()[0].cast::<f64>();
    assert_near("the rows before", &actual.slice(..3), &attend(&x, &x, &x, &masks).slice(..3), 1e-14);
}

#[test]
fn padding_in_a_source_reaches_no_weight() {
    device::chosen().scope(|| {
        let (layer, x, source) =
            (MultiheadAttention::<f64>::new(4, 2), Tensor::randn([1, 2, 4]), Tensor::randn([1, 2, 4]));
        let gradients = |source: &Tensor<f64>, masks: &Masks| {
            layer.zero_grad();
            layer.forward(&x, source, source, masks).sin().sum(..).backward();
            layer.gradients()
        };
        let expected = gradients(&source, &Masks::none());
        let actual = gradients(&source.pad([0, 0, 0, 1], f64::NAN), &Masks::none().padding(&padded([2], 3)));
        expected.iter().for_each(|(key, expected)| assert_near(key, &actual[key].cast(), &expected.cast(), 1e-14));
    });
}

#[test]
fn only_attend_counts_cached_keys_as_earlier() {
    let [past, new] = [[[1.0], [2.0]], [[6.0], [0.0]]].map(Tensor::<f64>::new);
    let (query, new, mut cache) = (Tensor::zeros([1, 1]), new.slice(..1), KvCache::new());
    drop(cache.append(&past, &past));
    assert_close!(cache.clone().attend(&query, &new, &new, &Masks::causal()), [[3.0]]);
    let (keys, values) = cache.append(&new, &new);
    assert_close!(attend(&query, &keys, &values, &Masks::causal()), [[1.0]]);
}
