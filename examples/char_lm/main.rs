//! Trains a character-level language model on a text file, as an LSTM or a Transformer.
//!
//! `cargo run --release --example char_lm -- book.txt --model transformer --checkpoint book.safetensors`

mod checkpoint;
#[path = "../common/cli.rs"]
mod cli;
mod corpus;
#[path = "../common/device.rs"]
mod device;
#[path = "../common/dtype.rs"]
mod dtype;
mod model;
#[path = "../common/number.rs"]
mod number;
#[path = "../common/report.rs"]
mod report;
#[path = "../common/sample.rs"]
mod sample;

use clap::{Parser, value_parser};
use cli::Result;
use corpus::Corpus;
use model::{Kind, Model};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use tensor_core::{DType, Generator, optim, prelude::*, with_dtype};

/// Trains a model to predict the next character of a text, and prints what it writes as it learns.
#[derive(Parser)]
#[command(name = "char_lm")]
struct Arguments {
    /// The text to learn from, in UTF-8
    text: PathBuf,
    /// Save the run to this .safetensors file at each report
    #[arg(long)]
    checkpoint: Option<PathBuf>,
    /// Go on from the checkpoint, with its settings. A finished run only prints its plot and a sample
    #[arg(long, requires = "checkpoint", conflicts_with = "Settings")]
    resume: bool,
    /// Stop after this step, to resume later
    #[arg(long, requires = "checkpoint")]
    stop_at: Option<NonZeroUsize>,
    /// Steps between reports
    #[arg(long, default_value = "250")]
    every: NonZeroUsize,
    /// The start of each sample [default: a piece of the held-out text]
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    prompt: Option<String>,
    /// Characters in each sample
    #[arg(long, default_value_t = 200)]
    length: usize,
    /// 0 always takes the likeliest character; above 1 is wild
    #[arg(long, default_value_t = 0.8, value_parser = number::not_negative)]
    temperature: f64,
    #[command(flatten)]
    on: device::Flag,
    #[command(flatten, next_help_heading = "Settings, which a checkpoint keeps")]
    settings: Settings,
}

// What decides the course of training. (A doc comment here would replace the program's own in `--help`.)
#[derive(Clone, Parser)]
struct Settings {
    /// The architecture
    #[arg(long, default_value = "lstm")]
    model: Kind,
    /// The dtype of the weights and of the work: f32, bf16, f16 or f64
    #[arg(long, default_value = "f32", value_parser = dtype::float)]
    dtype: DType,
    /// Features for each character
    #[arg(long, default_value_t = 128, value_parser = value_parser!(u16).range(1..))]
    width: u16,
    /// The depth
    #[arg(long, default_value_t = 2, value_parser = value_parser!(u16).range(1..))]
    layers: u16,
    /// The Transformer's attention heads
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u16).range(1..))]
    heads: u16,
    /// Characters that the model sees at once
    #[arg(long, default_value_t = 64, value_parser = value_parser!(u16).range(1..))]
    context: u16,
    /// Pieces of text in each step
    #[arg(long, default_value_t = 32, value_parser = value_parser!(u16).range(1..))]
    batch: u16,
    /// The length of the whole run, over which the learning rate falls
    #[arg(long, default_value = "1000")]
    steps: NonZeroUsize,
    /// The peak learning rate
    #[arg(long, default_value_t = 5e-3, value_parser = number::not_negative)]
    rate: f64,
    /// The share of features that training drops
    #[arg(long, default_value_t = 0.1, value_parser = number::not_negative)]
    dropout: f64,
    /// The same seed trains the same model
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

impl Settings {
    /// The flags that parse to these settings.
    fn to_flags(&self) -> String {
        let Settings { model, dtype, width, layers, heads, context, batch, steps, rate, dropout, seed } = self;
        let model = format!("{model:?}").to_lowercase();
        format!(
            "--model={model} --dtype={dtype} --width={width} --layers={layers} --heads={heads} --context={context} \
             --batch={batch} --steps={steps} --rate={rate} --dropout={dropout} --seed={seed}"
        )
    }
}

/// The state of training, beside the thread's random generator.
struct Run<T> {
    settings: Settings,
    corpus: Corpus,
    model: Model<T>,
    optimizer: optim::AdamW,
    /// One for each step so far.
    losses: Vec<f32>,
}

impl<T: Float> Run<T> {
    fn new(settings: Settings, text: &Path) -> Result<Run<T>> {
        if settings.model == Kind::Transformer && !settings.width.is_multiple_of(settings.heads) {
            return Err(format!("--width {} must be a multiple of --heads {}", settings.width, settings.heads).into());
        }
        if settings.dropout >= 1.0 {
            return Err(format!("--dropout {} must be below 1", settings.dropout).into());
        }
        let corpus = Corpus::read(text, settings.context.into())?;
        manual_seed(settings.seed);
        let model = Model::new(&settings, corpus.alphabet.len());
        Ok(Run { optimizer: optim::AdamW::new(settings.rate), settings, corpus, model, losses: Vec::new() })
    }

