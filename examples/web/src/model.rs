//! A small convolutional network, and its training.

use tensor_core::jit::{self, Program};
use tensor_core::{Result, nn, optim, prelude::*};

pub const SIDE: usize = 8;
const BATCH: usize = 32;
const EPOCHS: usize = 12;
const RATE: f64 = 0.01;

#[derive(Module)]
struct Net {
    first: nn::Conv2d<f32>,
    second: nn::Conv2d<f32>,
    output: nn::Linear<f32>,
}

impl Net {
    fn new() -> Net {
        let conv = |inputs, outputs| nn::Conv2d::builder(inputs, outputs, 3).padding(1).build();
        Net { first: conv(1, 16), second: conv(16, 32), output: nn::Linear::new(32 * (SIDE / 4).pow(2), 10) }
    }

    /// From `[batch, SIDE, SIDE]` to a score for each digit.
    fn forward(&self, images: &Tensor<f32>) -> Tensor<f32> {
        let x = nn::max_pool2d(&self.first.forward(&images.unsqueeze(1)), 2).relu();
        let x = nn::max_pool2d(&self.second.forward(&x), 2).relu();
        self.output.forward(&x.flatten(1, -1))
    }
}

/// Slants, stretches and shifts each image a little, since a mouse writes otherwise than a pen.
fn distort(images: &Tensor<f32>) -> Tensor<f32> {
    let (images, count) = (images.unsqueeze(1), images.size(0));
    let spread = Tensor::<f32>::new([[0.15, 0.15, 0.06], [0.08, 0.05, 0.04]]);
    let theta = Tensor::<f32>::new([[1.0, 0.0, 0.0], [0.0, 1.0, 0.0]]) + Tensor::<f32>::randn([count, 2, 3]) * spread;
    nn::grid_sample(&images, &nn::affine_grid(&theta, images.shape(), false), &nn::GridOptions::new()).squeeze(1)
}

/// A program from images to probabilities. After each epoch, `report` gets the share that is done and the accuracy.
pub fn train(data: &TensorMap, report: impl Fn(f32, f32)) -> Result<Program> {
    let (images, labels) = (data.get::<u8>("images")?.float() / 16, data.get::<u8>("labels")?.long());
    // Every fifth image is held out.
    let (test, train): (Vec<i64>, Vec<i64>) = (0..images.size(0) as i64).partition(|i| i % 5 == 0);
    let (test, train) = (Tensor::new(test), Tensor::new(train));
    let (test_images, test_labels) = (images.index_select(0, &test), labels.index_select(0, &test));

    let (mut net, mut optimizer) = (Net::new(), optim::AdamW::new(RATE));
    let schedule = optim::Schedule::cosine(RATE, 0.0, EPOCHS * train.numel().div_ceil(BATCH));
    for epoch in 1..=EPOCHS {
        for batch in train.index_select(0, &Tensor::<i64>::randperm(train.numel())).split(BATCH, 0) {
            let scores = net.forward(&distort(&images.index_select(0, &batch)));
            net.zero_grad();
            nn::cross_entropy(&scores, &labels.index_select(0, &batch)).backward();
            optimizer.set_learning_rate(schedule.rate(optimizer.steps()));
            optimizer.step(&mut net);
        }
        let guesses = no_grad(|| net.forward(&test_images)).argmax(-1);
        report(epoch as f32 / EPOCHS as f32, guesses.eq(&test_labels).float().mean(..).item());
    }
    let input = jit::Input::new(&test_images).free(0).name("images");
    jit::trace(input, |images| net.forward(images).softmax(-1))?.with_output_names(["probabilities"])
}
