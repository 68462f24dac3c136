//! Tensor files: safetensors (one file or shards), `.npy` and `.npz`, and for reading PyTorch's, Paddle's and GGUF.
//!
//! [`load`] and [`save`] move a whole [`TensorMap`]. [`Reader`] and [`Writer`] move one tensor at a time, for
//! checkpoints that don't fit in memory. [`from_bytes`] and [`to_bytes`] need no file system.
//!
//! ```no_run
//! use tensor_core::{DType, io};
//!
//! let mut tensors = io::load("model.safetensors")?;
//! for (_, tensor) in tensors.iter_mut().filter(|(_, tensor)| tensor.dtype().is_float()) {
//!     *tensor = tensor.to_dtype(DType::Float16);
//! }
//! io::save("model.npz", &tensors)?;
//! # Ok::<(), tensor_core::Error>(())
//! ```

mod atomic;
mod contents;
mod coverage;
mod entry;
mod fault;
mod formats;
mod json;
mod limits;
mod lock;
mod reader;
mod sink;
mod source;
mod storage;
mod writer;
mod zipped;

use std::collections::BTreeMap;
use std::path::Path;

pub(crate) use atomic::write_atomically;
pub use entry::Entry;
pub use formats::format::Format;
pub use reader::Reader;
pub(crate) use source::swap_byte_order;
pub use writer::{SaveOptions, Writer};

use crate::backend::with_room;
use crate::{Result, TensorMap};

type Metadata = BTreeMap<String, String>;

/// Reads every tensor of a file, and its metadata.
///
/// The format is recognised by content: safetensors, the `.index.json` of a sharded checkpoint, `.npy`, `.npz`,
/// GGUF, or what `torch.save` or `paddle.save` wrote. A lone tensor is named after the file: `x.npy` gives `"x"`.
///
/// A pickle is parsed and never run. Its nested dicts, lists and objects give dotted keys, and its plain numbers and
/// strings become metadata. Any part of a split GGUF model gives the whole model. GGUF's quantized tensors load as f32;
/// [`Reader::read_quantized`] keeps them packed.
///
/// It gives every tensor or fails. Where one can't be loaded, a [`Reader`] can still read the others.
pub fn load(path: impl AsRef<Path>) -> Result<TensorMap> {
    Reader::open(path)?.read_all()
}

/// Writes tensors and their metadata to a file.
///
/// The extension picks the format, in any letter case: `.safetensors`, `.safetensors.index.json` (shards), `.npz`,
/// or `.npy` (exactly one tensor, without its name or the metadata). [`SaveOptions`] sets compression and shard size.
///
/// The file is written beside `path` and then renamed, so that an error, a full disk or a kill leaves what was at
/// `path` whole.
pub fn save(path: impl AsRef<Path>, tensors: &TensorMap) -> Result<()> {
    SaveOptions::new().save(path, tensors)
}

/// [`load`], from the bytes of a file. A lone tensor is named `"tensor"`.
///
/// It works on a copy of the bytes, which [`Reader::from_bytes`] does not need. What refers to other files, such as the
/// index of a checkpoint in shards, is an error.
///
/// ```
/// use tensor_core::{io, prelude::*};
///
/// let tensors = TensorMap::from_iter([("x", Tensor::new([1u8, 2, 3]))]);
/// let bytes = io::to_bytes(&tensors, io::Format::Safetensors)?;
/// assert_eq!(io::from_bytes(&bytes)?.get::<u8>("x")?.to_vec(), [1, 2, 3]);
/// # Ok::<(), tensor_core::Error>(())
/// ```
#[doc(alias = "load_bytes", alias = "load_from_bytes", alias = "deserialize")]
pub fn from_bytes(bytes: &[u8]) -> Result<TensorMap> {
    let mut owned = with_room(bytes.len())?;
    owned.extend_from_slice(bytes);
    Reader::from_bytes(owned)?.read_all()
}

/// The bytes of the file that [`save`] would write.
#[doc(alias = "save_bytes", alias = "save_to_bytes", alias = "serialize")]
pub fn to_bytes(tensors: &TensorMap, format: Format) -> Result<Vec<u8>> {
    SaveOptions::new().to_bytes(tensors, format)
}
