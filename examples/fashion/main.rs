//! Trains a small convolutional network on Fashion-MNIST.
//!
//! `cargo run --release --example fashion`

#[path = "../common/cli.rs"]
mod cli;
mod dataset;
#[path = "../common/device.rs"]
mod device;
#[path = "../common/dtype.rs"]
mod dtype;
#[path = "../common/number.rs"]
mod number;
#[path = "../common/report.rs"]
mod report;

use clap::Parser;
use cli::Result;
use dataset::{CLASSES, Dataset, SIDE};
use std::{num::NonZeroUsize, path::PathBuf};
use tensor_core::{DType, io, nn, optim, prelude::*, with_dtype};

/// Trains a convolutional network to tell ten kinds of clothes apart.
#[derive(Parser)]
#[command(name = "fashion")]
struct Arguments {
    /// The folder with Fashion-MNIST's four IDX files, gzipped or not
    #[arg(long, default_value = "/usr/share/datasets/fashion-mnist")]
    data: PathBuf,
    /// Passes over the training images
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u16).range(1..))]
    epochs: u16,
    /// Images in each step
    #[arg(long, default_value = "64")]
    batch: NonZeroUsize,
    /// The peak learning rate
    #[arg(long, default_value_t = 3e-3, value_parser = number::not_negative)]
    rate: f64,
    /// The same seed trains the same network
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Save the weights after each epoch, to a .safetensors or .npz file
    #[arg(long)]
    output: Option<PathBuf>,
    /// The dtype of the weights and of the work: f32, bf16, f16 or f64
    #[arg(long, default_value = "f32", value_parser = dtype::float)]
    dtype: DType,
    #[command(flatten)]
    on: device::Flag,
}

#[derive(Module)]
struct Stage<T> {
    conv: nn::Conv2d<T>,
    norm: nn::BatchNorm<T>,
}

#[derive(Module)]
struct Net<T> {
    stages: Vec<Stage<T>>,
    hidden: nn::Linear<T>,
    dropout: nn::Dropout,
    output: nn::Linear<T>,
}

impl<T: Float> Net<T> {
    fn new() -> Net<T> {
        let stage = |inputs, outputs| Stage {
            conv: nn::Conv2d::builder(inputs, outputs, 3).padding(1).build(),
            norm: nn::BatchNorm::new(outputs),
        };
        Net {
            stages: vec![stage(1, 16), stage(16, 32)],
            // Each stage halves the side.
            hidden: nn::Linear::new(32 * (SIDE / 4).pow(2), 128),
            dropout: nn::Dropout::new(0.1),
            output: nn::Linear::new(128, CLASSES.len()),
        }
    }

    /// From `[batch, 28, 28]` pixels to a score for each class, in f32 so that the loss keeps its digits.
    fn forward(&self, images: &Tensor<u8>) -> Tensor<f32> {
        let mut x = images.unsqueeze(1).cast::<T>() / 255;
        for stage in &self.stages {
            // Pooling first leaves the other two a quarter of the elements.
            x = stage.norm.forward(&nn::max_pool2d(&stage.conv.forward(&x), 2)).relu();
        }
        self.output.forward(&self.dropout.forward(&self.hidden.forward(&x.flatten(1, -1)).relu())).float()
    }
}

fn main() -> std::process::ExitCode {
    let arguments = Arguments::parse();
    cli::exit(arguments.on.device.scope(|| with_dtype!(arguments.dtype, |T: Float| run::<T>(&arguments))?))
}

fn run<T: Float>(arguments: &Arguments) -> Result<()> {
    let (train, test) = (Dataset::read(&arguments.data, "train")?, Dataset::read(&arguments.data, "t10k")?);
    manual_seed(arguments.seed);
    let mut net = Net::<T>::new();
    let count = train.labels.numel();
    println!("{count} training images, {} test images, {} parameters", test.labels.numel(), net.parameter_count());

    let steps = usize::from(arguments.epochs) * count.div_ceil(arguments.batch.get());
    let schedule = optim::Schedule::cosine(arguments.rate, 0.0, steps).warm_up(steps / 20);
    let mut optimizer = optim::AdamW::new(arguments.rate);
    let (mut losses, mut progress) = (Vec::new(), report::Progress::new(0, steps));
    let mut correct = Tensor::zeros(test.labels.shape());
    for epoch in 1..=arguments.epochs {
        net.train();
        for batch in Tensor::<i64>::randperm(count).split(arguments.batch.get(), 0) {
            let scores = net.forward(&train.images.index_select(0, &batch));
            let loss = nn::cross_entropy(&scores, &train.labels.index_select(0, &batch));
            if !loss.item().is_finite() {
                progress.clear();
                return Err(format!("the loss is {} at step {}; try a lower --rate", loss.item(), losses.len()).into());
            }
            net.zero_grad();
            loss.backward();
            optimizer.set_learning_rate(schedule.rate(optimizer.steps()));
            optimizer.step(&mut net);
            losses.push(loss.item());
            progress.update(&losses);
        }
        net.eval();
        correct = classify(&net, &test.images).eq(&test.labels);
        progress.clear();
        let (loss, seconds) = (report::recent(&losses), progress.seconds());
        println!("epoch {epoch}: loss {loss:.3}, test accuracy {:.2}%, {seconds:.0} s", percent(&correct));
        if let Some(path) = &arguments.output {
            io::save(path, &net.state_dict())?;
        }
    }

    println!("\n{}\n", report::plot(&losses));
    for (class, name) in CLASSES.iter().enumerate() {
        println!("{name:>13}: {:.1}%", percent(&correct.masked_select(&test.labels.eq(class))));
    }
    println!("test accuracy: {:.2}%", percent(&correct));
    Ok(())
}

fn classify<T: Float>(net: &Net<T>, images: &Tensor<u8>) -> Tensor<i64> {
    let classes: Vec<_> = images.split(250, 0).iter().map(|batch| no_grad(|| net.forward(batch)).argmax(-1)).collect();
    Tensor::cat(&classes, 0)
}

fn percent(correct: &Tensor<bool>) -> f32 {
    correct.float().mean(..).item() * 100.0
}
