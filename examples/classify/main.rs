//! Names what is in an image, with ResNet-18.
//!
//! `cargo run --release --features hub --example classify -- photo.jpg`

#[path = "../common/cli.rs"]
mod cli;
#[path = "../common/device.rs"]
mod device;
#[path = "../common/dtype.rs"]
mod dtype;
#[allow(dead_code, reason = "this model has no tokenizer")]
#[path = "../common/hub.rs"]
mod hub;
mod picture;
#[allow(dead_code, reason = "this model is no Transformer")]
#[path = "../common/pretrained.rs"]
mod pretrained;
mod resnet;

use clap::Parser;
use cli::Result;
use picture::Preparation;
use pretrained::Config;
use resnet::ResNet;
use std::io::Write;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use tensor_core::{DType, prelude::*, with_dtype};

/// timm's ImageNet checkpoints don't name their classes. This model's settings do, in the same order.
const NAMES_FROM: &str = "microsoft/resnet-50";
const IMAGENET_CLASSES: usize = 1000;

/// Prints the likeliest classes of each image, with their probabilities.
#[derive(Parser)]
#[command(name = "classify")]
struct Arguments {
    /// JPEG, PNG, WebP, GIF or BMP files
    #[arg(required = true)]
    images: Vec<PathBuf>,
    /// A ResNet-18 or ResNet-34 of timm: a name on Hugging Face, or a folder with config.json and model.safetensors
    #[arg(long, default_value = "timm/resnet18.a1_in1k")]
    model: String,
    /// A file with the name of a class on each line [default: the model's own, or ImageNet's]
    #[arg(long)]
    labels: Option<PathBuf>,
    /// The dtype of the weights and of the work: f32, bf16, f16 or f64
    #[arg(long, default_value = "f32", value_parser = dtype::float)]
    dtype: DType,
    /// How many classes to print
    #[arg(long, default_value = "5")]
    top: NonZeroUsize,
    #[command(flatten)]
    on: device::Flag,
}

fn main() -> std::process::ExitCode {
    let arguments = Arguments::parse();
    cli::exit(arguments.on.device.scope(|| with_dtype!(arguments.dtype, |T: Float| run::<T>(&arguments))?))
}

fn run<T: Float>(arguments: &Arguments) -> Result<()> {
    let folder = hub::folder_with(&arguments.model, &["config.json", "model.safetensors"])?;
    let config = Config::read(&folder.join("config.json"))?;
    let (model, preparation) = (ResNet::<T>::load(&folder, &config)?, Preparation::new(&config)?);
    let (names, mut out) = (names(arguments, &config)?, std::io::stdout().lock());
    for path in &arguments.images {
        let pixels = picture::read(path).and_then(|pixels| preparation.apply(&pixels));
        let pixels = pixels.map_err(|error| format!("{}: {error}", path.display()))?;
        let shares = model.forward(&pixels.cast()).float().softmax(1).squeeze(0);
        let (shares, classes) = shares.topk(arguments.top.get().min(shares.numel()), 0);
        writeln!(out, "{}", path.display())?;
        for (share, class) in shares.iter().zip(classes.iter()) {
            let name = names.get(class as usize).map_or("", String::as_str);
            writeln!(out, "{:7.3}% {class:4} {name}", share * 100.0)?;
        }
    }
    Ok(())
}

/// The name of each class, or none if they are not known.
fn names(arguments: &Arguments, config: &Config) -> Result<Vec<String>> {
    let classes = config.size("num_classes")?;
    if let Some(path) = &arguments.labels {
        let text = std::fs::read_to_string(path).map_err(|error| format!("can't read {}: {error}", path.display()))?;
        return match text.lines().count() {
            lines if lines == classes => Ok(text.lines().map(String::from).collect()),
            lines => Err(format!("{} has {lines} lines, but the model has {classes} classes", path.display()).into()),
        };
    }
    if let Ok(names) = serde_json::from_value(config.json["label_names"].clone()) {
        return Ok(names);
    }
    if classes != IMAGENET_CLASSES {
        return Ok(Vec::new());
    }
    match hub::folder_with(NAMES_FROM, &["config.json"]).and_then(|folder| Config::read(&folder.join("config.json"))) {
        Ok(other) => {
            let name = |class: usize| other.json["id2label"][class.to_string()].as_str().unwrap_or_default().to_owned();
            Ok((0..classes).map(name).collect())
        }
        Err(error) => {
            eprintln!("the classes have no names without --labels: {error}");
            Ok(Vec::new())
        }
    }
}
