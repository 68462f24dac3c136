//! Trains GPT-2 from scratch on a text file, and saves it as a Hugging Face model.
//!
//! `cargo run --release --example pretrain -- book.txt --checkpoint book`

mod checkpoint;
#[path = "../common/cli.rs"]
mod cli;
mod corpus;
#[path = "../common/device.rs"]
mod device;
#[path = "../common/gpt2.rs"]
mod gpt2;
#[cfg(feature = "hub")]
#[expect(dead_code, reason = "only a tokenizer is downloaded")]
#[path = "../common/hub.rs"]
mod hub;
#[path = "../common/number.rs"]
mod number;
mod ranks;
#[path = "../common/report.rs"]
mod report;
mod run;
#[path = "../common/sample.rs"]
mod sample;
mod settings;
mod tokenizer;

use checkpoint::Saved;
use clap::Parser;
use cli::Result;
use ranks::Ranks;
use run::Run;
use settings::{Precision, Settings};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use tensor_core::prelude::*;

/// Trains GPT-2 from scratch to predict the next token of a text, and prints a sample of what it then writes.
#[derive(Parser)]
#[command(name = "pretrain")]
struct Arguments {
    /// The text to learn from
    text: PathBuf,
    /// Save the model and the run to this folder at each report
    #[arg(long)]
    checkpoint: Option<PathBuf>,
    /// Go on from the checkpoint, with its settings. A finished run only prints its plot and a sample
    #[arg(long, requires = "checkpoint", conflicts_with = "Settings")]
    resume: bool,
    /// Stop after this step, to resume later
    #[arg(long, requires = "checkpoint")]
    stop_at: Option<usize>,
    /// Steps between reports of the validation loss
    #[arg(long, default_value = "250")]
    every: NonZeroUsize,
    /// Steps between updates of the progress bar, each of which waits for a GPU
    #[arg(long, default_value = "10")]
    log: NonZeroUsize,
    /// The start of the sample [default: that of the validation text]
    #[arg(long)]
    prompt: Option<String>,
    /// Tokens in the sample
    #[arg(long, default_value_t = 300)]
    length: usize,
    /// 0 always takes the likeliest token; above 1 is wild
    #[arg(long, default_value_t = 0.8, value_parser = number::not_negative)]
    temperature: f64,
    #[command(flatten)]
    on: device::Flag,
    #[command(flatten, next_help_heading = "Settings, which a checkpoint keeps")]
    settings: Settings,
}

fn main() -> std::process::ExitCode {
    cli::exit(start(&Arguments::parse()))
}

fn start(arguments: &Arguments) -> Result<()> {
    let ranks = Ranks::join()?;
    // The ranks of a machine each take a card of their own.
    let device = match arguments.on.device {
        Device::Cuda(first) => Device::Cuda(first + ranks.local),
        other => other,
    };
    device.synchronize()?;
    let saved = match &arguments.checkpoint {
        Some(folder) if arguments.resume => Some(Saved::open(folder).map_err(|error| cannot_resume(folder, error))?),
        Some(folder) => checkpoint::check_free(folder).map(|()| None)?,
        None => None,
    };
    device.scope(|| match saved.as_ref().map_or(&arguments.settings, |saved| &saved.settings).dtype {
        Precision::Bf16 => train(prepare::<bf16>(arguments, saved, &ranks)?, arguments, &ranks),
        Precision::F32 => train(prepare::<f32>(arguments, saved, &ranks)?, arguments, &ranks),
    })
}

fn cannot_resume(folder: &std::path::Path, error: impl std::fmt::Display) -> String {
    format!("can't resume from {}: {error}", folder.display())
}

fn prepare<'a, T: Float>(arguments: &Arguments, saved: Option<Saved>, ranks: &'a Ranks) -> Result<Run<'a, T>> {
    let Arguments { settings, text, .. } = arguments;
    let Some((saved, folder)) = saved.zip(arguments.checkpoint.as_ref()) else {
        return Run::new(settings.clone(), tokenizer::open(&settings.tokenizer)?, text, ranks);
    };
    let mut run = Run::new(saved.settings.clone(), saved.tokenizer(folder)?, text, ranks)?;
    saved.restore(&mut run).map_err(|error| cannot_resume(folder, error))?;
    Ok(run)
}

