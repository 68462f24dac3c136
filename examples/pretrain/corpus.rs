//! A text as tokens, and the batches that are cut from it.

use crate::Result;
use crate::tokenizer::Tokenizer;
use std::ops::Range;
use std::path::Path;
use tensor_core::prelude::*;

/// The golden ratio's fraction of 2⁶⁴. Its multiples cover a circle evenly, however many of them are taken.
const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

/// `[count, context]` tokens, and the one after each.
pub type Batch = [Tensor<i64>; 2];

pub struct Corpus {
    pub train: Vec<u32>,
    /// The last tenth, which is not trained on.
    pub validation: Vec<u32>,
    /// The CRC-32 of the tokens, by which a checkpoint knows its text and its tokenizer.
    pub checksum: u32,
    context: usize,
}

impl Corpus {
    pub fn read(path: &Path, tokenizer: &dyn Tokenizer, context: usize) -> Result<Corpus> {
        let name = path.display();
        let mut train =
            tokenizer.encode(&std::fs::read(path).map_err(|error| format!("can't read {name}: {error}"))?)?;
        let (count, least) = (train.len(), 2 * (context + 1));
        if count < least {
            return Err(format!("{name} has {count} tokens, but a context of {context} needs {least}").into());
        }
        let mut crc = flate2::Crc::new();
        for tokens in train.chunks(1 << 16) {
            crc.update(&Vec::from_iter(tokens.iter().flat_map(|token| token.to_le_bytes())));
        }
        let validation = train.split_off(count - (count / 10).max(context + 1));
        Ok(Corpus { train, validation, checksum: crc.sum(), context })
    }

    /// The pieces of a run that have these numbers. A piece depends only on its number and the seed, so there is no
    /// state to save, and ranks and passes may divide a batch in any way.
    pub fn training_batch(&self, numbers: Range<usize>, seed: u64) -> Batch {
        let starts = (self.train.len() - self.context) as u128;
        let turn = |number: usize| seed.rotate_left(32).wrapping_add(number as u64).wrapping_mul(GOLDEN);
        self.batch(&self.train, &Vec::from_iter(numbers.map(|number| ((turn(number) as u128 * starts) >> 64) as usize)))
    }

    /// At most `count` pieces that are spread evenly over the validation text, `size` at a time.
    pub fn validation_batches(&self, count: usize, size: usize) -> Vec<Batch> {
        let count = count.min((self.validation.len() - 1) / self.context);
        let starts = Vec::from_iter((0..count).map(|piece| piece * ((self.validation.len() - 1) / count)));
        starts.chunks(size).map(|starts| self.batch(&self.validation, starts)).collect()
    }

    fn batch(&self, tokens: &[u32], starts: &[usize]) -> Batch {
        [0, 1].map(|ahead| {
            let pieces = starts.iter().flat_map(|start| &tokens[start + ahead..][..self.context]);
            Tensor::from_vec(pieces.map(|&token| token.into()).collect(), [starts.len(), self.context])
        })
    }
}
