//! Gradients of broadcast inputs, and rows that several groups share, against plain ops in f64 on the CPU.

use crate::norms::assert_near;
use crate::support::gpu;
use tensor_core::{nn, prelude::*};

define_ops! {
    fn modulate<T: Float>(x: [T], scale: [T], shift: [T], heat: T) -> [T] {
        x * (x.square().mean() + 1).rsqrt() * scale * heat + shift
    }
    fn gate<T: Float>(x: T, a: T, b: T) -> T { x * a.sin() + x * b }
    fn step(x: &mut [f32], total: &mut f32, at: i64) { *total += x.sum(); *x += x[at] + *total; }
}

/// Checks the result of `op` and its gradients, and gives the launches of each pass.
fn check<T: Float, const N: usize>(
    shapes: [&[usize]; N],
    op: &dyn Fn(&[Tensor<T>; N]) -> Tensor<T>,
    formula: &dyn Fn(&[Tensor<f64>; N]) -> Tensor<f64>,
) -> [usize; 2] {
    manual_seed(4);
    let all = shapes.map(|shape| (Tensor::<f64>::randn(shape) + 0.5).cast::<T>());
    let (exact, there) = (all.each_ref().map(|x| x.double().with_grad()), all.map(|x| x.to(gpu()).with_grad()));
    let wanted = formula(&exact);
    let gradient = (wanted.randn_like() + 1).cast::<T>();
    wanted.backward_with(&gradient.double());
    let (gradient, start) = (gradient.to(gpu()), gpu().stats().launches);
    let (found, middle) = (op(&there), gpu().stats().launches);
    found.backward_with(&gradient);
    let launches = [middle - start, gpu().stats().launches - middle];
    assert_near(&found, &wanted, &shapes);
    for (i, (there, exact)) in there.iter().zip(&exact).enumerate() {
        assert_near(&there.grad().unwrap(), &exact.grad().unwrap(), &("gradient", i, shapes));
    }
    launches
}

fn layer_norm<T: Float>(rows: usize, len: usize) -> [usize; 2] {
    let op = |[x, weight, bias]: &[Tensor<T>; 3]| nn::layer_norm(x, [len], Some(weight), Some(bias), 1e-5);
    check([&[rows, len], &[len], &[len]], &op, &|[x, weight, bias]| {
        (x - x.mean(Keep(1))) / (x.var_with(Keep(1), 0) + 1e-5).sqrt() * weight + bias
    })
}

/// Nothing else holds its first input, so a gradient may take that one's place.
fn modulated(shapes: [&[usize]; 4]) -> [usize; 2] {
    check::<f32, 4>(shapes, &|[x, scale, shift, heat]| modulate(&(x + 0), scale, shift, heat), &|[
        x,
        scale,
        shift,
        heat,
    ]| {
        x / (x.square().mean(Keep(-1)) + 1).sqrt() * scale * heat.unsqueeze(-1) + shift
    })
}

fn softmax(rows: usize, len: usize) -> [usize; 2] {
    check::<f32, 1>([&[rows, len]], &|[x]| x.softmax(1), &|[x]| x.exp() / x.exp().sum(Keep(1)))
}

#[test]
fn norms_take_two_launches_backward() {
    // Rows that are short, held in registers by several rounds, of an odd length, and too long to hold.
    for (rows, len) in [(700, 5), (1100, 1024), (9, 301), (9, 4104)] {
        assert_eq!(layer_norm::<f32>(rows, len), [1, 2]);
    }
    assert_eq!(layer_norm::<bf16>(50, 768), [1, 2]);
    assert_eq!(modulated([&[3, 40, 64], &[3, 1, 64], &[3, 1, 64], &[1]]), [2, 2]);
    assert_eq!(modulated([&[40, 3, 64], &[3, 64], &[3, 64], &[40, 1]]), [2, 2]);
}

#[test]
fn sums_over_other_axes_have_kernels_of_their_own() {
    modulated([&[3, 40, 64], &[64], &[3, 1, 64], &[3, 40]]);
    modulated([&[3, 40, 64], &[40, 1], &[64], &[1]]);
}

