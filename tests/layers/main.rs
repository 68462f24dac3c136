//! Layers against PyTorch's recordings (`scripts/record_layers.py`), plain ops and finite differences.

mod api;
mod attention;
mod cache;
#[path = "../support/device.rs"]
mod device;
mod errors;
mod images;
mod language;
mod masks;
mod norm;
mod recurrent;
#[path = "../support/scores.rs"]
mod score_cases;
mod scores;
#[path = "../support/seeded.rs"]
mod seeded;
mod support;
mod training;
mod vision;
mod windows;
mod zero_weights;
