//! llama.cpp's GGUF, versions 2 and 3: counts, typed metadata, a record for each tensor, then the aligned data.

use super::safetensors::check_disjoint;
use crate::dtype::{DType, Quantization};
use crate::io::contents::{Contents, Located, Order, Place};
use crate::io::entry::{Entry, Stored};
use crate::io::fault::{Outcome, refuse};
use crate::io::json;
use crate::io::limits::{MAX_GGUF_HEADER_BYTES, MAX_NESTING, MAX_RANK};
use crate::io::source::{Handle, Source};
use std::io::{BufReader, Read};
use std::sync::Arc;

pub(in crate::io) const MAGIC: &[u8] = b"GGUF";

enum Kind {
    Plain(DType),
    Blocks(Quantization),
    Other(String),
}

impl Kind {
    fn of(code: u32) -> Kind {
        const OTHERS: &str = "9:Q8_1 15:Q8_K 16:IQ2_XXS 17:IQ2_XS 18:IQ3_XXS 19:IQ1_S 20:IQ4_NL 21:IQ3_S 22:IQ2_S \
                              23:IQ4_XS 29:IQ1_M 34:TQ1_0 35:TQ2_0 39:MXFP4 40:NVFP4 41:Q1_0";
        if let Some(&kind) = Quantization::ALL.iter().find(|kind| kind.gguf_code() == code) {
            return Kind::Blocks(kind);
        }
        match code {
            0 => Kind::Plain(DType::Float32),
            1 => Kind::Plain(DType::Float16),
            24 => Kind::Plain(DType::Int8),
            25 => Kind::Plain(DType::Int16),
            26 => Kind::Plain(DType::Int32),
            27 => Kind::Plain(DType::Int64),
            28 => Kind::Plain(DType::Float64),
            30 => Kind::Plain(DType::BFloat16),
            _ => {
                let name = OTHERS.split(' ').find_map(|other| other.strip_prefix(&format!("{code}:")));
                Kind::Other(name.map_or_else(|| format!("GGUF kind {code}"), String::from))
            }
        }
    }
}

const STRING: u32 = 8;
const ARRAY: u32 = 9;

struct Header<'a> {
    from: BufReader<Box<dyn Read + 'a>>,
    at: u64,
    file_len: u64,
}

impl Header<'_> {
    /// Checks that `len` more bytes are there, before anything is spent on them.
    fn expect(&self, len: u64) -> Outcome<()> {
        if len > self.file_len - self.at {
            refuse!("the GGUF header is truncated or damaged: it needs {len} more bytes at byte {}", self.at);
        }
        if len > MAX_GGUF_HEADER_BYTES - self.at {
            refuse!("its GGUF header has more bytes than the limit of {MAX_GGUF_HEADER_BYTES}");
        }
        Ok(())
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Outcome<()> {
        self.expect(bytes.len() as u64)?;
        self.at += bytes.len() as u64;
        Ok(self.from.read_exact(bytes)?)
    }

    fn bytes<const N: usize>(&mut self) -> Outcome<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn u32(&mut self) -> Outcome<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Outcome<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn string(&mut self) -> Outcome<String> {
        let (len, mut bytes) = (self.u64()?, Vec::new());
        self.expect(len)?;
        if bytes.try_reserve_exact(len.try_into().unwrap_or(usize::MAX)).is_err() {
            refuse!(Memory: "can't allocate a string of {len} bytes in the GGUF header");
        }
        bytes.resize(len as usize, 0);
        self.fill(&mut bytes)?;
        Ok(String::from_utf8(bytes).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()))
    }

    /// Inside an array, at a `depth` above 0, the text is JSON.
    fn value(&mut self, kind: u32, depth: usize) -> Outcome<String> {
        let text = match kind {
            0 => u8::from_le_bytes(self.bytes()?).to_string(),
            1 => i8::from_le_bytes(self.bytes()?).to_string(),
            2 => u16::from_le_bytes(self.bytes()?).to_string(),
            3 => i16::from_le_bytes(self.bytes()?).to_string(),
            4 => self.u32()?.to_string(),
            5 => i32::from_le_bytes(self.bytes()?).to_string(),
            6 => format!("{:?}", f32::from_le_bytes(self.bytes()?)),
            7 => (self.bytes()? != [0]).to_string(),
            STRING => self.string()?,
            ARRAY => self.array(depth + 1)?,
            10 => self.u64()?.to_string(),
            11 => i64::from_le_bytes(self.bytes()?).to_string(),
            12 => format!("{:?}", f64::from_le_bytes(self.bytes()?)),
            _ => refuse!("the GGUF header is damaged: {kind} is not the type of a value"),
        };
        let is_word = kind == STRING || text == "NaN" || text.ends_with("inf");
        Ok(if depth > 0 && is_word { json::string(&text) } else { text })
    }

    fn array(&mut self, depth: usize) -> Outcome<String> {
        if depth > MAX_NESTING {
            refuse!("its arrays are nested more deeply than the limit of {MAX_NESTING}");
        }
        let (kind, count, mut text) = (self.u32()?, self.u64()?, String::from("["));
        self.expect(count)?;
        for at in 0..count {
            let item = self.value(kind, depth)?;
            if text.try_reserve(item.len() + 2).is_err() {
                refuse!(Memory: "can't allocate the text of an array of {count} values");
            }
            text.extend([if at == 0 { "" } else { "," }, &item]);
        }
        Ok(text + "]")
    }

    /// The shape in PyTorch's order, which is the reverse of the file's, the kind, and the offset in the data.
    fn record(&mut self) -> Outcome<(Vec<usize>, Kind, u64)> {
        let rank = self.u32()?;
        if rank as usize > MAX_RANK {
            refuse!("it has {rank} axes, and the limit is {MAX_RANK}");
        }
        let mut shape = Vec::new();
        for _ in 0..rank {
            shape.insert(0, usize::try_from(self.u64()?).unwrap_or(usize::MAX));
        }
        Ok((shape, Kind::of(self.u32()?), self.u64()?))
    }
}