#[test]
fn elementwise_ops_sum_as_they_go() {
    let formula = |[x, a, b]: &[Tensor<f64>; 3]| x * (a.sin() + b);
    let plain = |[x, a, b]: &[Tensor<f32>; 3]| gate(x, a, b);
    let cases: [[&[usize]; 3]; 5] = [
        [&[300, 64], &[64], &[300, 1]],
        [&[4, 8, 24, 24], &[8, 1, 1], &[4, 8, 1, 1]],
        [&[3, 9000], &[9000], &[1]],
        [&[3, 9001], &[9001], &[3, 1]],
        [&[20_001], &[1], &[20_001]],
    ];
    for shapes in cases {
        assert_eq!(check(shapes, &plain, &formula), [1, 2]);
    }
    let last = |[x, a, b]: &[Tensor<f32>; 3]| gate(&x.permute([0, 3, 1, 2]), a, b).permute([0, 2, 3, 1]);
    let formula = |[x, a, b]: &[Tensor<f64>; 3]| x * (a.sin() + b).reshape([64]);
    assert_eq!(check([&[4, 9, 9, 64], &[64, 1, 1], &[64, 1, 1]], &last, &formula), [1, 2]);
}

#[test]
fn long_rows_spread_over_the_card() {
    assert_eq!(softmax(2, 5000), [1, 1]);
    assert_eq!(softmax(2, 33_000), [2, 2]);
    assert_eq!(softmax(1, 140_000), [2, 2]);
    let sums = check::<f32, 1>([&[5000, 32]], &|[x]| x.logsumexp(0), &|[x]| x.exp().sum(0).log());
    assert_eq!(sums, [2, 2]);
    layer_norm::<f32>(2, 132_000);
}

#[test]
fn a_row_has_the_same_bits_alone_and_among_many() {
    let x = gpu().scope(|| Tensor::<f32>::randn([1, 33_000]));
    let (alone, many) = (x.logsumexp(1), x.expand([90, 33_000]).logsumexp(1));
    assert!(many.eq(alone).all(..).item());
}

#[test]
fn powers_of_long_rows_keep_their_corners() {
    for len in [5000, 33_000, 140_000] {
        let mut x = Tensor::<f32>::full([5, len], f32::NEG_INFINITY);
        x.slice_assign(
            (1.., len - 2..),
            Tensor::<f32>::new([[3e38, 3e38], [-3e38, -3e38], [0.0, f32::INFINITY], [0.0, f32::NAN]]),
        );
        let same = |a: Tensor<f32>, b: Tensor<f32>| a.cpu().nan_to_num(1, 2, 3).equal(&b.nan_to_num(1, 2, 3));
        assert!(same(x.to(gpu()).logsumexp(1), x.logsumexp(1)) && same(x.to(gpu()).softmax(1), x.softmax(1)));
    }
}

#[test]
fn a_long_row_is_written_in_place() {
    let (mut x, mut total) = gpu().scope(|| (Tensor::<f32>::ones([1, 140_000]), Tensor::<f32>::ones([1])));
    step(&mut x, &mut total, Tensor::<i64>::new([70_000]));
    assert!(x.eq(140_003).all(..).item() && total.item() == 140_001.0);
}

/// Rows of an odd length with gaps between them, as a product leaves them.
pub fn padded_logits(len: usize) {
    let labels = Tensor::<i64>::new([0, len as i64 - 1]);
    let op = |[x]: &[Tensor<f32>; 1]| nn::cross_entropy(&(x + 0).slice((.., ..len)), &labels);
    check([&[2, len + 1]], &op, &|[x]| -x.slice((.., ..len)).log_softmax(1).gather(1, &labels.unsqueeze(1)).mean(..));
}

#[test]
fn padded_rows_end_within_a_load() {
    [99, 4999].into_iter().for_each(padded_logits);
}

#[test]
fn a_variance_and_its_kin_are_one_launch_each_way() {
    let squares = |x: &Tensor<f64>, axes: &[usize]| (x - x.mean(Keep(axes))).square().sum(axes);
    for (shape, axis) in [([40, 100], 1), ([100, 40], 0)] {
        assert_eq!(check::<f32, 1>([&shape], &|[x]| x.var(axis), &|[x]| squares(x, &[axis]) / 99)[0], 1);
    }
    assert_eq!(check::<bf16, 1>([&[40, 96]], &|[x]| x.std(1), &|[x]| (squares(x, &[1]) / 95).sqrt()), [1, 1]);
    assert_eq!(check::<f32, 1>([&[40, 100]], &|[x]| x.norm(1), &|[x]| x.square().sum(1).sqrt()), [1, 1]);
}
