//! Fourier transforms, windows and frequencies.

use crate::compare::{EXACT, Tolerance, ulps};
use crate::row::{Call, rows};
use tensor_core::{Float as Part, fft, prelude::*};

/// Sums of up to 37 terms near 2.
const SUMS: Tolerance = ulps(32, 32).cancels();
const TABLES: Tolerance = ulps(2, 0).cancels();

fn frames(call: &Call) -> fft::Stft {
    fft::Stft::new(call.get("n"), call.get("hop")).center(call.flag("center")).normalized(call.flag("normalized"))
}

fn windows<T: Float>(call: &Call, window: fn(usize, bool) -> Tensor<T>) -> Vec<Tensor<T>> {
    vec![window(call.get("n"), true), window(call.get("n"), false)]
}

rows! {
    "fft.fft": Differentiable, SUMS, |x; c| fft::fft(x, c.int("axis"));
    "fft.ifft": Differentiable, SUMS, |x; c| fft::ifft(x, c.int("axis"));
    "fft.rfft": Float, SUMS, |x; c| fft::rfft(x, c.int("axis"));
    "fft.irfft": Differentiable, SUMS, |x; c| fft::irfft(x, c.get("n"), c.int("axis"));
    "fft.fftn": Differentiable, SUMS, |x; c| fft::fftn(x, c.list("axes"));
    "fft.ifftn": Differentiable, SUMS, |x; c| fft::ifftn(x, c.list("axes"));
    "fft.rfftn": Float, SUMS, |x; c| fft::rfftn(x, c.list("axes"));
    "fft.irfftn": Differentiable, SUMS, |x; c| fft::irfftn(x, c.get("n"), c.list("axes"));
    "fft.fftshift": Element, EXACT, |x; c| fft::fftshift(x, c.list("axes"));
    "fft.ifftshift": Element, EXACT, |x; c| fft::ifftshift(x, c.list("axes"));
    "fft.stft": Float, SUMS, |x, window; c| frames(c).reflect(c.flag("reflect")).forward(x, window);
    "fft.istft": Part where [Complex<T>: Element], SUMS, |parts, window; c| {
        let settings = if c.int("length") > 0 { frames(c).length(c.get("length")) } else { frames(c) };
        settings.inverse(&parts.select(0, 0).complex(parts.select(0, 1)).cast(), window)
    };
    "fft.hann_window": Float, TABLES, |; c| windows::<T>(c, fft::hann_window);
    "fft.hamming_window": Float, TABLES, |; c| windows::<T>(c, fft::hamming_window);
    "fft.blackman_window": Float, TABLES, |; c| windows::<T>(c, fft::blackman_window);
    "fft.bartlett_window": Float, TABLES, |; c| windows::<T>(c, fft::bartlett_window);
    "fft.fftfreq": Float, TABLES, |; c| fft::fftfreq::<T>(c.get::<usize>("n") + 1, 0.1);
    "fft.rfftfreq": Float, TABLES, |; c| fft::rfftfreq::<T>(c.get::<usize>("n") + 1, 0.1);
}
