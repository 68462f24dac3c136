//! The file formats. Each lists a file as `Contents`, and writes one as a `Sink`.

pub mod format;
pub mod npy;
pub mod npy_header;
pub mod npz;
pub mod safetensors;
pub mod shards;
mod zip_writer;
