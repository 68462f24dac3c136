//! The file formats. Each lists a file as `Contents`, and those that are saved write one as a `Sink`.

mod archive;
pub mod format;
mod gguf;
mod gguf_parts;
pub mod npy;
pub mod npy_header;
pub mod npz;
mod pickle;
pub mod safetensors;
pub mod shards;
mod zip_writer;

use crate::io::contents::Contents;
use crate::io::fault::{Outcome, refuse};
use crate::io::source::Source;
use format::{Detected, detect};
use std::path::Path;
use std::sync::Arc;

/// Lists a file of any format.
pub(super) fn open(path: &Path) -> Outcome<Contents> {
    const ATTEMPTS: usize = 100;
    for _ in 0..ATTEMPTS {
        let source = Source::open(path)?;
        let contents = match detect(&source)? {
            Detected::ShardIndex => shards::open(&source, path, open_shard)?,
            Detected::Gguf => Some(gguf_parts::open(&source, path)?),
            single => Some(open_single(&source, single, path)?),
        };
        if let Some(contents) = contents {
            return Ok(contents);
        }
    }
    refuse!(Io: "the checkpoint was replaced {ATTEMPTS} times while it was being opened")
}

/// Lists the bytes of one file, which must need no other.
pub(super) fn open_alone(source: &Arc<Source>) -> Outcome<Contents> {
    match detect(source)? {
        Detected::ShardIndex => {
            refuse!("it is JSON; if it is the index of a checkpoint, load each shard's bytes instead")
        }
        Detected::Gguf => gguf_parts::open_alone(source),
        // The stem of this path is the name of a lone tensor.
        single => open_single(source, single, Path::new("tensor")),
    }
}

fn open_shard(source: &Arc<Source>, path: &Path) -> Outcome<Contents> {
    open_single(source, detect(source)?, path)
}

fn open_single(source: &Arc<Source>, format: Detected, path: &Path) -> Outcome<Contents> {
    let stem = &path.file_stem().unwrap_or_default().to_string_lossy();
    match format {
        Detected::Safetensors => safetensors::open(source),
        Detected::Npy => npy::open(source, stem),
        Detected::Pickle => pickle::open(source, path, stem),
        Detected::Gguf => gguf::open(source),
        Detected::Zip => {
            let archive = archive::list(source)?;
            match pickle::folder(&archive.members)? {
                Some(folder) => pickle::open_zip(source, archive.members, &folder, stem),
                None => npz::open(source, archive),
            }
        }
        Detected::ShardIndex => refuse!("it is JSON, and not a safetensors file or another that holds tensors"),
    }
}
