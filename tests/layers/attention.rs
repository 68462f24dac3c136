use crate::support::{Recording, assert_empty, assert_same, at_every_dtype, padded};
use tensor_core::autograd::gradgradcheck;
use tensor_core::nn::{
    Activation, Dropout, Masks, MultiheadAttention, Transformer, TransformerEncoder,
    scaled_dot_product_attention as attend, scaled_dot_product_attention_with as attend_with,
};
use tensor_core::prelude::*;

at_every_dtype!(match_pytorch);
fn match_pytorch<T: Float>() {
    let mut file = Recording::new("attention");
    let op = |case, op: fn(&[Tensor<T>]) -> Tensor<T>| file.check(case, None::<Dropout>, |_, x| vec![op(x)]);
    op("plain", |x| attend(&x[0], &x[1], &x[2], &Masks::none()));
    op("causal", |x| attend_with(&x[0], &x[1], &x[2], &Masks::causal(), 0.0, Some(0.3)));
    op("blind", |x| attend(&x[0], &x[1], &x[2], &Masks::causal().padding(&padded([2, 0], 5))));
    op("biased", |x| attend(&x[0], &x[1], &x[2], &Masks::none().bias(&x[3])));
    op("shared_keys", |x| attend(&x[0], &x[1], &x[2], &Masks::none()));

    file.roundings = 4.0;
    let masks = Masks::none().hide(&Tensor::<bool>::ones([4, 4]).triu(1)).padding(&padded([4, 2], 4));
    file.check("self", MultiheadAttention::<T>::new(6, 2), |layer, x| vec![layer.forward(&x[0], &x[0], &x[0], &masks)]);
    file.check("cross", MultiheadAttention::<T>::builder(6, 3).bias(false).build(), |layer, x| {
        vec![layer.forward(&x[0], &x[1], &x[1], &Masks::none())]
    });
    file.check("widths", MultiheadAttention::<T>::builder(4, 2).key_width(3).value_width(5).build(), |layer, x| {
        vec![layer.forward(&x[0], &x[1], &x[2], &Masks::none())]
    });

    file.roundings = 16.0;
    let encoder = TransformerEncoder::<T>::builder(8, 2).layers(2).feedforward(6).dropout(0.0).final_norm(true);
    let encoder = encoder.activation(Activation::Gelu).eps(1e-3).pre_norm(true).bias(false).build();
    file.check("encoder", encoder, |encoder, x| vec![encoder.forward(&x[0], &masks)]);
    let masks = Masks::causal().padding(&padded([4, 3], 4)).source_padding(&padded([2, 3], 3));
    for (case, pre_norm) in [("post_norm", false), ("pre_norm", true)] {
        let mut model = Transformer::<T>::builder(8, 2)
            .encoder_layers(1)
            .decoder_layers(2)
            .feedforward(6)
            .pre_norm(pre_norm)
            .build();
        model.eval();
        file.check(case, model, |model, x| vec![model.forward(&x[0], &x[1], &masks)]);
    }
}

fn plain_weights(x: &[Tensor<f64>], hidden: &Tensor<bool>) -> Tensor<f64> {
    (x[0].matmul(x[1].transpose(-2, -1)) / 2).masked_fill(hidden, f64::NEG_INFINITY).softmax(-1)
}

#[test]
fn long_strided_heads_match_plain_ops() {
    for (queries, keys) in [(101, 110), (100, 33)] {
        let heads = |length: usize, width: usize| Tensor::randn([2, length, 2, width]).transpose(1, 2);
        let inputs = [heads(queries, 4), heads(keys, 4), Tensor::randn([2, 2, 3, keys]).transpose(2, 3)];
        let padding = padded([20, 120], keys as i64);
        let hidden = Tensor::<bool>::ones([queries, keys]).triu(1) | padding.reshape([2, 1, 1, -1]);
        let fused = |x: &[Tensor<f64>]| attend(&x[0], &x[1], &x[2], &Masks::causal().padding(&padding));
        assert_same(&inputs, fused, |x| plain_weights(x, &hidden).matmul(&x[2]));
    }
}

#[test]
fn dropout_falls_on_the_weights() {
    let inputs = [0, 1, 2].map(|_| Tensor::randn([2, 5, 4]));
    let fused = |x: &[Tensor<f64>]| {
        manual_seed(1);
        attend_with(&x[0], &x[1], &x[2], &Masks::causal(), 0.4, None)
    };
    assert_same(&inputs, fused, |x| {
        manual_seed(1);
        Dropout::new(0.4).forward(&plain_weights(x, &Tensor::<bool>::ones([5, 5]).triu(1))).matmul(&x[2])
    });
}

#[test]
fn second_derivatives_match_differences() {
    let masks = Masks::causal().padding(&padded([2, 0], 3));
    gradgradcheck(Tensor::<f64>::randn([2, 3, 2]), |x| attend(&x, &x, &x, &masks)).unwrap();
}

#[test]
fn empty_batches_and_sequences_pass() {
    let model = || Transformer::<f32>::builder(4, 2).encoder_layers(1).decoder_layers(1).feedforward(3).build();
    for shape in [[0, 3, 4], [2, 0, 4]] {
        assert_empty(model(), &shape, &shape, |model, x| model.forward(x, x, &Masks::causal()));
    }
    let none = Tensor::<f32>::zeros([0, 2]);
    assert_eq!(attend(&Tensor::ones([1, 2]), &none, &none, &Masks::none()).to_vec(), [0.0; 2]);
}

#[test]
fn first_weights_have_pytorchs_ranges() {
    let state =
        Transformer::<f32>::builder(32, 2).encoder_layers(1).decoder_layers(0).feedforward(64).build().state_dict();
    for (key, square) in [
        ("self_attn.in_proj_weight", 6.0 / 128.0),
        ("self_attn.in_proj_bias", 0.0),
        ("self_attn.out_proj.weight", 6.0 / 64.0),
        ("self_attn.out_proj.bias", 0.0),
        ("linear1.weight", 6.0 / 96.0),
        ("linear1.bias", 1.0 / 32.0),
        ("norm1.weight", 1.0),
    ] {
        let largest = state.get::<f32>(&format!("encoder.layers.0.{key}")).unwrap().square().max(..).item();
        assert!((0.6 * square..=1.001 * square).contains(&largest), "{key}: {largest}");
    }
}
