//! Telling the formats apart: by content for loading, by extension for saving.

use super::npy_header;
use crate::io::fault::{Outcome, refuse};
use crate::io::source::Source;
use std::io::Read;
use std::path::Path;

#[derive(Clone, Copy, PartialEq)]
pub(in crate::io) enum Format {
    Safetensors,
    ShardIndex,
    Npy,
    Npz,
}

pub(in crate::io) const PICKLE: &str = "it is a pickle, as PyTorch's torch.save writes, and reading one means running Python. \
    Convert it there: `safetensors.torch.save_file(torch.load(path, weights_only=True), \"model.safetensors\")`";

/// Files that are often mistaken for ours, by their first bytes.
const LOOKALIKES: &[(&[u8], &str)] = &[
    (b"version https://git-lfs", "it is a Git LFS pointer, not the data; fetch the real file with `git lfs pull`"),
    (b"\x80\x02", PICKLE),
    (b"\x80\x03", PICKLE),
    (b"\x80\x04", PICKLE),
    (b"\x80\x05", PICKLE),
    (b"GGUF", "it is a GGUF file; use the model's safetensors weights"),
    (b"\x89HDF", "it is an HDF5 file; save its arrays with `numpy.savez`"),
    (b"\x1f\x8b", "it is compressed with gzip; unpack it first"),
    (b"<!", "it is a web page, probably from a download that failed"),
    (b"<html", "it is a web page, probably from a download that failed"),
];

pub(in crate::io) const INDEX_EXTENSION: &str = ".safetensors.index.json";

impl Format {
    pub(in crate::io) fn of_contents(source: &Source) -> Outcome<Self> {
        let mut start = Vec::new();
        source.range(0..source.len.min(256)).read_to_end(&mut start)?;
        let opens_object = |bytes: &[u8]| bytes.trim_ascii_start().starts_with(b"{");
        let (length, rest) = start.split_at(start.len().min(8));

        // safetensors has no magic number, and its header length can spell another format's: 640 is a pickle's.
        if length.ends_with(&[0; 4]) && opens_object(rest) {
            return Ok(Self::Safetensors);
        }
        if start.starts_with(npy_header::MAGIC) {
            return Ok(Self::Npy);
        }
        if start.starts_with(b"PK\x03\x04") || start.starts_with(b"PK\x05\x06") {
            return Ok(Self::Npz);
        }
        if opens_object(&start) && !length.contains(&0) {
            return Ok(Self::ShardIndex);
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
            _ if rest.starts_with(b"{") || length.ends_with(&[0; 4]) => Ok(Self::Safetensors),
            _ => refuse!(
                "it is not a safetensors, shard index, .npy or .npz file: it starts with \"{}\"",
                start[..start.len().min(16)].escape_ascii()
            ),
        }
    }

    pub(in crate::io) fn of_extension(path: &Path) -> Outcome<Self> {
        const EXTENSIONS: [(&str, Format); 4] = [
            (".safetensors", Format::Safetensors),
            (INDEX_EXTENSION, Format::ShardIndex),
            (".npy", Format::Npy),
            (".npz", Format::Npz),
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
