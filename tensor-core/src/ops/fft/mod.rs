//! Fourier transforms, with the feature `fft`.
//!
//! They take any length, and have gradients of any order. As in PyTorch, a forward transform is not scaled and an
//! inverse one divides by the length. Half types compute in f32, and their spectra are `Complex<f32>`.
//!
//! On CUDA the transforms run by cuFFT, and elsewhere on the host. They can't be traced.
//!
//! ```
//! use tensor_core::{fft, prelude::*};
//!
//! let x = Tensor::<f32>::new([1.0, 0.0, -1.0, 0.0]);
//! let spectrum: Tensor<Complex<f32>> = fft::rfft(&x, -1);
//! assert_close!(spectrum.abs(), Tensor::<f32>::new([0.0, 2.0, 0.0]));
//! assert_close!(fft::irfft(&spectrum, 4, -1), x);
//! ```

mod bins;
mod short_time;
mod transforms;
mod windows;

pub use bins::{fftfreq, fftshift, ifftshift, rfftfreq};
pub use short_time::{Stft, istft, stft};
pub use transforms::{Spectrum, fft, fftn, ifft, ifftn, irfft, irfftn, rfft, rfftn};
pub use windows::{bartlett_window, blackman_window, hamming_window, hann_window};
