//! Writes an imported model again: its own graph and metadata, with the weights as they are now.

use super::super::MOST_BYTES;
use super::super::wire::{Field, Writer, fields};
use super::message::{Message, damaged};
use super::outline::{self, LENGTH, Level, OFFSET};
use super::{Content, Model, stored};
use crate::backend::{Array, with_room};
use crate::error::{Result, bail};
use crate::io::write_atomically;
use std::io::{self, BufReader, Write};
use std::path::Path;

/// A smaller tensor stays in the model's file, where other runtimes need it to work out shapes.
const LEAST_EXTERNAL: usize = 1024;

/// A file's contents, which hold arrays in place of copies of their bytes.
#[derive(Default)]
struct Parts(Vec<Part>);

enum Part {
    Bytes(Vec<u8>),
    Array(Array),
}

impl Parts {
    fn len(&self) -> u64 {
        let len = |part: &Part| match part {
            Part::Bytes(bytes) => bytes.len(),
            Part::Array(array) => array.numel() * array.dtype().size(),
        };
        self.0.iter().map(|part| len(part) as u64).sum()
    }

    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        self.0.iter().try_for_each(|part| match part {
            Part::Bytes(bytes) => out.write_all(bytes),
            Part::Array(array) => {
                out.write_all(array.host().map_err(io::Error::other)?.bytes().expect("it is contiguous"))
            }
        })
    }

    fn nest(&mut self, field: u64, inner: Parts) {
        let mut header = Writer::default();
        header.header(field, inner.len() as usize);
        self.0.push(Part::Bytes(header.0));
        self.0.extend(inner.0);
    }
}

struct Saver<'a> {
    model: &'a Model,
    weights: &'a [Array],
    /// The name of the file of external data, what it holds, and its length.
    external: Option<(&'a str, Parts, u64)>,
}

impl Saver<'_> {
    fn message(&mut self, level: Level, message: &[u8]) -> Result<Parts> {
        let offset = message.as_ptr().addr().wrapping_sub(self.model.outline.as_ptr().addr());
        let content = match self.model.contents.get(&offset).filter(|_| level == Level::Tensor) {
            Some(Content::Weight(at)) => Some(&self.weights[*at]),
            Some(Content::Fixed(array)) => Some(array),
            None if level == Level::Tensor && !stored::is_inline(Message::new(message)?)? => {
                bail!(Format, "it has a large tensor that no node uses, which was not loaded")
            }
            None => None,
        };
        let (mut parts, mut fields) = (Parts::default(), fields(message));
        while let (before, Some(field)) = (fields.rest, fields.next()) {
            match field.map_err(damaged)? {
                (4..=7 | 9..=11 | 13 | 14 | OFFSET | LENGTH, _) if content.is_some() => {}
                (number, Field::Bytes(inner)) if level.inner(number).is_some() => {
                    parts.nest(number, self.message(level.inner(number).unwrap_or(level), inner)?);
                }
                _ => parts.0.push(Part::Bytes(before[..before.len() - fields.rest.len()].into())),
            }
        }
        let Some(array) = content else { return Ok(parts) };
        let len = array.numel() * array.dtype().size();
        let Some((name, data, end)) = self.external.as_mut().filter(|_| len >= LEAST_EXTERNAL) else {
            parts.nest(9, Parts(vec![Part::Array(array.clone())]));
            return Ok(parts);
        };
        // Other runtimes map the data, and need it aligned.
        let (start, mut place) = (end.next_multiple_of(64), Writer::default());
        data.0.extend([Part::Bytes(vec![0; (start - *end) as usize]), Part::Array(array.clone())]);
        *end = start + len as u64;
        for (key, value) in [("location", *name), ("offset", &start.to_string()), ("length", &len.to_string())] {
            place.message(13, |entry| {
                entry.bytes(1, key);
                entry.bytes(2, value);
            });
        }
        place.int(14, 1);
        parts.0.push(Part::Bytes(place.0));
        Ok(parts)
    }
}

impl Model {
    /// The model's file, and that of its external data if it is given a name.
    fn encode(&self, weights: &[Array], external: Option<&str>) -> Result<(Parts, Parts)> {
        let mut stored = Vec::new();
        for (own, given) in self.weights.iter().zip(weights) {
            if own.array.shape() != given.shape() {
                bail!(
                    Shape,
                    "the weight {:?} must have shape {:?}, not {:?}",
                    own.name,
                    own.array.shape(),
                    given.shape()
                );
            }
            stored.push(if given.dtype() == own.array.dtype() {
                given.clone()
            } else {
                given.cast(own.array.dtype())?
            });
        }
        let mut saver =
            Saver { model: self, weights: &stored, external: external.map(|name| (name, Parts::default(), 0)) };
        let file = saver.message(Level::Model, &self.outline)?;
        Ok((file, saver.external.map(|(_, data, _)| data).unwrap_or_default()))
    }

    /// The file, with an array for each of the [`weights`](Self::weights).
    pub fn to_bytes(&self, weights: &[Array]) -> Result<Vec<u8>> {
        let (file, _) = self.encode(weights, None)?;
        if file.len() > MOST_BYTES as u64 {
            bail!(Format, "it takes {} bytes, and one ONNX file holds 2 GiB at most; save it to a path", file.len());
        }
        let mut bytes = with_room(file.len() as usize)?;
        file.write(&mut bytes).map_err(outline::io_error)?;
        Ok(bytes)
    }

    /// Past 2 GiB the weights go into a file beside `path`. If that fails, a model that was there stays whole.
    pub fn save(&self, path: &Path, weights: &[Array]) -> Result<()> {
        self.save_within(path, weights, MOST_BYTES as u64)
    }

    fn save_within(&self, path: &Path, weights: &[Array], limit: u64) -> Result<()> {
        let within = |error: crate::Error| error.within(format_args!("can't save {}", path.display()));
        let (file, _) = self.encode(weights, None).map_err(within)?;
        if file.len() <= limit {
            return write_atomically(path, |out| file.write(out));
        }
        // The old model must keep its data until it is replaced, so two names take turns.
        let stem = path.file_name().unwrap_or_default().to_string_lossy();
        let [first, second] = [format!("{stem}.data"), format!("{stem}.2.data")];
        let old = stored::open(path).and_then(|(file, len)| outline::read(&mut BufReader::new(file), len));
        let is_used =
            |name: &str| old.as_ref().is_ok_and(|old| old.windows(name.len()).any(|at| at == name.as_bytes()));
        let (name, other) = if is_used(&first) { (second, first) } else { (first, second) };
        let (file, data) = self.encode(weights, Some(&name)).map_err(within)?;
        write_atomically(&path.with_file_name(&name), |out| data.write(out))?;
        write_atomically(path, |out| file.write(out))?;
        if is_used(&other) {
            // The new model is whole without it.
            _ = std::fs::remove_file(path.with_file_name(other));
        }
        Ok(())
    }
}
