//! A weight of zero takes no part in a convolution, at the sizes where the CPU uses Winograd's transform.

use crate::seeded::tests;
use tensor_core::{autograd::grad, nn, prelude::*};

/// The result of a padded convolution, and the gradient of its input if the result's is `x` too.
fn both_ways<T: Float>(x: &Tensor<f32>, weight: &Tensor<f32>, groups: usize) -> [Tensor<f64>; 2] {
    let (channels, x) = (x.shape()[1], x.cast::<T>());
    let mut conv = nn::Conv2d::<T>::builder(channels, channels, 3).padding(1).groups(groups).bias(false).build();
    conv.weight = weight.cast();
    let leaf = x.detach().with_grad();
    let y = conv.forward(&leaf);
    [y.detach().double(), grad(&(&y * &x).sum(..), &leaf).double()]
}

/// Each error is small beside the terms of its own sum. f64 takes plain sums.
#[track_caller]
fn assert_term_by_term(x: &Tensor<f32>, weight: &Tensor<f32>, groups: usize) {
    let (exact, sizes) = (both_ways::<f64>(x, weight, groups), both_ways::<f64>(&x.abs(), &weight.abs(), groups));
    for ((found, exact), size) in both_ways::<f32>(x, weight, groups).iter().zip(exact).zip(sizes) {
        assert!((found - exact).abs().le(size * 1e-5).all(..).item());
    }
}

tests! {
    fn an_identity_kernel_copies_beside_a_huge_value() {
        let (mut weight, mut x) = (Tensor::<f32>::zeros([24, 24, 3, 3]), Tensor::<f32>::ones([1, 24, 8, 8]));
        weight.slice_assign((.., .., 1, 1), Tensor::<f32>::eye(24));
        x.slice_assign((0, 3, 4, 4), 1e9);
        assert!(both_ways::<f32>(&x, &weight, 1).iter().all(|copy| copy.equal(&x.double())));
    }

    fn a_masked_kernel_shows_no_trace_of_later_pixels() {
        let mask = Tensor::<f32>::new([[1.0, 1.0, 1.0], [1.0, 0.0, 0.0], [0.0, 0.0, 0.0]]);
        let (weight, mut x) = (Tensor::<f32>::randn([24, 24, 3, 3]) * mask, Tensor::<f32>::randn([1, 24, 8, 8]));
        let earlier = |x: &Tensor<f32>| both_ways::<f32>(x, &weight, 1)[0].flatten(2, 3).slice((.., .., ..=35));
        let before = earlier(&x);
        x.slice_assign((0, .., 4, 3..), 1e9);
        x.slice_assign((0, .., 5..), -1e9);
        assert!(earlier(&x).equal(&before));
    }

    fn a_few_zeros_among_ordinary_weights_take_no_part() {
        // The larger images share their transformed filters among threads, and the smaller don't.
        for (samples, groups, channels, side, small) in [(1, 1, 27, 9, 0.0), (2, 2, 24, 7, 1e-12), (2, 1, 24, 31, 0.0)] {
            let all = groups * channels;
            let mut weight = Tensor::<f32>::rand([all, channels, 3, 3]) + 0.5;
            let mut x = Tensor::<f32>::rand([samples, all, side, side]) + 0.5;
            x.slice_assign((-1, -1, 1, 1), 1e9);
            weight.slice_assign((-1, -1, 1, 1), small);
            weight.slice_assign((-1, -1, 0, 2), small);
            weight.slice_assign((0, 2, 2, 0), small);
            assert_term_by_term(&x, &weight, groups);
        }
    }

    fn infinities_and_nans_reach_what_plain_sums_reach() {
        for (bad, is_weight) in [(f32::INFINITY, false), (f32::NAN, false), (f32::INFINITY, true), (f32::NAN, true)] {
            let (mut weight, mut x) = (Tensor::<f32>::rand([24, 24, 3, 3]), Tensor::<f32>::rand([1, 24, 8, 8]));
            weight.slice_assign((0, 0, 1, 1), 0);
            if is_weight { &mut weight } else { &mut x }.slice_assign((0, 0, 2, 2), bad);
            for (found, exact) in both_ways::<f32>(&x, &weight, 1).iter().zip(both_ways::<f64>(&x, &weight, 1)) {
                assert!(found.is_nan().equal(&exact.is_nan()) && found.is_inf().equal(&exact.is_inf()));
            }
        }
    }
}