    fn step(&mut self) -> Result<()> {
        let (step, steps, rate) = (self.losses.len(), self.settings.steps.get(), self.settings.rate);
        self.model.train();
        self.model.zero_grad();
        let loss = self.model.loss(&self.corpus.batch(self.settings.batch.into()));
        loss.backward();
        if !optim::clip_grad_norm(&self.model, 1.0).is_finite() {
            return Err(format!("training diverged at step {}; try a lower --rate", step + 1).into());
        }
        let schedule = optim::Schedule::cosine(rate, rate / 10.0, steps).warm_up(steps / 20);
        self.optimizer.set_learning_rate(schedule.rate(step));
        self.optimizer.step(&mut self.model);
        self.losses.push(loss.item());
        Ok(())
    }

    /// Prints the losses and a sample.
    fn report(&mut self, prompt: &[i64], arguments: &Arguments) -> Result<()> {
        self.model.eval();
        let (step, loss) = (self.losses.len(), report::recent(&self.losses));
        let held_out = no_grad(|| self.model.loss(&self.corpus.held_out(64))).item();
        // A generator of its own, so that sampling leaves the course of training as it is.
        let ids = Generator::new(step as u64).scope(|| self.write(prompt, arguments.length, arguments.temperature))?;
        let text: String = ids.iter().map(|&id| self.corpus.alphabet[id as usize]).collect();
        println!("\nstep {step}: loss {loss:.3}, held-out loss {held_out:.3}");
        text.lines().for_each(|line| println!("  | {line}"));
        Ok(())
    }

    /// Adds `length` characters to the prompt. The model sees as far back as it did in training.
    fn write(&self, prompt: &[i64], length: usize, temperature: f64) -> Result<Vec<i64>> {
        let mut ids = prompt.to_vec();
        for _ in 0..length {
            let seen = Tensor::new(ids[ids.len().saturating_sub(self.settings.context.into())..].to_vec());
            let scores = no_grad(|| self.model.forward(&seen.unsqueeze(0)));
            ids.push(sample::pick(&scores.slice((0, -1)), temperature, usize::MAX)?);
        }
        Ok(ids)
    }
}

fn main() -> std::process::ExitCode {
    let arguments = Arguments::parse();
    cli::exit(arguments.on.device.scope(|| start(&arguments)))
}

fn start(arguments: &Arguments) -> Result<()> {
    let Arguments { settings, text, .. } = arguments;
    match &arguments.checkpoint {
        Some(path) if arguments.resume => {
            let failed = |error| format!("can't resume from {}: {error}", path.display());
            let (settings, file) = checkpoint::open(path).map_err(failed)?;
            with_dtype!(settings.dtype, |T: Float| {
                train::<T>(checkpoint::resume(settings, file, text).map_err(failed)?, arguments)
            })?
        }
        Some(path) if path.exists() => {
            Err(format!("{} exists; add --resume to go on from it, or name another file", path.display()).into())
        }
        _ => with_dtype!(settings.dtype, |T: Float| train::<T>(Run::new(settings.clone(), text)?, arguments))?,
    }
}

fn train<T: Float>(mut run: Run<T>, arguments: &Arguments) -> Result<()> {
    let prompt = match &arguments.prompt {
        Some(text) => corpus::encode(&run.corpus.alphabet, text).map_err(|error| format!("--prompt: {error}"))?,
        None => run.corpus.held_out(1).slice((0, ..8)).to_vec(),
    };
    let save = |run: &Run<T>| arguments.checkpoint.as_ref().map_or(Ok(()), |path| checkpoint::save(path, run));
    if !arguments.resume {
        // A path that can't be written should fail now, and not after minutes of training.
        save(&run)?;
    }
    println!("{}", run.settings.to_flags());
    println!("{} different characters, {} parameters", run.corpus.alphabet.len(), run.model.parameter_count());

    let (first, last) =
        (run.losses.len(), run.settings.steps.min(arguments.stop_at.unwrap_or(NonZeroUsize::MAX)).get());
    let mut progress = report::Progress::new(first, last);
    for step in first + 1..=last {
        run.step().inspect_err(|_| progress.clear())?;
        progress.update(&run.losses);
        if step % arguments.every == 0 || step == last {
            progress.clear();
            save(&run)?;
            run.report(&prompt, arguments)?;
        }
    }
    if first >= last {
        run.report(&prompt, arguments)?;
    }
    println!("\n{}", report::plot(&run.losses));
    eprintln!("took {} steps in {:.0} s", run.losses.len() - first, progress.seconds());
    Ok(())
}
