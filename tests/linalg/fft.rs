use crate::seeded::{assert_fails, assert_panics, tests};
use std::f64::consts::TAU;
use tensor_core::{fft, jit, prelude::*};

tests! {
    /// A power of two, a prime and a mixture take different algorithms, and the batch takes several threads.
    fn long_transforms_are_their_definition() {
        for len in [256, 211, 360] {
            let (x, steps) = (Tensor::<f64>::randn([90, len]), Tensor::<i64>::arange(0, len, 1));
            let angles = (steps.unsqueeze(1) * &steps % len).double() * (-TAU / len as f64);
            let spectrum = x.matmul(angles.cos()).complex(x.matmul(angles.sin()));
            assert_close!(fft::fft(&x, 1), spectrum);
            assert_close!(fft::rfft(&x.t(), 0).t(), spectrum.narrow(1, 0, len / 2 + 1));
            assert_close!(fft::irfft(&spectrum, len, 1), x);
            assert_eq!(fft::ifft(&spectrum, 1).device(), x.device());
        }
    }

    fn a_spectrogram_gives_its_signal_back() {
        let (audio, window) = (Tensor::<f32>::randn([2, 3, 1000]), fft::hann_window(100, true));
        let settings = fft::Stft::new(128, 30).length(1000);
        assert_close!(settings.inverse(&settings.forward(&audio, &window), &window), audio);
        assert_eq!(fft::stft(&audio.slice(..0), 128, 30, &window).shape(), [0, 3, 65, 34]);
        assert_panics("no window covers sample", || fft::istft(&fft::stft(&audio, 128, 120, &window), 128, 120, &window));
        assert_fails("`stft` can't be part of a program", jit::trace(jit::Input::new(&audio), |x| fft::stft(x, 128, 30, &window).abs()));
    }
}
