//! A conversation with SmolLM2 or another model of the Llama family, from safetensors or from a GGUF file.
//!
//! `cargo run --release --features hub --example chat -- --quantize q8_0`

mod checkpoint;
#[path = "../common/cli.rs"]
mod cli;
#[path = "../common/device.rs"]
mod device;
#[expect(dead_code, reason = "this model has other files")]
#[path = "../common/hub.rs"]
mod hub;
mod llama;
mod measure;
#[path = "../common/number.rs"]
mod number;
#[expect(dead_code, reason = "the weights are read one by one")]
#[path = "../common/pretrained.rs"]
mod pretrained;
mod text;

use checkpoint::Checkpoint;
use clap::Parser;
use cli::Result;
use llama::Llama;
use std::io::{IsTerminal, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Instant;
use tensor_core::{Quantization, nn, prelude::*};
use text::Text;

/// Chats with a Llama, Mistral or Qwen2 model, and prints each token as it comes.
#[derive(Parser)]
#[command(name = "chat")]
struct Arguments {
    /// Your turns. Without any, each line of the input is one
    turns: Vec<String>,
    /// A GGUF file, a folder with safetensors, or on Hugging Face owner/model or owner/model/file.gguf
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// The dtype of the work, and of the weights that are not quantized [default: f32, or a plain GGUF file's own]
    #[arg(long)]
    dtype: Option<DType>,
    /// Pack the matrices as they are read: q8_0 or q4_0. Those that a GGUF file has packed stay as they are
    #[arg(long, value_name = "KIND", value_parser = packable)]
    quantize: Option<Quantization>,
    #[command(flatten)]
    on: device::Flag,
    /// What the model is told before the conversation
    #[arg(long)]
    system: Option<String>,
    /// The most tokens in a reply
    #[arg(long, default_value = "512")]
    tokens: NonZeroUsize,
    /// 0 always takes the likeliest token; about 0.7 gives varied text
    #[arg(long, default_value_t = 0.0, value_parser = number::not_negative)]
    temperature: f64,
    /// Above temperature 0, draw from this many of the likeliest tokens
    #[arg(long, default_value = "50")]
    top_k: NonZeroUsize,
    /// Of those, draw from the fewest that are together this likely
    #[arg(long, default_value_t = 0.9, value_parser = probability)]
    top_p: f64,
    /// The same seed draws the same text
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Print the new tokens' ids in place of the text
    #[arg(long)]
    ids: bool,
    /// In place of a conversation, print the model's perplexity on a text file
    #[arg(long, value_name = "FILE", conflicts_with_all = ["turns", "benchmark"])]
    perplexity: Option<PathBuf>,
    /// In place of a conversation, print the tokens a second of a prompt and of decoding, as the best of some rounds
    #[arg(long, value_name = "ROUNDS", conflicts_with = "turns")]
    benchmark: Option<NonZeroUsize>,
}

/// The tokens of a prompt that are read at a time, which bounds the memory of the work.
const AT_A_TIME: usize = 512;

fn packable(text: &str) -> std::result::Result<Quantization, &'static str> {
    text.parse()
        .ok()
        .filter(|kind| [Quantization::Q8_0, Quantization::Q4_0].contains(kind))
        .ok_or("expected q8_0 or q4_0")
}

fn probability(text: &str) -> std::result::Result<f64, &'static str> {
    text.parse().ok().filter(|p| (0.0..=1.0).contains(p)).ok_or("expected a number from 0 to 1")
}

fn main() -> std::process::ExitCode {
    // Enough to reuse the buffers of a prompt, without holding on to weights that were only read to be packed.
    tensor_core::cpu::set_cache_limit(16 << 20);
    cli::exit(start(&Arguments::parse()))
}

fn start(arguments: &Arguments) -> Result<()> {
    let checkpoint = Checkpoint::open(&arguments.model)?;
    let dtype = arguments.dtype.or(arguments.quantize.map(|_| DType::Float32)).unwrap_or_else(|| checkpoint.dtype());
    tensor_core::with_dtype!(dtype, |T: Float| run::<T>(arguments, checkpoint))?
}

