//! Sentence similarity with all-MiniLM-L6-v2.
//!
//! `cargo run --release --features hub --example embed -- "A cat sleeps." "A kitten naps." "Stocks fell."`

mod bert;
#[path = "../common/cli.rs"]
mod cli;
#[path = "../common/device.rs"]
mod device;
#[path = "../common/dtype.rs"]
mod dtype;
#[path = "../common/hub.rs"]
mod hub;
#[path = "../common/pretrained.rs"]
mod pretrained;

use bert::Bert;
use clap::Parser;
use cli::Result;
use std::io::Write;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Instant;
use tensor_core::{DType, io, prelude::*, with_dtype};
use tokenizers::{Tokenizer, TruncationParams};

const DEMO: [&str; 4] = [
    "A cat is asleep on the sofa.",
    "The kitten naps on the couch.",
    "Interest rates rose again this spring.",
    "The central bank made borrowing more expensive.",
];
/// With more sentences than this, the table of all pairs would not fit a terminal.
const MOST_IN_TABLE: usize = 8;

/// Embeds sentences with a BERT model, and prints how alike they are: 1 for the same meaning, about 0 for unrelated.
#[derive(Parser)]
#[command(name = "embed")]
struct Arguments {
    /// The sentences [default: four examples]
    sentences: Vec<String>,
    /// Read the sentences from a file, one on each line
    #[arg(long, conflicts_with = "sentences")]
    file: Option<PathBuf>,
    /// A name on Hugging Face, or a folder with config.json, tokenizer.json and model.safetensors
    #[arg(long, default_value = "sentence-transformers/all-MiniLM-L6-v2")]
    model: String,
    /// The dtype of the weights and of the work: f32, bf16, f16 or f64
    #[arg(long, default_value = "f32", value_parser = dtype::float)]
    dtype: DType,
    /// Cut a longer sentence to this many tokens
    #[arg(long, default_value_t = 256, value_parser = clap::value_parser!(u16).range(3..))]
    max_tokens: u16,
    /// Sentences that are embedded at once
    #[arg(long, default_value = "32")]
    batch: NonZeroUsize,
    /// Save the vectors, as "embeddings", to a .safetensors, .npy or .npz file
    #[arg(long)]
    output: Option<PathBuf>,
    #[command(flatten)]
    on: device::Flag,
}

fn main() -> std::process::ExitCode {
    let arguments = Arguments::parse();
    cli::exit(arguments.on.device.scope(|| with_dtype!(arguments.dtype, |T: Float| run::<T>(&arguments))?))
}

fn run<T: Float>(arguments: &Arguments) -> Result<()> {
    let sentences = sentences(arguments)?;
    let folder = hub::folder(&arguments.model)?;
    let model = Bert::<T>::load(&folder)?;
    let mut tokenizer = hub::tokenizer(&folder)?;
    if tokenizer.get_vocab_size(true) > model.words.weight.size(0) {
        return Err(format!("{}: the tokenizer has more tokens than the model", folder.display()).into());
    }
    let max_length = model.positions.weight.size(0).min(arguments.max_tokens.into());
    tokenizer.with_truncation(Some(TruncationParams { max_length, ..Default::default() }))?;

    let start = Instant::now();
    let batches = sentences.chunks(arguments.batch.get()).map(|batch| embed(&model, &tokenizer, batch));
    let vectors = Tensor::cat(&batches.collect::<Result<Vec<_>>>()?, 0).cpu();
    eprintln!("embedded {} sentences in {:.0?}, in {}", sentences.len(), start.elapsed(), T::DTYPE);

    if let Some(path) = &arguments.output {
        io::save(path, &TensorMap::from([("embeddings", &vectors)]))?;
    }
    print_similarities(&sentences, &vectors.float())
}

fn sentences(arguments: &Arguments) -> Result<Vec<String>> {
    let Some(path) = &arguments.file else {
        let given = &arguments.sentences;
        return Ok(if given.is_empty() { DEMO.map(String::from).into() } else { given.clone() });
    };
    let text = std::fs::read_to_string(path).map_err(|error| format!("can't read {}: {error}", path.display()))?;
    if text.is_empty() {
        return Err(format!("{} is empty", path.display()).into());
    }
    Ok(text.lines().map(String::from).collect())
}

/// Pads the sentences to the longest, and embeds them.
fn embed<T: Float>(model: &Bert<T>, tokenizer: &Tokenizer, sentences: &[String]) -> Result<Tensor<T>> {
    let encodings = sentences.iter().map(|text| tokenizer.encode(text.as_str(), true)).collect::<Result<Vec<_>>>()?;
    let longest = encodings.iter().map(|encoding| encoding.len()).max().unwrap_or(0);
    let (mut tokens, mut padded) = (Vec::new(), Vec::new());
    for encoding in &encodings {
        tokens.extend((0..longest).map(|i| encoding.get_ids().get(i).map_or(0, |&id| i64::from(id))));
        padded.extend((0..longest).map(|i| i >= encoding.len()));
    }
    let shape = [sentences.len(), longest];
    Ok(model.embed(&Tensor::from_vec(tokens, shape), &Tensor::from_vec(padded, shape)))
}

/// The vectors have length 1, so their dot products are cosines.
fn print_similarities(sentences: &[String], vectors: &Tensor<f32>) -> Result<()> {
    let mut out = std::io::stdout().lock();
    if sentences.len() <= MOST_IN_TABLE {
        writeln!(out, " {}", (1..=sentences.len()).map(|number| format!("{number:7}")).collect::<String>())?;
        for (i, row) in vectors.matmul(vectors.t()).unstack(0).iter().enumerate() {
            let cells: String = row.to_vec().iter().map(|cosine| format!("{cosine:7.3}")).collect();
            writeln!(out, "{}{cells}  {}", i + 1, sentences[i])?;
        }
        return Ok(());
    }
    for (i, sentence) in sentences.iter().enumerate() {
        let mut cosines = vectors.matmul(vectors.select(0, i));
        cosines.slice_assign(i, f32::NEG_INFINITY);
        let nearest = &sentences[cosines.argmax(0).item() as usize];
        writeln!(out, "{:.3}\t{sentence}\t{nearest}", cosines.max(0).item())?;
    }
    Ok(())
}
