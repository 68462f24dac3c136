//! What the conformance rows can't show of `linalg` and `fft`: errors and large inputs. `TEST_DEVICE` moves them to a
//! device.
#![cfg(any(feature = "linalg", feature = "fft"))]

mod api;
#[cfg(feature = "linalg")]
mod awkward;
#[path = "../support/device.rs"]
mod device;
#[cfg(feature = "linalg")]
mod families;
#[cfg(feature = "fft")]
mod fft;
#[cfg(feature = "linalg")]
mod gradients;
#[cfg(feature = "linalg")]
mod matrices;
#[cfg(feature = "linalg")]
mod residuals;
#[path = "../support/seeded.rs"]
mod seeded;
