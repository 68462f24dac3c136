//! What the conformance rows can't show of `linalg` and `fft`: errors and large inputs. `TEST_DEVICE` moves them to a
//! device.
#![cfg(any(feature = "linalg", feature = "fft"))]

mod api;
#[path = "../support/device.rs"]
mod device;
#[cfg(feature = "fft")]
mod fft;
#[cfg(feature = "linalg")]
mod matrices;
#[path = "../support/seeded.rs"]
mod seeded;
