//! Batch, group and instance norm, against their formulas in f64 on the CPU.

use crate::support::gpu;
use tensor_core::{nn, prelude::*};

#[derive(Clone, Copy, Debug)]
pub enum Norm {
    Batch,
    /// A batch norm with given statistics.
    Given,
    Groups(usize),
}

#[derive(Clone, Copy, Debug)]
pub enum Layout {
    First,
    Last,
    /// Every other position of a tensor with its channels last.
    Gaps,
    /// Contiguous, from an odd offset.
    Offset,
}

fn laid<T: Float>(x: &Tensor<T>, layout: Layout) -> Tensor<T> {
    let last = |x: &Tensor<T>| x.movedim(1, -1).contiguous().movedim(-1, 1);
    match layout {
        Layout::First => x.clone(),
        Layout::Last => last(x),
        Layout::Gaps => last(&Tensor::stack(&[x, x], -1)).select(-1, 1),
        Layout::Offset => x.reshape([-1]).pad([1, 0], 0).slice(1..).reshape(x.shape()),
    }
}

/// The inputs are `x`, the weight, the bias, a mean and a variance.
fn by_formula(norm: Norm, [x, weight, bias, mean, variance]: &[Tensor<f64>; 5], affine: [bool; 2]) -> Tensor<f64> {
    let standard = |x: Tensor<f64>, axes: &[usize]| {
        let deviations = &x - x.mean(Keep(axes));
        &deviations / (deviations.square().mean(Keep(axes)) + 1e-5).sqrt()
    };
    let planes = x.reshape([x.size(0) as i64, x.size(1) as i64, -1]);
    let y = match norm {
        Norm::Batch => standard(planes, &[0, 2]),
        Norm::Given => (planes - mean.unsqueeze(1)) / (variance.unsqueeze(1) + 1e-5).sqrt(),
        Norm::Groups(groups) => {
            standard(x.reshape([x.size(0) as i64, groups as i64, -1]), &[2]).reshape(planes.shape())
        }
    };
    let y = if affine[0] { y * weight.unsqueeze(1) } else { y };
    if affine[1] { y + bias.unsqueeze(1) } else { y }.reshape(x.shape())
}

fn by_layer<T: Float>(norm: Norm, [x, weight, bias, mean, variance]: &[Tensor<T>; 5], affine: [bool; 2]) -> Tensor<T> {
    let (weight, bias) = (affine[0].then_some(weight), affine[1].then_some(bias));
    match norm {
        Norm::Batch => nn::batch_norm(x, None, weight, bias, 1e-5),
        Norm::Given => nn::batch_norm(x, Some((mean, variance)), weight, bias, 1e-5),
        Norm::Groups(groups) => nn::group_norm(x, groups, weight, bias, 1e-5),
    }
}

/// Half types round once. The others have the error of a few steps, beside the largest value.
#[track_caller]
pub fn assert_near<T: Float>(found: &Tensor<T>, wanted: &Tensor<f64>, what: &dyn std::fmt::Debug) {
    let tolerance = match T::DTYPE {
        DType::BFloat16 => 1.01 / 256.0,
        DType::Float16 => 1.01 / 2048.0,
        DType::Float32 => 2e-6,
        _ => 1e-13,
    };
    assert_eq!(found.shape(), wanted.shape());
    let (error, size) = ((found.detach().cpu().double() - wanted).abs().max(..).item(), wanted.abs().max(..).item());
    assert!(error <= tolerance * size, "{what:?} in {} is off by {error:e}, beside {size:e}", T::DTYPE);
}

pub fn check<T: Float>(norm: Norm, shape: &[usize], layout: Layout, affine: [bool; 2]) {
    manual_seed(2);
    let vector = || Tensor::<f64>::rand([shape[1]]) + 0.5;
    let all = [Tensor::<f64>::randn(shape) + 3, vector(), vector(), vector(), vector()].map(|x| x.cast::<T>());
    let gradient = (Tensor::<f64>::randn(shape) + 0.5).cast::<T>();
    let (mut exact, mut there) = (all.each_ref().map(Tensor::double), all.each_ref().map(|x| x.to(gpu())));
    there[0] = laid(&there[0], layout);
    there[1] = laid(&there[1].unsqueeze(0), Layout::Gaps).squeeze(0);
    for i in 0..3 {
        (exact[i], there[i]) = (exact[i].clone().with_grad(), there[i].clone().with_grad());
    }
    let (wanted, found) = (by_formula(norm, &exact, affine), by_layer(norm, &there, affine));
    wanted.backward_with(&gradient.double());
    found.backward_with(&gradient.to(gpu()));
    assert_near(&found, &wanted, &(norm, shape, layout));
    let is_last = matches!(layout, Layout::Last | Layout::Gaps);
    assert!(if is_last { found.movedim(1, -1) } else { found }.is_contiguous());
    for i in (0..3).filter(|&i| i == 0 || affine[i - 1]) {
        assert_near(&there[i].grad().unwrap(), &exact[i].grad().unwrap(), &("gradient", i, norm, shape, layout));
    }
}

