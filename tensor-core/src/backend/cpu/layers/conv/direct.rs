//! Convolution with few filters in a group, where packing would cost more than the arithmetic.
//!
//! The loops run straight through a staged band, gaps between its rows included, so short rows still fill vectors.

use super::Job;
use crate::backend::Array;
use crate::backend::cpu::layers::simd::in_vectors;
use crate::backend::cpu::layers::stage::{Band, Bands, SPARE, Stage};
use crate::backend::cpu::layers::{Lane, Scratch, UninitArray, rows, total};
use crate::backend::cpu::simd::{FloatVector, MAX_LANES, Simd};
use crate::backend::cpu::threads;
use crate::error::Result;
use std::ops::Range;

/// About the elements that are staged at a time, which should stay in the first cache, and the most planes.
const STAGED: usize = 4096;
const CHANNELS: usize = 4;

fn plan(job: &Job) -> (Bands, usize) {
    let channels = job.channels.min(CHANNELS);
    (Bands::staging(job.slides, STAGED / channels), channels)
}

/// A thread's stage, and room for a band of each filter laid out as on the stage.
fn buffers<F: Lane>(job: &Job, bands: &Bands, planes: [usize; 2]) -> Result<(Stage<F>, Scratch<F>, usize)> {
    let stage = Stage::new(bands, planes, F::ZERO)?;
    let len = stage.span(bands.at(0)).next_multiple_of(SPARE) + SPARE;
    Ok((stage, Scratch::new(job.filters * len)?, len))
}

/// Some channels of a band of some groups, which are counted through all samples.
#[derive(Clone)]
struct Staged {
    band: Band,
    start: usize,
    groups: Range<usize>,
    channels: Range<usize>,
}

pub fn forward<F: Lane>(job: &Job, x: &[F], weight: &[F], bias: Option<&[F]>) -> Result<Array> {
    let ((bands, channels), out) = (plan(job), UninitArray::<F>::new(&job.output())?);
    // Small groups are staged several at a time.
    let (all, count, size) = (job.samples * job.groups, bands.count(), job.slides[0].size * job.slides[1].size);
    let together =
        if count == 1 && channels == job.channels { STAGED / 2 / (channels * size.max(job.positions())) } else { 1 };
    let (together, weights) = (together.clamp(1, 32), (weight, bias));
    let tasks = all.div_ceil(together) * count;
    threads::try_ranges(tasks, job.grain(tasks), &|tasks| {
        let (mut stage, mut sums, _) = buffers::<F>(job, &bands, [together, channels])?;
        for task in tasks {
            let (band, group) = (bands.at(task % count), task / count * together);
            for first in (0..job.channels).step_by(channels) {
                let (groups, channels) = (group..all.min(group + together), first..job.channels.min(first + channels));
                stage.load(x, band, group * job.channels + first, 0, groups.len() * channels.len());
                convolve(
                    job,
                    &stage,
                    Staged { band, start: bands.start(band), groups, channels },
                    weights,
                    &mut sums,
                    &out,
                );
            }
        }
        Ok(())
    })?;
    // SAFETY: the tasks cover the output.
    Ok(unsafe { out.finish() })
}

in_vectors! {
    up_to_avx2;
    /// Adds the staged taps to each filter's `sums`. After the last channel it closes their gaps, into `out`.
    fn convolve<'a, F, V>(
        job: &'a Job,
        stage: &'a Stage<F>,
        staged: Staged,
        weights: (&'a [F], Option<&'a [F]>),
        sums: &'a mut [F],
        out: &'a UninitArray<F>,
    ) {
        let (Staged { band, start, groups, channels }, (weights, bias), taps) = (staged, weights, job.taps());
        let (span, len, mut group) = (stage.span(band), sums.len() / job.filters, groups.start % job.groups);
        for (i, plane) in groups.enumerate() {
            let room = &stage.room[i * channels.len() * stage.plane..];
            for filter in 0..job.filters {
                let (own, sums, mut at) = (group * job.filters + filter, &mut sums[filter * len..][..len], 0);
                let taps = (&stage.taps[..], &weights[(own * job.channels + channels.start) * taps..][..channels.len() * taps]);
                let first = (channels.start == 0).then(|| bias.map_or(F::ZERO, |bias| bias[own]));
                while at < span {
                    at += match (span - at).div_ceil(V::LANES) {
                        ..=4 => add_taps::<F, V, 4>(&room[at..], taps, first, &mut sums[at..]),
                        9..=12 => add_taps::<F, V, 12>(&room[at..], taps, first, &mut sums[at..]),
                        _ => add_taps::<F, V, 8>(&room[at..], taps, first, &mut sums[at..]),
                    };
                }
                if channels.end == job.channels {
                    // SAFETY: each band of each plane is in one task.
                    let out = unsafe { out.part((plane * job.filters + filter) * job.positions() + start, band.len()) };
                    rows::init_rows(out, sums, [stage.pitch, band.count[1]], band.count);
                }
            }
            group = if group + 1 == job.groups { 0 } else { group + 1 };
        }
    }
}

