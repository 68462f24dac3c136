//! Telling the formats apart: by content for loading, by extension for saving.

use super::{gguf, npy_header};
use crate::io::fault::{Outcome, refuse};
use crate::io::source::Source;
use std::io::Read;
use std::path::Path;

/// What [`to_bytes`](crate::io::to_bytes) writes. For a file, the extension says it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Format {
    /// Any number of tensors, of any dtype but complex128.
    Safetensors,
    /// NumPy's format for one tensor, without its name or the metadata.
    Npy,
    /// NumPy's archive of any number of tensors.
    Npz,
}

/// What a file starts as.
pub(super) enum Detected {
    Safetensors,
    ShardIndex,
    Npy,
    Zip,
    Pickle,
    Gguf,
}

/// Files that are often mistaken for ours, by their first bytes.
const LOOKALIKES: &[(&[u8], &str)] = &[
    (b"version https://git-lfs", "it is a Git LFS pointer, not the data; fetch the real file with `git lfs pull`"),
    (b"\x89HDF", "it is an HDF5 file; save its arrays with `numpy.savez`"),
    (b"\x1f\x8b", "it is compressed with gzip; unpack it first"),
    (b"<!", "it is a web page, probably from a download that failed"),
    (b"<html", "it is a web page, probably from a download that failed"),
];

pub(in crate::io) const INDEX_EXTENSION: &str = ".safetensors.index.json";

pub(super) fn detect(source: &Source) -> Outcome<Detected> {
    let mut start = Vec::new();
    source.range(0..source.len.min(512)).read_to_end(&mut start)?;
    let opens_object = |bytes: &[u8]| bytes.trim_ascii_start().starts_with(b"{");
    let (length, rest) = start.split_at(start.len().min(8));

    // safetensors has no magic number, and its header length can spell another format's: 640 is a pickle's.
    if length.ends_with(&[0; 4]) && opens_object(rest) {
        return Ok(Detected::Safetensors);
    }
    if start.starts_with(npy_header::MAGIC) {
        return Ok(Detected::Npy);
    }
    if start.starts_with(b"PK\x03\x04") || start.starts_with(b"PK\x05\x06") {
        return Ok(Detected::Zip);
    }
    if let [0x80, 2..=5, ..] = start[..] {
        return Ok(Detected::Pickle);
    }
    if start.starts_with(gguf::MAGIC) {
        return Ok(Detected::Gguf);
    }
    if start.get(257..262) == Some(b"ustar") {
        refuse!("it is a tar archive; unpack it or, if PyTorch 0.1 wrote it, load it there and save it again");
    }
    // Editors on Windows may put a byte order mark first.
    if opens_object(start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&start)) && !length.contains(&0) {
        return Ok(Detected::ShardIndex);
    }
    if let Some((_, what)) = LOOKALIKES.iter().find(|(magic, _)| start.starts_with(magic)) {
        refuse!("{what}");
    }
    match start.len() {
        0 => refuse!("the file is empty"),
        len @ ..=8 => refuse!("the file is truncated: it has only {len} bytes"),
        _ if start.iter().all(|&byte| byte == 0) => {
            refuse!("it starts with nothing but zeros, as an unfinished download may")
        }
        // A damaged safetensors file, whose parser can say more.
        _ if rest.starts_with(b"{") || length.ends_with(&[0; 4]) => Ok(Detected::Safetensors),
        _ => refuse!(
            "it is not a safetensors, shard index, .npy, .npz, PyTorch, Paddle or GGUF file: it starts with \"{}\"",
            start[..start.len().min(16)].escape_ascii()
        ),
    }
}

impl Format {
    /// `None` for the index of a checkpoint in shards.
    pub(in crate::io) fn of_extension(path: &Path) -> Outcome<Option<Self>> {
        const EXTENSIONS: [(&str, Option<Format>); 4] = [
            (".safetensors", Some(Format::Safetensors)),
            (INDEX_EXTENSION, None),
            (".npy", Some(Format::Npy)),
            (".npz", Some(Format::Npz)),
        ];
        let name = path.as_os_str().to_string_lossy().to_ascii_lowercase();
        match EXTENSIONS.iter().find(|(extension, _)| name.ends_with(extension)) {
            Some(&(_, format)) => Ok(format),
            None => refuse!(
                "the extension picks the format, and must be .safetensors, .safetensors.index.json, .npy or .npz"
            ),
        }
    }
}