#[test]
fn any_shape_and_layout() {
    // Wide planes in several parts, 7 by 7 with few and many samples, no plane, and more channels than a group takes.
    let shapes: [&[usize]; 6] =
        [&[3, 4, 48, 64], &[3, 6, 7, 7], &[33, 8, 7, 7], &[300, 12], &[2, 280, 5, 4], &[2, 8, 3, 2, 4]];
    for (i, shape) in shapes.into_iter().enumerate() {
        for norm in [Norm::Batch, Norm::Groups(2), Norm::Given] {
            check::<f32>(norm, shape, [Layout::First, Layout::Offset][i % 2], [true, i % 3 > 0]);
            check::<f32>(norm, shape, [Layout::Last, Layout::Gaps][i % 2], [i % 3 < 2, true]);
        }
    }
    check::<f32>(Norm::Groups(8), &[3, 8, 4, 4], Layout::First, [false; 2]);
    check::<f32>(Norm::Groups(8), &[3, 8, 4, 4], Layout::Last, [true; 2]);
}

#[test]
fn every_dtype() {
    check::<bf16>(Norm::Batch, &[9, 24, 14, 14], Layout::Last, [true; 2]);
    check::<f16>(Norm::Groups(3), &[2, 6, 16, 16], Layout::First, [true; 2]);
    check::<f64>(Norm::Batch, &[5, 6, 3, 3], Layout::Last, [true; 2]);
}

#[test]
fn outliers_and_extremes_lose_nothing() {
    // A first value far from the rest, equal values, a large mean, and values whose squares leave the range.
    let mut x = Tensor::<f32>::randn([2, 8, 4096]);
    x.slice_assign((0, 0, 0), 1e5);
    for (channel, scale, shift) in [(1, 0.0, 0.7), (2, 0.0, 3e38), (3, 1.0, 1e6), (4, 5e37, 0.0), (5, 1e-30, 0.0)] {
        x.slice_assign((.., channel), x.select(1, channel) * scale + shift);
    }
    x.slice_assign((1, 6), x.slice((1, 6)) * 1e25);
    let wanted = by_formula(Norm::Batch, &[(); 5].map(|()| x.double()), [false; 2]);
    for layout in [Layout::First, Layout::Last] {
        let found = nn::batch_norm(&laid(&x.to(gpu()), layout), None, None, None, 1e-5).cpu();
        assert!(found.slice((.., 1..3)).eq(0).all(..).item());
        for channel in [0, 3, 4, 5, 6, 7] {
            assert_near(&found.slice((.., channel, 1..)), &wanted.slice((.., channel, 1..)), &(layout, channel));
        }
    }
}

#[test]
fn running_statistics_of_instances_take_one_launch() {
    let layer = gpu().scope(|| nn::InstanceNorm::<f32>::builder(8).track_running_stats(true).momentum(0.25).build());
    let x = Tensor::<f32>::randn([3, 8, 4, 4]) + 2;
    let (there, rows, before) = (x.to(gpu()), x.double().flatten(2, 3), gpu().stats().launches);
    let found = layer.forward(&there);
    assert_eq!(gpu().stats().launches - before, 4);
    assert_near(&found, &by_formula(Norm::Groups(8), &[(); 5].map(|()| x.double()), [false; 2]), &"result");
    assert_near(&layer.running_mean.unwrap().get(), &(rows.mean([0, 2]) * 0.25), &"mean");
    assert_near(&layer.running_var.unwrap().get(), &(rows.var(2).mean(0) * 0.25 + 0.75), &"variance");
}

#[test]
fn running_statistics_take_no_launch() {
    for momentum in [Some(0.3), None] {
        let mut here = nn::BatchNorm::<f64>::builder(8).momentum(momentum).build();
        let mut there = gpu().scope(|| nn::BatchNorm::<f32>::builder(8).momentum(momentum).build());
        let launches = |work: &dyn Fn()| {
            let before = gpu().stats();
            work();
            assert_eq!(gpu().stats().downloads, before.downloads);
            gpu().stats().launches - before.launches
        };
        let x = Tensor::<f32>::randn([4, 8, 4, 4]);
        for x in [&x + 2, x.slice(..0), &x * 3] {
            _ = here.forward(&x.double());
            let (x, gradient) = (laid(&x.to(gpu()), Layout::Last).with_grad(), laid(&x.to(gpu()), Layout::Last));
            there.zero_grad();
            assert!(launches(&|| there.forward(&x).backward_with(&gradient)) == 6 || x.numel() == 0);
        }
        for (found, wanted) in [(&there.running_mean, &here.running_mean), (&there.running_var, &here.running_var)] {
            assert_near(&found.as_ref().unwrap().get(), &wanted.as_ref().unwrap().get(), &momentum);
        }
        assert_eq!(there.state_dict().get::<i64>("num_batches_tracked").unwrap().item(), 3);
        here.eval();
        there.eval();
        let (wanted, x) = (here.forward(&x.double()), x.to(gpu()));
        assert_eq!(launches(&|| _ = there.forward(&x)), 1);
        assert_near(&there.forward(&x), &wanted, &momentum);
    }
}
