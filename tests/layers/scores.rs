//! Windows, documents and formulas of the scores.

use crate::score_cases::{Case, Documents, Formula, Passes, alibi, of_every_kind};
use crate::support::{assert_panics, assert_same};
use tensor_core::autograd::{grad, gradgradcheck};
use tensor_core::nn::{self, Masks, scaled_dot_product_attention as attend};
use tensor_core::prelude::*;

#[test]
fn every_kind_matches_plain_ops() {
    for case in of_every_kind() {
        assert_eq!(case.check::<f64>(Device::Cpu, Passes::Backward, 1e-12), ["fused"; 2]);
    }
}

#[test]
fn the_composed_form_and_narrower_dtypes_match_too() {
    for case in of_every_kind().into_iter().filter(|case| case.lengths[0] < 100) {
        case.check::<f64>(Device::Cpu, Passes::Recorded, 1e-12);
        case.check::<f32>(Device::Cpu, Passes::Backward, 2e-6);
        case.check::<bf16>(Device::Cpu, Passes::Forward, 4e-3);
        case.check::<f16>(Device::Cpu, Passes::Backward, 7e-4);
    }
}

#[test]
fn random_mixes_match_plain_ops() {
    let mut state = 11u64;
    let mut below = |limit: usize| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) as usize % limit
    };
    for _ in 0..60 {
        let (queries, more, cached) = (1 + below(3) * below(6), below(9), below(2) == 0);
        let formula = [Formula::None, Formula::Alibi, Formula::Capped, Formula::Learned, Formula::Hiding][below(5)];
        let case = Case {
            leading: [[1, 1, 1], [2, 2, 2], [2, 4, 2], [1, 3, 1]][below(4)],
            causal: formula == Formula::Learned || below(2) == 0,
            cached,
            window: [None, Some(1), Some(4), Some(usize::MAX >> 34)][below(4)],
            documents: [Documents::None, Documents::Runs(3), Documents::Scattered, Documents::Both(4)][below(4)],
            formula,
            padded: below(2) == 0,
            dropout: [0.0, 0.4][below(2)],
            ..Case::new(queries, more + if cached { queries } else { 1 }, 2)
        };
        case.check::<f64>(Device::Cpu, [Passes::Backward, Passes::Recorded][below(2)], 1e-12);
    }
}

#[test]
fn a_nan_reaches_only_the_queries_that_see_it() {
    let ids = Tensor::<u8>::new([[0, 0, 0, 1, 1, 1]]);
    let holes = ids.ne(ids.t());
    let hiding = Masks::none().scores(|score: &Tensor<f32>| score.tanh().masked_fill(&holes, f64::NEG_INFINITY));
    for (masks, reached) in [(Masks::causal().window(2), 2), (Masks::none().documents(&ids), 3), (hiding, 3)] {
        let (query, mut key) = (Tensor::<f32>::randn([1, 1, 6, 2]).with_grad(), Tensor::<f32>::randn([1, 1, 6, 2]));
        key.slice_assign((.., .., 0), f32::NAN);
        let result = attend(&query, &key, &key, &masks);
        let recorded = grad(&result.sum(..), &query);
        result.sum(..).backward();
        for x in [result, recorded, query.grad().unwrap()] {
            assert_eq!(x.is_nan().any(-1).to_vec(), Vec::from_iter((0..6).map(|i| i < reached)), "{masks:?}");
        }
    }
}

#[test]
fn windows_of_any_size_combine() {
    let x = Tensor::<f32>::randn([5, 2]).with_grad();
    let slope = |masks: &Masks| grad(&attend(&x, &x, &x, masks).square().sum(..), &x);
    assert_close!(attend(&x, &x, &x, &Masks::none().window(usize::MAX)), attend(&x, &x, &x, &Masks::none()));
    assert_close!(slope(&Masks::none().window(usize::MAX)), slope(&Masks::none()));
    assert_close!(attend(&x, &x, &x, &Masks::none().window(1).window(3)), x);
}

define_ops! {
    #[grad(x = grad)]
    fn rounded<T: Float>(x: T) -> T { x.round() }
}

#[test]
fn a_formula_has_the_gradients_of_its_ops() {
    type Change = fn(&Tensor<f64>, &Tensor<f64>) -> Tensor<f64>;
    let changes: [Change; 4] = [
        |score, factor| rounded(score) * factor,
        |score, factor| score.detach().sin() * score * factor,
        |score, factor| score * factor.exp() + factor,
        |score, factor| score.gt(0).if_else(score.relu(), factor),
    ];
    let inputs = [&[2, 5, 4][..], &[2, 6, 4], &[]].map(Tensor::randn);
    for change in changes {
        let plain =
            |x: &[Tensor<f64>]| change(&(x[0].matmul(x[1].transpose(1, 2)) / 2), &x[2]).softmax(-1).matmul(&x[1]);
        let masks = |x: &[Tensor<f64>]| Masks::none().scores(|score| change(score, &x[2]));
        assert_same(&inputs, |x| attend(&x[0], &x[1], &x[1], &masks(x)), plain);
        // A second closure makes one formula of both.
        assert_same(&inputs, |x| attend(&x[0], &x[1], &x[1], &masks(x).scores(|score: &Tensor<f64>| score + 1)), plain);
    }
}

