//! The public API in use. These programs must keep working in every release.

mod auto_traits;
mod basics;
mod nn;
mod ops;
mod static_mode;
