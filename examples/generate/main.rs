//! Continues a text with distilgpt2, a token at a time.
//!
//! `cargo run --release --features hub --example generate -- "The lighthouse keeper opened the door and"`

#[path = "../common/cli.rs"]
mod cli;
#[path = "../common/device.rs"]
mod device;
#[path = "../common/dtype.rs"]
mod dtype;
#[expect(dead_code, reason = "nothing is trained here")]
#[path = "../common/gpt2.rs"]
mod gpt2;
#[path = "../common/hub.rs"]
mod hub;
mod load;
#[path = "../common/number.rs"]
mod number;
#[path = "../common/pretrained.rs"]
mod pretrained;
#[path = "../common/sample.rs"]
mod sample;

use clap::Parser;
use cli::Result;
use gpt2::Gpt2;
use std::io::Write;
use std::num::NonZeroUsize;
use std::time::Instant;
use tensor_core::{DType, prelude::*, with_dtype};

/// Continues a text with a GPT-2 model, and prints each token as it comes.
#[derive(Parser)]
#[command(name = "generate")]
struct Arguments {
    /// The start of the text
    #[arg(default_value = "The lighthouse keeper opened the door and")]
    prompt: String,
    /// A name on Hugging Face, or a folder with config.json, tokenizer.json and model.safetensors
    #[arg(long, default_value = "distilbert/distilgpt2")]
    model: String,
    /// The dtype of the weights and of the work: f32, bf16, f16 or f64
    #[arg(long, default_value = "f32", value_parser = dtype::float)]
    dtype: DType,
    /// The most tokens to add
    #[arg(long, default_value = "32")]
    tokens: NonZeroUsize,
    /// 0 always takes the likeliest token; about 0.8 gives varied text
    #[arg(long, default_value_t = 0.0, value_parser = number::not_negative)]
    temperature: f64,
    /// Above temperature 0, draw from this many of the likeliest tokens
    #[arg(long, default_value = "50")]
    top_k: NonZeroUsize,
    /// The same seed draws the same text
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Print the new tokens' ids in place of the text
    #[arg(long)]
    ids: bool,
    #[command(flatten)]
    on: device::Flag,
}

fn main() -> std::process::ExitCode {
    let arguments = Arguments::parse();
    cli::exit(arguments.on.device.scope(|| with_dtype!(arguments.dtype, |T: Float| run::<T>(&arguments))?))
}

fn run<T: Float>(arguments: &Arguments) -> Result<()> {
    let folder = hub::folder(&arguments.model)?;
    let model = Gpt2::<T>::load(&folder)?;
    let tokenizer = hub::tokenizer(&folder)?;
    if tokenizer.get_vocab_size(true) > model.config.vocabulary {
        return Err(format!("{}: the tokenizer has more tokens than the model", folder.display()).into());
    }
    let encoding = tokenizer.encode(arguments.prompt.as_str(), false)?;
    let mut input: Vec<i64> = encoding.get_ids().iter().map(|&id| id.into()).collect();
    if input.is_empty() {
        input.push(model.config.end_of_text.ok_or("this model needs a prompt")? as i64);
    }
    let (given, wanted, most) = (input.len(), arguments.tokens.get(), model.config.context);
    if given.saturating_add(wanted) > most {
        return Err(
            format!("the prompt's {given} tokens and {wanted} more are over the model's limit of {most}").into()
        );
    }

    let mut out = std::io::stdout().lock();
    if !arguments.ids {
        write!(out, "{}", arguments.prompt)?;
    }
    // A token may be a part of a character, which this holds back until it is whole.
    let mut decoder = tokenizer.decode_stream(true);
    manual_seed(arguments.seed);
    let (mut cache, mut count, start) = (model.cache(), 0, Instant::now());
    while count < wanted {
        let logits = model.next_logits(&input, &mut cache);
        let token = sample::pick(&logits, arguments.temperature, arguments.top_k.get())?;
        (input, count) = (vec![token], count + 1);
        if arguments.ids {
            write!(out, "{token} ")?;
        } else if let Some(text) = decoder.step(token as u32)? {
            write!(out, "{text}")?;
        }
        out.flush()?;
        if model.config.end_of_text == Some(token as usize) {
            break;
        }
    }
    writeln!(out)?;
    let rate = count as f64 / start.elapsed().as_secs_f64();
    eprintln!("{count} tokens after a prompt of {given}, in {}: {rate:.1} tokens a second", T::DTYPE);
    Ok(())
}
