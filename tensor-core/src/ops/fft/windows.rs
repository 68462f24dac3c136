//! Window functions.

use super::bins::tabulated;
use crate::dtype::Float;
use crate::tensor::Tensor;
use std::f64::consts::TAU;

/// `0.5 - 0.5 cos(2πt)` at `len` points.
///
/// A `periodic` window, which is PyTorch's default and the one for [`stft`](super::stft), ends one step before
/// `t = 1`. Any other is symmetric.
#[doc(alias = "hanning")]
#[track_caller]
pub fn hann_window<T: Float>(len: usize, periodic: bool) -> Tensor<T> {
    window(len, periodic, |t| 0.5 - 0.5 * libm::cos(TAU * t))
}

/// Like [`hann_window`], for `0.54 - 0.46 cos(2πt)`.
#[track_caller]
pub fn hamming_window<T: Float>(len: usize, periodic: bool) -> Tensor<T> {
    window(len, periodic, |t| 0.54 - 0.46 * libm::cos(TAU * t))
}

/// Like [`hann_window`], for `0.42 - 0.5 cos(2πt) + 0.08 cos(4πt)`.
#[track_caller]
pub fn blackman_window<T: Float>(len: usize, periodic: bool) -> Tensor<T> {
    window(len, periodic, |t| 0.08 * libm::cos(2.0 * TAU * t) - 0.5 * libm::cos(TAU * t) + 0.42)
}

/// Like [`hann_window`], for a triangle.
#[track_caller]
pub fn bartlett_window<T: Float>(len: usize, periodic: bool) -> Tensor<T> {
    window(len, periodic, |t| 1.0 - (2.0 * t - 1.0).abs())
}

#[track_caller]
fn window<T: Float>(len: usize, periodic: bool, shape: fn(f64) -> f64) -> Tensor<T> {
    tabulated(len, |at| if len == 1 { 1.0 } else { shape(at as f64 / (len - usize::from(!periodic)) as f64) })
}
