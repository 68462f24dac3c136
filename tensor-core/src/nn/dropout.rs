//! The dropout layer.

use super::{Module, Training};
use crate::dtype::Float;
use crate::ops::layers::dropout::{check, dropout};
use crate::tensor::Tensor;

/// [`dropout`] as a layer, which [`eval`](Module::eval) turns off.
#[derive(Clone, Debug, Module)]
pub struct Dropout {
    p: f64,
    training: Training,
}

impl Dropout {
    /// A layer that zeroes each element with probability `p`.
    ///
    /// # Panics
    /// If `p` is not in `0..=1`.
    #[track_caller]
    pub fn new(p: f64) -> Dropout {
        check(p);
        Dropout { p, training: Training::default() }
    }

    /// The probability of zeroing an element as things stand: 0 after [`eval`](Module::eval).
    pub fn probability(&self) -> f64 {
        if self.training.get() { self.p } else { 0.0 }
    }

    /// Draws a new mask on each call.
    #[track_caller]
    pub fn forward<T: Float>(&self, x: &Tensor<T>) -> Tensor<T> {
        dropout(x, self.p, self.training.get())
    }
}
