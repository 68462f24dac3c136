//! What the conformance rows can't show of indexing, the vision and language layers, the autograd and module tools,
//! `linalg` and `fft`: memory, errors, state and large inputs. `TEST_DEVICE` moves them to a device.

mod autograd;
#[path = "../support/device.rs"]
mod device;
#[cfg(feature = "fft")]
mod fft;
mod indexing;
mod language;
#[cfg(feature = "linalg")]
mod linalg;
mod modules;
mod special;
mod vision;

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
use tests;

#[track_caller]
fn assert_panics<R>(expected: &str, work: impl FnOnce() -> R) {
    let Err(payload) = catch_unwind(AssertUnwindSafe(work)) else { panic!("expected a panic with {expected:?}") };
    let message = payload.downcast_ref::<String>().map_or_else(|| *payload.downcast_ref().unwrap(), String::as_str);
    assert!(message.contains(expected), "{message:?} lacks {expected:?}");
}

#[track_caller]
fn assert_fails<R>(expected: &str, result: tensor_core::Result<R>) {
    let Err(error) = result else { panic!("expected an error with {expected:?}") };
    assert!(error.to_string().contains(expected), "{error:?} lacks {expected:?}");
}
