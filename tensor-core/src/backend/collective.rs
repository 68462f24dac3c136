//! Links between the devices of several processes, over which arrays travel without the host. NCCL makes them, for CUDA.
#![cfg_attr(not(feature = "cuda"), allow(unused_variables, reason = "no device has a link"))]

use super::{Array, Device};
use crate::error::Result;
use std::panic::{RefUnwindSafe, UnwindSafe};

/// What one rank makes, and all need to join a link.
pub type Invitation = [u8; 128];

/// Gives the result of an exchange that runs beside the device's queue. The queue then waits for it, but not the host.
pub type InFlight = Box<dyn FnOnce() -> Result<Array>>;

/// Every rank must make the same calls in the same order, with arrays on the device that it joined with.
pub trait Link: Send + Sync + RefUnwindSafe + UnwindSafe {
    /// Starts the mean over the ranks of f32 or f64 numbers, in place if nothing else holds them.
    fn average(&self, own: Array) -> Result<InFlight>;

    /// The root's array. Of the others only the dtype and shape count.
    fn broadcast(&self, own: &Array, root: usize) -> Result<Array>;
}

/// Whether this device could join a link. If only a library is missing, a profile says what to install.
pub fn can_link(device: Device) -> bool {
    #[cfg(feature = "cuda")]
    return super::gpu::Gpu::opened(device).is_some_and(|gpu| gpu.has_nccl());
    #[cfg(not(feature = "cuda"))]
    false
}

/// For a device that [`can_link`].
pub fn invite(device: Device) -> Result<Invitation> {
    #[cfg(feature = "cuda")]
    return super::gpu::Gpu::open(device)?.invite();
    #[cfg(not(feature = "cuda"))]
    unreachable!("no device can link")
}

/// Likewise. It waits for the other ranks, and may do so for ever if one of them fails.
pub fn join(device: Device, invitation: Invitation, rank: usize, ranks: usize) -> Result<Box<dyn Link>> {
    #[cfg(feature = "cuda")]
    return super::gpu::Gpu::open(device)?.join(invitation, rank, ranks);
    #[cfg(not(feature = "cuda"))]
    unreachable!("no device can link")
}
