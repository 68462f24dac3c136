//! Convolution with few filters in a group, where packing would cost more than the arithmetic.
//!
//! The loops run straight through a staged band, gaps between its rows included, so short rows still fill vectors.

use super::Job;
use crate::backend::Array;
use crate::backend::cpu::layers::stage::{Band, Bands, SPARE, Stage};
use crate::backend::cpu::layers::{Fresh, Lane, Scratch, rows, total, vectorized};
use crate::backend::cpu::threads;
use crate::error::Result;
use std::mem::MaybeUninit;

/// About the elements that are staged at a time, which should stay in the first cache, and the most planes.
const STAGED: usize = 4096;
const CHANNELS: usize = 4;
/// The partial sums that a weight's gradient keeps from one band to the next.
const LANES: usize = 8;

fn plan(job: &Job) -> (Bands, usize) {
    let channels = job.channels.min(CHANNELS);
    (Bands::staging(job.slides, STAGED / channels), channels)
}

/// A thread's stage, and room for a band of each filter laid out as on the stage.
fn rooms<F: Lane>(job: &Job, bands: &Bands, channels: usize) -> Result<(Stage<F>, Scratch<F>, usize)> {
    let stage = Stage::new(bands, [1, channels], F::ZERO)?;
    let len = stage.span(bands.at(0)).next_multiple_of(SPARE);
    Ok((stage, Scratch::new(job.filters * len)?, len))
}

pub fn forward<F: Lane>(job: &Job, x: &[F], weight: &[F], bias: Option<&[F]>) -> Result<Array> {
    let ((bands, channels), depth, out) = (plan(job), job.channels * job.taps(), Fresh::<F>::new(&job.output())?);
    let (count, tasks) = (bands.count(), job.samples * job.groups * bands.count());
    threads::try_ranges(tasks, job.grain(tasks), &|tasks| {
        let (mut stage, mut sums, len) = rooms::<F>(job, &bands, channels)?;
        let (sums, mut index, mut plane) = (&mut *sums, tasks.start % count, tasks.start / count);
        let mut group = plane % job.groups;
        for _ in tasks {
            let band = bands.at(index);
            for first in (0..job.channels).step_by(channels) {
                let staged = channels.min(job.channels - first);
                stage.load(x, band, plane * job.channels + first, 0, staged);
                for filter in 0..job.filters {
                    let at = group * job.filters + filter;
                    let weights = &weight[at * depth + first * job.taps()..][..staged * job.taps()];
                    let start = (first == 0).then(|| bias.map_or(F::ZERO, |bias| bias[at]));
                    let to = (plane * job.filters + filter) * job.positions() + bands.start(band);
                    // SAFETY: each band of each plane is in one task.
                    let to = (first + staged == job.channels).then(|| unsafe { out.part(to, band.len()) });
                    convolve(&stage, band, weights, start, &mut sums[filter * len..][..len], to);
                }
            }
            index += 1;
            if index == count {
                (index, plane, group) = (0, plane + 1, if group + 1 == job.groups { 0 } else { group + 1 });
            }
        }
        Ok(())
    })?;
    // SAFETY: the tasks cover the output.
    Ok(unsafe { out.finish() })
}

vectorized! {
    /// Adds the staged taps to `sums`, or to `start` in their place, and then closes the gaps into `out`.
    fn convolve<'a, F, I>(
        stage: &'a Stage<F>,
        band: Band,
        weights: &'a [F],
        start: Option<F>,
        sums: &'a mut [F],
        out: Option<&'a mut [MaybeUninit<F>]>,
    ) {
        let (room, step) = (&*stage.room, 4 * SPARE / size_of::<F>());
        for at in (0..stage.span(band)).step_by(step) {
            let (mut lanes, sums) = ([start.unwrap_or(F::ZERO); SPARE], &mut sums[at..][..step]);
            if start.is_none() {
                lanes[..step].copy_from_slice(sums);
            }
            for (&tap, &weight) in stage.taps.iter().zip(weights) {
                let from = &room[at + tap..at + tap + step];
                for l in 0..step {
                    lanes[l] = from[l].times_plus::<I>(weight, lanes[l]);
                }
            }
            sums.copy_from_slice(&lanes[..step]);
        }
        if let Some(out) = out {
            for row in 0..band.count[0] {
                rows::init(&mut out[row * band.count[1]..][..band.count[1]], &sums[row * stage.pitch..]);
            }
        }
    }
}

pub fn weight_gradient<F: Lane>(job: &Job, x: &[F], grad: &[F]) -> Result<Array> {
    let ((bands, channels), depth) = (plan(job), job.channels * job.taps());
    let (blocks, each) = (job.samples * bands.count(), job.filters * depth);
    let parts = job.parts(job.groups).min(blocks);
    let (tasks, out) = (parts * job.groups, Fresh::<F>::new(&[parts * job.groups, each])?);
    threads::try_ranges(tasks, job.grain(tasks), &|tasks| {
        let ((mut stage, mut spread, len), mut sums) =
            (rooms::<F>(job, &bands, channels)?, Scratch::new(each * LANES)?);
        let (spread, sums, mut shape) = (&mut *spread, sums.as_chunks_mut::<LANES>().0, [0; 2]);
        for task in tasks {
            let (part, group) = (task / job.groups, task % job.groups);
            sums.fill([F::ZERO; LANES]);
            for block in blocks * part / parts..blocks * (part + 1) / parts {
                let ([input, output], band) =
                    (job.planes(block / bands.count(), group), bands.at(block % bands.count()));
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

vectorized! {
    /// Opens the gaps of `grad` into `spread`, where they stay zero, and adds its product with each staged tap to `sums`.
    fn correlate<'a, F, I>(
        stage: &'a Stage<F>,
        band: Band,
        grad: Option<&'a [F]>,
        spread: &'a mut [F],
        sums: &'a mut [[F; LANES]],
    ) {
        const STEP: usize = 4 * LANES;
        if let Some(grad) = grad {
            for row in 0..band.count[0] {
                rows::copy(&mut spread[row * stage.pitch..][..band.count[1]], &grad[row * band.count[1]..]);
            }
        }
        let (room, len) = (&*stage.room, stage.span(band).next_multiple_of(STEP));
        for (&tap, sums) in stage.taps.iter().zip(sums) {
            let mut lanes = [F::ZERO; STEP];
            for (x, grad) in room[tap..][..len].as_chunks::<STEP>().0.iter().zip(spread.as_chunks::<STEP>().0) {
                for l in 0..STEP {
                    lanes[l] = x[l].times_plus::<I>(grad[l], lanes[l]);
                }
            }
            // Seeing the sum below, the compiler would narrow the loop's vectors.
            let lanes = std::hint::black_box(lanes);
            *sums = std::array::from_fn(|l| sums[l] + (lanes[l] + lanes[l + LANES] + (lanes[l + 2 * LANES] + lanes[l + 3 * LANES])));
        }
    }
}
