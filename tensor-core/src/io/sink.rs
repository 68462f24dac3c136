//! What a format is given to write.

use super::entry::Entry;
use super::fault::Outcome;
use std::io::Write;

/// Writes one tensor's little-endian, row-major bytes.
pub(super) type Data<'a> = &'a mut dyn FnMut(&mut dyn Write) -> Outcome<()>;

/// A format's side of a `Writer`. It gets each entry once, in any order.
pub(super) trait Sink: Send + Sync {
    fn write(&mut self, index: usize, entry: &Entry, data: Data<'_>) -> Outcome<()>;
    fn commit(self: Box<Self>) -> Outcome<()>;
}
