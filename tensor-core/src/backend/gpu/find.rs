//! Which devices there are, and what each needs. Nothing here opens one.

use super::driver::{Driver, Traits};
use super::{OPENED, lock};
use crate::backend::{Device, DeviceLibrary};
use crate::error::{Error, Result, bail};

/// The devices of one driver. Its functions take the number of one of them.
pub(super) struct Family {
    count: fn() -> Result<usize>,
    describe: fn(usize) -> Result<Traits>,
    libraries: fn(usize) -> Result<Vec<DeviceLibrary>>,
    pub open: fn(usize) -> Result<Opened>,
}

type Opened = (Box<dyn Driver>, Traits);

fn of_kind(device: Device) -> Result<Family> {
    macro_rules! family {
        ($driver:ident) => {{
            use super::$driver::{count, describe, libraries, open};
            Ok(Family { count, describe, libraries, open })
        }};
    }
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(_) => family!(cuda),
        #[cfg(feature = "opencl")]
        Device::OpenCl(_) => family!(opencl),
        _ => bail!(Device, "tensor-core was built without its feature `{}`; turn it on", device.parts().0),
    }
}

/// That of a device that exists. The caller holds `OPENED`, since some drivers fail if two threads start them at once.
pub(super) fn family(device: Device) -> Result<Family> {
    let (family, (name, index)) = (of_kind(device)?, device.parts());
    match (family.count)()? {
        0 => bail!(Device, "the driver finds no device"),
        count if index >= count => bail!(Device, "there is no such device; the last is {name}:{}", count - 1),
        _ => Ok(family),
    }
}

pub(super) fn unusable(device: Device, error: Error) -> Error {
    error.within(format_args!("can't use {device}"))
}

/// All that the drivers report. OpenCL is only asked once those of CUDA have been gone through.
pub fn detected() -> impl Iterator<Item = Device> {
    [Device::Cuda, Device::OpenCl].into_iter().flat_map(|device| {
        let _one_at_a_time = lock(&OPENED);
        (0..of_kind(device(0)).and_then(|family| (family.count)()).unwrap_or(0)).map(device)
    })
}

/// The device's name and whether it is a GPU, or why it can't be used.
pub fn describe(device: Device) -> Result<(String, bool)> {
    let (opened, summary) = (lock(&OPENED), |traits: &Traits| (traits.name.clone(), !traits.is_processor));
    if let Some(gpu) = opened.iter().find(|gpu| gpu.device == device) {
        return Ok(summary(&gpu.traits));
    }
    let traits = family(device).and_then(|family| (family.describe)(device.parts().1));
    traits.map(|traits| summary(&traits)).map_err(|error| unusable(device, error))
}

pub fn libraries(device: Device) -> Result<Vec<DeviceLibrary>> {
    let _one_at_a_time = lock(&OPENED);
    family(device).and_then(|family| (family.libraries)(device.parts().1)).map_err(|error| unusable(device, error))
}
