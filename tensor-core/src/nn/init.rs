//! First values of parameters.

use crate::dtype::{DType, Float};
use crate::layout::Shape;
use crate::tensor::Tensor;

/// A leaf that is uniform in `-bound..bound`.
#[track_caller]
pub fn uniform<T: Float>(shape: impl Shape, bound: f64) -> Tensor<T> {
    // Drawn in a half type, the values would lie on a coarse grid.
    let values: Tensor<T> = match T::DTYPE {
        DType::Float64 => ((Tensor::<f64>::rand(shape) - 0.5) * (2.0 * bound)).cast(),
        _ => ((Tensor::<f32>::rand(shape) - 0.5) * (2.0 * bound)).cast(),
    };
    values.with_grad()
}

/// The bound that PyTorch gives the weights of a unit with this many inputs.
pub fn bound(fan_in: usize) -> f64 {
    if fan_in == 0 { 0.0 } else { (fan_in as f64).sqrt().recip() }
}

/// A matrix that keeps the variance of what passes through it, both ways.
#[track_caller]
pub fn xavier<T: Float>(shape @ [outputs, inputs]: [usize; 2]) -> Tensor<T> {
    uniform(shape, (6.0 / (outputs as f64 + inputs as f64).max(1.0)).sqrt())
}

/// A tracked leaf that holds one value.
#[track_caller]
pub fn constant<T: Float>(shape: impl Shape, value: i32) -> Tensor<T> {
    Tensor::full(shape, value).with_grad()
}
