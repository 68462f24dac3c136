//! Layers against PyTorch's recordings (`scripts/record_layers.py`), plain ops and finite differences.

mod attention;
mod cache;
#[path = "../support/device.rs"]
mod device;
mod errors;
mod images;
mod masks;
mod norm;
mod recurrent;
mod support;
mod training;
mod windows;
