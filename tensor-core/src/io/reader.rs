//! Reading a file one tensor at a time.

use super::contents::{Contents, Located, Place};
use super::entry::Entry;
use super::fault::{Fault, IN_MEMORY};
use super::formats;
use super::source::Source;
use super::storage::Loaded;
use super::zipped::Checksums;
use crate::dtype::Quantization;
use crate::ops::Quantized;
use crate::tensor::map::no_such_tensor;
use crate::{AnyTensor, Element, Error, ErrorKind, Result, Tensor, TensorMap};
use std::collections::BTreeMap;
use std::fmt;
use std::panic::RefUnwindSafe;
use std::path::{Path, PathBuf};

/// An open file whose tensors are read on demand.
///
/// Opening reads and checks only the headers. It takes every format that [`load`](super::load) does. Threads may share
/// a reader and read at the same time.
///
/// ```no_run
/// let reader = tensor_core::io::Reader::open("model.safetensors.index.json")?;
/// for entry in reader.entries() {
///     println!("{:?} {} {:?}", entry.name(), entry.dtype_name(), entry.shape());
/// }
/// let embeddings = reader.read("wte.weight")?.cast::<f32>();
/// # Ok::<(), tensor_core::Error>(())
/// ```
#[doc(alias = "safe_open")]
pub struct Reader {
    path: PathBuf,
    contents: Contents,
    checksums: Checksums,
}

impl Reader {
    /// Opens a file, recognising its format by content.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let contents = formats::open(path).map_err(|fault| fault.loading(path))?;
        Ok(Self { contents, path: path.to_owned(), checksums: Checksums::Verified })
    }

    /// Opens the bytes of a file, as [`from_bytes`](super::from_bytes) does. It keeps them, and makes no copy: give it a
    /// `Vec<u8>`, an `Arc<[u8]>` or what `include_bytes!` gives.
    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + Sync + RefUnwindSafe + 'static) -> Result<Self> {
        let path = Path::new(IN_MEMORY);
        let contents = formats::open_alone(&Source::in_memory(Box::new(bytes))).map_err(|fault| fault.loading(path))?;
        Ok(Self { contents, path: path.to_owned(), checksums: Checksums::Verified })
    }

    /// Reads the tensors of a zip archive without comparing their checksums, as PyTorch does. An edit through a shared
    /// `mmap` leaves those stale. Damage to the data then goes unnoticed.
    #[must_use]
    pub fn ignore_checksums(self) -> Self {
        Self { checksums: Checksums::Ignored, ..self }
    }

    /// The name, dtype and shape of every tensor, in the file's order.
    pub fn entries(&self) -> impl DoubleEndedIterator<Item = &Entry> + ExactSizeIterator + Clone {
        self.contents.tensors.values().map(|tensor| &tensor.entry)
    }

    /// The entry of this name.
    pub fn entry(&self, name: &str) -> Option<&Entry> {
        self.contents.tensors.get(name).map(|tensor| &tensor.entry)
    }

    /// The file's metadata. That of shards is merged, and the first shard to have a key decides its value.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.contents.metadata
    }

    /// Reads one tensor, whatever its dtype.
    pub fn read(&self, name: &str) -> Result<AnyTensor> {
        self.find(name)?.read(None, self.checksums).map_err(|fault| self.blame(name, fault))
    }

    /// Reads one tensor, whose dtype must be `T`.
    pub fn get<T: Element>(&self, name: &str) -> Result<Tensor<T>> {
        if let Some(found) = self.find(name)?.entry.dtype().filter(|&found| found != T::DTYPE) {
            let message = format!("it is {found}, not {}; `read(name)?.cast()` converts it", T::DTYPE);
            return Err(self.blame(name, Fault::new(ErrorKind::DType, message)));
        }
        self.read(name)?.downcast()
    }

    /// How a tensor of a GGUF file is quantized, if it is. Its entry has the dtype that [`read`](Self::read) gives, f32.
    pub fn quantization(&self, name: &str) -> Option<Quantization> {
        if let Place::Blocks(_, kind) = self.contents.tensors.get(name)?.place { Some(kind) } else { None }
    }

    /// Reads one tensor that has a [`quantization`](Self::quantization), and keeps its blocks as they are.
    pub fn read_quantized(&self, name: &str) -> Result<Quantized> {
        self.find(name)?.read_quantized().map_err(|fault| self.blame(name, fault))
    }

    /// Reads every tensor and the metadata, as [`load`](super::load) does.
    pub fn read_all(self) -> Result<TensorMap> {
        // Before gigabytes are read in vain.
        for entry in self.entries() {
            let advice = |fault: Fault| fault.advising("`io::Reader` reads the other tensors");
            entry.readable_dtype().map_err(|fault| self.blame(&entry.name, advice(fault)))?;
        }
        let (mut tensors, mut loaded) = (TensorMap::new(), Loaded::new());
        for (name, tensor) in &self.contents.tensors {
            tensors
                .insert(name, tensor.read(Some(&mut loaded), self.checksums).map_err(|fault| self.blame(name, fault))?);
        }
        *tensors.metadata_mut() = self.contents.metadata;
        Ok(tensors)
    }

    pub(super) fn find(&self, name: &str) -> Result<&Located> {
        self.contents.tensors.get(name).ok_or_else(|| {
            Fault::new(ErrorKind::Index, no_such_tensor(name, self.entries().map(Entry::name))).loading(&self.path)
        })
    }

    fn blame(&self, name: &str, fault: Fault) -> Error {
        fault.within("tensor", name).loading(&self.path)
    }
}

impl fmt::Debug for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reader").field("path", &self.path).field("tensors", &self.entries().len()).finish()
    }
}
