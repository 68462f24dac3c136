//! Random tensors, modules, losses and optimizers. `scripts/training_fixtures.py` records PyTorch's results.

mod accumulation;
mod api;
mod autograd;
mod checkpoints;
#[path = "../support/checks.rs"]
mod checks;
mod clones;
#[path = "../support/device.rs"]
mod device;
mod distributions;
mod functional;
mod groups;
mod hooks;
mod layers;
mod long_runs;
mod lookups;
mod losses;
mod mixed_precision;
mod module_tools;
mod modules;
mod optimizers;
mod products;
mod profile;
mod random;
mod released;
#[path = "../support/seeded.rs"]
mod seeded;
mod sequences;
mod support;
mod threads;
mod traces;
