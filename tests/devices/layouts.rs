//! Ops keep the order that their inputs' axes have in memory.

use crate::support::{assert_close_on_both, assert_equal_on_both, gpu, is_channels_last, whole, with_gradients};
use tensor_core::nn::{self, Interpolation};
use tensor_core::prelude::*;

define_ops! {
    fn gated<T: Float>(x: T, gate: T) -> (T, T) { (x * gate + gate, x - gate) }
}

/// `[batch, channels, height, width]`, with the channels innermost.
fn channels_last<T: Element>([batch, channels, height, width]: [usize; 4]) -> Tensor<T> {
    whole::<T>(&[batch, height, width, channels]).permute([0, 3, 1, 2])
}

#[test]
fn results_and_gradients_stay_channels_last() {
    gpu().scope(|| {
        let shape = [4, 16, 9, 8];
        let (x, first) = (channels_last::<bf16>(shape).with_grad(), whole::<bf16>(&shape));
        let scale = whole::<bf16>(&[16, 1, 1]).with_grad();
        let results = [x.relu(), &first + &x, first.clone() * 2 + &x, &scale * &x, gated(&x, &first).1];
        assert!(results.iter().all(is_channels_last));
        assert!(is_channels_last(&x.float()) && is_channels_last(&x.gt(0)) && (&first + 1).is_contiguous());
        // A mean's gradient is broadcast, and the other one is contiguous.
        let loss = (x.float().relu().mean([2, 3]).sum(..) + (&x * &scale * &first).float().sum(..)) * 2;
        x.register_hook(|gradient| {
            assert!(is_channels_last(gradient));
            None
        });
        loss.backward();
        assert!(x.grad().is_some());
    });
}

#[test]
fn a_mean_over_positions_copies_nothing() {
    let x = gpu().scope(|| channels_last::<f32>([4, 16, 7, 7]));
    gpu().reset_peak_memory();
    let before = gpu().stats().memory;
    _ = x.mean([2, 3]);
    assert!(gpu().stats().peak_memory - before < x.numel());
}

#[test]
fn values_do_not_depend_on_the_order_of_axes() {
    assert_equal_on_both(|| {
        let mut all = Vec::new();
        for shape in [[2, 3, 1, 5], [5, 16, 8, 8]] {
            let (x, first) = (channels_last::<f32>(shape).with_grad(), whole::<f32>(&shape).with_grad());
            let (turned, scale) =
                (whole::<f32>(&[shape[3], 1, shape[1]]).permute([2, 1, 0]), whole::<f32>(&[shape[1], 1, 1]));
            let y = gated(&(x.half().float() * &scale), &first).0.relu() + turned;
            all.extend([y.sum([2, 3]), y.sum([0, 2]), y.max(0), y.sum(..), y.flatten(1, 3), y.slice((.., 1..)) * 2]);
            all.extend([y.argmax(1).float(), y.cumsum(1), y.gather(1, &y.gt(0).cast::<i64>()), y.sort(1).0]);
            all.extend(with_gradients(y, &[&x, &first]));
        }
        all
    });
    let moved = gpu().scope(|| channels_last::<f32>([2, 3, 4, 5]).exp()).cpu();
    assert!(moved.as_slice().is_some() && (moved.transpose(1, 3) + 1).as_slice().is_some());
}

/// What a U-Net does between its convolutions.
const BETWEEN_CONVOLUTIONS: [fn(&Tensor<f32>) -> Tensor<f32>; 13] = [
    |x| Tensor::cat(&[&x.detach().contiguous(), x, &x.detach().narrow(1, 0, 0)], 1),
    |x| Tensor::cat(&[x, &(x * 2)], -1),
    |x| x.chunk(2, 1)[1].relu(),
    |x| x.slice((.., .., 1..4, 2..)) * x.slice((.., .., ..3, ..5)),
    |x| x.pad([1, 2, 0, -1, 1, 0], 7),
    |x| x.pad([-1, 0, 0, -2], 7),
    |x| x.pad_reflect([1, 2, 2, 1]),
    |x| x.pad_circular([1, 2, 2, 1]),
    |x| x.flip([1, 3]),
    |x| x.roll(2, 2),
    |x| nn::interpolate(x, [9, 4], Interpolation::Nearest),
    |x| nn::interpolate(x, [9, 4], Interpolation::Bilinear),
    |x| nn::interpolate(x, [5, 11], Interpolation::Bicubic),
];

#[test]
fn joining_padding_and_resizing_keep_channels_last() {
    for (case, op) in BETWEEN_CONVOLUTIONS.into_iter().enumerate() {
        assert_close_on_both(1e-4, || {
            let x = channels_last::<f32>([2, 6, 5, 7]).with_grad();
            let (y, is_there) = (op(&x), x.device() == gpu());
            let (sender, gradients) = std::sync::mpsc::channel();
            x.register_hook(move |gradient| sender.send(gradient.clone()).map(|()| None).unwrap());
            y.backward_with(&channels_last(y.dims()));
            assert!(!is_there || is_channels_last(&y), "the result of case {case}");
            // A gradient may be a view with gaps, which the product closes.
            let gradient = gradients.try_recv().unwrap() * 1;
            assert!(!is_there || is_channels_last(&gradient), "the gradient of case {case}");
            assert!(op(&x.detach().contiguous()).is_contiguous(), "case {case}, channels first");
            vec![y, x.grad().unwrap()]
        });
    }
}
