//! Lists each device with the libraries that it finds or lacks, and checks that it computes right.
//!
//! `cargo run --release --features cuda,opencl --example devices`

use clap::Parser;
use std::process::ExitCode;
use tensor_core::{nn, prelude::*};

/// Lists the devices, says what to install, and runs a short check on each.
#[derive(Parser)]
#[command(name = "devices")]
struct Arguments {
    /// Only these, such as cuda:1. By default, all that the drivers report
    devices: Vec<Device>,
}

/// A convolution, attention, a product and a loss, with their gradients. The inputs are made on the CPU.
fn step(device: Device) -> Vec<Tensor<f32>> {
    manual_seed(0);
    let leaves = [&[2, 8, 8, 8][..], &[16, 8, 3, 3], &[10, 64]]
        .map(|shape| (Tensor::<bf16>::randn(shape) / 4).to(device).with_grad());
    let [images, filters, weight] = &leaves;
    let tokens = nn::conv2d(images, filters, None, &nn::ConvOptions::new().padding(1)).reshape([2, 1, 16, 64]);
    let mixed = nn::scaled_dot_product_attention(&tokens, &tokens, &tokens, &nn::Masks::causal());
    let logits = mixed.flatten(0, 2).matmul(weight.t());
    nn::cross_entropy(&logits, &Tensor::<i64>::randint(0, 10, [32]).to(device)).backward();
    let gradients = leaves.iter().map(|leaf| leaf.grad().expect("the loss depends on each"));
    [logits.detach()].into_iter().chain(gradients).map(|x| x.cpu().float()).collect()
}

fn check(device: Device) -> Result<(), String> {
    device.synchronize().map_err(|error| error.to_string())?;
    let results = std::panic::catch_unwind(|| step(device)).map_err(|_| "an op failed")?;
    for (found, expected) in results.iter().zip(step(Device::Cpu)) {
        let error = ((found - &expected).abs().max(..) / expected.abs().max(..)).item();
        // bf16 has 8 bits, and each layer rounds.
        if error.is_nan() || error > 0.05 {
            return Err(format!("a result differs from the CPU's by {error:.3} of its size"));
        }
    }
    Ok(())
}

/// Whether the device works.
fn report(device: Device) -> bool {
    println!("{device}: {}", device.name().unwrap_or_else(|_| "can't be used".into()));
    for library in device.libraries().unwrap_or_default() {
        match library.found {
            Ok(version) => println!("  {}: {version}", library.name),
            Err(error) => println!("  {} is not available: {error}", library.name),
        }
    }
    let outcome = check(device);
    println!("  check: {}", outcome.as_ref().map_or_else(String::as_str, |()| "passed"));
    outcome.is_ok()
}

fn main() -> ExitCode {
    let Arguments { devices: chosen } = Arguments::parse();
    let devices = if chosen.is_empty() { Device::detected() } else { chosen.clone() };
    let failures = devices.iter().filter(|&&device| !report(device)).count();
    for first in [Device::Cuda(0), Device::OpenCl(0)] {
        if chosen.is_empty()
            && !devices.contains(&first)
            && let Err(error) = first.name()
        {
            println!("{error}");
        }
    }
    if failures == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
