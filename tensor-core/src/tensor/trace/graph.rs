//! A whole program.

use crate::backend::Array;
use crate::ir::{Block, Id, Type};
use std::collections::HashMap;

pub struct Graph {
    pub types: Vec<Type>,
    pub main: Block,
    pub constants: Vec<(Id, Array)>,
    /// Where constants came from, so that a file can hold a weight once.
    pub copies: Copies,
}

/// The casts and contiguous copies of constants, each beside its source.
#[derive(Default)]
pub struct Copies(HashMap<usize, [Array; 2]>);

impl Copies {
    /// A constant of fewer elements takes less room than a note of where it came from.
    pub const LEAST: usize = 64;

    /// The buffer of `copy` holds just the elements of `source`, in row-major order.
    pub fn insert(&mut self, source: &Array, copy: &Array) {
        self.0.insert(copy.buffer_id(), [source.clone(), copy.clone()]);
    }

    /// What the buffer of `view` was copied from.
    pub fn source(&self, view: &Array) -> Option<&Array> {
        self.0.get(&view.buffer_id()).filter(|[_, copy]| copy.dtype() == view.dtype()).map(|[source, _]| source)
    }

    /// Forgets the copies that none of `constants` comes from.
    pub fn retain_for(&mut self, constants: &[(Id, Array)]) {
        let mut all = std::mem::take(&mut self.0);
        for (_, constant) in constants {
            let mut buffer = constant.buffer_id();
            while let Some(pair) = all.remove(&buffer) {
                buffer = self.0.entry(buffer).or_insert(pair)[0].buffer_id();
            }
        }
    }
}
