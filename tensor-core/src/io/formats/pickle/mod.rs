//! The checkpoints of PyTorch and Paddle, which are Python pickles. They are parsed as data, and never run.

mod flatten;
mod machine;
mod objects;
mod paddle;
mod torch;

pub(in crate::io) use torch::{folder, open_zip};

use crate::io::contents::Contents;
use crate::io::fault::Outcome;
use crate::io::source::Source;
use std::sync::Arc;

/// A file that starts with a pickle. A lone tensor is named `stem`.
pub(in crate::io) fn open(source: &Arc<Source>, stem: &str) -> Outcome<Contents> {
    let mut input = machine::Input::of_file(source);
    let first = machine::run(&mut input)?;
    if first.plain(first.root).as_deref() == Some(torch::MAGIC) {
        torch::open_older(source, input, stem)
    } else {
        paddle::open(source, first, stem)
    }
}
