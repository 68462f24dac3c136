//! Views, joins, slicing and indexing.
#![allow(clippy::reversed_empty_ranges)]

mod errors;
mod gradients;
mod indexing;
mod support;
mod values;
mod view_chains;
mod writes;
