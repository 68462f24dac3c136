//! Layers and whole models, at other sizes than the traced ones.

use crate::any;
use crate::harness::{Saved, agree};
use tensor_core::{jit, nn, optim, prelude::*};

fn random<T: Float, const N: usize>(shapes: &[[usize; N]]) -> Vec<Tensor<T>> {
    manual_seed(0);
    shapes.iter().map(|shape| Tensor::randn(*shape)).collect()
}

#[test]
fn a_bidirectional_lstm_before_and_after_a_step() {
    let cases = random::<f32, 3>(&[[2, 10, 12], [5, 3, 12], [1, 1, 12], [0, 4, 12]]);
    let mut lstm = nn::Lstm::<f32>::builder(12, 2).layers(2).bidirectional(true).build();
    let run = |lstm: &nn::Lstm<f32>, x: &Tensor<f32>| {
        let (output, (hidden, cell)) = lstm.forward(x, None);
        any![output, hidden, cell]
    };
    agree("lstm-before", &[0, 1], &cases, &|x| run(&lstm, x));
    let early = jit::trace(jit::Input::new(&cases[0]).free(0).free(1), |x| lstm.forward(x, None)).unwrap();
    let before = run(&lstm, &cases[1]);

    lstm.forward(&cases[0], None).0.square().sum(..).backward();
    optim::AdamW::new(0.1).step(&mut lstm);
    assert!(!run(&lstm, &cases[1])[0].cast::<f32>().allclose(&before[0].cast(), 0.0, 1e-3));
    agree("lstm-after", &[0, 1], &cases, &|x| run(&lstm, x));
    Saved::new("lstm-kept", early).unwrap().check(&any![cases[1]], &before).unwrap();
}

#[test]
fn recurrent_layers_with_states_and_lengths() {
    fn check<T: Float>() {
        let cases = random::<T, 3>(&[[3, 4, 2], [2, 6, 2], [0, 2, 2]]);
        let lstm = nn::Lstm::<T>::builder(2, 2).bidirectional(true).build();
        let gru = nn::Gru::<T>::builder(2, 2).layers(2).bias(false).build();
        let both_ways = nn::Gru::<T>::builder(2, 3).bidirectional(true).build();
        agree(&format!("recurrent-{}", T::DTYPE), &[0, 1], &cases, &|x| {
            let (state, lengths) = (x.narrow(1, 0, 2).transpose(0, 1), x.size_tensor(1) - x.arange_along(0));
            let (output, (hidden, cell)) = lstm.forward_with_lengths(x, &lengths, Some((&state, &state.tanh())));
            let (stacked, packed) = (gru.forward(x, Some(&state)), both_ways.forward_with_lengths(x, &lengths, None));
            any![output, hidden, cell, stacked.0, stacked.1, packed.0, packed.1]
        });
    }
    check::<f32>();
    check::<f64>();
}

#[test]
fn recurrent_layers_on_no_steps() {
    let cases = random::<f32, 3>(&[[2, 3, 8], [2, 0, 8], [0, 0, 8]]);
    let (gru, lstm) =
        (nn::Gru::<f32>::builder(8, 3).bidirectional(true).build(), nn::Lstm::<f32>::builder(8, 3).build());
    agree("no-steps", &[0, 1], &cases, &|x| {
        let (plain, packed) =
            (gru.forward(x, None), gru.forward_with_lengths(x, &x.arange_along(0).zeros_like(), None));
        let (output, (hidden, cell)) = lstm.forward(x, None);
        any![plain.0, plain.1, packed.0, packed.1, output, hidden, cell]
    });
}

#[test]
fn an_average_over_the_padding_of_one_axis_and_the_overhang_of_the_other() {
    let pool = nn::AvgPool2d::new(3).stride(2).padding(1).ceil_mode(true);
    let mut cases = random::<f32, 4>(&[[1, 1, 8, 8], [1, 1, 5, 6]]);
    cases.push(Tensor::ones([1, 1, 4, 4]));
    agree("overhang", &[2, 3], &cases, &|x| any![pool.forward(x)]);
}

