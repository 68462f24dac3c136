//! Normalisation of each channel of `[batch, channels, ..]` by the statistics of the batch.

use super::{Fresh, GRAIN, Lane, rows, vectorized};
use crate::backend::Array;
use crate::backend::cpu::threads;
use crate::dtype::{Element, Table, table};
use crate::error::Result;

/// The input is not empty.
pub struct Kernels {
    /// The result and each channel's mean and biased variance, from `eps`, the input, the weight and the bias.
    pub forward: fn(f64, [&Array; 3]) -> Result<[Array; 3]>,
    /// The gradients of those three, from `eps`, the input, the weight, the mean, the variance and the
    /// result's gradient.
    pub backward: fn(f64, [&Array; 5]) -> Result<[Array; 3]>,
}

pub static KERNELS: Table<Kernels> = table!(Float, |T| Kernels {
    forward: forward::<<T as Element>::Compute>,
    backward: backward::<<T as Element>::Compute>
});

/// Where the elements of one channel lie: a run for each sample.
#[derive(Clone, Copy)]
struct Channel {
    index: usize,
    channels: usize,
    samples: usize,
    run: usize,
}

impl Channel {
    #[inline(always)]
    fn starts(self) -> impl Iterator<Item = usize> {
        (0..self.samples).map(move |sample| (sample * self.channels + self.index) * self.run)
    }

    #[inline(always)]
    fn count(self) -> f64 {
        (self.samples * self.run) as f64
    }
}

/// Makes an array of the input's shape and two of a number per channel. `fill` must write its channel of each.
fn by_channel<F: Lane>(x: &Array, fill: &(dyn Fn(Channel, &[Fresh<F>; 3]) + Sync)) -> Result<[Array; 3]> {
    let (samples, channels) = (x.shape()[0], x.shape()[1]);
    let run = x.numel() / (samples * channels);
    let results = [Fresh::new(x.shape())?, Fresh::new(&[channels])?, Fresh::new(&[channels])?];
    threads::for_ranges(channels, GRAIN.div_ceil(samples * run), &|range| {
        range.for_each(|index| fill(Channel { index, channels, samples, run }, &results));
    });
    // SAFETY: both callers write the whole channel that they are given, and the channels cover the arrays.
    Ok(results.map(|result| unsafe { result.finish() }))
}

fn forward<F: Lane>(eps: f64, [x, weight, bias]: [&Array; 3]) -> Result<[Array; 3]> {
    let (x, weight, bias) = (x.contiguous()?, weight.contiguous()?, bias.contiguous()?);
    by_channel::<F>(&x, &|channel, results| {
        normalise(channel, eps, x.data(), [weight.data()[channel.index], bias.data()[channel.index]], results);
    })
}

fn backward<F: Lane>(eps: f64, [x, weight, mean, variance, grad]: [&Array; 5]) -> Result<[Array; 3]> {
    let (x, weight, grad) = (x.contiguous()?, weight.contiguous()?, grad.contiguous()?);
    by_channel::<F>(&x, &|channel, results| {
        let numbers = [&weight, mean, variance].map(|array| array.data()[channel.index]);
        differentiate(channel, eps, [x.data(), grad.data()], numbers, results);
    })
}

vectorized! {
    fn normalise<'a, F, I>(channel: Channel, eps: f64, x: &'a [F], affine: [F; 2], results: &'a [Fresh<F>; 3]) {
        let (run, [weight, bias], mut sum, mut squares) = (channel.run, affine, 0.0, 0.0);
        for start in channel.starts() {
            sum += rows::sum([&x[start..][..run]], |[x]| x);
        }
        let mean = F::of(sum / channel.count());
        for start in channel.starts() {
            squares += rows::sum([&x[start..][..run]], |[x]| (x - mean) * (x - mean));
        }
        let variance = squares / channel.count();
        let scale = F::of(weight.into() / (variance + eps).sqrt());
        // SAFETY: the parts belong to this channel, which one thread has.
        unsafe {
            results[1].part(channel.index, 1)[0].write(mean);
            results[2].part(channel.index, 1)[0].write(F::of(variance));
            for start in channel.starts() {
                for (out, &x) in results[0].part(start, run).iter_mut().zip(&x[start..][..run]) {
                    out.write((x - mean) * scale + bias);
                }
            }
        }
    }
}

vectorized! {
    fn differentiate<'a, F, I>(
        channel: Channel,
        eps: f64,
        data: [&'a [F]; 2],
        numbers: [F; 3],
        results: &'a [Fresh<F>; 3],
    ) {
        let (run, [x, grad], [weight, mean, variance]) = (channel.run, data, numbers);
        let (mut sum, mut moment) = (0.0, 0.0);
        for start in channel.starts() {
            let (x, grad) = (&x[start..][..run], &grad[start..][..run]);
            sum += rows::sum([grad], |[g]| g);
            moment += rows::sum([grad, x], |[g, x]| g * (x - mean));
        }
        let inverse = 1.0 / (variance.into() + eps).sqrt();
        let (shift, slope) = (F::of(sum / channel.count()), F::of(moment * inverse * inverse / channel.count()));
        let scale = F::of(weight.into() * inverse);
        // SAFETY: the parts belong to this channel, which one thread has.
        unsafe {
            results[1].part(channel.index, 1)[0].write(F::of(moment * inverse));
            results[2].part(channel.index, 1)[0].write(F::of(sum));
            for start in channel.starts() {
                let (x, grad, dx) = (&x[start..][..run], &grad[start..][..run], results[0].part(start, run));
                for ((dx, &x), &grad) in dx.iter_mut().zip(x).zip(grad) {
                    dx.write((grad - shift - (x - mean) * slope) * scale);
                }
            }
        }
    }
}