fn run<T: Float>(arguments: &Arguments, mut checkpoint: Checkpoint) -> Result<()> {
    let load = |checkpoint| Llama::<T>::load(&checkpoint, arguments.quantize, arguments.on.device);
    let mut out = std::io::stdout().lock();
    if let Some(rounds) = arguments.benchmark {
        let model = load(checkpoint)?;
        let [prompt, decoding] = measure::speeds(&model, rounds.get());
        let cache = measure::TOKENS * model.cache_bytes;
        return Ok(writeln!(out, "prompt\t{prompt:.1}\ndecoding\t{decoding:.1}\ncache bytes\t{cache}")?);
    }
    let (text, model) = (&checkpoint.text()?, load(checkpoint)?);
    if let Some(path) = &arguments.perplexity {
        let contents =
            std::fs::read_to_string(path).map_err(|error| format!("can't read {}: {error}", path.display()))?;
        return Ok(writeln!(out, "perplexity\t{:.4}", measure::perplexity(&model, text, &contents)?)?);
    }

    manual_seed(arguments.seed);
    let mut chat = Chat { cache: model.cache(), model, text, seen: Vec::new() };
    let mut turns: Vec<_> = arguments.system.iter().map(|system| ("system", system.clone())).collect();
    let mut given = arguments.turns.iter().cloned();
    while let Some(turn) = if arguments.turns.is_empty() { typed()? } else { given.next() } {
        turns.push(("user", turn));
        let reply = chat.reply(&text.prompt(&turns)?, arguments, &mut out)?;
        turns.push(("assistant", text.tokenizer.decode(&reply, true)?));
    }
    Ok(())
}

/// The next line of the input that is not blank.
fn typed() -> Result<Option<String>> {
    loop {
        if std::io::stdin().is_terminal() {
            eprint!("> ");
        }
        match std::io::stdin().lines().next().transpose()? {
            Some(line) if line.trim().is_empty() => {}
            line => return Ok(line),
        }
    }
}

struct Chat<'a, T> {
    model: Llama<T>,
    text: &'a Text,
    cache: Vec<nn::KvCache<T>>,
    /// The tokens in the cache.
    seen: Vec<u32>,
}

impl<T: Float> Chat<'_, T> {
    /// Prints the tokens that follow `prompt` as they come.
    fn reply(&mut self, prompt: &[u32], arguments: &Arguments, out: &mut dyn Write) -> Result<Vec<u32>> {
        let (start, most) = (Instant::now(), self.model.context);
        if prompt.is_empty() || prompt.len() >= most {
            return Err(
                format!("the conversation has {} tokens, and the model takes 1 to {}", prompt.len(), most - 1).into()
            );
        }
        // A template may write earlier turns anew, so only what is still the same stays in the cache.
        let kept = self.seen.iter().zip(&prompt[..prompt.len() - 1]).take_while(|(old, new)| old == new).count();
        self.seen.truncate(kept);
        self.cache.iter_mut().for_each(|cache| cache.truncate(kept));

        let sampler =
            nn::Sampler::new().temperature(arguments.temperature).top_k(arguments.top_k.get()).top_p(arguments.top_p);
        // A token may be a part of a character, which this holds back until it is whole.
        let mut decoder = self.text.tokenizer.decode_stream(true);
        let (mut input, mut reply, mut first) = (prompt[kept..].to_vec(), Vec::new(), None);
        while reply.len() < arguments.tokens.get().min(most - prompt.len()) {
            let logits = input.chunks(AT_A_TIME).map(|tokens| self.model.logits(tokens, &mut self.cache, 1));
            let logits = logits.reduce(|_, later| later).expect("there is a token to read");
            // On a GPU, the read reports bad logits too, and `try_sample` would wait a second time.
            let drawn =
                if logits.device() == Device::Cpu { sampler.try_sample(&logits)? } else { sampler.sample(&logits) };
            let token = drawn.try_item()? as u32;
            self.seen.extend(std::mem::replace(&mut input, vec![token]));
            first.get_or_insert_with(Instant::now);
            if arguments.ids {
                write!(out, "{token} ")?;
            }
            if self.text.stops.contains(&token) {
                break;
            }
            reply.push(token);
            if let Some(text) = decoder.step(token)?.filter(|_| !arguments.ids) {
                write!(out, "{text}")?;
            }
            out.flush()?;
        }
        writeln!(out)?;
        let (first, decoded) = (first.expect("a token was drawn"), self.seen.len() - prompt.len());
        let (read, rate) = (prompt.len() - kept, decoded as f64 / first.elapsed().as_secs_f64());
        eprintln!(
            "read {read} tokens in {:.2} s, and wrote {} at {rate:.1} a second",
            (first - start).as_secs_f64(),
            reply.len()
        );
        Ok(reply)
    }
}