pub(in crate::io) fn open(source: &Arc<Source>) -> Outcome<Contents> {
    let mut header =
        Header { from: BufReader::new(Box::new(source.range(0..source.len))), at: 0, file_len: source.len };
    let (_magic, version) = (header.u32()?, header.u32()?);
    match version {
        2 | 3 => {}
        _ if matches!(version.swap_bytes(), 2 | 3) => refuse!("it is a big-endian GGUF file; use a little-endian one"),
        _ => refuse!("its GGUF version is {version}, and only 2 and 3 are known"),
    }
    let (tensors, keys) = (header.u64()?, header.u64()?);
    Contents::check_count(usize::try_from(tensors.max(keys)).unwrap_or(usize::MAX))?;

    let mut contents = Contents::default();
    for _ in 0..keys {
        let (key, kind) = (header.string()?, header.u32()?);
        let value = header.value(kind, 0).map_err(|fault| fault.within("metadata", &key))?;
        contents.metadata.insert(key, value);
    }
    let mut records = Vec::new();
    for _ in 0..tensors {
        let name = header.string()?;
        records.push((header.record().map_err(|fault| fault.within("tensor", &name))?, name));
    }
    let data = match contents.metadata.get("general.alignment").map_or(Ok(32), |text| text.parse::<u32>()) {
        Ok(alignment) if alignment.is_power_of_two() => header.at.next_multiple_of(alignment.into()),
        _ => refuse!("its general.alignment is not a power of two"),
    };

    let mut ranges = Vec::new();
    for ((shape, kind, offset), name) in records {
        let located = locate(source, &name, shape, kind, data.saturating_add(offset));
        let tensor = located.map_err(|fault| fault.within("tensor", &name))?;
        if let Place::Plain(range) | Place::Blocks(range, _) = &tensor.place {
            ranges.push((range.clone(), name));
        }
        contents.add(tensor)?;
    }
    check_disjoint(ranges)?;
    Ok(contents)
}

fn locate(source: &Arc<Source>, name: &str, shape: Vec<usize>, kind: Kind, start: u64) -> Outcome<Located> {
    let stored = match &kind {
        Kind::Plain(dtype) => Stored::Known(*dtype),
        Kind::Blocks(_) => Stored::Known(DType::Float32),
        Kind::Other(name) => Stored::Unreadable {
            dtype: name.as_str().into(),
            reason: "the quantized kinds that load are Q4_0, Q4_1, Q5_0, Q5_1, Q8_0 and Q2_K to Q6_K",
        },
    };
    let entry = Entry { name: name.to_owned(), stored, shape };
    let range = |len: u64| match start.checked_add(len) {
        Some(end) if len == 0 || end <= source.len => Ok(start..end),
        _ => refuse!("the file is truncated: {len} bytes from byte {start} lie beyond its {}", source.len),
    };
    let place = match kind {
        Kind::Plain(_) => Place::Plain(range(entry.byte_len()?)?),
        Kind::Blocks(kind) => {
            let row = entry.shape.last().copied().unwrap_or(1);
            if !row.is_multiple_of(kind.block_len()) {
                refuse!("its rows of {row} elements are not whole blocks of {}", kind.block_len());
            }
            let blocks = entry.byte_len()? / (size_of::<f32>() * kind.block_len()) as u64;
            Place::Blocks(range(blocks * kind.block_size() as u64)?, kind)
        }
        Kind::Other(_) => Place::Nowhere,
    };
    Ok(Located { entry, source: Handle::Open(source.clone()), place, order: Order::default() })
}
