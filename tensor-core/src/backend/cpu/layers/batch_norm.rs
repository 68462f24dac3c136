//! Normalisation of each channel of `[batch, channels, ..]` by the statistics of the batch, or by given ones.

use super::simd::in_vectors;
use super::{GRAIN, Lane, UninitArray, vectorized};
use crate::backend::Array;
use crate::backend::cpu::simd::{FloatVector, MAX_LANES, Simd};
use crate::backend::cpu::threads;
use crate::dtype::{Element, Table, table};
use crate::error::Result;
use std::ops::Range;

/// With fewer adjacent elements in a channel, ops across the channels beat these loops.
pub const LEAST_RUN: usize = 8;

/// The input is not empty.
pub struct Kernels {
    /// The result and each channel's mean, the rounding error of that mean, and biased variance, from `eps`, the input,
    /// the weight and the bias.
    pub forward: fn(f64, [&Array; 3]) -> Result<[Array; 4]>,
    /// The gradients of those three, from `eps`, the input, the weight, the three statistics and the result's gradient.
    pub backward: fn(f64, [&Array; 6]) -> Result<[Array; 3]>,
    /// The result, from `eps`, the input, the mean, the variance, the weight and the bias.
    pub given: fn(f64, [&Array; 5]) -> Result<Array>,
}

