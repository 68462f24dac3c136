//! An open file or its bytes, and the way from a range of its bytes to a tensor.

use crate::backend::Array;
use crate::dtype::Kind;
use crate::io::fault::{Outcome, refuse};
use crate::{AnyTensor, DType};
use rawzip::{FileReader, RangeReader, ReaderAt};
use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;
use std::panic::RefUnwindSafe;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

/// A file that is read by position, so that threads can share it.
pub(super) struct Source {
    pub(super) file: Bytes,
    pub(super) len: u64,
    pub(super) stamp: Stamp,
}

pub(super) enum Bytes {
    File(FileReader),
    Memory(Box<dyn AsRef<[u8]> + Send + Sync + RefUnwindSafe>),
}

impl ReaderAt for Bytes {
    fn read_at(&self, to: &mut [u8], offset: u64) -> io::Result<usize> {
        match self {
            Self::File(file) => file.read_at(to, offset),
            Self::Memory(bytes) => (**bytes).as_ref().read_at(to, offset),
        }
    }
}

/// What tells a file from another that has taken its path.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Stamp {
    len: u64,
    modified: Option<SystemTime>,
    #[cfg(unix)]
    inode: u64,
}

impl Stamp {
    pub(super) fn of(file: &fs::Metadata) -> Self {
        Self {
            len: file.len(),
            modified: file.modified().ok(),
            #[cfg(unix)]
            inode: std::os::unix::fs::MetadataExt::ino(file),
        }
    }

    /// Whether `path` still leads to the file that was stamped.
    pub(super) fn is_at(self, path: &Path) -> bool {
        fs::metadata(path).is_ok_and(|found| Self::of(&found) == self)
    }
}

/// The file that a tensor lies in.
#[derive(Clone)]
pub(super) enum Handle {
    Open(Arc<Source>),
    /// Opened for each read: a checkpoint may have more shards than a process may keep open.
    Closed(Arc<(PathBuf, Stamp)>),
}

impl Handle {
    pub(super) fn open(&self) -> Outcome<Arc<Source>> {
        let (path, stamp) = match self {
            Self::Open(source) => return Ok(source.clone()),
            Self::Closed(closed) => &**closed,
        };
        match Source::open(path) {
            Ok(source) if source.stamp == *stamp => Ok(source),
            Err(fault) if stamp.is_at(path) => Err(fault),
            _ => refuse!(Io: "its shard was replaced or removed after the checkpoint was opened; open it again"),
        }
    }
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
        let stamp = Stamp::of(&file.metadata()?);
        Ok(Arc::new(Self { len: stamp.len, stamp, file: Bytes::File(file.into()) }))
    }

    pub(super) fn in_memory(bytes: Box<dyn AsRef<[u8]> + Send + Sync + RefUnwindSafe>) -> Arc<Self> {
        Arc::new(Self { len: (*bytes).as_ref().len() as u64, stamp: Stamp::default(), file: Bytes::Memory(bytes) })
    }

    pub(super) fn range(&self, range: Range<u64>) -> impl Read + use<'_> {
        RangeReader::new(&self.file, range)
    }

    /// [`read_tensor`] from bytes that lie in the file as they are, on several threads.
    pub(super) fn tensor(
        &self,
        dtype: DType,
        shape: &[usize],
        big_endian: bool,
        range: Range<u64>,
    ) -> Outcome<AnyTensor> {
        let mend = |bytes: &mut [u8]| {
            if big_endian != cfg!(target_endian = "big") {
                swap_byte_order(bytes, dtype);
            }
        };
        let array: Outcome<Array> = Array::from_file(Kind::of(dtype), shape, (&self.file, range), &mend);
        Ok(AnyTensor { raw: array?.into() })
    }
}

/// Lets `fill` read straight into a new tensor's own buffer.
pub(super) fn read_tensor(
    dtype: DType,
    shape: &[usize],
    big_endian: bool,
    fill: &mut dyn FnMut(&mut [u8]) -> io::Result<()>,
) -> Outcome<AnyTensor> {
    let mut filled = Ok(());
    let tensor = AnyTensor::from_bytes_with(dtype, shape, |bytes| {
        filled = fill(bytes);
        if big_endian != cfg!(target_endian = "big") {
            swap_byte_order(bytes, dtype);
        }
        Ok(())
    })?;
    Ok(filled.map(|()| tensor)?)
}

pub(crate) fn swap_byte_order(bytes: &mut [u8], dtype: DType) {
    // A complex number is two floats, each with its own byte order.
    let width = if dtype.is_complex() { dtype.size() / 2 } else { dtype.size() };
    bytes.chunks_exact_mut(width).for_each(<[u8]>::reverse);
}
