//! Converts a checkpoint to another float dtype or file format, one tensor at a time, or lists its contents.
//!
//! ```text
//! cargo run --release --example convert -- model.safetensors small.safetensors --to bf16 --keep LayerNorm
//! ```

#[path = "common/cli.rs"]
mod cli;

use cli::Result;
use std::fmt;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Parser;
use indicatif::{DecimalBytes, HumanCount, ProgressBar, ProgressFinish, ProgressStyle};
use tensor_core::io::{Entry, Reader, SaveOptions};
use tensor_core::prelude::*;
use wildmatch::WildMatch;

/// Lists the tensors of a checkpoint, or converts it.
///
/// It writes .safetensors, .safetensors.index.json (shards), .npy and .npz, and also reads the checkpoints of PyTorch
/// and Paddle, and GGUF.
#[derive(Parser)]
#[command(name = "convert")]
pub struct Arguments {
    /// The checkpoint to read
    input: PathBuf,
    /// The one to write, which may be the input itself. Without it, the input is listed
    output: Option<PathBuf>,
    /// Cast the float tensors to f8e4m3, f8e5m2, f16, bf16, f32 or f64
    #[arg(long, value_name = "DTYPE", requires = "output")]
    to: Option<DType>,
    /// Leave alone the tensors whose names contain PATTERN or, if it has * or ?, match it as a whole. May be repeated
    #[arg(long, value_name = "PATTERN", requires = "output")]
    keep: Vec<String>,
    /// The most data in one shard of the output, such as 500MB [default: 5GB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, requires = "output")]
    max_shard_size: Option<u64>,
    /// Deflate the arrays of a .npz
    #[arg(long, requires = "output")]
    compress: bool,
    /// Read a .pt or .npz that was edited in place, so that its checksums are stale
    #[arg(long)]
    ignore_checksums: bool,
}

/// Elements cast at a time. Only the input tensor is ever in memory as a whole.
const BLOCK: usize = 1 << 16;

fn main() -> ExitCode {
    // Enough to reuse the buffers of a block, without holding on to whole tensors.
    tensor_core::cpu::set_cache_limit(16 << 20);
    cli::exit(run(Arguments::parse(), &mut std::io::stdout()))
}

pub fn run(arguments: Arguments, out: &mut dyn Write) -> Result<()> {
    let Arguments { input, output, to, keep, max_shard_size, compress, ignore_checksums } = arguments;
    if let Some(dtype) = to.filter(|dtype| !dtype.is_float()) {
        return Err(format!("--to takes f8e4m3, f8e5m2, f16, bf16, f32 or f64, not {dtype}").into());
    }
    let reader = Reader::open(input)?;
    let reader = if ignore_checksums { reader.ignore_checksums() } else { reader };
    let Some(output) = output else { return list(&reader, out) };
    let mut options = SaveOptions::new().compress(compress);
    if let Some(size) = max_shard_size {
        options = options.max_shard_size(size);
    }
    convert(&reader, &output, to, &keep, &options, out)
}

fn parse_size(text: &str) -> std::result::Result<u64, &'static str> {
    let text = text.to_ascii_uppercase();
    let units = [("GB", 1e9), ("MB", 1e6), ("KB", 1e3), ("B", 1.0), ("", 1.0)];
    let bytes =
        units.iter().find_map(|(unit, scale)| Some(text.strip_suffix(unit)?.trim().parse::<f64>().ok()? * scale));
    bytes.filter(|&bytes| bytes >= 1.0).map(|bytes| bytes as u64).ok_or("expected a size such as 500MB or 2GB")
}

fn list(reader: &Reader, out: &mut dyn Write) -> Result<()> {
    let name = |entry: &Entry| entry.name().escape_debug().to_string();
    let width = reader.entries().map(|entry| name(entry).chars().count()).max().unwrap_or(0).min(80);
    for entry in reader.entries() {
        let note = if entry.dtype().is_none() { "  (dtype not supported)" } else { "" };
        let stored = reader.quantization(entry.name()).map_or_else(|| entry.dtype_name(), |kind| kind.to_string());
        writeln!(out, "{:width$}  {stored:10}  {:?}{note}", name(entry), entry.shape())?;
    }
    for (key, value) in reader.metadata() {
        // A GGUF file holds a whole vocabulary.
        let shown = &value[..value.floor_char_boundary(1000)];
        let rest = if shown == value { String::new() } else { format!(".. ({})", DecimalBytes(value.len() as u64)) };
        writeln!(out, "metadata {key:?}: {shown:?}{rest}")?;
    }
    let bytes = reader.entries().map(data_size).sum();
    Ok(writeln!(out, "{}, {}", counted(reader.entries().len() as u64, "tensor"), DecimalBytes(bytes))?)
}

