//! An open file, and the way from a range of its bytes to a tensor.

use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use rawzip::{FileReader, RangeReader};

use super::entry::Entry;
use super::fault::{Fault, Outcome, refuse};
use super::npz::Member;
use crate::{AnyTensor, DType};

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

/// A tensor of an open file. Whoever makes one has checked that the file can hold it.
pub(super) struct Located {
    pub(super) entry: Entry,
    pub(super) source: Arc<Source>,
    pub(super) place: Place,
    pub(super) order: Order,
}

pub(super) enum Place {
    Plain(Range<u64>),
    /// A `.npy` file in a zip archive, whose data follows a header of this many bytes.
    Zipped(Member, u64),
}

/// How stored data differs from little-endian and row-major.
#[derive(Clone, Copy, Default)]
pub(super) struct Order {
    pub(super) big_endian: bool,
    pub(super) fortran: bool,
}

impl Located {
    pub(super) fn read(&self) -> Outcome<AnyTensor> {
        match &self.place {
            Place::Plain(range) => self.decode(&mut self.source.range(range.clone())),
            Place::Zipped(member, header) => {
                self.entry.readable_dtype()?;
                member.read(&self.source, *header, |data| self.decode(data))
            }
        }
    }

    /// Reads straight into the tensor's own buffer. Fortran order becomes a view, so nothing is held twice.
    fn decode(&self, data: &mut dyn Read) -> Outcome<AnyTensor> {
        let dtype = self.entry.readable_dtype()?;
        let mut shape = self.entry.shape.clone();
        if self.order.fortran {
            shape.reverse();
        }
        let mut filled: io::Result<()> = Ok(());
        let tensor = AnyTensor::from_bytes_with(dtype, &shape, |bytes| {
            filled = data.read_exact(bytes);
            if self.order.big_endian != cfg!(target_endian = "big") {
                swap_byte_order(bytes, dtype);
            }
            Ok(())
        })?;
        filled.map_err(Fault::from)?;
        if !self.order.fortran {
            return Ok(tensor);
        }
        let (array, reversed) = (&tensor.raw.array, (0..shape.len()).rev().collect::<Vec<_>>());
        Ok(AnyTensor { raw: array.view(array.layout().permute(&reversed)).into() })
    }
}

pub(crate) fn swap_byte_order(bytes: &mut [u8], dtype: DType) {
    // A complex number is two floats, each with its own byte order.
    let width = if dtype.is_complex() { dtype.size() / 2 } else { dtype.size() };
    bytes.chunks_exact_mut(width).for_each(<[u8]>::reverse);
}
