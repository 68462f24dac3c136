//! A text as numbered characters.

use crate::Result;
use std::{collections::BTreeSet, path::Path};
use tensor_core::prelude::*;

pub struct Corpus {
    /// The characters that occur, in order. A character's id is its position here.
    pub alphabet: Vec<char>,
    /// The CRC-32 of the text, by which a checkpoint knows it.
    pub checksum: u32,
    train: Tensor<i64>,
    /// The last tenth, which is not trained on.
    held_out: Tensor<i64>,
    /// A context, and the character after it.
    window: usize,
}

impl Corpus {
    pub fn read(path: &Path, context: usize) -> Result<Corpus> {
        let bytes = std::fs::read(path).map_err(|error| format!("can't read {}: {error}", path.display()))?;
        let text = String::from_utf8_lossy(&bytes);
        let alphabet: Vec<char> = text.chars().collect::<BTreeSet<_>>().into_iter().collect();
        let ids = Tensor::new(encode(&alphabet, &text)?);
        let (count, window) = (ids.numel(), context + 1);
        if count < 2 * window {
            let needs = format!("a context of {context} needs {}", 2 * window);
            return Err(format!("{} has {count} characters, but {needs}", path.display()).into());
        }
        let cut = count - window.max(count / 10);
        let mut crc = flate2::Crc::new();
        crc.update(&bytes);
        Ok(Corpus { alphabet, checksum: crc.sum(), train: ids.slice(..cut), held_out: ids.slice(cut..), window })
    }

    /// Random windows of the training text: `[count, context + 1]`.
    pub fn batch(&self, count: usize) -> Tensor<i64> {
        self.windows(&self.train, Tensor::randint(0, self.train.numel() - self.window + 1, [count]))
    }

    /// At most `count` windows, spread evenly over the held-out text.
    pub fn held_out(&self, count: usize) -> Tensor<i64> {
        let count = count.min(self.held_out.numel() / self.window);
        self.windows(&self.held_out, Tensor::<i64>::arange(0, count, 1) * (self.held_out.numel() / count))
    }

    fn windows(&self, ids: &Tensor<i64>, starts: Tensor<i64>) -> Tensor<i64> {
        let positions = starts.unsqueeze(1) + Tensor::<i64>::arange(0, self.window, 1);
        ids.index_select(0, &positions.flatten(0, 1)).reshape_as(&positions)
    }
}

pub fn encode(alphabet: &[char], text: &str) -> Result<Vec<i64>> {
    let id = |c| alphabet.binary_search(&c).map_err(|_| format!("{c:?} does not occur in the training text"));
    text.chars().map(|c| Ok(id(c)? as i64)).collect()
}
