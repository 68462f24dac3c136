//! The flag `--device`.

use tensor_core::Device;

#[derive(clap::Args)]
pub struct Flag {
    /// Where to compute: cpu, cuda or opencl, perhaps with a number as in cuda:1. A GPU needs the feature of its name
    #[arg(long, default_value = "cpu", value_parser = usable)]
    pub device: Device,
}

fn usable(name: &str) -> tensor_core::Result<Device> {
    let device: Device = name.parse()?;
    device.synchronize().map(|()| device)
}
