//! What the headers of a file say: which tensors it has, and where.

use crate::io::Metadata;
use crate::io::entry::Entry;
use crate::io::fault::{Fault, Outcome, Quoted, refuse};
use crate::io::limits::MAX_ENTRIES;
use crate::io::source::{Handle, swap_byte_order};
use crate::io::zipped::Member;
use crate::tensor::AnyTensor;
use indexmap::IndexMap;
use std::io::{self, Read};
use std::ops::Range;

/// What the headers of a file say.
#[derive(Default)]
pub(super) struct Contents {
    pub(super) tensors: IndexMap<String, Located>,
    pub(super) metadata: Metadata,
}

impl Contents {
    pub(super) fn new(metadata: Metadata) -> Self {
        Self { tensors: IndexMap::new(), metadata }
    }

    pub(super) fn check_count(tensors: usize) -> Outcome<()> {
        if tensors > MAX_ENTRIES {
            refuse!("it has more entries than the limit of {MAX_ENTRIES}");
        }
        Ok(())
    }

    pub(super) fn add(&mut self, tensor: Located) -> Outcome<()> {
        Self::check_count(self.tensors.len() + 1)?;
        if self.tensors.try_reserve(1).is_err() {
            refuse!(Memory: "there is not enough memory to list its tensors");
        }
        match self.tensors.insert(tensor.entry.name.clone(), tensor) {
            Some(twin) => refuse!("two tensors are named {}", Quoted(&twin.entry.name)),
            None => Ok(()),
        }
    }
}

/// A tensor of an open file. Whoever makes one has checked that the file can hold it.
pub(super) struct Located {
    pub(super) entry: Entry,
    pub(super) source: Handle,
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
        self.entry.readable_dtype()?;
        let source = self.source.open()?;
        match &self.place {
            Place::Plain(range) => self.decode(&mut source.range(range.clone())),
            Place::Zipped(member, header) => member.read(&source, *header, |data| self.decode(data)),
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