fn convert(
    reader: &Reader,
    output: &Path,
    to: Option<DType>,
    keep: &[String],
    options: &SaveOptions,
    out: &mut dyn Write,
) -> Result<()> {
    let keep = keep.iter().map(|pattern| matcher(pattern, reader)).collect::<Result<Vec<_>>>()?;
    let target = |entry: &Entry| {
        let from = entry.dtype().filter(|dtype| dtype.is_float())?;
        to.filter(|&to| to != from && !keep.iter().any(|pattern| pattern.matches(entry.name())))
    };
    let planned = |entry: &Entry| target(entry).map_or(entry.clone(), |to| Entry::new(entry.name(), to, entry.shape()));
    let mut writer = options.create(output, reader.entries().map(planned), reader.metadata())?;

    let style = ProgressStyle::with_template("{bar:30} {decimal_bytes}/{decimal_total_bytes} {eta} {wide_msg}")?;
    let total = reader.entries().map(data_size).sum();
    let progress = ProgressBar::new(total).with_style(style).with_finish(ProgressFinish::AndClear);
    let mut losses = Losses::default();
    for entry in reader.entries() {
        let name = entry.name();
        progress.set_message(name.escape_debug().to_string());
        let Some(to) = target(entry) else {
            writer.copy_from(reader, name)?;
            progress.inc(data_size(entry));
            continue;
        };
        let cast = blocks(&reader.read(name)?).map(|block| {
            let cast = block.to_dtype(to);
            losses.record(name, &block, &cast);
            progress.inc((block.numel() * block.dtype().size()) as u64);
            cast
        });
        writer.write_parts(name, cast)?;
    }
    progress.set_message("waiting for the disk");
    writer.finish()?;
    drop(progress);

    let (all, cast) = (reader.entries().len() as u64, reader.entries().filter_map(target).count() as u64);
    let written = DecimalBytes(reader.entries().map(|entry| data_size(&planned(entry))).sum());
    writeln!(out, "wrote {}: {}, {} -> {written}", output.display(), counted(all, "tensor"), DecimalBytes(total))?;
    if !reader.metadata().is_empty() && output.extension().is_some_and(|it| it.eq_ignore_ascii_case("npy")) {
        writeln!(out, "the metadata was left out: .npy has no place for it")?;
    }
    if let Some(to) = to {
        write!(out, "cast {cast} to {to}, kept {} unchanged\n{losses}", all - cast)?;
    }
    Ok(())
}

/// A pattern that matches nothing is probably misspelt, and a cast in place can't be undone.
fn matcher(pattern: &str, reader: &Reader) -> Result<WildMatch> {
    let matcher =
        WildMatch::new(&if pattern.contains(['*', '?']) { pattern.to_owned() } else { format!("*{pattern}*") });
    if !reader.entries().any(|entry| matcher.matches(entry.name())) {
        return Err(format!("--keep {pattern:?} matches no tensor; `convert IN` lists their names").into());
    }
    Ok(matcher)
}

/// The elements of a float tensor in row-major order, `BLOCK` at a time.
fn blocks(tensor: &AnyTensor) -> Box<dyn Iterator<Item = AnyTensor>> {
    fn split<T: Element>(tensor: &AnyTensor) -> Box<dyn Iterator<Item = AnyTensor>> {
        let len = tensor.numel();
        let flat = tensor.cast::<T>().reshape([len]);
        Box::new((0..len).step_by(BLOCK).map(move |start| flat.narrow(0, start, BLOCK.min(len - start)).into()))
    }
    match tensor.dtype() {
        DType::Float8E4M3 => split::<f8e4m3>(tensor),
        DType::Float8E5M2 => split::<f8e5m2>(tensor),
        DType::Float16 => split::<f16>(tensor),
        DType::BFloat16 => split::<bf16>(tensor),
        DType::Float32 => split::<f32>(tensor),
        _ => split::<f64>(tensor),
    }
}

/// Zero for a dtype that the library lacks.
fn data_size(entry: &Entry) -> u64 {
    entry.dtype().map_or(0, |dtype| (dtype.size() * entry.shape().iter().product::<usize>()) as u64)
}

fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", HumanCount(count), if count == 1 { "" } else { "s" })
}

/// What the casts did to finite values.
#[derive(Default)]
struct Losses {
    worst_error: f64,
    /// The tensor with that error, and the value before and after.
    worst: Option<(String, f64, f64)>,
    flushed_to_zero: u64,
    /// How many values were too large, for each tensor in which some were.
    overflows: Vec<(String, u64)>,
    /// Whether they became 448 rather than infinite.
    saturates: bool,
}

impl Losses {
    fn record(&mut self, name: &str, before: &AnyTensor, after: &AnyTensor) {
        let mut overflows = 0;
        self.saturates = after.dtype() == DType::Float8E4M3;
        let wide = [before, after].map(AnyTensor::cast::<f64>);
        let [before, after] = wide.each_ref().map(|block| block.as_slice().expect("a block is contiguous"));
        for (&before, &after) in before.iter().zip(after) {
            self.flushed_to_zero += u64::from(after == 0.0 && before != 0.0);
            // NaN, and so never the worst, where the value was not finite to begin with.
            let error = (after - before).abs();
            // Up to 464, 448 is the nearest value anyway.
            if error == f64::INFINITY || self.saturates && before.abs() > 464.0 {
                overflows += 1;
            } else if error > self.worst_error {
                (self.worst_error, self.worst) = (error, Some((name.to_owned(), before, after)));
            }
        }
        match self.overflows.last_mut() {
            Some((last, count)) if last == name => *count += overflows,
            _ if overflows > 0 => self.overflows.push((name.to_owned(), overflows)),
            _ => {}
        }
    }
}

impl fmt::Display for Losses {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.worst {
            Some((name, before, after)) => {
                writeln!(
                    f,
                    "worst rounding error: {:.3e} in {name:?} ({before:.6e} -> {after:.6e})",
                    self.worst_error
                )?;
            }
            None => writeln!(f, "worst rounding error: 0")?,
        }
        if self.flushed_to_zero > 0 {
            writeln!(f, "underflow: {} became zero", counted(self.flushed_to_zero, "value"))?;
        }
        let became = if self.saturates { "±448" } else { "infinite" };
        for (name, count) in &self.overflows {
            writeln!(f, "overflow: {} in {name:?} became {became}; --keep leaves it alone", counted(*count, "value"))?;
        }
        if self.overflows.is_empty() { writeln!(f, "overflow: none") } else { Ok(()) }
    }
}
