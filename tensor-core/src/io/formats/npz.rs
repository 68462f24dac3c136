//! NumPy's `.npz` format: a zip archive of `.npy` files. Our metadata goes in the archive's comment, which NumPy
//! ignores.

use super::format::PICKLE;
use super::safetensors::check_disjoint;
use super::zip_writer::ZipWriter;
use super::{npy, npy_header};
use crate::ErrorKind;
use crate::io::atomic::AtomicFile;
use crate::io::contents::{Contents, Located, Order, Place};
use crate::io::entry::{Entry, Stored};
use crate::io::fault::{Fault, Outcome, refuse};
use crate::io::sink::{Data, Sink};
use crate::io::source::{Handle, Source};
use crate::io::zipped::Member;
use crate::io::{Metadata, json};
use flate2::CrcReader;
use rawzip::ZipLocator;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

/// Marks an archive comment as metadata.
const COMMENT_PREFIX: &str = "metadata:";

impl From<rawzip::Error> for Fault {
    fn from(error: rawzip::Error) -> Self {
        let message = format!("the zip archive is truncated or damaged: {error}");
        match error.into_kind() {
            rawzip::ErrorKind::IO(error) => error.into(),
            _ => Self::new(ErrorKind::Format, message),
        }
    }
}

pub(in crate::io) fn open(source: &Arc<Source>) -> Outcome<Contents> {
    let mut buffer = vec![0; rawzip::MAX_CENTRAL_DIRECTORY_RECORD_SIZE];
    let archive =
        ZipLocator::new().locate_in_reader(&source.file, &mut buffer, source.len).map_err(|(_, error)| error)?;

    let mut members = Vec::new();
    let mut count = 0;
    let mut records = archive.entries(&mut buffer);
    while let Some(record) = records.next_entry()? {
        count += 1;
        Contents::check_count(count)?;
        let path = String::from_utf8_lossy(record.file_path().as_bytes()).into_owned();
        if path == "data.pkl" || path.ends_with("/data.pkl") {
            refuse!("{PICKLE}");
        }
        // Folders, and what macOS adds when it zips one.
        if record.is_dir() || path.starts_with("__MACOSX/") {
            continue;
        }
        let range = archive.get_entry(record.wayfinder())?.compressed_data_range();
        members
            .push((Member::new(&record, range, source.len).map_err(|fault| fault.within("zip entry", &path))?, path));
    }
    // Old writers let the 16-bit count wrap, so only a shortfall proves damage.
    if (count as u64) < archive.entries_hint() {
        refuse!("the zip archive is damaged: it claims {} entries and holds {count}", archive.entries_hint());
    }
    check_disjoint(members.iter().map(|(member, path)| (member.range.clone(), path.clone())).collect())?;

    let mut comment = Vec::new();
    archive.comment().read_to_end(&mut comment)?;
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
    pub(in crate::io) fn create(path: &Path, entries: &[Entry], metadata: &Metadata, compress: bool) -> Outcome<Self> {
        for entry in entries {
            npy_header::encode(entry).and(member_path(&entry.name)).map_err(|f| f.within("tensor", &entry.name))?;
        }
        let comment =
            if metadata.is_empty() { String::new() } else { COMMENT_PREFIX.to_owned() + &json::object(metadata) };
        if comment.len() > usize::from(u16::MAX) {
            refuse!(Value: "the metadata takes {} bytes, and .npz holds 65535; save as .safetensors", comment.len());
        }
        Ok(Self { archive: ZipWriter::new(AtomicFile::create(path)?), comment, compress })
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

    fn commit(self: Box<Self>) -> Outcome<()> {
        Ok(self.archive.commit(&self.comment)?)
    }
}
