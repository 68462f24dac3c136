use crate::support::{Recording, assert_empty, assert_same, at_every_dtype};
use tensor_core::autograd::gradgradcheck;
use tensor_core::nn::{self, BatchNorm, LayerNorm, RmsNorm};
use tensor_core::prelude::*;

at_every_dtype!(match_pytorch);
fn match_pytorch<T: Float>() {
    let mut file = Recording::new("norm");
    for (case, layer) in [
        ("layer", LayerNorm::<T>::new(37)),
        ("layer_two_axes", LayerNorm::builder([3, 4]).eps(0.1).bias(false).build()),
        ("layer_plain", LayerNorm::builder(5).affine(false).build()),
    ] {
        file.check(case, layer, |layer, x| vec![layer.forward(&x[0])]);
    }
    for (case, layer) in
        [("rms", RmsNorm::<T>::new(19)), ("rms_two_axes", RmsNorm::builder([2, 3]).eps(0.5).affine(false).build())]
    {
        file.check(case, layer, |layer, x| vec![layer.forward(&x[0])]);
    }
    let evaluating = |mut layer: BatchNorm<T>| {
        layer.eval();
        layer
    };
    file.roundings = 2.0;
    for (case, layer) in [
        ("batch_rows", BatchNorm::new(4)),
        ("batch_images", BatchNorm::builder(3).eps(0.01).momentum(0.3).build()),
        ("batch_eval", evaluating(BatchNorm::new(3))),
        ("batch_average", BatchNorm::builder(2).momentum(None).build()),
        ("batch_plain", evaluating(BatchNorm::builder(2).affine(false).track_running_stats(false).build())),
    ] {
        file.check(case, layer, |layer, x| x.iter().map(|x| layer.forward(x)).collect());
    }
}

#[test]
fn layer_norm_keeps_the_graph() {
    let x = Tensor::<f32>::new([1.0, 2.0, 4.0]).with_grad();
    nn::layer_norm(&x, 3, None, None, 1e-5).select(0, 0).backward();
    assert_close!(x.grad().unwrap(), [0.2290824, -0.3436199, 0.1145376]);
}

#[test]
fn a_large_mean_does_not_swamp_the_variance() {
    let x = Tensor::<f32>::new([4095.0, 4097.0]).repeat([2000]);
    assert_close!(nn::layer_norm(&x, 4000, None, None, 0.0), &x - 4096);
    assert_close!(nn::batch_norm(&x.reshape([2, 1, -1]), None, None, None, 0.0).reshape(-1), &x - 4096);
}

#[test]
fn many_strided_rows_match_plain_ops() {
    let standard = |x: &Tensor<f64>, axes: &[i32]| (x - x.mean(Keep(axes))) / (x.var_with(Keep(axes), 0) + 1e-5).sqrt();
    let inputs = [Tensor::randn([1100, 23]).t(), Tensor::randn([1100, 2]).select(1, 1), Tensor::randn(1100)];
    let fused = |x: &[Tensor<f64>]| nn::layer_norm(&x[0], 1100, Some(&x[1]), Some(&x[2]), 1e-5);
    assert_same(&inputs, fused, |x| standard(&x[0], &[1]) * &x[1] + &x[2]);
    let inputs = [Tensor::randn([7, 900, 3]).transpose(1, 2)];
    assert_same(&inputs, |x| nn::batch_norm(&x[0], None, None, None, 1e-5), |x| standard(&x[0], &[0, 2]));
}

#[test]
fn second_derivatives_match_differences() {
    let (x, weight, bias) = (Tensor::<f64>::randn([2, 3]), Tensor::<f64>::randn(3), Tensor::<f64>::randn(3));
    gradgradcheck((&x, &weight, &bias), |(x, w, b)| nn::layer_norm(&x, 3, Some(&w), Some(&b), 0.1)).unwrap();
    gradgradcheck(&weight, |w| nn::layer_norm(&w, 3, Some(&w), Some(&w), 0.1)).unwrap();
    gradgradcheck((&x, &weight), |(x, w)| nn::rms_norm(&x, 3, Some(&w), 0.1)).unwrap();
    let (x, weight) = (Tensor::<f64>::randn([1, 2, 8]), Tensor::<f64>::randn(2));
    gradgradcheck((&x, &weight), |(x, w)| nn::batch_norm(&x, None, Some(&w), None, 0.1)).unwrap();
}

#[test]
fn empty_batches_pass() {
    assert_empty(LayerNorm::new(3), &[0, 3], &[0, 3], LayerNorm::forward);
    assert_empty(LayerNorm::new(0), &[2, 0], &[2, 0], LayerNorm::forward);
    assert_empty(RmsNorm::new(3), &[2, 0, 3], &[2, 0, 3], RmsNorm::forward);
    assert_empty(BatchNorm::new(3), &[0, 3, 9], &[0, 3, 9], |layer, x| {
        let y = layer.forward(x);
        assert_eq!(layer.running_var.as_ref().unwrap().get().to_vec(), [1.0; 3]);
        y
    });
}

#[test]
fn a_counter_may_be_missing_or_converted() {
    const KEY: &str = "0.num_batches_tracked";
    let forms: [(Option<AnyTensor>, i64); 6] = [
        (None, 1),
        (Some(Tensor::<i64>::new([7]).into()), 7),
        (Some(Tensor::<i32>::new(7).into()), 7),
        (Some(Tensor::<f32>::new([7.0]).into()), 7),
        (Some(Tensor::new(7.0).half().into()), 7),
        (Some(Tensor::new(1e5).half().into()), 1),
    ];
    for (counter, expected) in forms {
        let mut model = vec![tensor_core::nn::BatchNorm::<f32>::new(2)];
        let mut state: TensorMap = model.state_dict().into_iter().filter(|(key, _)| key != KEY).collect();
        drop(model[0].forward(&Tensor::randn([3, 2])));
        state.extend(counter.map(|counter| (KEY.to_string(), counter)));
        model.load_state_dict(&state).unwrap();
        assert_eq!(model.state_dict().get::<i64>(KEY).unwrap().dims(), []);
        assert_eq!(model.state_dict().get::<i64>(KEY).unwrap().item(), expected);
        assert_eq!(model[0].running_mean.as_ref().unwrap().get().to_vec(), [0.0; 2]);

        state.insert(KEY, Tensor::<i64>::zeros([2]));
        assert!(model.load_state_dict(&state).unwrap_err().to_string().contains("has shape [2]"));
    }
}

#[test]
fn a_running_statistic_with_no_share_takes_no_part() {
    let layer = |momentum: f64| tensor_core::nn::BatchNorm::<f32>::builder(1).momentum(momentum).build();
    let (frozen, fresh, spoilt) = (layer(0.0), layer(1.0), Tensor::new([[f32::NAN], [0.0]]));
    for (layer, expected) in [(frozen, [0.0, 1.0]), (fresh, [2.0, 2.0])] {
        drop([layer.forward(&spoilt), layer.forward(&Tensor::new([[1.0], [3.0]]))]);
        assert_eq!([layer.running_mean, layer.running_var].map(|buffer| buffer.unwrap().get().item()), expected);
    }
}
