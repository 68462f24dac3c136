//! The public API in use. These programs must keep working in every release.

mod auto_traits;
mod basics;
mod everyday;
mod nn;
mod ops;
mod static_mode;
