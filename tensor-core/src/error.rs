//! The one error type.

use std::fmt;

/// The result of whatever can fail on outside data.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in a message that names the op or file and the cause.
///
/// `Debug` prints the message too, so that `fn main() -> Result<()>` and `unwrap` read well.
#[non_exhaustive]
pub struct Error(Box<Details>);

struct Details {
    kind: ErrorKind,
    message: String,
    source: Option<Box<dyn std::error::Error + Send + Sync>>,
}

/// The broad cause of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Shapes that don't go together, a missing axis, or too many elements.
    Shape,
    /// An index out of range, or a missing name.
    Index,
    /// A value that an op or a dtype can't take.
    Value,
    /// An unknown or unexpected dtype.
    DType,
    /// The system refused memory.
    Memory,
    /// A gradient can't be computed.
    Autograd,
    /// The system failed to read or write a file.
    Io,
    /// A file's contents are damaged or not supported.
    Format,
    /// A function can't be kept as a static program.
    Trace,
    /// A device is missing or has failed, or tensors are on different ones.
    Device,
}

impl Error {
    #[cold]
    #[inline(never)]
    pub(crate) fn formatted(kind: ErrorKind, message: fmt::Arguments) -> Error {
        Error::new(kind, fmt::format(message))
    }

    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Error {
        Error(Box::new(Details { kind, message: message.into(), source: None }))
    }

    pub(crate) fn with_source(mut self, source: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Error {
        self.0.source = Some(source.into());
        self
    }

    /// Puts the op, file or line that the error came from in front of the message.
    #[cold]
    pub(crate) fn within(mut self, context: impl fmt::Display) -> Error {
        self.0.message = format!("{context}: {}", self.0.message);
        self
    }

    /// Puts a remark after the message.
    #[cold]
    pub(crate) fn noting(mut self, remark: impl fmt::Display) -> Error {
        self.0.message = format!("{}{remark}", self.0.message);
        self
    }

    /// The broad cause.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.0.source.as_deref()?)
    }
}

/// `bail!(Shape, "format {string}")` returns an [`Error`] of that kind.
macro_rules! bail {
    ($kind:ident, $($message:tt)*) => {
        return Err($crate::Error::formatted($crate::ErrorKind::$kind, format_args!($($message)*)))
    };
}
pub(crate) use bail;

/// Turns an op's `try_` form into the one that panics at the caller's line.
pub(crate) trait OrPanic<T> {
    fn or_panic(self) -> T;
}

impl<T> OrPanic<T> for Result<T> {
    #[inline]
    #[track_caller]
    fn or_panic(self) -> T {
        match self {
            Ok(value) => value,
            Err(error) => raise(error),
        }
    }
}

#[cold]
#[track_caller]
fn raise(error: Error) -> ! {
    panic!("{error}")
}
