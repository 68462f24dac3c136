//! Fourier transforms of rows, on rustfft and realfft.

use super::real_fft::RealPlan;
use super::threads::for_parts;
use crate::backend::fft::{Form, Frames, Transform};
use crate::backend::{Array, with_room};
use crate::dtype::{DType, Element, kind};
use crate::error::Result;
use num_complex::Complex;
use realfft::RealFftPlanner;
use rustfft::{FftDirection, FftNum, FftPlanner};
use std::any::Any;
use std::cell::RefCell;
use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::sync::Arc;

/// The elements that are worth another thread.
const GRAIN: usize = 1 << 13;
/// Beyond this length, a plan takes much memory.
const LONG: usize = 1 << 16;
/// How many plans a thread keeps. A planner would keep one for every length that it ever met.
const PLANS: usize = 16;

/// Maps the last axis of contiguous `rows`, or with `frames` each frame of them. The window is contiguous too.
pub fn run(transform: Transform, rows: Array, frames: Option<Frames>) -> Result<Array> {
    if rows.dtype().part() == DType::Float64 {
        transform.typed::<f64>(rows, frames)
    } else {
        transform.typed::<f32>(rows, frames)
    }
}

impl Transform {
    fn typed<F: FftNum + Element>(self, mut rows: Array, frames: Option<Frames>) -> Result<Array>
    where
        Complex<F>: Element,
    {
        // rustfft aborts where memory for its tables is refused, so as much is asked for first.
        if self.len > LONG {
            drop(with_room::<Complex<F>>(self.len.saturating_mul(8))?);
        }
        const SIZES: &str = "the rows have the plan's sizes";
        let (len, bins, zero) = (self.len, self.len / 2 + 1, Complex::<F>::default());
        let resized = |len| [&rows.shape()[..rows.shape().len() - 1], &[len]].concat();
        let (scale, paired) = (F::cast_from_f64(self.scale), F::cast_from_f64(self.scale * self.paired));
        let scale_bins = |spectrum: &mut [Complex<F>]| {
            if self.scale != 1.0 || self.paired != 1.0 {
                let weight = |bin| if bin == 0 || 2 * bin == len { scale } else { paired };
                spectrum.iter_mut().enumerate().for_each(|(bin, z)| *z = z.scale(weight(bin)));
            }
        };
        match self.form {
            Form::Forward | Form::Inverse => {
                let direction = if self.form == Form::Forward { FftDirection::Forward } else { FftDirection::Inverse };
                let plan = self.planned(|| FftPlanner::<F>::new().plan_fft(len, direction));
                rows.make_writable()?;
                for_parts(rows.data_mut().expect("it is unshared"), len, GRAIN, &|_, part: &mut [Complex<F>]| {
                    let mut scratch = vec![zero; plan.get_inplace_scratch_len()];
                    for row in part.chunks_exact_mut(len) {
                        plan.process_with_scratch(row, &mut scratch);
                        scale_bins(row);
                    }
                });
                Ok(rows)
            }
            Form::FromReal => {
                let plan = self.planned(|| Arc::new(RealPlan::<F>::new(len)));
                let (samples, signals) = (rows.shape()[rows.shape().len() - 1], rows.data::<F>());
                let (hop, window) = frames.map_or((1, None), |Frames { hop, window }| (hop, Some(window.data::<F>())));
                let count = (samples - len) / hop + 1;
                let shape = if frames.is_some() { [resized(count), vec![bins]].concat() } else { resized(bins) };
                // SAFETY: the parts cover the new array, and each is written before it is read.
                let (result, all) = unsafe {
                    let result = Array::uninit(kind::<Complex<F>>(), &shape)?;
                    let start = result.as_mut_ptr().cast::<MaybeUninit<Complex<F>>>();
                    let all = std::slice::from_raw_parts_mut(start, result.numel());
                    (result, all)
                };
                for_parts(all, bins, GRAIN / 2, &|first, part| {
                    let mut room = plan.room();
                    for (frame, spectrum) in (first..).zip(part.chunks_exact_mut(bins)) {
                        let signal = &signals[frame / count * samples + frame % count * hop..][..len];
                        scale_bins(plan.run(signal, window, spectrum, &mut room));
                    }
                });
                Ok(result)
            }
            Form::ToReal => {
                let plan = self.planned(|| RealFftPlanner::<F>::new().plan_fft_inverse(len));
                let (mut result, spectra) = (Array::zeros(kind::<F>(), &resized(len))?, rows.data::<Complex<F>>());
                for_parts(result.data_mut().expect("the array is new"), len, GRAIN, &|first, part| {
                    let (mut copy, mut scratch) = (plan.make_input_vec(), plan.make_scratch_vec());
                    for (signal, spectrum) in part.chunks_exact_mut(len).zip(spectra[first * bins..].chunks(bins)) {
                        copy.copy_from_slice(spectrum);
                        scale_bins(&mut copy);
                        copy[0].im = zero.im;
                        copy[if len.is_multiple_of(2) { bins - 1 } else { 0 }].im = zero.im;
                        plan.process_with_scratch(&mut copy, signal, &mut scratch).expect(SIZES);
                    }
                });
                Ok(result)
            }
        }
    }

    /// A recent plan of this form, length and type, or else a new one.
    fn planned<P: Clone + 'static>(self, plan: impl FnOnce() -> P) -> P {
        type Recent = VecDeque<((Form, usize), Box<dyn Any>)>;
        thread_local!(static RECENT: RefCell<Recent> = const { RefCell::new(VecDeque::new()) });
        let key = (self.form, self.len);
        RECENT.with_borrow_mut(|recent| {
            let found = recent.iter().filter(|entry| entry.0 == key).find_map(|entry| entry.1.downcast_ref::<P>());
            found.cloned().unwrap_or_else(|| {
                let plan = plan();
                recent.truncate(PLANS - 1);
                recent.push_front((key, Box::new(plan.clone())));
                plan
            })
        })
    }
}
