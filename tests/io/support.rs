//! Sample tensors, scratch folders, and files built byte by byte.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use tensor_core::prelude::*;

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/io").join(name)
}

/// The (2, 3) tensor that `sample` in scripts/record_io_fixtures.py makes.
pub fn sample(dtype: DType) -> AnyTensor {
    let bits = 8 * dtype.size() as u32;
    let wide: AnyTensor = if dtype == DType::Bool {
        Tensor::new([[true, false, false], [true, true, false]]).into()
    } else if dtype.is_float() {
        Tensor::<f64>::new([[-0.0, 1.5, -2.25], [1.0 / 16384.0, 1024.0, f64::INFINITY]]).into()
    } else if dtype.is_complex() {
        Tensor::from_vec((0..6).map(f64::from).map(|k| Complex::new(k, -0.5 * k - 1.0)).collect(), [2, 3]).into()
    } else if dtype.to_string().starts_with('u') {
        Tensor::<u64>::new([[0, 1, 2], [3, 100, u64::MAX >> (64 - bits)]]).into()
    } else {
        Tensor::<i64>::new([[i64::MIN >> (64 - bits), 1, 2], [3, 100, i64::MAX >> (64 - bits)]]).into()
    };
    wide.to_dtype(dtype)
}

pub const FLOAT8: [DType; 2] = [DType::Float8E4M3, DType::Float8E5M2];

/// A sample of every dtype but one and float8, each named after its dtype.
pub fn samples_without(missing: DType) -> TensorMap {
    let dtypes = DType::ALL.iter().filter(|&dtype| *dtype != missing && !FLOAT8.contains(dtype));
    dtypes.map(|&dtype| (dtype.to_string(), sample(dtype))).collect()
}

/// A safetensors file whose tensor `codes` has a dtype that the library lacks.
pub fn with_unknown_dtype(scratch: &Scratch) -> PathBuf {
    let mut bytes = fs::read(fixture("float8.safetensors")).unwrap();
    let at = bytes.windows(7).position(|window| window == b"F8_E4M3").unwrap();
    bytes[at..at + 7].copy_from_slice(b"F8_E8M0");
    scratch.write("unknown.safetensors", bytes)
}

/// Text that differs whenever dtype, shape or a value does, the sign of zero included.
pub fn describe(tensor: &AnyTensor) -> String {
    let values = if tensor.dtype().is_float() || tensor.dtype().is_complex() {
        format!("{:?}", tensor.cast::<Complex<f64>>().to_vec())
    } else {
        format!("{:?}", tensor.cast::<i64>().to_vec())
    };
    format!("{} {:?} {values}", tensor.dtype(), tensor.shape())
}

/// The same names, tensors and metadata, in any order.
#[track_caller]
pub fn assert_same(found: &TensorMap, expected: &TensorMap) {
    assert_eq!(found.len(), expected.len(), "{found:?}");
    for (name, tensor) in expected {
        assert_eq!(describe(&found[name]), describe(tensor), "{name}");
    }
    assert_eq!(found.metadata(), expected.metadata());
}

#[track_caller]
pub fn assert_fails<T, E: ToString>(result: std::result::Result<T, E>, words: &[&str]) {
    let message = result.err().expect("it should fail").to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
}

/// A folder that is removed when dropped.
pub struct Scratch(pub PathBuf);

impl Scratch {
    pub fn new() -> Self {
        static COUNTER: AtomicUsize = AtomicUsize::new(0);
        let name = format!("io-{}-{}", std::process::id(), COUNTER.fetch_add(1, Ordering::Relaxed));
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
        let _ = fs::remove_dir_all(&folder);
        fs::create_dir_all(&folder).unwrap();
        Self(folder)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        fs::write(self.path(name), bytes).unwrap();
        self.path(name)
    }

    /// The sorted names in the folder, hidden ones too.
    pub fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(&self.0).unwrap();
        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

pub fn safetensors(header: &str, data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

/// One tensor's part of a safetensors header.
pub fn record(name: &str, dtype: &str, shape: &str, [start, end]: [u64; 2]) -> String {
    format!(r#""{name}":{{"dtype":"{dtype}","shape":[{shape}],"data_offsets":[{start},{end}]}}"#)
}

pub fn safetensors_of(records: &[String], data: &[u8]) -> Vec<u8> {
    safetensors(&format!("{{{}}}", records.join(",")), data)
}

pub fn npy_with(header: &str, data: &[u8]) -> Vec<u8> {
    [b"\x93NUMPY\x02\x00", &(header.len() as u32).to_le_bytes()[..], header.as_bytes(), data].concat()
}

pub fn npy(descr: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    npy_with(&format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({shape}), }}\n"), data)
}

/// A zip archive in which each name leads to the same `data`, which claims to unpack to `len` bytes. Its checksum is 0.
pub fn zip(names: &[&str], method: u16, data: &[u8], len: u32) -> Vec<u8> {
    let sizes = [(data.len() as u32).to_le_bytes(), len.to_le_bytes()].concat();
    let common = |name: &str| {
        [&[20, 0, 0, 0][..], &method.to_le_bytes(), &[0; 8], &sizes, &(name.len() as u32).to_le_bytes()].concat()
    };
    let body = [b"PK\x03\x04", &common(names[0])[..], names[0].as_bytes(), data].concat();
    let listing = |name: &&str| [b"PK\x01\x02\x14\0", &common(name)[..], &[0; 14], name.as_bytes()].concat();
    let directory: Vec<u8> = names.iter().flat_map(listing).collect();
    let count = (names.len() as u16).to_le_bytes();
    let place = [(directory.len() as u32).to_le_bytes(), (body.len() as u32).to_le_bytes()].concat();
    [&body[..], &directory, b"PK\x05\x06\0\0\0\0", &count, &count, &place, &[0; 2]].concat()
}

/// A deflated `.npz` whose one array claims `claimed` bytes and has `present`.
pub fn npz_short_of(claimed: u32, present: usize) -> Vec<u8> {
    let header = npy("|u1", &format!("{claimed},"), &[]);
    let contents = [header.clone(), vec![7; present]].concat();
    let mut stream = Vec::new();
    for block in contents.chunks(0xffff) {
        let len = block.len() as u16;
        stream.extend([&[0][..], &len.to_le_bytes(), &(!len).to_le_bytes(), block].concat());
    }
    stream.extend([1, 0, 0, 0xff, 0xff]);
    zip(&["x.npy"], 8, &stream, header.len() as u32 + claimed)
}
