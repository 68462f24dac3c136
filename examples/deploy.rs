//! Trains a model, saves it as ONNX, loads it again without its source, and compares the two.
//!
//! `cargo run --release --example deploy -- [FILE.onnx]`

#[path = "common/device.rs"]
mod device;

use clap::Parser;
use std::path::PathBuf;
use tensor_core::{jit, nn, optim, prelude::*};

const DIGITS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/data/digits.safetensors");

/// Reads a digit with one layer, and looks again with two more only if it is not sure.
#[derive(Module)]
struct Reader {
    quick: nn::Linear<f32>,
    hidden: nn::Linear<f32>,
    careful: nn::Linear<f32>,
    dropout: nn::Dropout,
}

impl Reader {
    fn new() -> Reader {
        let (quick, hidden, careful) = (nn::Linear::new(64, 10), nn::Linear::new(64, 128), nn::Linear::new(128, 10));
        Reader { quick, hidden, careful, dropout: nn::Dropout::new(0.2) }
    }

    fn careful_logits(&self, x: &Tensor<f32>) -> Tensor<f32> {
        self.careful.forward(&self.dropout.forward(&self.hidden.forward(x).gelu()))
    }

    /// From raw pixels to digits and their probabilities. The `if` is saved with both of its branches.
    #[to_static]
    fn predict(&self, images: &Tensor<u8>) -> (Tensor<i64>, Tensor<f32>) {
        let x = features(images);
        let mut probabilities = self.quick.forward(&x).softmax(-1);
        if probabilities.max(-1).lt(0.9).any(..).item() {
            probabilities = self.careful_logits(&x).softmax(-1);
        }
        (probabilities.argmax(-1), probabilities)
    }
}

fn features(images: &Tensor<u8>) -> Tensor<f32> {
    images.flatten(1, -1).float() / 16
}

fn train(images: &Tensor<u8>, labels: &Tensor<i64>) -> Reader {
    let (mut model, mut optimizer, x) = (Reader::new(), optim::AdamW::new(0.02), features(images));
    for step in 1..=200 {
        model.zero_grad();
        let loss =
            nn::cross_entropy(&model.quick.forward(&x), labels) + nn::cross_entropy(&model.careful_logits(&x), labels);
        loss.backward();
        optimizer.step(&mut model);
        if step % 50 == 0 {
            println!("step {step:3}: loss {:.4}", loss.item());
        }
    }
    model
}

/// Trains a model, saves it as ONNX, and checks the loaded program against it.
#[derive(Parser)]
#[command(name = "deploy")]
struct Arguments {
    /// Where to save it [default: digits.onnx in the folder for temporary files]
    file: Option<PathBuf>,
    #[command(flatten)]
    on: device::Flag,
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let Arguments { file, on } = Arguments::parse();
    on.device.scope(|| run(file.unwrap_or_else(|| std::env::temp_dir().join("digits.onnx")), on.device))
}

fn run(path: PathBuf, device: Device) -> Result<(), Box<dyn std::error::Error>> {
    manual_seed(0);
    let data = tensor_core::io::load(DIGITS)?;
    let (images, labels) = (data.get::<u8>("images")?.to(device), data["labels"].cast::<i64>().to(device));
    let held_out = labels.arange_along(0).remainder(5).eq(0);
    let [test, training] = [held_out.clone(), !held_out].map(|mask| mask.nonzero().flatten(0, 1));
    let mut model = train(&images.index_select(0, &training), &labels.index_select(0, &training));

    // Dropout is random in training mode, which a program can't keep.
    model.eval();
    let input = jit::Input::new(&images.narrow(0, 0, 1)).free(0).name("images");
    jit::trace(input, |images| model.predict(images))?.with_output_names(["digits", "probabilities"])?.save(&path)?;
    println!("\nsaved {} ({} bytes)\n", path.display(), path.metadata()?.len());

    // From here on, only the file is needed. The model is kept to compare with.
    let program = jit::Program::load(&path)?;
    println!("{program}\n");
    let (images, labels) = (images.index_select(0, &test), labels.index_select(0, &test));
    let (mut worst, mut correct) = (0f32, 0);
    for (images, labels) in images.split(7, 0).iter().zip(labels.split(7, 0)) {
        let (outputs, (_, eager)) = (program.run(&[images.into()])?, model.predict(images));
        worst = worst.max((outputs[1].downcast::<f32>()? - eager).abs().max(..).item());
        correct += outputs[0].downcast::<i64>()?.eq(&labels).sum(..).item();
    }
    println!("largest difference from the model: {worst:e}");
    println!("test accuracy of the loaded program: {:.1}%", 100.0 * correct as f64 / labels.numel() as f64);
    if worst > 1e-6 { Err("the program and the model disagree".into()) } else { Ok(()) }
}
