//! Turns speech into text, with Whisper.
//!
//! `cargo run --release --features hub --example transcribe -- speech.wav`

mod audio;
#[path = "../common/cli.rs"]
mod cli;
#[path = "../common/device.rs"]
mod device;
#[path = "../common/dtype.rs"]
mod dtype;
#[allow(dead_code, reason = "this model has a file more than the others")]
#[path = "../common/hub.rs"]
mod hub;
#[allow(dead_code, reason = "this model has no setting that is a fraction")]
#[path = "../common/pretrained.rs"]
mod pretrained;
mod search;
mod whisper;

use audio::Recording;
use clap::Parser;
use cli::Result;
use search::Search;
use std::io::Write;
use std::path::PathBuf;
use tensor_core::{DType, io, prelude::*, with_dtype};
use whisper::Whisper;

/// Prints what is said in a WAV file, a line for each 25 to 30 seconds.
#[derive(Parser)]
#[command(name = "transcribe")]
struct Arguments {
    /// A WAV file, with any sample rate and any number of channels
    audio: PathBuf,
    /// A name on Hugging Face, or a folder with config.json, generation_config.json, tokenizer.json and model.safetensors
    #[arg(long, default_value = "openai/whisper-tiny")]
    model: String,
    /// The spoken language, such as en or de [default: the likeliest in the first 30 seconds]
    #[arg(long)]
    language: Option<String>,
    /// The dtype of the weights and of the work: f32, bf16, f16 or f64
    #[arg(long, default_value = "f32", value_parser = dtype::float)]
    dtype: DType,
    /// Save the log-mel spectrogram, as "features", to a .safetensors, .npy or .npz file
    #[arg(long)]
    features: Option<PathBuf>,
    #[command(flatten)]
    on: device::Flag,
}

fn main() -> std::process::ExitCode {
    let arguments = Arguments::parse();
    cli::exit(arguments.on.device.scope(|| with_dtype!(arguments.dtype, |T: Float| run::<T>(&arguments))?))
}

fn run<T: Float>(arguments: &Arguments) -> Result<()> {
    let recording =
        Recording::read(&arguments.audio).map_err(|error| format!("{}: {error}", arguments.audio.display()))?;
    let files = ["config.json", "generation_config.json", "tokenizer.json", "model.safetensors"];
    let folder = hub::folder_with(&arguments.model, &files)?;
    let (model, tokenizer) = (Whisper::<T>::load(&folder)?, hub::tokenizer(&folder)?);
    let mut search = Search::new(&folder, model.vocabulary(), arguments.language.as_deref())?;
    let (mut out, mut kept) = (std::io::stdout().lock(), Vec::new());
    for window in recording.windows() {
        let features = audio::log_mel(&window, model.bands());
        let tokens = search.run(&model, &model.listen(&features.cast()));
        writeln!(out, "{}", tokenizer.decode(&tokens, true)?.trim())?;
        kept.extend(arguments.features.is_some().then_some(features));
    }
    if let Some(path) = &arguments.features {
        io::save(path, &TensorMap::from_iter([("features".to_owned(), AnyTensor::from(Tensor::stack(&kept, 0)))]))?;
    }
    Ok(())
}
