//! The GPU back end, on the device that `TEST_DEVICE` names. `scripts/test_devices.sh` runs these, one at a time.
//!
//! The conformance table and the layers' recordings hold a device to PyTorch's results. These tests reach the sizes and
//! the paths that those don't, and hold it to the CPU's, or to exact arithmetic.

mod api;
mod arguments;
mod attention;
mod casts;
mod conv;
mod faults;
mod formulas;
mod gallery;
#[cfg(feature = "onnx")]
#[path = "../support/imported.rs"]
mod imported;
mod kernels;
mod layers;
mod layouts;
mod limits;
#[cfg(target_os = "linux")]
mod mock_opencl;
mod modules;
mod norms;
mod optimizers;
mod orders;
mod pool;
mod products;
mod profile;
mod programs;
mod quantized;
mod recycling;
#[path = "../support/scores.rs"]
mod score_cases;
mod sharing;
#[cfg(unix)]
mod stand_in;
mod sums;
mod support;
mod transfers;