/// Only rank 0 prints and saves.
fn train<T: Float>(mut run: Run<T>, arguments: &Arguments, ranks: &Ranks) -> Result<()> {
    let (first, last) = (run.losses.len(), run.settings.steps.get().min(arguments.stop_at.unwrap_or(usize::MAX)));
    let is_logged = |step: usize| step % arguments.log == 0 || step % arguments.every == 0 || step == last;
    if ranks.own > 0 {
        for step in first + 1..=last {
            run.step()?;
            if is_logged(step) {
                run.log()?;
            }
        }
        return Ok(());
    }

    let prompt = match &arguments.prompt {
        Some(text) => run.tokenizer.encode(text.as_bytes())?,
        None => run.corpus.validation.iter().copied().take(8).collect(),
    };
    if prompt.is_empty() {
        return Err("--prompt has no tokens".into());
    }
    // A folder that can't be written should fail now. And a kill may have left the model behind the run's state.
    match &arguments.checkpoint {
        Some(folder) if arguments.resume => checkpoint::export(folder, &run)?,
        Some(folder) => checkpoint::save(folder, &run)?,
        None => {}
    }
    println!("{}", run.settings.to_flags().replace('\n', " "));
    println!("{} tokens to train on, {} parameters", run.corpus.train.len(), run.model.parameter_count());

    let tokens = usize::from(run.settings.batch) * usize::from(run.settings.context);
    let (mut progress, mut cost) = (report::Progress::new(first, last), Cost::default());
    progress.tokens_in_step = Some(tokens);
    for step in first + 1..=last {
        cost.count(|| run.step().and_then(|()| if is_logged(step) { run.log() } else { Ok(()) }))
            .inspect_err(|_| progress.clear())?;
        if is_logged(step) {
            progress.update(&run.losses);
        }
        if step % arguments.every == 0 || step == last {
            progress.clear();
            // This comes first, so that weights that have diverged never replace a checkpoint.
            let (loss, validation) = (report::recent(&run.losses), run.validation_loss()?);
            println!("step {step}: loss {loss:.3}, validation loss {validation:.3}");
            arguments.checkpoint.as_ref().map_or(Ok(()), |folder| checkpoint::save(folder, &run))?;
        }
    }
    drop(progress);
    if !run.losses.is_empty() {
        println!("\n{}\n", report::plot(&run.losses));
    }
    // The same sample follows a resumed run and an unbroken one.
    manual_seed(run.settings.seed);
    run.write(&prompt, arguments.length, arguments.temperature)?.lines().for_each(|line| println!("  | {line}"));
    cost.print(tokens);
    Ok(())
}

/// What the steps have taken, without the validation and the saving between them.
#[derive(Default)]
struct Cost {
    steps: usize,
    time: Duration,
    /// Of the last step. The first also makes the optimizer's state.
    launches: usize,
    waits: usize,
}

impl Cost {
    fn count(&mut self, step: impl FnOnce() -> Result<()>) -> Result<()> {
        let (start, before) = (Instant::now(), Device::current().stats());
        step()?;
        let after = Device::current().stats();
        self.steps += 1;
        self.time += start.elapsed();
        self.launches = after.launches - before.launches;
        self.waits += after.downloads - before.downloads;
        Ok(())
    }

    fn print(&self, tokens_in_step: usize) {
        let (&Cost { steps: steps @ 1.., time, launches, waits }, device) = (self, Device::current()) else { return };
        let (seconds, tokens) = (time.as_secs_f64(), (steps * tokens_in_step) as f64);
        eprintln!("\ntook {steps} steps in {seconds:.1} s: {:.0} tokens a second", tokens / seconds);
        if device != Device::Cpu {
            let peak = device.stats().peak_memory >> 20;
            eprintln!("{launches} launches a step, {waits} waits in all, and a peak of {peak} MiB on {device}");
        }
    }
}
