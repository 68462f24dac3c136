//! Whole models.

use crate::harness::{BACKWARD, Bench, Work, floats, op};
use tensor_core::{nn, prelude::*};

/// The inputs, outputs, kernel and stride of each convolution of ResNet-18, in the order of their use.
fn convolutions() -> Vec<[usize; 4]> {
    let mut all = vec![[3, 64, 7, 2]];
    for width in [64, 128, 256, 512] {
        if width > 64 {
            all.extend([[width / 2, width, 3, 2], [width, width, 3, 1], [width / 2, width, 1, 2]]);
        }
        all.extend(vec![[width, width, 3, 1]; if width > 64 { 2 } else { 4 }]);
    }
    all
}

/// With a backward pass, batch norm uses the statistics of the batch.
fn resnet18(batch: usize) -> Work {
    let (layers, training) = (convolutions(), BACKWARD.get());
    let norms = Vec::from_iter(layers.iter().map(|layer| [floats(&[layer[1]]) * 0.1, floats(&[layer[1]]) * 0.1 + 1]));
    let (images, last) = (floats(&[batch, 3, 224, 224]), floats(&[512, 1000]) * 0.05);
    let weights: [_; 20] = std::array::from_fn(|i| {
        let [inputs, outputs, kernel, _] = layers[i];
        floats(&[outputs, inputs, kernel, kernel]) / (inputs as f64).sqrt() / kernel as f64
    });
    op(weights, move |weights| {
        let layer = |i: usize, x: &Tensor<f32>| {
            let ([.., kernel, stride], [near_0, near_1]) = (layers[i], &norms[i]);
            let y = nn::conv2d(x, &weights[i], None, &nn::ConvOptions::new().stride(stride).padding(kernel / 2));
            nn::batch_norm(&y, (!training).then_some((near_0, near_1)), Some(near_1), Some(near_0), 1e-5)
        };
        let (mut x, mut i) = (nn::MaxPool2d::new(3).stride(2).padding(1).forward(&layer(0, &images).relu()), 1);
        while i < layers.len() {
            let (y, narrows) = (layer(i + 1, &layer(i, &x).relu()), layers[i][3] == 2);
            x = (y + if narrows { layer(i + 2, &x) } else { x }).relu();
            i += 2 + usize::from(narrows);
        }
        x.mean([2, 3]).matmul(&last)
    })
}

pub fn models(b: &Bench) {
    b.case("models/resnet18_fwd", || resnet18(1));
    b.case("models/resnet18_batch8_fwd", || resnet18(8));
    b.case("models/resnet18_batch8_fwdbwd", || resnet18(8));
    b.case("models/resnet18_vs_onnxruntime", || resnet18(1));
    b.case("models/resnet18_batch8_vs_onnxruntime", || resnet18(8));
}
