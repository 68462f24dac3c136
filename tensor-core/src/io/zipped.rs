//! A file in a zip archive.

use crate::AnyTensor;
use crate::io::fault::{Outcome, refuse};
use crate::io::source::Source;
use flate2::CrcReader;
use flate2::read::DeflateDecoder;
use rawzip::{CompressionMethod, ZipFileHeaderRecord};
use std::io::{self, Read};
use std::ops::Range;

/// Deflate spends at least two bits on a run of 258 bytes.
const MAX_DEFLATE_RATIO: u64 = 1032;

/// Up to this ratio the file's own size justifies an allocation. Beyond it the data is first inflated into nothing, to
/// see that it is there.
const TRUSTED_RATIO: u64 = 4;

/// What a read does about the checksum of a tensor's data.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Checksums {
    Verified,
    Ignored,
}

/// A file in the archive.
#[derive(Clone)]
pub(super) struct Member {
    pub(super) range: Range<u64>,
    pub(super) deflated: bool,
    pub(super) len: u64,
    pub(super) crc: u32,
}

impl Member {
    pub(super) fn new(record: &ZipFileHeaderRecord<'_>, (start, end): (u64, u64), file_len: u64) -> Outcome<Self> {
        if record.flags().is_encrypted() {
            refuse!("it is encrypted");
        }
        let deflated = match record.compression_method() {
            CompressionMethod::STORE => false,
            CompressionMethod::DEFLATE => true,
            other => refuse!("its compression method is {other}, and only stored and deflated entries load"),
        };
        let (stored, len) = (end - start, record.uncompressed_size_hint());
        if end > file_len {
            refuse!("it claims {stored} bytes from byte {start}, more than a file of {file_len} can hold");
        }
        if len > stored.saturating_mul(if deflated { MAX_DEFLATE_RATIO } else { 1 }) {
            refuse!("it claims {len} bytes, more than its {stored} bytes in the archive can hold");
        }
        Ok(Self { range: start..end, deflated, len, crc: record.crc32() })
    }

    pub(super) fn contents<'a>(&self, source: &'a Source) -> Box<dyn Read + 'a> {
        let stored = source.range(self.range.clone());
        if self.deflated {
            Box::new(DeflateDecoder::new(stored).take(self.len))
        } else {
            Box::new(stored.take(self.len))
        }
    }

    /// A range of the contents.
    pub(super) fn part<'a>(&self, source: &'a Source, range: Range<u64>) -> io::Result<Box<dyn Read + 'a>> {
        if !self.deflated {
            return Ok(Box::new(source.range(self.range.start + range.start..self.range.start + range.end)));
        }
        let mut contents = self.contents(source);
        io::copy(&mut (&mut contents).take(range.start), &mut io::sink())?;
        Ok(Box::new(contents.take(range.end - range.start)))
    }

    /// Hands what follows the header to `decode`, then verifies the checksum.
    pub(super) fn read(
        &self,
        source: &Source,
        header: u64,
        checksums: Checksums,
        decode: impl FnOnce(&mut dyn Read) -> Outcome<AnyTensor>,
    ) -> Outcome<AnyTensor> {
        if self.len / TRUSTED_RATIO > self.range.end - self.range.start {
            let found = io::copy(&mut self.contents(source), &mut io::sink())?;
            if found < self.len {
                refuse!("its zip entry claims {} bytes, but holds only {found}", self.len);
            }
        }
        let mut contents = CrcReader::new(self.contents(source));
        io::copy(&mut (&mut contents).take(header), &mut io::sink())?;
        let tensor = decode(&mut contents)?;
        if checksums == Checksums::Verified && !self.matches(contents)? {
            refuse!(
                "the data is damaged: its checksum does not match. If it was edited in place, as through a shared mmap, \
                 `io::Reader::open(path)?.ignore_checksums()` reads it all the same"
            );
        }
        Ok(tensor)
    }

    /// Reads what is left of `contents`, and compares the checksum of the whole.
    pub(super) fn verify(&self, contents: CrcReader<impl Read>) -> Outcome<()> {
        if !self.matches(contents)? {
            refuse!("the data is damaged: its checksum does not match");
        }
        Ok(())
    }

    fn matches(&self, mut contents: CrcReader<impl Read>) -> io::Result<bool> {
        io::copy(&mut contents, &mut io::sink())?;
        Ok(contents.crc().sum() == self.crc)
    }
}
