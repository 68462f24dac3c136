//! What went wrong inside a file, before the path and the action are added.

use std::fmt::{self, Write};
use std::io;
use std::path::Path;

use crate::{Error, ErrorKind};

pub(super) type Outcome<T> = Result<T, Fault>;

/// Stands for the path, in errors about bytes that are in no file.
pub(super) const IN_MEMORY: &str = "the bytes";

pub(super) struct Fault {
    kind: ErrorKind,
    message: String,
    source: Option<io::Error>,
}

/// Returns a [`Fault`], of kind `Format` unless another is named first.
macro_rules! refuse {
    ($kind:ident: $($message:tt)+) => {
        return Err($crate::io::fault::Fault::new($crate::ErrorKind::$kind, format!($($message)+)))
    };
    ($($message:tt)+) => {
        refuse!(Format: $($message)+)
    };
}
pub(super) use refuse;

impl Fault {
    pub(super) fn new(kind: ErrorKind, message: String) -> Self {
        Self { kind, message, source: None }
    }

    /// Says in which part of the file the fault lies: `part` is "tensor", "shard" or the like.
    pub(super) fn within(self, part: &str, name: &str) -> Self {
        Self { message: format!("{part} {}: {}", Quoted(name), self.message), ..self }
    }

    pub(super) fn advising(self, advice: &str) -> Self {
        Self { message: format!("{}. {advice}", self.message), ..self }
    }

    /// Whether the process, or the system, may open no more files.
    pub(super) fn lacks_descriptors(&self) -> bool {
        // ENFILE and EMFILE, which have these numbers on every Unix.
        cfg!(unix) && matches!(self.source.as_ref().and_then(io::Error::raw_os_error), Some(23 | 24))
    }

    pub(super) fn loading(self, path: &Path) -> Error {
        self.into_error("load", path)
    }

    pub(super) fn saving(self, path: &Path) -> Error {
        self.into_error("save", path)
    }

    fn into_error(self, action: &str, path: &Path) -> Error {
        let message = format!("cannot {action} {}: {}", printable(&path.to_string_lossy()), self.message);
        let error = Error::new(self.kind, message);
        match self.source {
            Some(source) => error.with_source(source),
            None => error,
        }
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        // Decoders report bad data as I/O errors, but only the system's have a code.
        match error.kind() {
            io::ErrorKind::UnexpectedEof => Self::new(ErrorKind::Format, "the data is truncated".into()),
            io::ErrorKind::InvalidInput | io::ErrorKind::InvalidData if error.raw_os_error().is_none() => {
                Self::new(ErrorKind::Format, format!("the data is damaged: {error}"))
            }
            io::ErrorKind::OutOfMemory if error.raw_os_error().is_none() => {
                Self::new(ErrorKind::Memory, error.to_string())
            }
            _ => Self { kind: ErrorKind::Io, message: error.to_string(), source: Some(error) },
        }
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::new(error.kind(), error.to_string())
    }
}

/// Text from a file, made safe for a terminal: quoted, escaped and cut short.
pub(super) struct Quoted<'a>(pub &'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = shorten(self.0, 200);
        write!(f, "{shown:?}")?;
        if shown.len() < self.0.len() { f.write_char('…') } else { Ok(()) }
    }
}

/// `text` with its control characters escaped.
pub(super) fn printable(text: &str) -> String {
    let mut shown = String::new();
    for c in text.chars() {
        if c.is_control() { shown.extend(c.escape_debug()) } else { shown.push(c) }
    }
    shown
}

/// At most the first `bytes` bytes of `text`.
pub(super) fn shorten(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}