#[test]
fn a_formula_may_ignore_the_score_or_have_another_dtype() {
    let (x, table) = (Tensor::<f64>::randn([4, 2]), Tensor::<f64>::randn([4, 4]));
    assert_close!(attend(&x, &x, &x, &Masks::none().scores(|_| table.clone())), table.softmax(1).matmul(&x));
    let plain = attend(&x, &x, &x, &Masks::none());
    assert_close!(attend(&x, &x, &x, &Masks::none().scores(Tensor::<f64>::clone)), plain);
    assert_close!(attend(&x, &x, &x, &Masks::none().scores(|score: &Tensor<f32>| score + 1)), plain, atol = 1e-6);
}

#[test]
fn second_derivatives_match_differences() {
    let (ids, keys) = (Tensor::<i32>::new([4, 4, 4, 2]), Tensor::<i64>::arange(0, 4, 1));
    let inputs = (Tensor::<f64>::randn([2, 4, 2]), Tensor::<f64>::randn([2, 1, 1]));
    gradgradcheck(inputs, |(x, slopes)| {
        let change = |score: &Tensor<f64>| alibi(score, &slopes, &keys.unsqueeze(1), &keys).tanh();
        attend(&x, &x, &x, &Masks::none().window(2).documents(&ids).scores(change))
    })
    .unwrap();
}

#[test]
fn empty_inputs_give_a_formulas_tensors_zeros() {
    for shape in [[0, 3, 2], [2, 0, 2]] {
        let (x, factor) = (Tensor::<f32>::zeros(shape).with_grad(), Tensor::<f32>::new(2.0).with_grad());
        let masks =
            Masks::causal().window(2).documents(&Tensor::<i64>::zeros(&shape[..2])).scores(|score| score * &factor);
        attend(&x, &x, &x, &masks).sum(..).backward();
        assert_eq!((x.grad().unwrap().shape(), factor.grad().unwrap().item()), (&shape[..], 0.0));
    }
}

#[test]
fn a_layer_decodes_as_it_reads_the_whole() {
    let mut encoder = nn::TransformerEncoder::<f64>::builder(4, 2).layers(2).feedforward(4).build();
    encoder.eval();
    let (x, ids) = (Tensor::randn([1, 8, 4]), Tensor::<i64>::new([[7, 7, 7, 7, 7, 2, 2, 2]]));
    let masks = |start: usize, end: usize| {
        let (queries, keys) = (Tensor::arange(start, end, 1).unsqueeze(1), Tensor::arange(0, end, 1));
        Masks::causal()
            .window(3)
            .documents(&ids.narrow(1, 0, end))
            .scores(|score: &Tensor<f64>| alibi(score, 0.5, &queries, &keys))
    };
    let mut cache = encoder.cache();
    let mut step = |(start, end)| encoder.forward_cached(&x.slice((.., start..end)), &masks(start, end), &mut cache);
    let steps = no_grad(|| [(0, 4), (4, 5), (5, 7), (7, 8)].map(&mut step));
    let keys = Tensor::<i64>::arange(0, 8, 1);
    let ahead = &keys - keys.unsqueeze(1);
    let dense = Masks::causal().hide(&(ahead.le(-3) | ids.ne(ids.t()))).bias(&(ahead.double() / 2));
    assert_close!(Tensor::cat(&steps, 1), encoder.forward(&x, &dense));
    assert_close!(encoder.forward(&x, &masks(0, 8)), encoder.forward(&x, &dense));
}

#[test]
fn mistakes_are_named() {
    let x = Tensor::<f32>::zeros([2, 3, 5, 4]);
    let refused =
        |op: &str, change: fn(&Tensor<f32>) -> Tensor<f32>| assert_panics(op, || Masks::none().scores(change));
    refused("`softmax`", |score| score.softmax(-1));
    refused("`max`", |score| score - score.max(Keep(-1)));
    refused("`transpose`", |score| score.transpose(-2, -1));
    refused("`cumsum`", |score| score.cumsum(-1));
    refused("`size`", |score| score / score.size(-1));
    refused("`item`", |score| score * score.item());
    refused("matmul", |score| score.matmul(Tensor::ones([5, 5])));
    refused("dropout", |score| nn::dropout(score, 0.5, true));
    assert_panics("a tensor in `scores` of shape [2, 1, 1] does not broadcast to the scores, [2, 3, 5, 5]", || {
        attend(&x, &x, &x, &Masks::none().scores(|score| score * Tensor::<f32>::ones([2, 1, 1])))
    });
    assert_panics("need document ids of [batch, 5], not [2, 4]", || {
        attend(&x, &x, &x, &Masks::none().documents(&Tensor::<i64>::zeros([2, 4])))
    });
    assert_panics("by zero", || {
        let divisors = Tensor::<i64>::zeros([5]);
        attend(&x, &x, &x, &Masks::none().scores(|score: &Tensor<f32>| score.long().floor_divide(&divisors).float()))
    });
}

#[test]
fn a_formula_cannot_keep_the_scores() {
    let mut logged = Vec::new();
    for keep in [Tensor::<f32>::clone, Tensor::detach, Tensor::abs] {
        assert_panics("scores: the closure kept its argument", || {
            Masks::none().scores(|score| {
                logged.push(keep(score));
                score.tanh()
            })
        });
    }
}
