//! This library's side of the GPU suite. `gpu.py` runs it with a device's name, and `torch_gpu.py` has the same cases.

#[expect(dead_code, reason = "`sizes` and `time` are for the CPU")]
#[path = "../../timing.rs"]
mod timing;

use std::hint::black_box;
use tensor_core::{nn, optim, prelude::*};

define_ops! {
    fn gated<T: Float>(x: T, y: T) -> T { x * x.sigmoid() * y.tanh() + 0.5 * x }
}

/// The time of one of `calls` that are queued together and then waited for. With `BENCH_ONCE` it makes one call, for
/// a profiler.
fn time<R>(name: &str, calls: usize, mut work: impl FnMut() -> R) {
    if std::env::var("BENCH_ONLY").is_ok_and(|parts| !parts.split(',').any(|part| name.contains(part))) {
        return;
    }
    let mut batch = |calls: usize| {
        (0..calls).for_each(|_| drop(black_box(work())));
        Device::current().synchronize().expect("the work succeeds");
    };
    if std::env::var_os("BENCH_ONCE").is_some() {
        return batch(1);
    }
    println!("{name}\t{:.3}", timing::microseconds(0.1, || batch(calls)) / calls as f64);
}

/// Forward, and backward to all the inputs.
fn both_ways<T: Float, const N: usize>(name: &str, shapes: [&[usize]; N], op: impl Fn(&[Tensor<T>; N]) -> Tensor<T>) {
    let leaves = shapes.map(|shape| Tensor::<T>::randn(shape).with_grad());
    let grad = no_grad(|| op(&leaves)).ones_like();
    time(name, 5, || {
        op(&leaves).backward_with(&grad);
        leaves.iter().for_each(|leaf| leaf.set_grad(None))
    });
}

fn main() -> tensor_core::Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [device, side] = &arguments[..] else { panic!("usage: gpu DEVICE SIDE") };
    let (device, side): (Device, usize) = (device.parse()?, side.parse().expect("the side of a matrix"));
    device.synchronize()?;
    device.scope(|| suite(side));
    Ok(())
}

fn suite(side: usize) {
    let [x, y] = [(); 2].map(|()| Tensor::<f32>::randn([4 * side * side]));
    let (half, small) = (x.bfloat16(), Tensor::<f32>::randn([16]));
    time("cast f32 to bf16", 10, || x.bfloat16());
    time("cast bf16 to f32", 10, || half.float());
    time("cast f32 to u8", 10, || x.byte());
    time("op add f32", 10, || &x + &y);
    time("op exp f32", 10, || x.exp());
    time("op gelu bf16", 10, || half.gelu());
    time("tiny add", 1000, || &small + &small);

    let (a, b) = (x.with_grad(), y.with_grad());
    time("fused gated", 10, || {
        gated(&a, &b).backward_with(&x);
        [&a, &b].map(|leaf| leaf.set_grad(None))
    });
    let matrix = Tensor::<f32>::randn([side, side]);
    let half = matrix.bfloat16();
    time("matmul f32", 3, || matrix.matmul(&matrix));
    time("matmul bf16", 3, || half.matmul(&half));

    transformer::<f32>("training Transformer step", side);
    transformer::<bf16>("other Transformer step in bf16", side);
    tensors(side);
    layers(side);
}

fn transformer<T: Float>(name: &str, side: usize) {
    let width = side / 8;
    let mut model =
        nn::TransformerEncoder::<T>::builder(width, 8).layers(4).feedforward(4 * width).dropout(0.0).build();
    let (input, mut optimizer) = (Tensor::<T>::randn([16, side / 16, width]), optim::AdamW::new(1e-4));
    time(name, 3, || {
        nn::mse_loss(&model.forward(&input, &nn::Masks::causal()), &input).backward();
        optimizer.step(&mut model);
        model.zero_grad();
    });
}

fn tensors(side: usize) {
    let (x, row) = (Tensor::<f32>::randn([4 * side, side / 2]), Tensor::<f32>::randn([side / 2]));
    time("other bias add", 10, || &x + &row);
    time("other transposed copy", 10, || x.t().contiguous());
    time("other sum", 10, || x.sum(..));
    time("other sum of rows", 10, || x.sum(1));
    time("other sum of columns", 10, || x.sum(0));
    time("other argmax of rows", 10, || x.argmax(1));
    time("other variance of rows", 10, || x.var(1));
    time("other cumsum of rows", 5, || x.cumsum(1));
    time("other sort of rows", 1, || x.sort(1));
    time("other randn", 10, || x.randn_like());
    time("other softmax", 10, || x.softmax(-1));
}

fn layers(side: usize) {
    let (rows, width) = (4 * side, side / 4);
    both_ways::<bf16, 3>("other layer norm in bf16", [&[rows, width], &[width], &[width]], |[x, weight, bias]| {
        nn::layer_norm(x, width, Some(weight), Some(bias), 1e-5)
    });
    both_ways::<f32, 1>("other dropout", [&[rows, width]], |[x]| nn::dropout(x, 0.1, true));
    let labels = Tensor::<i64>::randint(0, 50257, [side]);
    both_ways::<bf16, 1>("other cross-entropy in bf16", [&[side, 50257]], |[x]| nn::cross_entropy(x, &labels));
    let tokens = Tensor::<i64>::randint(0, 50257, [rows]);
    both_ways::<f32, 1>("other embedding", [&[50257, width]], |[table]| {
        nn::Embedding::from_weights(table.clone()).forward(&tokens)
    });
    let heads = [8, 12, side / 4, 64];
    let attend = nn::Masks::causal();
    both_ways::<f32, 3>("other attention", [&heads; 3], |[q, k, v]| nn::scaled_dot_product_attention(q, k, v, &attend));
    let (images, padded) = ([side / 64, 64, 56, 56], nn::ConvOptions::new().padding(1));
    both_ways::<f32, 2>("other convolution", [&images, &[64, 64, 3, 3]], |[x, w]| nn::conv2d(x, w, None, &padded));
    let each = nn::ConvOptions::new().padding(1).groups(64);
    both_ways::<f32, 2>("other depthwise convolution", [&images, &[64, 1, 3, 3]], |[x, w]| {
        nn::conv2d(x, w, None, &each)
    });
    both_ways::<f32, 3>("other batch norm", [&images, &[64], &[64]], |[x, weight, bias]| {
        nn::batch_norm(x, None, Some(weight), Some(bias), 1e-5)
    });
    both_ways::<f32, 1>("other max pooling", [&images], |[x]| nn::max_pool2d(x, 2));
    let lstm = nn::Lstm::<f32>::new(side / 8, side / 8);
    both_ways::<f32, 1>("other LSTM", [&[64, 64, side / 8]], |[x]| lstm.forward(x, None).0);
}
