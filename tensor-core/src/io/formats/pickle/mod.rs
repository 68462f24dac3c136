//! The checkpoints of PyTorch and Paddle, which are Python pickles. They are parsed as data, and never run.

mod flatten;
mod graph;
mod machine;
mod numpy;
mod objects;
mod paddle;
mod torch;
mod values;

pub(in crate::io) use torch::{folder, open_zip};

use crate::io::contents::Contents;
use crate::io::fault::{Outcome, refuse};
use crate::io::source::Source;
use std::path::Path;
use std::sync::Arc;

/// A file that starts with a pickle. A lone tensor is named `stem`.
pub(in crate::io) fn open(source: &Arc<Source>, path: &Path, stem: &str) -> Outcome<Contents> {
    let mut input = machine::Input::of_file(source);
    let first = machine::run(&mut input)?;
    if first.plain(first.root).as_deref() == Some(torch::MAGIC) {
        torch::open_older(source, input, stem)
    } else if (0..first.objects.len() as u32).any(|id| first.global(id) == Some(("torch.storage", "_load_from_bytes")))
    {
        refuse!("it holds PyTorch tensors as `pickle.dump` writes them; save them with `torch.save` instead");
    } else {
        input.expect_end()?;
        paddle::open(source, first, path, stem)
    }
}
