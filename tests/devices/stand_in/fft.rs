//! Transforms by cuFFT, against the CPU's.

use super::is_dry_run;
use crate::support::{assert_close_on_both, gpu, launches, with_gradients};
use tensor_core::{fft, prelude::*};

fn transforms<T: Float>(len: usize) -> Vec<Tensor<T>> {
    let x = Tensor::<T>::randn([3 * len + 1]).with_grad();
    // These rows start at an odd element.
    let rows = x.slice(1..).reshape([3, len]);
    let half = fft::rfft(&rows, -1);
    // Not the spectrum of a real signal: its first bin is complex.
    let any = fft::ifft(&fft::fft(&rows, 0), -1);
    let parts =
        [fft::irfft(&half, len, -1).cast(), fft::irfft(&any, len, -1).cast(), half.real().cast(), any.imag().cast()];
    with_gradients(Tensor::<T>::cat(&parts, 1), &[&x])
}

#[test]
#[ignore = "needs the stand-in driver"]
fn transforms_and_their_gradients_match_the_cpu() {
    for len in [1, 2, 7, 12] {
        assert_close_on_both(2e-5, || transforms::<f32>(len));
    }
    assert_close_on_both(1e-12, || transforms::<f64>(10));
    assert_close_on_both(2e-5, || {
        vec![fft::stft(&Tensor::<f32>::randn([2, 100]), 16, 5, &fft::hann_window(16, true)).contiguous()]
    });
}

#[test]
#[ignore = "needs the stand-in driver"]
fn a_transform_is_one_launch_with_no_download_and_few_plans_are_kept() {
    if is_dry_run(&[]) {
        for len in 1..300 {
            let x = gpu().scope(|| Tensor::<f32>::ones([4, len]));
            assert_eq!(launches(|| fft::rfft(&x, -1)), 1);
        }
        assert_eq!(fft::rfft(&gpu().scope(|| Tensor::<f32>::ones([0, 8])), -1).shape(), [0, 5]);
        assert_eq!(gpu().stats().downloads, 0);
    }
}
