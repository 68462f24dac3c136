//! What a format is given to write, and where that goes.

use super::atomic::AtomicFile;
use super::entry::Entry;
use super::fault::Outcome;
use std::io::{self, Cursor, Seek, SeekFrom, Write};

/// Writes one tensor's little-endian, row-major bytes.
pub(super) type Data<'a> = &'a mut dyn FnMut(&mut dyn Write) -> Outcome<()>;

/// A format's side of a `Writer`. It gets each entry once, in any order.
pub(super) trait Sink: Send + Sync {
    fn write(&mut self, index: usize, entry: &Entry, data: Data<'_>) -> Outcome<()>;
    /// As [`Destination::commit`].
    fn commit(self: Box<Self>) -> Outcome<Vec<u8>>;
}

pub(super) enum Destination {
    File(AtomicFile),
    Memory(Cursor<Vec<u8>>),
}

impl Destination {
    /// Gives the bytes that were written to memory. A file is put in place, and gives none.
    pub(super) fn commit(self) -> io::Result<Vec<u8>> {
        match self {
            Self::File(file) => file.commit().map(|()| Vec::new()),
            Self::Memory(cursor) => Ok(cursor.into_inner()),
        }
    }
}

impl Write for Destination {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let cursor = match self {
            Self::File(file) => return file.write(bytes),
            Self::Memory(cursor) => cursor,
        };
        // A cursor that is refused memory ends the process.
        let end = usize::try_from(cursor.position() + bytes.len() as u64).unwrap_or(usize::MAX);
        let written = cursor.get_mut();
        let more = end.saturating_sub(written.len());
        written.try_reserve(more).or_else(|_| written.try_reserve_exact(more))?;
        cursor.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Seek for Destination {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        match self {
            Self::File(file) => file.seek(to),
            Self::Memory(cursor) => cursor.seek(to),
        }
    }
}

/// Called once the entries are known to fit the format, so that a save that is refused touches no file.
pub(super) type Open<'a> = &'a dyn Fn() -> io::Result<Destination>;
