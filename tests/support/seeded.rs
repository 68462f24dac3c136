//! Tests that are seeded and run on `TEST_DEVICE`. The test binary must have `device.rs` too.
#![allow(dead_code, reason = "each test binary uses a part")]

use std::panic::{AssertUnwindSafe, catch_unwind};

/// Tests whose tensors are seeded, and on the chosen device.
macro_rules! tests {
    ($($(#[$docs:meta])* fn $name:ident() $body:block)*) => {$(
        $(#[$docs])*
        #[test]
        fn $name() {
            tensor_core::manual_seed(1);
            $crate::device::chosen().scope(|| $body)
        }
    )*};
}
pub(crate) use tests;

#[track_caller]
pub fn assert_panics<R>(expected: &str, work: impl FnOnce() -> R) {
    let Err(payload) = catch_unwind(AssertUnwindSafe(work)) else { panic!("expected a panic with {expected:?}") };
    let message = payload.downcast_ref::<String>().map_or_else(|| *payload.downcast_ref().unwrap(), String::as_str);
    assert!(message.contains(expected), "{message:?} lacks {expected:?}");
}

#[track_caller]
pub fn assert_fails<R>(expected: &str, result: tensor_core::Result<R>) {
    let Err(error) = result else { panic!("expected an error with {expected:?}") };
    assert!(error.to_string().contains(expected), "{error:?} lacks {expected:?}");
}
