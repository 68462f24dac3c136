//! Formulas over rows, with loops, and in place. They run on `TEST_DEVICE`, or else on the CPU.

mod api;
mod bits;
mod bodies;
mod compositions;
mod constants;
#[path = "../support/device.rs"]
mod device;
mod draws;
mod errors;
mod in_place;
mod loops;
mod optimizers;
mod parts;
mod properties;
mod scans;
mod statistics;
mod support;
