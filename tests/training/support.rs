//! What several topics use.

use std::panic::{AssertUnwindSafe, catch_unwind};
use tensor_core::{io, prelude::*};

pub fn fixture(name: &str) -> TensorMap {
    io::load(format!("{}/tests/fixtures/training/{name}.safetensors", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// The tensors under a prefix, without it.
pub fn under(tensors: &TensorMap, prefix: &str) -> TensorMap {
    tensors.iter().filter_map(|(key, tensor)| Some((key.strip_prefix(prefix)?, tensor))).collect()
}

#[track_caller]
pub fn assert_panics<R>(expected: &str, work: impl FnOnce() -> R) {
    let Err(panic) = catch_unwind(AssertUnwindSafe(work)) else { panic!("expected a panic with {expected:?}") };
    let message = panic.downcast_ref::<String>().expect("the message is formatted");
    assert!(message.contains(expected), "{message:?} lacks {expected:?}");
}

/// The same keys, dtypes, shapes and values.
#[track_caller]
pub fn assert_same(actual: &TensorMap, expected: &TensorMap) {
    assert_eq!(actual.len(), expected.len());
    for (key, tensor) in expected {
        assert_eq!((actual[key].dtype(), actual[key].shape()), (tensor.dtype(), tensor.shape()), "{key}");
        assert_eq!(actual[key].cast::<Complex<f64>>().to_vec(), tensor.cast::<Complex<f64>>().to_vec(), "{key}");
    }
}
