//! The protocol buffer wire format: as much of it as ONNX files use.
//!
//! `prost` would link `bytes`, whose `PartialOrd` impls make `name < "b".into()` ambiguous in every user's crate.

/// Writes one message. Fields go in ascending order, as other writers would put them.
#[derive(Default)]
pub(super) struct Writer(pub Vec<u8>);

impl Writer {
    fn varint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
    }

    pub fn int(&mut self, field: u64, value: i64) {
        self.varint(field << 3);
        self.varint(value as u64);
    }

    pub fn float(&mut self, field: u64, value: f32) {
        self.varint(field << 3 | 5);
        self.0.extend(value.to_le_bytes());
    }

    /// Starts a field whose `len` bytes the caller writes next.
    pub fn header(&mut self, field: u64, len: usize) {
        self.varint(field << 3 | 2);
        self.varint(len as u64);
    }

    pub fn bytes(&mut self, field: u64, value: impl AsRef<[u8]>) {
        self.header(field, value.as_ref().len());
        self.0.extend_from_slice(value.as_ref());
    }

    pub fn message(&mut self, field: u64, write: impl FnOnce(&mut Writer)) {
        let mut inner = Writer::default();
        write(&mut inner);
        self.bytes(field, inner.0);
    }
}

/// A field's value, borrowed from the file.
#[derive(Clone, Copy)]
pub(super) enum Field<'a> {
    Int(i64),
    Bytes(&'a [u8]),
    #[cfg_attr(not(feature = "onnx"), allow(dead_code, reason = "our own files are read without their floats"))]
    Fixed(&'a [u8]),
}

impl<'a> Field<'a> {
    pub fn int(self) -> Result<i64, String> {
        match self {
            Self::Int(value) => Ok(value),
            _ => Err("a field that should be a number is not".into()),
        }
    }

    pub fn bytes(self) -> Result<&'a [u8], String> {
        match self {
            Self::Bytes(value) => Ok(value),
            _ => Err("a field that should have a length does not".into()),
        }
    }

    pub fn text(self) -> Result<&'a str, String> {
        str::from_utf8(self.bytes()?).map_err(|_| "a name is not UTF-8".into())
    }
}

/// The fields of a message, with their numbers. It ends after an error, and allocates nothing.
pub(super) struct Fields<'a> {
    pub rest: &'a [u8],
}

pub(super) fn fields(message: &[u8]) -> Fields<'_> {
    Fields { rest: message }
}

impl<'a> Iterator for Fields<'a> {
    type Item = Result<(u64, Field<'a>), String>;

    fn next(&mut self) -> Option<Self::Item> {
        (!self.rest.is_empty()).then(|| field(&mut self.rest).inspect_err(|_| self.rest = &[]))
    }
}

fn field<'a>(rest: &mut &'a [u8]) -> Result<(u64, Field<'a>), String> {
    let key = varint(rest)?;
    let value = match key & 7 {
        _ if key >> 3 == 0 => return Err("a field has the number 0".into()),
        0 => Field::Int(varint(rest)? as i64),
        1 => Field::Fixed(take(rest, 8)?),
        2 => {
            let len = varint(rest)?;
            Field::Bytes(take(rest, len)?)
        }
        5 => Field::Fixed(take(rest, 4)?),
        kind => return Err(format!("a field has the unknown wire type {kind}")),
    };
    Ok((key >> 3, value))
}

pub(super) fn for_each_field<'a>(
    message: &'a [u8],
    mut visit: impl FnMut(u64, Field<'a>) -> Result<(), String>,
) -> Result<(), String> {
    fields(message).try_for_each(|field| field.and_then(|(number, value)| visit(number, value)))
}

pub(super) fn varint(rest: &mut &[u8]) -> Result<u64, String> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = take(rest, 1)?[0];
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok(value);
        }
    }
    Err("a number is longer than ten bytes".into())
}

fn take<'a>(rest: &mut &'a [u8], len: u64) -> Result<&'a [u8], String> {
    let left = rest.len();
    let taken = usize::try_from(len).ok().and_then(|len| rest.split_off(..len));
    taken.ok_or_else(|| format!("it is truncated: a field needs {len} bytes and {left} are left"))
}
