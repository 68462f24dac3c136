//! Static mode: tracing, and programs saved as ONNX.

mod hooks;

pub(crate) use hooks::{Traced, read_size, read_values, record, refuse, tolerates_value_errors};
