//! What decides the course of training.

use crate::{Result, number};
use clap::{Parser, ValueEnum, value_parser};
use std::num::NonZeroUsize;

#[derive(Clone, Copy, ValueEnum)]
enum Size {
    Small,
    #[value(name = "124m")]
    Gpt2,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Precision {
    Bf16,
    F32,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Method {
    Adamw,
    Muon,
}

// A doc comment here would replace the program's own in `--help`.
#[derive(Clone, Parser)]
pub struct Settings {
    /// Sets the defaults below. 124m is GPT-2 with its tokenizer: a vocabulary of 50304, a width of 768, 12 layers, 12
    /// heads, a context of 1024, and 20000 steps at a rate of 6e-4
    #[arg(long, default_value = "small")]
    size: Size,
    /// `bytes`, or a name on Hugging Face or a folder with a tokenizer.json, which need the feature `hub`
    #[arg(long, default_value = "bytes", default_value_if("size", "124m", "openai-community/gpt2"))]
    pub tokenizer: String,
    /// The least rows of the word table, which has one for each token and is padded to a multiple of 64
    #[arg(long, default_value_t = 0, default_value_if("size", "124m", "50304"), value_parser = value_parser!(u32).range(..1 << 23))]
    pub vocabulary: u32,
    /// Features for each token
    #[arg(long, default_value_t = 128, default_value_if("size", "124m", "768"), value_parser = value_parser!(u16).range(1..))]
    pub width: u16,
    /// The depth
    #[arg(long, default_value_t = 4, default_value_if("size", "124m", "12"), value_parser = value_parser!(u16).range(1..))]
    pub layers: u16,
    /// Attention heads
    #[arg(long, default_value_t = 4, default_value_if("size", "124m", "12"), value_parser = value_parser!(u16).range(1..))]
    pub heads: u16,
    /// Tokens that the model sees at once
    #[arg(long, default_value_t = 128, default_value_if("size", "124m", "1024"), value_parser = value_parser!(u16).range(1..))]
    pub context: u16,
    /// Pieces of text in each step, over all ranks and passes
    #[arg(long, default_value_t = 16, value_parser = value_parser!(u16).range(1..))]
    pub batch: u16,
    /// The passes in which each rank takes its share of a batch. More need less memory
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    pub accumulate: u16,
    /// The length of the whole run. The rate rises over the first twentieth, and then falls to a tenth
    #[arg(long, default_value = "2000", default_value_if("size", "124m", "20000"))]
    pub steps: NonZeroUsize,
    /// Muon takes the matrices of the blocks, and leaves the rest to AdamW
    #[arg(long, default_value = "adamw")]
    pub optimizer: Method,
    /// The peak learning rate
    #[arg(long, default_value_t = 2e-3, default_value_if("size", "124m", "6e-4"), value_parser = number::not_negative)]
    pub rate: f64,
    /// The weight decay of the matrices
    #[arg(long, default_value_t = 0.1, value_parser = number::not_negative)]
    pub weight_decay: f64,
    /// The greatest norm of the gradients. 0 does not clip
    #[arg(long, default_value_t = 1.0, value_parser = number::not_negative)]
    pub clip: f64,
    /// The dtype of the weights and of the work. With bf16, the optimizer keeps master weights in f32
    #[arg(long, default_value = "bf16")]
    pub dtype: Precision,
    /// The same seed trains the same model
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
}

impl Settings {
    /// The flags that parse to these settings, one on each line.
    pub fn to_flags(&self) -> String {
        let Settings { tokenizer, vocabulary, width, layers, heads, context, batch, accumulate, .. } = self;
        let Settings { steps, optimizer, rate, weight_decay, clip, dtype, seed, .. } = self;
        let others = format!(
            "--vocabulary={vocabulary} --width={width} --layers={layers} --heads={heads} --context={context} \
             --batch={batch} --accumulate={accumulate} --steps={steps} --optimizer={optimizer:?} --rate={rate} \
             --weight-decay={weight_decay} --clip={clip} --dtype={dtype:?} --seed={seed}"
        );
        format!("--tokenizer={tokenizer}\n{}", others.to_lowercase().replace(' ', "\n"))
    }

    pub fn from_flags(flags: &str) -> Result<Settings> {
        let parsed = Settings::try_parse_from(["pretrain"].into_iter().chain(flags.lines()));
        Ok(parsed.map_err(|_| format!("its settings are damaged: {flags:?}"))?)
    }

    pub fn check(&self, ranks: usize) -> Result<()> {
        let Settings { width, heads, batch, accumulate, .. } = *self;
        if !width.is_multiple_of(heads) {
            return Err(format!("--width {width} must be a multiple of --heads {heads}").into());
        }
        if !usize::from(batch).is_multiple_of(usize::from(accumulate) * ranks) {
            let each = if ranks > 1 { format!(" times {ranks} ranks") } else { String::new() };
            return Err(format!("--batch {batch} must be a multiple of --accumulate {accumulate}{each}").into());
        }
        Ok(())
    }
}
