//! NumPy's `.npy` format: a header, then one array's data.

use super::npy_header;
use super::npy_header::Header;
use crate::io::contents::{Contents, Located, Place};
use crate::io::entry::Entry;
use crate::io::fault::{Outcome, refuse};
use crate::io::sink::{Data, Destination, Open, Sink};
use crate::io::source::{Handle, Source};
use std::io::Write;
use std::sync::Arc;

/// Calling `numpy.save` again on an open file appends an array: those after the first are `stem.1`, `stem.2` and so on.
pub(in crate::io) fn open(source: &Arc<Source>, stem: &str) -> Outcome<Contents> {
    let mut contents = Contents::default();
    let mut at = 0;
    while at < source.len {
        let name = if at == 0 { stem.to_owned() } else { format!("{stem}.{}", contents.tensors.len()) };
        let available = source.len - at;
        let Some(header) = npy_header::read(&mut source.range(at..source.len), available, &name)? else {
            refuse!("{available} bytes after the array's data belong to no array");
        };
        let start = at + header.len;
        at = start + data_len(&header, available)?;
        let Header { entry, order, .. } = header;
        contents.add(Located { entry, source: Handle::Open(source.clone()), place: Place::Plain(start..at), order })?;
    }
    Ok(contents)
}

/// The size of the data, which with its header must fit in `available` bytes. An unreadable array takes them all.
pub(in crate::io) fn data_len(Header { entry, len, .. }: &Header, available: u64) -> Outcome<u64> {
    let rest = available - len;
    let Some(dtype) = entry.dtype() else { return Ok(rest) };
    let needed = entry.byte_len()?;
    if needed > rest {
        refuse!("the file is truncated: {dtype} {:?} takes {needed} bytes, and only {rest} follow", entry.shape);
    }
    Ok(needed)
}

pub(in crate::io) struct Output(Destination);

impl Output {
    pub(in crate::io) fn create(open: Open<'_>, entries: &[Entry]) -> Outcome<Self> {
        let [entry] = entries else {
            refuse!(Value: "a .npy file holds one tensor, not {}; save as .npz or .safetensors", entries.len());
        };
        let header = npy_header::encode(entry).map_err(|fault| fault.within("tensor", &entry.name))?;
        let mut file = open()?;
        file.write_all(&header)?;
        Ok(Self(file))
    }
}

impl Sink for Output {
    fn write(&mut self, _: usize, _: &Entry, data: Data<'_>) -> Outcome<()> {
        data(&mut self.0)
    }

    fn commit(self: Box<Self>) -> Outcome<Vec<u8>> {
        Ok(self.0.commit()?)
    }
}
