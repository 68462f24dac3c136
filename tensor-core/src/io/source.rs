//! An open file, and the way from a range of its bytes to a tensor.

use crate::DType;
use crate::io::fault::{Outcome, refuse};
use rawzip::{FileReader, RangeReader};
use std::fs::{self, File};
use std::io::Read;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

/// A file that is read by position, so that threads can share it.
pub(super) struct Source {
    pub(super) file: FileReader,
    pub(super) len: u64,
}

impl Source {
    pub(super) fn open(path: &Path) -> Outcome<Arc<Self>> {
        // Asked before opening, because opening a pipe blocks.
        let kind = fs::metadata(path)?.file_type();
        if kind.is_dir() {
            refuse!(Io: "it is a folder; name a file in it, such as model.safetensors or model.safetensors.index.json");
        } else if !kind.is_file() {
            refuse!(Io: "it is not a regular file");
        }
        let file = File::open(path)?;
        Ok(Arc::new(Self { len: file.metadata()?.len(), file: file.into() }))
    }

    pub(super) fn range(&self, range: Range<u64>) -> impl Read + use<'_> {
        RangeReader::new(&self.file, range)
    }
}

pub(crate) fn swap_byte_order(bytes: &mut [u8], dtype: DType) {
    // A complex number is two floats, each with its own byte order.
    let width = if dtype.is_complex() { dtype.size() / 2 } else { dtype.size() };
    bytes.chunks_exact_mut(width).for_each(<[u8]>::reverse);
}
