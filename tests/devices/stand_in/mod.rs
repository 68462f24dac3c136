//! What only the stand-in for the CUDA driver can show. `scripts/stand_in.sh` lists its settings.

mod conv;
#[cfg(feature = "dlpack")]
mod dlpack;
#[cfg(feature = "fft")]
mod fft;
mod launches;
#[cfg(feature = "linalg")]
mod linalg;
mod opening;
mod products;
mod transfers;

use crate::support::is_apart;

/// No work waits for a compiler, so what is in the queue does not depend on timing.
const IN_TURN: (&str, &str) = ("TENSOR_CORE_COMPILE_THREADS", "0");

/// [`is_apart`], on a driver that executes nothing.
fn is_dry_run(variables: &[(&str, &str)]) -> bool {
    assert!(std::env::var_os("STAND_IN").is_some(), "it needs the stand-in driver");
    is_apart(&[&[("STAND_IN_DRY", "1"), ("TENSOR_CORE_KERNEL_CACHE", "")], variables].concat())
}