#[test]
fn image_layers() {
    fn check<T: Float>() {
        let cases = random::<T, 4>(&[[2, 4, 7, 8], [1, 4, 10, 5], [0, 4, 6, 6]]);
        let conv =
            nn::Conv2d::<T>::builder(4, 6, [3, 2]).stride([2, 1]).padding([1, 2]).dilation([1, 2]).groups(2).build();
        let line = nn::Conv1d::<T>::builder(4, 2, 3).bias(false).build();
        let mut norm = nn::BatchNorm::<T>::new(4);
        _ = norm.forward(&cases[0]);
        norm.eval();
        agree(&format!("images-{}", T::DTYPE), &[0, 2, 3], &cases, &|x| {
            let mut all = any![conv.forward(x), line.forward(&x.select(2, 0)), norm.forward(x)];
            let spoiled = x.masked_fill(&x.gt(1.5), f64::NAN).masked_fill(&x.lt(0.5), f64::NEG_INFINITY);
            for ceil in [false, true] {
                let max = nn::MaxPool2d::new([2, 3]).stride([2, 2]).padding(1).dilation([1, 2]).ceil_mode(ceil);
                let average = || nn::AvgPool2d::new([3, 2]).stride(2).padding(1).ceil_mode(ceil);
                all.extend(any![
                    max.forward(&spoiled),
                    average().forward(x),
                    average().count_include_pad(false).forward(x)
                ]);
            }
            all
        });
    }
    check::<f32>();
    check::<f64>();
}

#[test]
fn norms_attention_and_losses() {
    fn check<T: Float>() {
        let cases = random::<T, 3>(&[[2, 5, 4], [3, 2, 4]]);
        let (layer, rms) = (nn::LayerNorm::<T>::new(4), nn::RmsNorm::<T>::new(4));
        let (linear, attention) = (nn::Linear::<T>::new(4, 3), nn::MultiheadAttention::<T>::new(4, 2));
        agree(&format!("norms-{}", T::DTYPE), &[0, 1], &cases, &|x| {
            let mut all = any![layer.forward(x), rms.forward(x), linear.forward(x), nn::mse_loss(x, &x.tanh())];
            all.extend(any![nn::cross_entropy(&x.flatten(0, 1), &x.argmin(2).flatten(0, 1))]);
            let padding = x.select(2, 0).gt(0.5) & x.arange_along(1).gt(0);
            all.extend(any![attention.forward(x, x, x, &nn::Masks::causal().padding(&padding))]);
            all
        });
    }
    check::<f16>();
    check::<f32>();
    check::<f64>();
}

#[test]
fn attention_with_a_window_documents_and_a_formula() {
    fn check<T: Float>() {
        let (cases, slopes) =
            (random::<T, 4>(&[[2, 2, 6, 4], [3, 2, 9, 4], [1, 2, 1, 4]]), Tensor::<T>::rand([2, 1, 1]));
        agree(&format!("scores-{}", T::DTYPE), &[0, 2], &cases, &|x| {
            let (keys, first) = (x.arange_along(2), x.select(1, 0).select(2, 0));
            let ahead = (&keys - keys.unsqueeze(1)).cast::<T::Wide>();
            let masks = nn::Masks::causal().window(4).documents(&first.gt(0).int()).padding(&first.gt(1));
            let masks = masks
                .hide(&ahead.eq(-2))
                .scores(|score| (score + ahead * slopes.wide()).tanh() * 3 + score * slopes.wide());
            any![nn::scaled_dot_product_attention(x, x, x, &masks)]
        });
    }
    check::<f16>();
    check::<f32>();
}

