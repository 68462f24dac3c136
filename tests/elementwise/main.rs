//! Elementwise ops, ours and users'.
#![forbid(unsafe_code)]

#[path = "../support/checks.rs"]
mod checks;
mod define_ops;
#[path = "../support/device.rs"]
mod device;
mod large;
mod rules;
#[path = "../support/seeded.rs"]
mod seeded;
mod special;
