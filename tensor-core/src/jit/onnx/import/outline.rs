//! A file without its large tensors, each of which is replaced by its place in the file.
//!
//! So weights are read once, straight into their arrays, and only after the graph has been accepted. The outline is
//! kept, and saving puts the weights back into it.

use super::super::wire::{Writer, varint};
use super::message::damaged;
use crate::error::{Error, ErrorKind, Result, bail};
use std::io::{self, Read, Seek, SeekFrom};

/// Our own fields of a tensor: where its bytes are in the file.
pub const OFFSET: u64 = 1001;
pub const LENGTH: u64 = 1002;

const MAX_BYTES: u64 = 1 << 30;
/// A shorter message is copied as it is.
const LARGE: u64 = 4096;
/// Each level of subgraphs takes three messages.
const MAX_DEPTH: usize = 100;

/// The messages that lead to tensors and to the names of values.
#[derive(Clone, Copy, PartialEq)]
pub enum Level {
    Model,
    Function,
    Graph,
    Node,
    Attribute,
    Tensor,
    /// The name and type of a value.
    Value,
}

impl Level {
    pub fn inner(self, field: u64) -> Option<Level> {
        match (self, field) {
            (Level::Model, 7) | (Level::Attribute, 6) => Some(Level::Graph),
            (Level::Model, 25) => Some(Level::Function),
            (Level::Graph, 1) | (Level::Function, 7) => Some(Level::Node),
            (Level::Node, 5) => Some(Level::Attribute),
            (Level::Graph | Level::Attribute, 5) => Some(Level::Tensor),
            (Level::Graph, 11..=13) | (Level::Function, 12) => Some(Level::Value),
            _ => None,
        }
    }
}

pub trait Stream: Read + Seek {}

impl<S: Read + Seek> Stream for S {}

pub fn io_error(error: io::Error) -> Error {
    Error::new(ErrorKind::Io, error.to_string()).with_source(error)
}

pub fn read(stream: &mut dyn Stream, len: u64) -> Result<Vec<u8>> {
    let mut start = Vec::new();
    stream.take(64).read_to_end(&mut start).and_then(|_| stream.rewind()).map_err(io_error)?;
    super::super::refuse_pointer(&start)?;
    Scanner { stream, at: 0, kept: 0 }.message(Level::Model, len, 0)
}

struct Scanner<'a> {
    stream: &'a mut dyn Stream,
    at: u64,
    kept: u64,
}

impl Scanner<'_> {
    fn message(&mut self, level: Level, end: u64, depth: usize) -> Result<Vec<u8>> {
        if depth > MAX_DEPTH {
            return Err(damaged("its graphs are nested too deeply"));
        }
        let mut out = Writer::default();
        while self.at < end {
            let start = out.0.len();
            let key = self.number(end, &mut out.0)?;
            let len = match key & 7 {
                _ if key >> 3 == 0 => return Err(damaged("a field has the number 0")),
                0 => self.number(end, &mut out.0).map(|_| 0)?,
                1 => 8,
                2 => self.number(end, &mut out.0)?,
                5 => 4,
                kind => return Err(damaged(format_args!("a field has the unknown wire type {kind}"))),
            };
            self.check_room(len, end)?;
            // A function that nothing calls is never loaded, and must be saved all the same.
            let inner = level.inner(key >> 3).filter(|&inner| inner != Level::Function);
            match (inner, key >> 3) {
                _ if len < LARGE => self.copy(len, &mut out.0)?,
                (Some(inner), field) => {
                    let message = self.message(inner, self.at + len, depth + 1)?;
                    out.0.truncate(start);
                    out.0.try_reserve(message.len() + 16).map_err(|_| no_memory())?;
                    out.bytes(field, message);
                }
                // Packed floats lie as raw data does.
                (None, 4 | 9 | 10) if level == Level::Tensor => {
                    out.0.truncate(start);
                    out.int(OFFSET, self.at as i64);
                    out.int(LENGTH, len as i64);
                    self.at = self.stream.seek(SeekFrom::Start(self.at + len)).map_err(io_error)?;
                }
                _ => self.copy(len, &mut out.0)?,
            }
        }
        Ok(out.0)
    }

    fn check_room(&self, len: u64, end: u64) -> Result<()> {
        match end - self.at {
            left if left < len => {
                Err(damaged(format_args!("it is truncated: a field needs {len} bytes and {left} are left")))
            }
            _ => Ok(()),
        }
    }

    /// Copies a number, and gives its value.
    fn number(&mut self, end: u64, out: &mut Vec<u8>) -> Result<u64> {
        let start = out.len();
        while out.len() == start || out[out.len() - 1] >= 0x80 && out.len() < start + 10 {
            self.check_room(1, end)?;
            self.copy(1, out)?;
        }
        varint(&mut &out[start..]).map_err(damaged)
    }

    fn copy(&mut self, len: u64, out: &mut Vec<u8>) -> Result<()> {
        (self.at, self.kept) = (self.at + len, self.kept + len);
        if self.kept > MAX_BYTES {
            bail!(Format, "it holds more than 1 GiB beside its weights, which is the limit");
        }
        let start = out.len();
        out.try_reserve(len as usize).map_err(|_| no_memory())?;
        out.resize(start + len as usize, 0);
        self.stream.read_exact(&mut out[start..]).map_err(io_error)
    }
}

fn no_memory() -> Error {
    Error::new(ErrorKind::Memory, "there is not enough memory for its graph")
}
