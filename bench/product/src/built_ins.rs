//! The built-in ops over rows, and the optimizers. `rows.py` may build it against another checkout.

mod meter;
mod rows;
#[expect(dead_code, reason = "`sizes` is for the kernels")]
#[path = "../../timing.rs"]
mod timing;

use rows::{SHAPES, both_ways, leaf, report};
use tensor_core::{nn, optim, prelude::*};

fn main() {
    ops::<f32>();
    ops::<bf16>();
    let optimizers: [(&str, Box<dyn Optimizer>); 3] = [
        ("Sgd", Box::new(optim::Sgd::new(1e-6))),
        ("Sgd with momentum", Box::new(optim::Sgd::new(1e-6).momentum(0.9))),
        ("AdamW", Box::new(optim::AdamW::new(1e-6))),
    ];
    for (name, mut optimizer) in optimizers {
        let mut weights = Vec::from_iter((0..16).map(|_| leaf::<f32>(&[512, 512])));
        weights.iter().for_each(|weight| weight.set_grad(Some(&weight.detach().sin())));
        report(name, || optimizer.step(&mut weights));
    }
}

fn ops<T: Float>() {
    for [rows, len] in SHAPES {
        let (x, weight, bias) = (leaf::<T>(&[rows, len]), leaf::<T>(&[len]), leaf::<T>(&[len]));
        let labels = Tensor::<i64>::arange(0, rows, 1).remainder(len);
        both_ways("softmax", &[&x], || x.softmax(-1));
        both_ways("log_softmax", &[&x], || x.log_softmax(-1));
        both_ways("logsumexp", &[&x], || x.logsumexp(-1));
        both_ways("layer_norm", &[&x, &weight, &bias], || nn::layer_norm(&x, [len], Some(&weight), Some(&bias), 1e-5));
        both_ways("rms_norm", &[&x, &weight], || nn::rms_norm(&x, [len], Some(&weight), 1e-5));
        both_ways("cross_entropy", &[&x], || nn::cross_entropy(&x, &labels));
    }
}
