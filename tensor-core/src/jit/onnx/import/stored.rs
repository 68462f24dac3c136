//! The tensors of a file: their dtypes, where their bytes are, and reading them.

use super::message::{Message, damaged};
use super::outline::{LENGTH, OFFSET, io_error};
use crate::backend::{Array, with_room};
use crate::dtype::{DType, Kind};
use crate::error::{Error, Result, bail};
use crate::io::swap_byte_order;
use crate::layout::{Dims, count};
use rawzip::FileReader;
use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Component, Path, PathBuf};

pub const MAX_RANK: usize = 64;
const UINT4: i64 = 21;
const INT4: i64 = 22;

/// The dtype of an ONNX code, or else the code's name.
pub fn dtype_of(code: i64) -> Result<DType, String> {
    DType::with_code(|codes| codes.onnx == code).ok_or_else(|| {
        let newer = "float8e5m2fnuz uint4 int4 float4e2m1 float8e8m0 uint2 int2 float6e2m3 float6e3m2";
        match code {
            8 => "string".into(),
            18 => "float8e4m3fnuz".into(),
            20..=28 => newer.split(' ').nth(code as usize - 20).unwrap_or_default().into(),
            _ => format!("number {code}"),
        }
    })
}

pub fn code_of(tensor: Message) -> Result<i64> {
    Ok(tensor.int(2)?.unwrap_or(0))
}

/// Whether it has two elements in a byte. They are read into a byte each.
pub fn is_four_bit(code: i64) -> bool {
    code == UINT4 || code == INT4
}

pub fn is_inline(tensor: Message) -> Result<bool> {
    Ok(!tensor.has(OFFSET) && tensor.int(14)? != Some(1))
}

/// A regular file and its length.
pub fn open(path: &Path) -> Result<(File, u64)> {
    // Asked before opening, because opening a pipe blocks.
    if !fs::metadata(path).map_err(io_error)?.is_file() {
        bail!(Io, "it is not a regular file");
    }
    let file = File::open(path).map_err(io_error)?;
    let len = file.metadata().map_err(io_error)?.len();
    Ok((file, len))
}

pub enum Bytes<'a> {
    InFile(FileReader),
    InMemory(&'a [u8]),
}

