//! NumPy's `.npz` format: a zip archive of `.npy` files. Our metadata goes in the archive's comment, which NumPy
//! ignores.

use super::archive::Archive;
use super::zip_writer::ZipWriter;
use super::{npy, npy_header};
use crate::io::contents::{Contents, Located, Order, Place};
use crate::io::entry::{Entry, Stored};
use crate::io::fault::{Outcome, refuse};
use crate::io::sink::{Data, Open, Sink};
use crate::io::source::{Handle, Source};
use crate::io::zipped::Member;
use crate::io::{Metadata, json};
use flate2::CrcReader;
use std::sync::Arc;

/// Marks an archive comment as metadata.
const COMMENT_PREFIX: &str = "metadata:";

pub(in crate::io) fn open(source: &Arc<Source>, Archive { members, comment }: Archive) -> Outcome<Contents> {
    let mut contents = Contents::new(parse_comment(&comment));
    for (member, path) in members {
        contents.add(locate(member, source, &path).map_err(|fault| fault.within("zip entry", &path))?)?;
    }
    Ok(contents)
}

/// Other programs write comments too, so one that is not ours is no error.
fn parse_comment(comment: &[u8]) -> Metadata {
    let Some(mut text) = comment.strip_prefix(COMMENT_PREFIX.as_bytes()) else { return Metadata::new() };
    let mut metadata = Metadata::new();
    let parsed =
        json::parse(&mut text, "metadata", &mut |key, json| json.string().map(|value| _ = metadata.insert(key, value)));
    if parsed.is_ok() { metadata } else { Metadata::new() }
}

/// The path in the archive from which NumPy gets `name` back.
fn member_path(name: &str) -> Outcome<String> {
    let path = format!("{name}.npy");
    if path.len() > usize::from(u16::MAX) || path.contains('\0') || path.starts_with("__MACOSX/") {
        refuse!(Value: "this name can't be a path in a zip archive; rename the tensor, or save as .safetensors");
    }
    Ok(path)
}

fn locate(member: Member, source: &Arc<Source>, path: &str) -> Outcome<Located> {
    let stem = path.strip_suffix(".npy");
    let name = stem.unwrap_or(path);
    let (entry, order, header_len) = match npy_header::read(&mut member.contents(source), member.len, name)? {
        Some(header) => {
            let extra = member.len - header.len - npy::data_len(&header, member.len)?;
            if extra > 0 {
                refuse!("{extra} bytes after the array's data belong to no array");
            }
            // Callers skip unknown dtypes without reading them, so damage that looks like one must show now.
            if header.entry.dtype().is_none() {
                member.verify(CrcReader::new(member.contents(source)))?;
            }
            (header.entry, header.order, header.len)
        }
        None if stem.is_some() => refuse!("the data is damaged: it does not start as a .npy array does"),
        None => {
            let stored = Stored::Unreadable { dtype: "none".into(), reason: "this zip entry is not a .npy array" };
            (Entry { name: name.to_owned(), stored, shape: Vec::new() }, Order::default(), 0)
        }
    };
    Ok(Located { entry, source: Handle::Open(source.clone()), place: Place::Zipped(member, header_len), order })
}

pub(in crate::io) struct Output {
    archive: ZipWriter,
    comment: String,
    compress: bool,
}

impl Output {
    pub(in crate::io) fn create(
        open: Open<'_>,
        entries: &[Entry],
        metadata: &Metadata,
        compress: bool,
    ) -> Outcome<Self> {
        for entry in entries {
            npy_header::encode(entry).and(member_path(&entry.name)).map_err(|f| f.within("tensor", &entry.name))?;
        }
        let comment =
            if metadata.is_empty() { String::new() } else { COMMENT_PREFIX.to_owned() + &json::object(metadata) };
        if comment.len() > usize::from(u16::MAX) {
            refuse!(Value: "the metadata takes {} bytes, and .npz holds 65535; save as .safetensors", comment.len());
        }
        Ok(Self { archive: ZipWriter::new(open()?), comment, compress })
    }
}

impl Sink for Output {
    fn write(&mut self, _: usize, entry: &Entry, data: Data<'_>) -> Outcome<()> {
        let header = npy_header::encode(entry)?;
        let len = header.len() as u64 + entry.byte_len()?;
        self.archive.add(&member_path(&entry.name)?, len, self.compress, &mut |out| {
            out.write_all(&header)?;
            data(out)
        })
    }

    fn commit(self: Box<Self>) -> Outcome<Vec<u8>> {
        Ok(self.archive.commit(&self.comment)?)
    }
}
