//! Clones of parameters and of layers: in steps, and in checkpoints.

use crate::support::{assert_panics, assert_same};
use std::sync::Arc;
use tensor_core::autograd::{checkpoint, checkpoint_with};
use tensor_core::optim::{AdamW, Sgd};
use tensor_core::{nn, prelude::*};

const FIX: &str = "pass the module itself";

fn pass(net: &nn::Linear<f32>) -> f32 {
    net.zero_grad();
    let loss = net.forward(&Tensor::ones([2])).square().sum(..);
    loss.backward();
    loss.item()
}

#[test]
fn stepping_clones_of_parameters_names_the_fix() {
    let net = nn::Linear::<f32>::new(2, 1);
    pass(&net);
    Sgd::new(0.1).step(&mut vec![net.weight.clone()]);
    assert_panics(FIX, || net.forward(&Tensor::ones([2])));
    assert_panics("at tests/training/clones.rs", || net.forward(&Tensor::ones([2])));

    let twice = |step: &mut dyn FnMut(&nn::Linear<f32>), net: &nn::Linear<f32>| {
        assert_panics(FIX, || (0..2).for_each(|_| (pass(net), step(net)).1));
    };
    // Groups that are made once.
    let (net, mut optimizer) = (nn::Linear::new(2, 1), AdamW::new(0.1));
    let mut group: Vec<AnyTensor> = net.parameters().values().cloned().collect();
    twice(&mut |_| optimizer.step(&mut group), &net);
    // Groups that are made for each step, and are kept or read after it.
    let mut kept = Vec::new();
    twice(&mut |net| (kept = vec![net.weight.clone()], Sgd::new(0.1).step(&mut kept)).1, &nn::Linear::new(2, 1));
    let mut optimizer = Sgd::new(0.1);
    let mut read = |net: &nn::Linear<f32>| {
        let mut clone = net.clone();
        optimizer.step(&mut clone);
        clone.weight.to_vec();
    };
    twice(&mut read, &nn::Linear::new(2, 1));
}

#[test]
fn clones_are_noticed_after_a_model_has_trained() {
    let (mut net, mut optimizer) = (nn::Linear::<f32>::new(2, 1), Sgd::new(0.1));
    for _ in 0..3 {
        pass(&net);
        optimizer.step(&mut net);
    }
    optimizer.step(&mut vec![net.weight.clone()]);
    assert_panics(FIX, || pass(&net));
    // Loading makes the model's values the current ones again.
    net.load_state_dict(&net.state_dict()).unwrap();
    pass(&net);
}

#[test]
fn a_step_that_was_tried_out_can_be_taken_back() {
    let (mut net, mut optimizer) = (nn::Linear::<f32>::new(2, 1), Sgd::new(100.0));
    for _ in 0..3 {
        let (loss, before) = (pass(&net), net.clone());
        optimizer.step(&mut net);
        assert!(no_grad(|| net.forward(&Tensor::ones([2])).square().item()) > loss);
        net = before;
    }
}

#[test]
fn a_tie_that_is_stepped_on_one_side_names_the_fix() {
    let (mut first, mut optimizer) = (nn::Linear::<f32>::new(2, 2), Sgd::new(0.1));
    let second = first.clone();
    let mut step = || {
        second.forward(&first.forward(&Tensor::ones([2]))).sum(..).backward();
        optimizer.try_step(&mut first)
    };
    step().unwrap();
    assert!(step().unwrap_err().to_string().contains(FIX));
}

#[test]
fn clones_that_are_trained_or_only_compared_raise_no_error() {
    let start = nn::Linear::from_weights(Tensor::<f32>::ones([1, 2]).with_grad(), None);
    let train =
        |net: &mut nn::Linear<f32>, optimizer: &mut Sgd| (0..2).map(|_| (pass(net), optimizer.step(net)).0).collect();
    // Runs from one start, with the last values dropped; then a return to that start with the same optimizer.
    let mut optimizer = Sgd::new(0.125);
    for _ in 0..3 {
        let losses: Vec<f32> = train(&mut start.clone(), &mut optimizer);
        assert_eq!(losses, [4.0, 1.0]);
    }

    // The old values are compared, and serve as a target that no gradient reaches.
    let mut net = start.deep_copy();
    let old = net.clone();
    pass(&net);
    optimizer.step(&mut net);
    assert_eq!((old.weight.abs() - &net.weight).to_vec(), [0.5; 2]);
    (net.forward(&Tensor::ones([2])) - old.forward(&Tensor::ones([2])).detach()).sum(..).backward();
    optimizer.step(&mut net);

    // A group's values are loaded back, and a graph from before a step is passed after it.
    let (mut net, mut optimizer) = (start.deep_copy(), Sgd::new(0.125));
    let mut group = net.clone();
    for loss in [4.0, 1.0, 0.25] {
        assert_eq!(pass(&net), loss);
        optimizer.step(&mut group);
        net.load_state_dict(&group.state_dict()).unwrap();
    }
    let early = net.forward(&Tensor::ones([2])).sum(..);
    optimizer.step(&mut net);
    early.backward();
    optimizer.step(&mut net);
}

