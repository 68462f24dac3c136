//! Normalisation of each channel of `[batch, channels, ..]` by the statistics of the batch.

use super::{Fresh, GRAIN, Lane, vectorized};
use crate::backend::Array;
use crate::backend::cpu::threads;
use crate::dtype::{Element, Table, table};
use crate::error::Result;

/// Elements that are summed side by side, and the fewest that a run may have.
pub const LANES: usize = 16;

/// The input is not empty.
pub struct Kernels {
    /// The result and each channel's mean, what rounding took from that, and biased variance, from `eps`, the input,
    /// the weight and the bias.
    pub forward: fn(f64, [&Array; 3]) -> Result<[Array; 4]>,
    /// The gradients of those three, from `eps`, the input, the weight, the three statistics and the result's gradient.
    pub backward: fn(f64, [&Array; 6]) -> Result<[Array; 3]>,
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

    /// The sums of two terms over the channel's elements of `data`.
    #[inline(always)]
    fn sums<F: Lane>(self, data: [&[F]; 2], terms: impl Fn(F, F) -> [F; 2]) -> [f64; 2] {
        /// The vectors that are summed in their own type before the sums move to f64.
        const BLOCK: usize = 64;
        // A run's last vector overlaps the one before it.
        let fresh: [i32; LANES] =
            std::hint::black_box(std::array::from_fn(|l| -i32::from(l >= LANES - self.run % LANES)));
        let (mut lanes, mut totals, mut pending) = ([[F::ZERO; LANES]; 2], [0.0; 2], 0);
        let mut flush = |lanes: [[F; LANES]; 2]| {
            for (total, lanes) in totals.iter_mut().zip(std::hint::black_box(lanes)) {
                *total += lanes.into_iter().map(Into::into).sum::<f64>();
            }
        };
        for start in self.starts() {
            let [a, b] = [&data[0][start..][..self.run], &data[1][start..][..self.run]];
            for (a, b) in a.as_chunks::<LANES>().0.chunks(BLOCK).zip(b.as_chunks::<LANES>().0.chunks(BLOCK)) {
                for (a, b) in a.iter().zip(b) {
                    for l in 0..LANES {
                        let [first, second] = terms(a[l], b[l]);
                        (lanes[0][l], lanes[1][l]) = (lanes[0][l] + first, lanes[1][l] + second);
                    }
                }
                pending += a.len();
                if pending >= BLOCK {
                    flush(lanes);
                    (lanes, pending) = ([[F::ZERO; LANES]; 2], 0);
                }
            }
            let (a, b) = a.last_chunk::<LANES>().zip(b.last_chunk::<LANES>()).expect("a run fills a vector");
            for l in 0..LANES {
                let [first, second] = terms(a[l], b[l]);
                (lanes[0][l], lanes[1][l]) =
                    (lanes[0][l] + first.masked(fresh[l]), lanes[1][l] + second.masked(fresh[l]));
            }
        }
        flush(lanes);
        totals
    }
}

/// Makes an array of the input's shape and three of a number per channel. `fill` must write its channel of each.
fn by_channel<F: Lane>(x: &Array, fill: &(dyn Fn(Channel, &[Fresh<F>; 4]) + Sync)) -> Result<[Array; 4]> {
    let (samples, channels) = (x.shape()[0], x.shape()[1]);
    let run = x.numel() / (samples * channels);
    let results =
        [Fresh::new(x.shape())?, Fresh::new(&[channels])?, Fresh::new(&[channels])?, Fresh::new(&[channels])?];
    threads::for_ranges(channels, GRAIN.div_ceil(samples * run), &|range| {
        range.for_each(|index| fill(Channel { index, channels, samples, run }, &results));
    });
    // SAFETY: both callers write the whole channel that they are given, and the channels cover the arrays.
    Ok(results.map(|result| unsafe { result.finish() }))
}

fn forward<F: Lane>(eps: f64, [x, weight, bias]: [&Array; 3]) -> Result<[Array; 4]> {
    let (x, weight, bias) = (x.contiguous()?, weight.contiguous()?, bias.contiguous()?);
    by_channel::<F>(&x, &|channel, results| {
        normalise(channel, eps, x.data(), [weight.data()[channel.index], bias.data()[channel.index]], results);
    })
}

fn backward<F: Lane>(eps: f64, [x, weight, mean, rest, variance, grad]: [&Array; 6]) -> Result<[Array; 3]> {
    let (x, weight, grad) = (x.contiguous()?, weight.contiguous()?, grad.contiguous()?);
    let [dx, dweight, dbias, _] = by_channel::<F>(&x, &|channel, results| {
        let numbers = [&weight, mean, rest, variance].map(|array| array.data()[channel.index]);
        differentiate(channel, eps, [x.data(), grad.data()], numbers, results);
    })?;
    Ok([dx, dweight, dbias])
}

vectorized! {
    fn normalise<'a, F, I>(channel: Channel, eps: f64, x: &'a [F], affine: [F; 2], results: &'a [Fresh<F>; 4]) {
        let (run, [weight, bias]) = (channel.run, affine);
        let near = F::of(channel.sums([x; 2], #[inline(always)] |x, _| [x, F::ZERO])[0] / channel.count());
        let [off, squares] = channel.sums([x; 2], #[inline(always)] |x, _| [x - near, (x - near) * (x - near)]);
        let off = off / channel.count();
        let (mean, variance) = (F::of(near.into() + off), (squares / channel.count() - off * off).abs());
        let rest = F::of(off - (mean - near).into());
        let scale = F::of(weight.into() / (variance + eps).sqrt());
        // SAFETY: the parts belong to this channel, which one thread has.
        unsafe {
            results[1].part(channel.index, 1)[0].write(mean);
            results[2].part(channel.index, 1)[0].write(rest);
            results[3].part(channel.index, 1)[0].write(F::of(variance));
            for start in channel.starts() {
                for (out, &x) in results[0].part(start, run).iter_mut().zip(&x[start..][..run]) {
                    out.write((x - mean - rest) * scale + bias);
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
        numbers: [F; 4],
        results: &'a [Fresh<F>; 4],
    ) {
        let (run, [x, grad], [weight, mean, rest, variance]) = (channel.run, data, numbers);
        let [sum, moment] = channel.sums(data, #[inline(always)] |x, grad| [grad, grad * (x - mean - rest)]);
        let inverse = 1.0 / (variance.into() + eps).sqrt();
        let (shift, slope) = (F::of(sum / channel.count()), F::of(moment * inverse * inverse / channel.count()));
        let scale = F::of(weight.into() * inverse);
        // SAFETY: the parts belong to this channel, which one thread has.
        unsafe {
            results[1].part(channel.index, 1)[0].write(F::of(moment * inverse));
            results[2].part(channel.index, 1)[0].write(F::of(sum));
            results[3].part(channel.index, 1)[0].write(F::ZERO);
            for start in channel.starts() {
                let (x, grad, dx) = (&x[start..][..run], &grad[start..][..run], results[0].part(start, run));
                for ((dx, &x), &grad) in dx.iter_mut().zip(x).zip(grad) {
                    dx.write((grad - shift - (x - mean - rest) * slope) * scale);
                }
            }
        }
    }
}
