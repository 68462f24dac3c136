//! Which device the tests run on.

use tensor_core::Device;

/// The one that `TEST_DEVICE` names, or else the CPU. `docs/devices.md` says how to run them there.
pub fn chosen() -> Device {
    std::env::var("TEST_DEVICE").map_or(Device::Cpu, |name| name.parse().unwrap())
}