pub static KERNELS: Table<Kernels> = table!(Float, |T| Kernels {
    forward: forward::<<T as Element>::Compute>,
    backward: backward::<<T as Element>::Compute>,
    given: given::<<T as Element>::Compute>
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

    /// The sums of `w` and of `w * d`, where `d` is `x` less both parts of a mean, and `w` is `weights` or else `d`.
    #[inline(always)]
    fn sums<F: Lane, V: FloatVector<Lane = F>>(self, x: &[F], mean: [F; 2], weights: Option<&[F]>) -> [f64; 2] {
        /// The elements that are summed in their own type before the sums move to f64.
        const BLOCK: usize = 1024;
        let (zero, one, below) = (Simd::<V>::splat(F::ZERO), Simd::splat(F::of(1.0)), mean.map(|part| F::ZERO - part));
        let (mut lanes, mut totals, mut pending, below) =
            ([[zero; 2]; 2], [0.0; 2], 0, [Simd::splat(below[0]), Simd::splat(below[1])]);
        /// Lanes that are not `used` hold zeros, and stay so.
        #[inline(always)]
        fn add<V: FloatVector>(
            [sum, moment]: [Simd<V>; 2],
            below: [Simd<V>; 2],
            x: Simd<V>,
            w: Option<Simd<V>>,
            used: Simd<V>,
        ) -> [Simd<V>; 2] {
            let d = below[1].mul_add(used, below[0].mul_add(used, x));
            [sum + w.unwrap_or(d), w.unwrap_or(d).mul_add(d, moment)]
        }
        for start in self.starts() {
            for first in (start..start + self.run).step_by(BLOCK) {
                let len = BLOCK.min(start + self.run - first);
                let (x, w, mut at) = (&x[first..][..len], &weights.unwrap_or(x)[first..][..len], 0);
                while at + 2 * V::LANES <= len {
                    let (x, w) = (Simd::several::<2>(x, at), Simd::several::<2>(w, at));
                    for i in 0..2 {
                        lanes[i] = add(lanes[i], below, x[i], weights.and(Some(w[i])), one);
                    }
                    at += 2 * V::LANES;
                }
                while at < len {
                    let used = Simd::first(&[F::of(1.0); MAX_LANES][..V::LANES.min(len - at)]);
                    lanes = [
                        lanes[1],
                        add(lanes[0], below, Simd::first(&x[at..]), weights.and(Some(Simd::first(&w[at..]))), used),
                    ];
                    at += V::LANES;
                }
                pending += len;
                if pending >= BLOCK {
                    for i in 0..2 {
                        totals[i] += (lanes[0][i] + lanes[1][i]).sum().into();
                    }
                    (lanes, pending) = ([[zero; 2]; 2], 0);
                }
            }
        }
        [totals[0] + (lanes[0][0] + lanes[1][0]).sum().into(), totals[1] + (lanes[0][1] + lanes[1][1]).sum().into()]
    }
}

/// Makes an array of the input's shape and three of a number per channel. `fill` must write its channel of each.
fn by_channel<F: Lane>(x: &Array, fill: &(dyn Fn(Channel, &[UninitArray<F>; 4]) + Sync)) -> Result<[Array; 4]> {
    let (samples, channels) = (x.shape()[0], x.shape()[1]);
    let run = x.numel() / (samples * channels);
    let results = [
        UninitArray::new(x.shape())?,
        UninitArray::new(&[channels])?,
        UninitArray::new(&[channels])?,
        UninitArray::new(&[channels])?,
    ];
    threads::for_ranges(channels, GRAIN.div_ceil(samples * run), &|range| {
        range.for_each(|index| fill(Channel { index, channels, samples, run }, &results));
    });
    // SAFETY: both callers write the whole channel that they are given, and the channels cover the arrays.
    Ok(results.map(|result| unsafe { result.finish() }))
}

fn forward<F: Lane>(eps: f64, [x, weight, bias]: [&Array; 3]) -> Result<[Array; 4]> {
    let (x, weight, bias) = (x.contiguous()?, weight.contiguous()?, bias.contiguous()?);
    by_channel::<F>(&x, &|channel, results| {
        normalize(channel, eps, x.data(), [weight.data()[channel.index], bias.data()[channel.index]], results);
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

fn given<F: Lane>(eps: f64, [x, mean, variance, weight, bias]: [&Array; 5]) -> Result<Array> {
    let (x, channels, out) = (x.contiguous()?, x.shape()[1], UninitArray::<F>::new(x.shape())?);
    let (mut scale, variance) = (weight.copied()?, variance.contiguous()?);
    for (scale, &variance) in scale.data_mut::<F>().expect("the array is new").iter_mut().zip(variance.data::<F>()) {
        *scale = F::of(1.0) / F::of((variance + F::of(eps)).into().sqrt()) * *scale;
    }
    let (others, planes) = ([mean.contiguous()?, scale, bias.contiguous()?], x.shape()[0] * channels);
    threads::for_ranges(planes, GRAIN.div_ceil(x.numel() / planes), &|part| {
        scale_planes(x.data(), part, x.numel() / planes, others.each_ref().map(Array::data), &out);
    });
    // SAFETY: the ranges cover the planes.
    Ok(unsafe { out.finish() })
}

vectorized! {
    up_to_avx2;
    fn scale_planes<'a, F, I>(x: &'a [F], planes: Range<usize>, run: usize, others: [&'a [F]; 3], out: &'a UninitArray<F>) {
        let mut channel = planes.start % others[0].len();
        for plane in planes {
            let (x, mean, scale, bias) = (x[plane * run..][..run].as_ptr(), others[0][channel], others[1][channel], others[2][channel]);
            // SAFETY: each plane is in one range, and `map_run` stays within it.
            unsafe {
                let out = out.part(plane * run, run).as_mut_ptr().cast();
                map_run(out, run, #[inline(always)] |i| (x.add(i).read() - mean) * scale + bias);
            }
            channel = if channel + 1 == others[0].len() { 0 } else { channel + 1 };
        }
    }
}

in_vectors! {
    up_to_avx2;
    fn normalize<'a, F, V>(channel: Channel, eps: f64, x: &'a [F], affine: [F; 2], results: &'a [UninitArray<F>; 4]) {
        let (run, [weight, bias]) = (channel.run, affine);
        let near = F::of(channel.sums::<F, V>(x, [F::ZERO; 2], None)[0] / channel.count());
        let [off, squares] = channel.sums::<F, V>(x, [near, F::ZERO], None);
        let off = off / channel.count();
        let (mean, variance) = (F::of(near.into() + off), (squares / channel.count() - off * off).abs());
        let rest = F::of(off - (mean - near).into());
        let scale = F::of(weight.into() / (variance + eps).sqrt());
        // SAFETY: the parts belong to this channel, which one thread has, and `map_run` stays within a run.
        unsafe {
            results[1].part(channel.index, 1)[0].write(mean);
            results[2].part(channel.index, 1)[0].write(rest);
            results[3].part(channel.index, 1)[0].write(F::of(variance));
            for start in channel.starts() {
                let (x, out) = (x[start..][..run].as_ptr(), results[0].part(start, run).as_mut_ptr().cast());
                map_run(out, run, #[inline(always)] |i| (x.add(i).read() - mean - rest) * scale + bias);
            }
        }
    }
}

in_vectors! {
    up_to_avx2;
    fn differentiate<'a, F, V>(
        channel: Channel,
        eps: f64,
        data: [&'a [F]; 2],
        numbers: [F; 4],
        results: &'a [UninitArray<F>; 4],
    ) {
        let (run, [x, grad], [weight, mean, rest, variance]) = (channel.run, data, numbers);
        let [sum, moment] = channel.sums::<F, V>(x, [mean, rest], Some(grad));
        let inverse = 1.0 / (variance.into() + eps).sqrt();
        let (shift, slope) = (F::of(sum / channel.count()), F::of(moment * inverse * inverse / channel.count()));
        let scale = F::of(weight.into() * inverse);
        // SAFETY: the parts belong to this channel, which one thread has, and `map_run` stays within a run.
        unsafe {
            results[1].part(channel.index, 1)[0].write(F::of(moment * inverse));
            results[2].part(channel.index, 1)[0].write(F::of(sum));
            results[3].part(channel.index, 1)[0].write(F::ZERO);
            for start in channel.starts() {
                let (x, grad, dx) = (x[start..][..run].as_ptr(), grad[start..][..run].as_ptr(), results[0].part(start, run));
                map_run(dx.as_mut_ptr().cast(), run, #[inline(always)] |i| {
                    (grad.add(i).read() - shift - (x.add(i).read() - mean - rest) * slope) * scale
                });
            }
        }
    }
}

/// Writes `at(i)` to `to[i]` for each `i` below `len`. `at(i)` may read `to[i]`.
///
/// # Safety
/// `to` has room for `len` elements.
#[inline(always)]
unsafe fn map_run<A: Element>(to: *mut A, len: usize, at: impl Fn(usize) -> A) {
    // SAFETY: the caller's, and each width is at most `len`.
    unsafe {
        match len {
            16.. => map_vectors::<A, 16>(to, len, at),
            4.. => map_vectors::<A, 4>(to, len, at),
            _ => (0..len).for_each(
                #[inline(always)]
                |i| to.add(i).write(at(i)),
            ),
        }
    }
}

/// The last vector overlaps the one before it, so short rows have no scalar tail.
///
/// # Safety
/// As for [`map_run`], and `len` is at least `N`.
#[inline(always)]
unsafe fn map_vectors<A: Element, const N: usize>(to: *mut A, len: usize, at: impl Fn(usize) -> A) {
    #[inline(always)]
    fn vector<A: Element, const N: usize>(start: usize, at: &impl Fn(usize) -> A) -> [A; N] {
        let mut values = [A::default(); N];
        for (l, value) in values.iter_mut().enumerate() {
            *value = at(start.wrapping_add(l));
        }
        values
    }
    let (last, mut i) = (vector::<A, N>(len - N, &at), 0);
    // SAFETY: each vector ends within `len`.
    unsafe {
        while i + N < len {
            to.add(i).cast::<[A; N]>().write(vector(i, &at));
            i += N;
            // Keeps the loop vectoriser from gathering across vectors that are whole already.
            std::hint::black_box(());
        }
        to.add(len - N).cast::<[A; N]>().write(last);
    }
}
