//! Pooling in either layout, against f64 on the CPU.

use crate::support::{channels_last, gpu, is_channels_last, misaligned, peak};
use tensor_core::{autograd, nn, prelude::*};

const KINDS: usize = 8;

/// `kind` picks the pooling. The last two take any number of axes.
fn pool<T: Float>(kind: usize, x: &Tensor<T>) -> Tensor<T> {
    match (kind, x.rank()) {
        (0, _) => nn::MaxPool2d::new(3).stride(2).padding(1).forward(x),
        (1, _) => nn::MaxPool2d::new([3, 2]).stride([2, 1]).padding(1).dilation([1, 2]).ceil_mode(true).forward(x),
        (2, _) => nn::AvgPool2d::new(3).stride(2).padding(1).forward(x),
        (3, _) => nn::AvgPool2d::new(3).stride(2).padding(1).ceil_mode(true).count_include_pad(false).forward(x),
        (4, _) => nn::adaptive_avg_pool2d(x, [3, 20]),
        (5, _) => nn::adaptive_max_pool2d(x, [3, 20]),
        (6, 3) => nn::adaptive_avg_pool1d(x, 4),
        (6, 4) => nn::adaptive_avg_pool2d(x, 1),
        (6, _) => nn::adaptive_avg_pool3d(x, [2, 3, 4]),
        (_, 3) => nn::adaptive_max_pool1d(x, 4),
        (_, 4) => nn::adaptive_max_pool2d(x, 1),
        _ => nn::adaptive_max_pool3d(x, [2, 3, 4]),
    }
}

/// Few different values, so that maxima tie. `error` is the most that one rounding changes, as a share. It gives the
/// result, and the gradient as the op before would get it.
#[track_caller]
fn check<T: Float>(kind: usize, shape: &[usize], error: f64, arrange: fn(&Tensor<T>) -> Tensor<T>) -> Vec<Tensor<T>> {
    let exact = Tensor::<i64>::randint(-9, 10, shape).double().with_grad();
    let wanted = pool(kind, &exact);
    let seed = Tensor::<i64>::randint(1, 10, wanted.shape()).double();
    wanted.backward_with(&seed);
    let x = arrange(&exact.detach().cast::<T>().to(gpu())).with_grad();
    let (sender, gradients) = std::sync::mpsc::channel();
    x.register_hook(move |gradient| sender.send(gradient.clone()).map(|()| None).unwrap());
    let found = pool(kind, &x);
    found.backward_with(&seed.cast::<T>().to(gpu()));
    assert_close!(found.detach().cpu().double(), wanted, rtol = error, atol = 1e-12);
    assert_close!(x.grad().unwrap().cpu().double(), exact.grad().unwrap(), rtol = error, atol = 0.0);
    vec![found, gradients.try_recv().unwrap()]
}

const BF16: f64 = 1.001 / 256.0;

#[test]
fn results_and_gradients_keep_the_layout() {
    manual_seed(0);
    let images =
        [&[2, 3, 7, 6][..], &[2, 16, 11, 13]].into_iter().flat_map(|shape| (0..KINDS).map(move |kind| (kind, shape)));
    let others = [&[2, 3, 9][..], &[2, 3, 5, 4, 7]].into_iter().flat_map(|shape| [(6, shape), (7, shape)]);
    for (kind, shape) in images.chain(others) {
        let is_global_mean = (kind, shape.len()) == (6, 4);
        let first = check::<bf16>(kind, shape, BF16, Tensor::clone);
        assert!(is_global_mean || first.iter().all(Tensor::is_contiguous), "{kind} of {shape:?}");
        let last = check::<bf16>(kind, shape, BF16, channels_last);
        assert!(is_global_mean || last.iter().all(is_channels_last), "{kind} of {shape:?}");
    }
}

#[test]
fn any_start_strides_and_dtype() {
    manual_seed(1);
    let with_gaps = |x: &Tensor<bf16>| channels_last(&Tensor::cat(&[x, x], 1)).narrow(1, 0, x.shape()[1]);
    for kind in [0, 3] {
        check::<bf16>(kind, &[2, 16, 11, 13], BF16, misaligned);
        check(kind, &[2, 16, 11, 13], BF16, with_gaps);
        check::<bf16>(kind, &[0, 16, 11, 13], BF16, channels_last);
        check::<f32>(kind, &[2, 16, 11, 13], 3e-7, channels_last);
    }
    check::<f16>(0, &[2, 16, 11, 13], 1.001 / 2048.0, channels_last);
    check::<bf16>(4, &[3, 7, 6], BF16, |x| x.movedim(0, -1).contiguous().movedim(-1, 0));
    check::<bf16>(5, &[0, 3, 7, 6], BF16, Tensor::clone);
}

#[test]
fn gradients_of_second_order() {
    for kind in [0, 2, 4, 5] {
        let on = |device: Device| {
            manual_seed(2);
            let x = channels_last(&Tensor::<f64>::rand([2, 3, 7, 6]).to(device)).with_grad();
            let slope = autograd::grad(&pool(kind, &x).square().sum(..), &x);
            autograd::grad(&slope.square().sum(..), &x).detach().cpu()
        };
        assert_close!(on(gpu()), on(Device::Cpu), rtol = 1e-12, atol = 0.0);
    }
}

#[test]
fn halves_are_not_widened() {
    let x = channels_last(&Tensor::<bf16>::ones([2, 16, 40, 41]).to(gpu()));
    for kind in 0..KINDS {
        assert!(peak(|| drop(pool(kind, &x))) < 3 * x.numel(), "{kind}");
    }
}
