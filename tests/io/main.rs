//! Files, `TensorMap`, the `convert` example and conversions to other crates' types.

mod bad_files;
mod bytes;
mod convert;
#[cfg(feature = "dlpack")]
mod dlpack;
mod fuzz;
mod gguf;
#[cfg(feature = "onnx")]
#[path = "../support/imported.rs"]
mod imported;
mod loading;
mod map;
#[cfg(feature = "ndarray")]
mod ndarray;
mod objects;
#[cfg(feature = "onnx")]
mod onnx;
#[cfg(feature = "onnx")]
mod onnx_files;
mod pickles;
mod races;
mod saving;
#[cfg(feature = "serde")]
mod serde;
mod shards;
mod streaming;
#[cfg(target_os = "linux")]
mod subprocess;
mod support;
