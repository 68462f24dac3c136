//! Random tensors, modules, losses and optimizers. `scripts/training_fixtures.py` records PyTorch's results.

mod checkpoints;
mod layers;
mod losses;
mod modules;
mod optimizers;
mod random;
mod sequences;
mod support;
mod threads;
mod traces;