#[test]
fn a_layer_is_one_node() {
    type Layer<'a, T> = &'a dyn Fn(&Tensor<T>) -> Tensor<T>;
    fn check<T: Float>() {
        let cases = random::<T, 4>(&[[2, 4, 5, 6], [1, 4, 1, 6], [3, 4, 9, 6], [0, 4, 2, 6]]);
        let [weight, bias] = [(); 2].map(|()| (Tensor::<T>::rand([4]) + 1).with_grad());
        let (weight, bias) = (Some(&weight), Some(&bias));
        let attend =
            |x: &Tensor<T>, keys: &Tensor<T>| nn::scaled_dot_product_attention(x, keys, keys, &nn::Masks::causal());
        let layers: [(&str, Layer<T>); 7] = [
            ("scaled_dot_product_attention", &|x| attend(x, x)),
            ("scaled_dot_product_attention", &|x| attend(x, &x.narrow(1, 0, 2))),
            ("batch_norm", &|x| nn::batch_norm(x, bias.zip(weight), weight, None, 1e-5)),
            ("batch_norm", &|x| nn::batch_norm(x, None, None, bias, 1e-5)),
            ("group_norm", &|x| nn::group_norm(x, 2, weight, bias, 1e-5)),
            ("instance_norm", &|x| nn::instance_norm(x, None, None, 1e-5)),
            ("layer_norm", &|x| nn::layer_norm(x, [6], None, None, 1e-5)),
        ];
        for (i, (name, layer)) in layers.into_iter().enumerate() {
            let listing = jit::trace(jit::Input::new(&cases[0]).free(0).free(2), layer).unwrap().to_string();
            let ops =
                Vec::from_iter(listing.lines().filter(|line| line.contains(file!()) && !line.contains("narrow(")));
            assert!(ops.len() == 1 && ops[0].contains(&format!(" {name}(")), "{listing}");
            agree(&format!("one-node-{i}-{}", T::DTYPE), &[0, 2], &cases[..3], &|x| any![layer(x)]);
        }
        agree(&format!("one-node-empty-{}", T::DTYPE), &[0, 2], &cases, &|x| any![layers[1].1(x), layers[4].1(x)]);
    }
    check::<bf16>();
    check::<f32>();
    check::<f64>();
}

struct Translator {
    embedding: nn::Embedding<f32>,
    transformer: nn::Transformer<f32>,
    head: nn::Linear<f32>,
}

impl Translator {
    fn new() -> Translator {
        manual_seed(3);
        let mut transformer =
            nn::Transformer::builder(8, 2).encoder_layers(1).decoder_layers(2).feedforward(16).build();
        transformer.eval();
        Translator { embedding: nn::Embedding::new(11, 8), transformer, head: nn::Linear::new(8, 11) }
    }

    fn embed(&self, tokens: &Tensor<i64>) -> Tensor<f32> {
        let angles = tokens.arange_along(1).float().unsqueeze(1) * Tensor::linspace(0.3, 2.0, 8);
        self.embedding.forward(tokens) + angles.sin() * 2
    }

    fn logits(&self, source: &Tensor<i64>, target: &Tensor<i64>) -> Tensor<f32> {
        self.head.forward(&self.transformer.forward(&self.embed(source), &self.embed(target), &nn::Masks::causal()))
    }

    /// Stops once every row's tokens add up to those of its source, or at 12 tokens.
    #[to_static]
    fn greedy(&self, source: &Tensor<i64>) -> Tensor<i64> {
        let mut tokens = source.narrow(1, 0, 1).ones_like();
        while tokens.size_tensor(1).lt(12).item() {
            let next = self.logits(source, &tokens).select(1, -1).argmax(Keep(-1));
            tokens = Tensor::cat(&[tokens, next], 1);
            if tokens.sum(1).ge(source.sum(1)).all(..).item() {
                break;
            }
        }
        tokens
    }
}

fn sentences() -> [Tensor<i64>; 3] {
    [Tensor::new([[3, 9, 4], [1, 0, 2]]), Tensor::new([[1]]), Tensor::full([3, 14], 10)]
}

#[test]
fn a_transformer() {
    let (model, sentences) = (Translator::new(), sentences());
    let inputs = [&sentences[0]; 2].map(|example| jit::Input::new(example).free(0).free(1));
    let program =
        jit::trace(<(_, _)>::from(inputs), |source: &Tensor<i64>, target: &Tensor<i64>| model.logits(source, target));
    let mut saved = Saved::new("transformer", program.unwrap()).unwrap();
    for source in &sentences {
        let target = source.repeat([1, 2]).slice((.., 1..));
        saved.check(&any![source, target], &any![model.logits(source, &target)]).unwrap();
    }
}

#[test]
fn greedy_decoding_stops_on_a_tensor_condition() {
    let (model, sentences) = (Translator::new(), sentences());
    assert_eq!([1, 2].map(|i| model.greedy(&sentences[i]).size(1)), [2, 12]);
    agree("greedy", &[0, 1], &sentences, &|source| any![model.greedy(source)]);
}

#[test]
fn einsum_with_free_axes() {
    let cases = random::<f32, 3>(&[[2, 1, 3], [4, 5, 3], [0, 2, 3]]);
    agree("einsum", &[0, 1], &cases, &|x| {
        any![
            Tensor::einsum("bid,bjd->bij", &[x, x]),
            Tensor::einsum("bid,bie->de", &[x, x]),
            Tensor::einsum("...d->d", &[x])
        ]
    });
}
