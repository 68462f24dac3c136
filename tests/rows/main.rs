//! Formulas over rows, with loops, and in place. They run on `TEST_DEVICE`, or else on the CPU.

mod api;
mod bodies;
#[path = "../support/device.rs"]
mod device;
mod errors;
mod in_place;
mod loops;
mod optimizers;
mod properties;
mod statistics;
mod support;
