//! The losses, with their first and second gradients.

use crate::support::{assert_panics, fixture};
use tensor_core::nn::{self, BceWithLogitsLoss, CrossEntropyLoss, MseLoss, Reduction};
use tensor_core::{assert_close, autograd, prelude::*};

const CASES: [&str; 13] = [
    "ce",
    "ce_rows",
    "ce_one",
    "ce_padded",
    "ce_smooth",
    "ce_last",
    "ce_sum",
    "ce_weighted",
    "mse",
    "mse_sum",
    "bce",
    "bce_target",
    "bce_weighted",
];

fn loss<T: Float>(name: &str, x: &Tensor<T>, recorded: &TensorMap) -> Tensor<T> {
    let [labels, tokens, padded] = ["labels", "tokens", "padded"].map(|key| recorded[key].cast::<i16>());
    let (target, weight) = (recorded["target"].cast::<T>(), recorded["weight"].cast::<f64>());
    let (ce, bce) = (CrossEntropyLoss::new(), BceWithLogitsLoss::new());
    match name {
        "ce" => nn::cross_entropy(x, &labels),
        "ce_rows" => nn::cross_entropy(&x.select(2, 1), &labels.select(1, 1)),
        "ce_one" => nn::cross_entropy(&x.select(2, 1).select(0, 0), &labels.select(1, 1).select(0, 0)),
        "ce_padded" => nn::cross_entropy(x, &padded),
        "ce_smooth" => ce.ignore_index(2).label_smoothing(0.2).forward(x, &labels),
        "ce_last" => {
            ce.class_axis(-1).ignore_index(0).label_smoothing(0.1).reduction(Reduction::None).forward(x, &tokens)
        }
        "ce_sum" => ce.reduction(Reduction::Sum).forward(x, &padded),
        "ce_weighted" => ce.weight(&weight).label_smoothing(0.1).forward(x, &padded),
        "mse" => nn::mse_loss(x, &target),
        "mse_sum" => MseLoss::new().reduction(Reduction::Sum).forward(&target, x),
        "bce" => nn::binary_cross_entropy_with_logits(x, &target),
        "bce_target" => nn::binary_cross_entropy_with_logits(x, &x.sigmoid().square()),
        _ => bce.pos_weight(&weight.narrow(0, 0, 4)).reduction(Reduction::None).forward(x, &target),
    }
}

fn replay<T: Float>(tolerance: f64) {
    let recorded = fixture("losses");
    let plain = recorded["x"].cast::<T>();
    for (name, x) in CASES
        .iter()
        .flat_map(|name| [(name, plain.clone()), (name, plain.transpose(0, 2).contiguous().transpose(0, 2))])
    {
        let check = |part: &str, actual: &Tensor<T>| {
            let expected = recorded[&format!("{name}.{part}")].cast::<f64>();
            assert_eq!(actual.shape(), expected.shape(), "{name}.{part}");
            let error = ((actual.double() - &expected).abs().max(..) / expected.abs().max(..)).item();
            assert!(error < tolerance, "{name}.{part} in {} is off by {error:e}", T::DTYPE);
        };
        let (x, upstream) = (x.with_grad(), recorded[&format!("{name}.upstream")].cast());
        let value = loss(name, &x, &recorded);
        check("value", &value);
        let first = autograd::grad_with(&value, &upstream, &x);
        check("first", &first);
        check("second", &autograd::grad(&first.square().sum(..), &x));
        value.backward_with(&upstream);
        check("first", &x.grad().unwrap());
    }
}

#[test]
fn losses_match_pytorch() {
    replay::<f64>(1e-13);
    replay::<f32>(1e-5);
    replay::<bf16>(5e-2);
}

#[test]
fn extreme_logits_give_exact_losses() {
    let logits = Tensor::<f32>::new([[1e4, 0.0, f32::NEG_INFINITY], [1e30, 1e30, 0.0]]).with_grad();
    let loss = CrossEntropyLoss::new().reduction(Reduction::None).forward(&logits, &Tensor::<u8>::new([1, 0]));
    assert_close!(loss, [1e4, 2f32.ln()]);
    loss.sum(..).backward();
    assert_close!(logits.grad().unwrap(), [[1.0, -1.0, 0.0], [-0.5, 0.5, 0.0]]);

    let (x, target) = (Tensor::<f32>::new([200.0, -200.0, 40.0]).with_grad(), Tensor::new([0.0, 1.0, 1.0]));
    let loss = BceWithLogitsLoss::new().reduction(Reduction::None).forward(&x, &target);
    assert_close!(loss, [200.0, 200.0, (-40f32).exp()], rtol = 1e-6, atol = 0.0);
    loss.sum(..).backward();
    assert_close!(x.grad().unwrap(), [1.0, -1.0, -(-40f32).exp()], rtol = 1e-6, atol = 0.0);
}

#[test]
fn half_precision_losses_overflow_only_if_the_result_does() {
    let x = Tensor::<f16>::eye(10) * 1000;
    assert_eq!(nn::mse_loss(&(&x / 2), &x.zeros_like()).float().item(), 24992.0);
    assert_eq!(
        nn::cross_entropy(&x.narrow(0, 0, 1).expand([100, 10]), &Tensor::<u8>::ones([100])).float().item(),
        1000.0
    );
}

#[test]
fn a_mean_over_no_labels_is_nan_with_a_zero_gradient() {
    for batch in [0, 2] {
        let logits = Tensor::<f32>::ones([batch, 3]).with_grad();
        let loss = nn::cross_entropy(&logits, &Tensor::<i64>::full([batch], -100));
        loss.backward();
        assert!(loss.item().is_nan() && logits.grad().unwrap().equal(&logits.zeros_like()));
    }
}

#[test]
fn wrong_labels_and_shapes_are_refused() {
    let logits = Tensor::<f32>::zeros([2, 3, 4]);
    assert_panics("cross_entropy: index 3 is out of range", || {
        nn::cross_entropy(&logits, &Tensor::<u8>::full([2, 4], 3))
    });
    assert_panics("index -1 is out of range", || nn::cross_entropy(&logits, &Tensor::<i8>::full([2, 4], -1)));
    assert_panics("class_axis(-1)", || nn::cross_entropy(&logits, &Tensor::<u8>::zeros([2, 3])));
    assert_panics("weights of shape [3]", || {
        CrossEntropyLoss::new().weight(&logits).forward(&logits, &Tensor::<u8>::zeros([2, 4]))
    });
    assert_panics("label_smoothing", || CrossEntropyLoss::new().label_smoothing(-0.1));
    assert_panics("the target has [2]", || nn::mse_loss(&Tensor::<f32>::ones([2, 1]), &Tensor::ones([2])));
    assert_panics("pos_weight", || {
        BceWithLogitsLoss::new().pos_weight(&Tensor::<f32>::ones([3])).forward(&logits, &logits)
    });
}

#[test]
fn a_class_with_no_weight_takes_no_part_in_the_logistic_loss() {
    let (logits, target) = (Tensor::new([f32::INFINITY, f32::NEG_INFINITY]).with_grad(), Tensor::new([1.0, 0.0]));
    let loss = tensor_core::nn::binary_cross_entropy_with_logits(&logits, &target);
    loss.backward();
    assert_eq!((loss.item(), logits.grad().unwrap().to_vec()), (0.0, vec![0.0; 2]));
    let weightless = tensor_core::nn::BceWithLogitsLoss::new().pos_weight(&Tensor::new(0f32));
    assert_eq!(weightless.forward(&logits, &Tensor::ones([2])).item(), 0.0);
}
