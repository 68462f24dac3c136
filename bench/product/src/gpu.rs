//! This library's side of the GPU suite. `gpu.py` runs it with a device's name, and `torch_gpu.py` has the same cases.

#[expect(dead_code, reason = "`sizes` and `time` are for the CPU")]
#[path = "../../timing.rs"]
mod timing;

use std::hint::black_box;
use tensor_core::{nn, optim, prelude::*};

define_ops! {
    fn gated<T: Float>(x: T, y: T) -> T { x * x.sigmoid() * y.tanh() + 0.5 * x }
}

/// The time of one of `calls` that are queued together and then waited for.
fn time<R>(name: &str, calls: usize, mut work: impl FnMut() -> R) {
    let batch = timing::microseconds(0.25, || {
        (0..calls).for_each(|_| drop(black_box(work())));
        Device::current().synchronize().expect("the work succeeds");
    });
    println!("{name}\t{:.3}", batch / calls as f64);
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

    let width = side / 8;
    let mut model =
        nn::TransformerEncoder::<f32>::builder(width, 8).layers(4).feedforward(4 * width).dropout(0.0).build();
    let (input, mut optimizer) = (Tensor::<f32>::randn([16, side / 16, width]), optim::AdamW::new(1e-4));
    time("training Transformer step", 3, || {
        nn::mse_loss(&model.forward(&input, &nn::Masks::causal()), &input).backward();
        optimizer.step(&mut model);
        model.zero_grad();
    });
}
