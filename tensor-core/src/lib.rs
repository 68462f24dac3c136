//! Typed tensors and autograd for the CPU.
mod kernel;
