//! Elementwise ops keep the order that their inputs' axes have in memory.

use crate::support::{assert_equal_on_both, gpu, is_channels_last, whole, with_gradients};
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