/// Adds to `N` vectors of sums, or to `first` in their place. Gives how many sums that is.
#[inline(always)]
fn add_taps<F: Lane, V: FloatVector<Lane = F>, const N: usize>(
    room: &[F],
    (taps, weights): (&[usize], &[F]),
    first: Option<F>,
    sums: &mut [F],
) -> usize {
    let mut totals = if let Some(first) = first { [Simd::<V>::splat(first); N] } else { Simd::several(sums, 0) };
    for (&tap, &weight) in taps.iter().zip(weights) {
        let (values, weight) = (Simd::<V>::several::<N>(room, tap), Simd::splat(weight));
        for i in 0..N {
            totals[i] = values[i].mul_add(weight, totals[i]);
        }
    }
    let sums = &mut sums[..N * V::LANES];
    for (i, total) in totals.into_iter().enumerate() {
        total.store(sums, i * V::LANES);
    }
    sums.len()
}

pub fn weight_gradient<F: Lane>(job: &Job, x: &Array, grad: &Array) -> Result<Array> {
    let (x, grad) = (x.data::<F>(), grad.data::<F>());
    let ((bands, channels), depth) = (plan(job), job.channels * job.taps());
    let (count, each) = (bands.count(), job.filters * depth);
    let (blocks, parts) = (job.samples * count, job.parts(job.groups).min(job.samples * count));
    let (tasks, out) = (parts * job.groups, UninitArray::<F>::new(&[parts * job.groups, each])?);
    threads::try_ranges(tasks, job.grain(tasks), &|tasks| {
        let (mut stage, mut spread, len) = buffers::<F>(job, &bands, [1, channels])?;
        // A weight's partial sums stay apart from one band to the next.
        let (mut sums, mut shape) = (Scratch::<F>::new(each * MAX_LANES)?, [0; 2]);
        let sums = sums.as_chunks_mut::<MAX_LANES>().0;
        for task in tasks {
            let (part, group) = (task / job.groups, task % job.groups);
            sums.fill([F::ZERO; MAX_LANES]);
            for block in blocks * part / parts..blocks * (part + 1) / parts {
                let ([input, output], band) = (job.planes(block / count, group), bands.at(block % count));
                if std::mem::replace(&mut shape, band.count) != band.count {
                    spread.fill(F::ZERO);
                }
                for first in (0..job.channels).step_by(channels) {
                    let staged = channels.min(job.channels - first);
                    stage.load(x, band, input + first, 0, staged);
                    for filter in 0..job.filters {
                        let grad =
                            (first == 0).then(|| &grad[(output + filter) * job.positions() + bands.start(band)..]);
                        let sums = &mut sums[filter * depth + first * job.taps()..][..staged * job.taps()];
                        correlate(&stage, band, grad, &mut spread[filter * len..][..len], sums);
                    }
                }
            }
            // SAFETY: each task has its own row.
            for (to, lanes) in unsafe { out.part(task * each, each) }.iter_mut().zip(&*sums) {
                to.write(lanes.iter().fold(F::ZERO, |sum, &lane| sum + lane));
            }
        }
        Ok(())
    })?;
    // SAFETY: the tasks cover the rows.
    total(unsafe { out.finish() }.data::<F>(), job.groups * each, &[job.groups, each])
}

in_vectors! {
    up_to_avx2;
    /// Opens the gaps of `grad` into `spread`, where they stay zero, and adds its product with each staged tap to `sums`.
    fn correlate<'a, F, V>(
        stage: &'a Stage<F>,
        band: Band,
        grad: Option<&'a [F]>,
        spread: &'a mut [F],
        sums: &'a mut [[F; MAX_LANES]],
    ) {
        if let Some(grad) = grad {
            rows::copy_rows(spread, grad, [band.count[1], stage.pitch], band.count);
        }
        let len = stage.span(band).next_multiple_of(4 * V::LANES);
        for (&tap, sums) in stage.taps.iter().zip(sums) {
            let (room, spread, mut totals) = (&stage.room[tap..][..len], &spread[..len], [Simd::<V>::splat(F::ZERO); 4]);
            for (room, spread) in room.chunks_exact(4 * V::LANES).zip(spread.chunks_exact(4 * V::LANES)) {
                let (x, grad) = (Simd::<V>::several::<4>(room, 0), Simd::several::<4>(spread, 0));
                for i in 0..4 {
                    totals[i] = x[i].mul_add(grad[i], totals[i]);
                }
            }
            (Simd::load(sums, 0) + (totals[0] + totals[1] + (totals[2] + totals[3]))).store(sums, 0);
        }
    }
}
