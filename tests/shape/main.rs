//! Views, joins, slicing and indexing.
#![allow(clippy::reversed_empty_ranges)]

mod advanced_indexing;
mod api;
#[path = "../support/device.rs"]
mod device;
mod errors;
mod gradients;
mod indexing;
#[path = "../support/seeded.rs"]
mod seeded;
mod support;
mod values;
mod view_chains;
mod writes;
