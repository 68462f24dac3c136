//! This library's side of the GPU benchmark. `bench/README.md` says how to run it, and `torch_gpu.py` has the same cases.

mod case;
#[path = "../../examples/common/cli.rs"]
mod cli;
#[expect(dead_code, reason = "it is only trained here")]
#[path = "../../examples/common/gpt2.rs"]
mod gpt2;
mod models;
mod ops;
#[expect(dead_code, reason = "`sizes` and `time` are for the CPU")]
#[path = "../timing.rs"]
mod timing;

use case::Case;
use clap::Parser;
use cli::Result;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;
use tensor_core::prelude::*;

const MIB: usize = 1 << 20;

/// Times whole models, layers and ops on a GPU, at real sizes and with random weights.
#[derive(Parser)]
struct Options {
    /// Runs only the cases whose names hold one of these.
    parts: Vec<String>,
    #[arg(long, default_value = "cuda")]
    device: Device,
    /// Counts launches, memory and bytes instead, and fails past a budget. That works under scripts/dry_run.sh.
    #[arg(long)]
    budgets: bool,
    /// Prints each op's share of a call instead, with its kernels.
    #[arg(long, conflicts_with = "budgets")]
    profile: bool,
}

/// A column of `targets.csv`, unless the case has no entry there.
fn target(case: &str, column: &str) -> Option<usize> {
    let mut rows = include_str!("targets.csv").lines().map(|line| line.split(',').map(str::trim));
    let column = rows.next()?.position(|title| title == column).expect("the column exists");
    rows.find(|row| row.clone().next() == Some(case))?.nth(column)?.parse().ok()
}

/// Prints the microseconds of a call among several that are waited for once, and the least bytes that it moves.
fn time(name: &str, case: &mut Case) -> Result<bool> {
    case.run(1)?;
    let seconds = case.run(1)?.as_secs_f64();
    let calls = (0.03 / seconds).clamp(1.0, 1000.0) as usize;
    let batch = timing::microseconds(0.1, || case.run(calls).expect("the work succeeds"));
    println!("{name}\t{:.3}\n{name} bytes\t{}", batch / calls as f64, case.least_bytes);
    Ok(true)
}

/// Prints a row of the table of budgets, and tells whether the case is within them.
fn count(name: &str, case: &mut Case) -> Result<bool> {
    // The first call makes an optimizer's state, and the second is the first to use it.
    case.run(2)?;
    let device = Device::current();
    device.reset_peak_memory();
    let before = device.stats();
    case.run(1)?;
    let after = device.stats();
    let (mut cells, mut is_within) = (vec![name.to_owned()], true);
    for (value, column) in [(after.launches - before.launches, "launches"), (after.peak_memory / MIB, "peak MiB")] {
        let budget = target(name, column);
        let is_over = budget.is_some_and(|budget| value > budget);
        cells.push(format!("{value}{}", if is_over { " OVER" } else { "" }));
        cells.push(budget.map_or(String::new(), |budget| budget.to_string()));
        is_within &= !is_over;
    }
    let bytes = after.bytes - before.bytes;
    let ratio = bytes as f64 / case.least_bytes as f64;
    println!("| {} | {} | {} | {ratio:.2} |", cells.join(" | "), bytes / MIB, case.least_bytes / MIB);
    Ok(is_within)
}

fn profile(name: &str, case: &mut Case) -> Result<bool> {
    case.run(2)?;
    let (outcome, profile) = tensor_core::profile(|| case.run(1));
    println!("{name}\n{profile:#}\n");
    Ok(outcome.map(|_| true)?)
}

fn run(options: &Options) -> Result<()> {
    let cases = || models::CASES.iter().chain(ops::CASES);
    if let Some(part) = options.parts.iter().find(|part| !cases().any(|(name, _)| name.contains(*part))) {
        return Err(format!("no case has {part:?} in its name; bench/gpu/targets.csv lists them").into());
    }
    let is_wanted = |name: &str| options.parts.is_empty() || options.parts.iter().any(|part| name.contains(part));
    options.device.synchronize()?;
    if options.budgets {
        println!("| Case | Launches | Budget | Peak MiB | Budget | MiB moved | Least | Ratio |");
        println!("|---|{}", "--:|".repeat(7));
    }
    let measure = match options {
        Options { budgets: true, .. } => count,
        Options { profile: true, .. } => profile,
        _ => time,
    };
    let mut failed = Vec::new();
    for &(name, build) in cases().filter(|(name, _)| is_wanted(name)) {
        // One case that panics leaves the others their figures.
        match catch_unwind(AssertUnwindSafe(|| options.device.scope(|| measure(name, &mut build())))) {
            Ok(Ok(true)) => {}
            Ok(Err(error)) => failed.push(format!("{name} ({error})")),
            Ok(Ok(false)) | Err(_) => failed.push(name.to_owned()),
        }
        options.device.empty_cache()?;
    }
    if failed.is_empty() { Ok(()) } else { Err(format!("failed or over budget: {}", failed.join(", ")).into()) }
}

fn main() -> ExitCode {
    cli::exit(run(&Options::parse()))
}
