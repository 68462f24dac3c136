use crate::support::{Recording, assert_empty, assert_near, at_every_dtype, padded};
use tensor_core::autograd::{grad, gradgradcheck};
use tensor_core::nn::{Gru, Lstm};
use tensor_core::prelude::*;

fn flat<T>((output, (hidden, cell)): (Tensor<T>, (Tensor<T>, Tensor<T>))) -> Vec<Tensor<T>> {
    vec![output, hidden, cell]
}

at_every_dtype!(match_pytorch);
fn match_pytorch<T: Float>() {
    let file = Recording::new("recurrent");
    file.check("lstm", Lstm::<T>::new(3, 17), |lstm, x| flat(lstm.forward(&x[0], None)));
    file.check("lstm_deep", Lstm::<T>::builder(3, 4).layers(2).bidirectional(true).build(), |lstm, x| {
        flat(lstm.forward_with_lengths(&x[0], &Tensor::<i32>::new([2, 5, 3]), Some((&x[1], &x[2]))))
    });
    file.check("lstm_single", Lstm::<T>::builder(2, 3).layers(2).bidirectional(true).bias(false).build(), |lstm, x| {
        flat(lstm.forward(&x[0], Some((&x[1], &x[2]))))
    });
    file.check("lstm_cell_only", Lstm::<T>::new(2, 3), |lstm, x| vec![lstm.forward(&x[0], None).1.1]);
    file.check("gru", Gru::<T>::builder(3, 5).bias(false).build(), |gru, x| {
        <[_; 2]>::from(gru.forward(&x[0], None)).into()
    });
    file.check("gru_deep", Gru::<T>::builder(3, 4).layers(2).bidirectional(true).build(), |gru, x| {
        <[_; 2]>::from(gru.forward_with_lengths(&x[0], &Tensor::<i64>::new([5, 1, 3]), Some(&x[1]))).into()
    });
}

/// Enough work for threads and for weights in panels, against each sequence alone, by the recorded gradient.
#[test]
fn a_padded_batch_equals_its_sequences_and_never_reads_the_padding() {
    let lengths = [6, 3, 0, 5, 1, 6, 2, 4, 3];
    let (lstm, gru) = (
        Lstm::<f64>::builder(3, 35).bidirectional(true).build(),
        Gru::<f64>::builder(3, 35).bidirectional(true).build(),
    );
    let x = Tensor::<f64>::randn([9, 6, 3]).masked_fill(&padded(lengths, 6).unsqueeze(2), f64::NAN).with_grad();
    let alone = |i: usize| x.select(0, i).narrow(0, 0, lengths[i]);
    let check = |module: &dyn Module, batched: Tensor<f64>, single: &dyn Fn(usize) -> Tensor<f64>| {
        let joined = Tensor::stack(&(0..9).map(|i| single(i).pad([0, 0, 0, 6 - lengths[i]], 0)).collect::<Vec<_>>(), 0);
        assert_near("the output", &batched, &joined, 1e-12);
        let leaves: Vec<Tensor<f64>> = module.parameters().values().map(AnyTensor::cast).chain([x.clone()]).collect();
        let seed = Tensor::randn([9, 6, 70]);
        let (batched, joined) = ((batched * &seed).sum(..), (joined * &seed).sum(..));
        for (fused, recorded) in no_grad(|| grad(&batched, &leaves)).iter().zip(grad(&joined, &leaves)) {
            assert_near("a gradient", fused, &recorded, 1e-12);
        }
    };
    check(&lstm, lstm.forward_with_lengths(&x, &Tensor::new(lengths), None).0, &|i| lstm.forward(&alone(i), None).0);
    check(&gru, gru.forward_with_lengths(&x, &Tensor::new(lengths), None).0, &|i| gru.forward(&alone(i), None).0);
}

#[test]
fn dropout_comes_between_layers_in_training_only() {
    let mut lstm = Lstm::<f32>::builder(2, 3).layers(2).dropout(1.0).build();
    let (a, b) = (Tensor::randn([1, 4, 2]), Tensor::randn([1, 4, 2]));
    assert!(lstm.forward(&a, None).0.equal(&lstm.forward(&b, None).0));
    assert!(lstm.forward(&a, None).0.ne(0).all(..).item());
    lstm.eval();
    assert!(!lstm.forward(&a, None).0.equal(&lstm.forward(&b, None).0));
}

#[test]
fn second_derivatives_match_differences() {
    let (lstm, gru) = (Lstm::<f64>::new(1, 2), Gru::<f64>::builder(1, 1).bidirectional(true).build());
    let (x, state, lengths) =
        (Tensor::<f64>::randn([2, 2, 1]), Tensor::<f64>::randn([1, 2, 2]), Tensor::<i64>::new([1, 2]));
    gradgradcheck((&x, &state), |(x, state)| lstm.forward_with_lengths(&x, &lengths, Some((&state, &state))).0)
        .unwrap();
    gradgradcheck(&x, |x| gru.forward(&x, None).1).unwrap();
}

#[test]
fn empty_batches_and_sequences_pass() {
    assert_empty(Lstm::builder(2, 3).layers(2).build(), &[0, 4, 2], &[0, 4, 3], |lstm, x| lstm.forward(x, None).0);
    assert_empty(Gru::new(2, 3), &[2, 0, 2], &[2, 0, 3], |gru, x| gru.forward(x, None).0);
    let state = Tensor::<f32>::randn([1, 2, 3]);
    assert!(Gru::new(2, 3).forward(&Tensor::zeros([2, 0, 2]), Some(&state)).1.equal(&state));
}