/// Reads tensors from a model's file and from those beside it.
pub struct Loader<'a> {
    path: Option<&'a Path>,
    /// The model's own bytes, and the external file that was used last.
    own: (Bytes<'a>, u64),
    external: Option<(PathBuf, Bytes<'a>, u64)>,
    /// What has been read of each file. Tensors may share bytes only whole, so a file can't unfold to more than its size.
    used: HashMap<PathBuf, u64>,
    loaded: HashMap<(PathBuf, u64, DType, Dims), Array>,
}

impl<'a> Loader<'a> {
    pub fn new(path: Option<&'a Path>, bytes: Bytes<'a>, len: u64) -> Loader<'a> {
        Loader { path, own: (bytes, len), external: None, used: HashMap::new(), loaded: HashMap::new() }
    }

    /// Its values, and its elements as the file has them, which differ for four bits.
    pub fn load(&mut self, tensor: Message) -> Result<[Array; 2]> {
        let name = tensor.text(8)?;
        self.unpacked(tensor).map_err(|error| error.within(format_args!("tensor {name:?}")))
    }

    fn unpacked(&mut self, tensor: Message) -> Result<[Array; 2]> {
        let (code, mut shape) = (code_of(tensor)?, Dims::new());
        tensor.each_int(1, &mut |size| match usize::try_from(size) {
            Ok(size) if shape.len() < MAX_RANK => {
                shape.push(size);
                Ok(())
            }
            Ok(_) => bail!(Format, "it has more than {MAX_RANK} axes, which is the limit"),
            Err(_) => Err(damaged(format_args!("it has the size {size}"))),
        })?;
        let numel = count(&shape).map_err(damaged)?;
        if !is_four_bit(code) {
            let array = self.read(tensor, dtype_of(code).map_err(damaged)?, &shape)?;
            return Ok([array.clone(), array]);
        }
        let packed = self.read(tensor, DType::UInt8, &[numel.div_ceil(2)])?;
        let dtype = if code == INT4 { DType::Int8 } else { DType::UInt8 };
        let values = Array::from_bytes_with(Kind::of(dtype), &shape, |bytes| {
            for (pair, byte) in bytes.chunks_mut(2).zip(packed.data::<u8>()) {
                for (value, high) in pair.iter_mut().zip([byte << 4, byte & 0xf0]) {
                    *value = if code == INT4 { (high as i8 >> 4) as u8 } else { high >> 4 };
                }
            }
            Ok(())
        })?;
        Ok([values, packed])
    }

    fn read(&mut self, tensor: Message, dtype: DType, shape: &[usize]) -> Result<Array> {
        let wanted = (count(shape)? as u64).saturating_mul(dtype.size() as u64);
        let check = |len: u64| match len == wanted {
            true => Ok(()),
            false => Err(damaged(format_args!("it has {len} bytes, which is not {dtype} {shape:?}"))),
        };
        if let Some(offset) = tensor.int(OFFSET)? {
            check(tensor.int(LENGTH)?.unwrap_or(0) as u64)?;
            return self.range(PathBuf::new(), offset as u64, wanted, dtype, shape);
        }
        if !is_inline(tensor)? {
            let (mut location, mut offset) = ("", 0);
            for entry in tensor.messages(13) {
                let entry = entry?;
                let (key, value) = (entry.text(1)?, entry.text(2)?);
                let number = || value.parse::<u64>().map_err(|_| damaged(format_args!("its {key} is {value:?}")));
                match key {
                    "location" => location = value,
                    "offset" => offset = number()?,
                    "length" => check(number()?)?,
                    _ => {}
                }
            }
            let within = |error: Error| error.within(format_args!("its external data in {location:?}"));
            let path = self.open_external(location).map_err(within)?;
            return self.range(path, offset, wanted, dtype, shape).map_err(within);
        }
        if let Some(raw) = tensor.bytes(9)? {
            check(raw.len() as u64)?;
            return from_little_endian(dtype, shape, raw);
        }
        let field = match dtype {
            DType::Float32 | DType::Complex64 => 4,
            DType::Float64 | DType::Complex128 => 10,
            DType::Int64 => 7,
            DType::UInt32 | DType::UInt64 => 11,
            _ => 5,
        };
        // Each number takes a byte of the message at least.
        let mut bytes = with_room(wanted.min(tensor.encoded().len() as u64 * 8) as usize)?;
        let mut len = 0;
        let mut add = |part: &[u8]| {
            len += part.len() as u64;
            if len <= wanted {
                bytes.extend_from_slice(part);
            }
            Ok(())
        };
        match field {
            4 | 10 => tensor.float_bytes(field).try_for_each(add)?,
            _ => tensor.each_int(field, &mut |value| add(&value.to_le_bytes()[..dtype.size()]))?,
        }
        check(len)?;
        from_little_endian(dtype, shape, &bytes)
    }

    fn open_external(&mut self, location: &str) -> Result<PathBuf> {
        let Some(model) = self.path else {
            bail!(Format, "a model with external data must be loaded from its path, not from bytes");
        };
        let folder = model.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
        let stays = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        if !Path::new(location).components().all(stays) {
            bail!(Format, "it lies outside the model's folder");
        }
        let real = |path: &Path| fs::canonicalize(path).map_err(io_error);
        let path = real(&folder.join(location))?;
        // A hub's cache links both the model and its data into one other folder.
        if !path.starts_with(real(folder)?) && path.parent() != real(model)?.parent() {
            bail!(Format, "it is a link to a file outside the model's folder");
        }
        if self.external.as_ref().is_none_or(|(last, ..)| *last != path) {
            let (file, len) = open(&path)?;
            self.external = Some((path.clone(), Bytes::InFile(file.into()), len));
        }
        Ok(path)
    }

    /// From the external file that is open, or with an empty `path` from the model's own.
    fn range(&mut self, path: PathBuf, offset: u64, len: u64, dtype: DType, shape: &[usize]) -> Result<Array> {
        let (bytes, size) = match &self.external {
            Some((last, bytes, size)) if *last == path => (bytes, *size),
            _ => (&self.own.0, self.own.1),
        };
        let Some(end) = offset.checked_add(len).filter(|&end| end <= size) else {
            bail!(Format, "it is truncated: {len} bytes are needed from byte {offset}, but the file has {size}");
        };
        let key = (path, offset, dtype, Dims::from_slice(shape));
        if let Some(array) = self.loaded.get(&key) {
            return Ok(array.clone());
        }
        let used = self.used.entry(key.0.clone()).or_default();
        *used += len;
        if *used > size {
            return Err(damaged("its tensors overlap"));
        }
        let array = match bytes {
            Bytes::InMemory(bytes) => from_little_endian(dtype, shape, &bytes[offset as usize..end as usize])?,
            Bytes::InFile(file) => {
                let mend = |bytes: &mut [u8]| to_native(bytes, dtype);
                Array::from_file(Kind::of(dtype), shape, (file, offset..end), &mend).map_err(|Failure(error)| error)?
            }
        };
        self.loaded.insert(key, array.clone());
        Ok(array)
    }
}

struct Failure(Error);

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        Failure(error)
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Failure {
        Failure(io_error(error))
    }
}

fn to_native(bytes: &mut [u8], dtype: DType) {
    if cfg!(target_endian = "big") {
        swap_byte_order(bytes, dtype);
    }
}

fn from_little_endian(dtype: DType, shape: &[usize], stored: &[u8]) -> Result<Array> {
    Array::from_bytes_with(Kind::of(dtype), shape, |bytes| {
        bytes[..stored.len()].copy_from_slice(stored);
        to_native(bytes, dtype);
        Ok(())
    })
}
