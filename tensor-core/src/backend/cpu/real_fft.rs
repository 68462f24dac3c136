//! The spectrum of a real signal, from a complex transform of half its length.
//!
//! realfft does the same, but its last pass is scalar, and takes as long as the transform.

use super::vectorize::{Vectorized, up_to_avx2};
use crate::dtype::Element;
use crate::dtype::level::Isa;
use num_complex::Complex;
use rustfft::{Fft, FftNum, FftPlanner};
use std::f64::consts::TAU;
use std::mem::MaybeUninit;
use std::sync::Arc;

pub struct RealPlan<F> {
    /// Of pairs of samples, or of single ones if the length is odd.
    inner: Arc<dyn Fft<F>>,
    /// `(1 - i e^(-2πik / len)) / 2` for each pair.
    weights: Vec<Complex<F>>,
}

impl<F: FftNum + Element> RealPlan<F> {
    pub fn new(len: usize) -> RealPlan<F> {
        let pairs = if len.is_multiple_of(2) { len / 2 } else { 0 };
        let weight = |k: usize| {
            let (sin, cos) = libm::sincos(TAU * k as f64 / len as f64);
            Complex::new(F::cast_from_f64(0.5 - 0.5 * sin), F::cast_from_f64(-0.5 * cos))
        };
        RealPlan { inner: FftPlanner::new().plan_fft_forward(len - pairs), weights: (0..pairs).map(weight).collect() }
    }

    /// Working memory for [`run`](Self::run).
    pub fn room(&self) -> Vec<Complex<F>> {
        vec![Complex::default(); self.inner.len() + self.inner.get_inplace_scratch_len()]
    }

    /// Writes all `len / 2 + 1` bins of the signal times the window.
    pub fn run<'a>(
        &self,
        signal: &[F],
        window: Option<&[F]>,
        spectrum: &'a mut [MaybeUninit<Complex<F>>],
        room: &mut [Complex<F>],
    ) -> &'a mut [Complex<F>] {
        let ((packed, scratch), zero) = (room.split_at_mut(self.inner.len()), F::default());
        if self.weights.is_empty() {
            for (at, to) in packed.iter_mut().enumerate() {
                *to = Complex::new(window.map_or(signal[at], |window| signal[at] * window[at]), zero);
            }
            self.inner.process_with_scratch(packed, scratch);
            packed[0].im = zero;
            return spectrum.write_copy_of_slice(&packed[..spectrum.len()]);
        }
        let pairs = packed.iter_mut().zip(signal.as_chunks().0);
        match window {
            Some(window) => {
                pairs.zip(window.as_chunks().0).for_each(|((to, &[x, y]), &[v, w])| *to = Complex::new(x * v, y * w))
            }
            None => pairs.for_each(|(to, &[x, y])| *to = Complex::new(x, y)),
        }
        self.inner.process_with_scratch(packed, scratch);
        let [first, middle @ .., last] = &mut *spectrum else { unreachable!("an even length has two bins or more") };
        assert_eq!(middle.len(), packed.len() - 1);
        first.write(Complex::new(packed[0].re + packed[0].im, zero));
        last.write(Complex::new(packed[0].re - packed[0].im, zero));
        up_to_avx2(Unpack { packed: &packed[1..], weights: &self.weights[1..], bins: middle });
        // SAFETY: the ends have just been written, and the middle from slices as long as it is.
        unsafe { spectrum.assume_init_mut() }
    }
}

/// Tells the even samples' spectrum from the odd ones' by its symmetry, and joins the two.
struct Unpack<'a, F> {
    packed: &'a [Complex<F>],
    weights: &'a [Complex<F>],
    bins: &'a mut [MaybeUninit<Complex<F>>],
}

impl<F: FftNum> Vectorized for Unpack<'_, F> {
    type Output = ();

    #[inline(always)]
    fn run<I: Isa>(self) {
        let pairs = self.packed.iter().zip(self.packed.iter().rev());
        for ((bin, weight), (&own, mirrored)) in self.bins.iter_mut().zip(self.weights).zip(pairs) {
            bin.write(mirrored.conj() + weight * (own - mirrored.conj()));
        }
    }
}