#[test]
fn running_statistics_move_once_in_a_checkpoint() {
    type Norm = nn::BatchNorm<f32>;
    type Twice = fn(&Norm, &Tensor<f32>) -> Tensor<f32>;
    fn saved(norm: &Norm, x: &Tensor<f32>) -> Tensor<f32> {
        let shared = norm.clone();
        checkpoint(x, move |x| shared.forward(x))
    }
    let ways: [Twice; 5] = [
        |norm, x| saved(norm, &saved(norm, x).exp()),
        |norm, x| checkpoint_with(norm, x, |norm, x| saved(norm, &norm.forward(x).exp())),
        |norm, x| {
            let [a, b] = [norm.clone(), norm.clone()];
            checkpoint(checkpoint(x, move |x| a.forward(x).exp()), move |x| b.forward(x))
        },
        |norm, x| {
            let shared = Arc::new(norm.clone());
            let again = shared.clone();
            checkpoint(checkpoint(x, move |x| shared.forward(x).exp()), move |x| again.forward(x))
        },
        |norm, x| {
            let shared = norm.clone().clone();
            checkpoint(x, move |x| shared.forward(&shared.forward(x).exp()))
        },
    ];
    let device = crate::device::chosen();
    let x = Tensor::<f32>::randn([5, 3]).to(device);
    let run = |twice: Twice| {
        let template = device.scope(|| Norm::builder(3).momentum(None).build());
        let (mut norm, mut optimizer) = (template.deep_copy(), Sgd::new(0.1));
        let snapshot = norm.clone();
        for _ in 0..2 {
            twice(&norm, &x).sin().sum(..).backward();
            optimizer.step(&mut norm);
        }
        assert_same(&snapshot.state_dict(), &Norm::new(3).state_dict());
        assert_same(&template.state_dict(), &Norm::new(3).state_dict());
        norm.state_dict()
    };
    let plain = run(|norm, x| norm.forward(&norm.forward(x).exp()));
    assert_eq!(plain["num_batches_tracked"].cast::<i64>().item(), 4);
    ways.into_iter().for_each(|twice| assert_same(&run(twice), &plain));
}

#[test]
fn a_checkpoint_lets_go_of_its_layer_in_the_backward_pass() {
    let mut layer = nn::Linear::<f32>::new(2, 2);
    let address = layer.weight.as_slice().unwrap().as_ptr();
    let loss = checkpoint_with(&layer, Tensor::ones([2]), |layer, x| layer.forward(x)).sum(..);
    loss.backward();
    Sgd::new(0.1).step(&mut layer);
    assert_eq!(layer.weight.as_slice().unwrap().as_ptr(), address);
    assert_panics("freed its saved tensors", || loss.backward());
}

#[test]
fn a_checkpoints_second_run_reads_the_buffers_that_its_first_read() {
    let (factor, x) = (Arc::new(nn::Buffer::new(Tensor::<f32>::new(2.0))), Tensor::<f32>::new(1.0).with_grad());
    let scaled = |x: &Tensor<f32>| {
        checkpoint_with(&factor, x, |factor, x| {
            factor.set(factor.get() + 1);
            x * factor.get()
        })
    };
    let y = scaled(&scaled(&x));
    y.backward();
    assert_eq!([y.item(), x.grad().unwrap().item(), factor.get().item()], [12.0, 12.0, 4.0]);
}

#[test]
fn a_view_or_a_cast_from_before_the_loop_names_the_fix() {
    type Derive = fn(&Tensor<f32>) -> Tensor<f32>;
    let hoisted: [Derive; 3] = [|w| w.t(), |w| w.bfloat16().float(), |w| Tensor::cat(&[w, w], 0)];
    for make in hoisted {
        let (mut weight, mut optimizer) = (Tensor::<f32>::ones([2, 2]).with_grad(), Sgd::new(0.1));
        let mut step = |weight: &mut Tensor<f32>, made: &Tensor<f32>| {
            weight.zero_grad();
            made.square().sum(..).backward();
            optimizer.step(weight);
        };
        // Two losses of one forward pass may have a step each, and a gradient may come several steps late.
        let late = make(&weight);
        for _ in 0..3 {
            let made = make(&weight);
            (0..2).for_each(|_| step(&mut weight, &made));
        }
        step(&mut weight, &late);
        let made = make(&weight);
        assert_panics("made anew after each step", || (0..3).for_each(|_| step(&mut weight, &made)));
    }
}
