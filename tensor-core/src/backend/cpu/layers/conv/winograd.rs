//! 3 by 3 convolution by Winograd's F(2×2, 3×3), which takes 16 products for a square of results where sums take 36.
//!
//! The windows of 4 by 4 and the filters are transformed, each of the 16 entries is a matrix product over the channels,
//! and a last transform gives the squares. Its constants are 1 and 1/2, and each result meets only its own window, so it
//! is about as accurate as the sums are.

use super::Job;
use super::blocks::{Blocks, Route, share};
use crate::backend::cpu::layers::simd::{MOST_LANES, Simd, in_vectors};
use crate::backend::cpu::layers::stage::{Band, Slide, Stage};
use crate::backend::cpu::layers::{Fresh, Lane, Scratch, rows};
use crate::backend::cpu::matmul::{Matrix, Tiler};
use crate::backend::cpu::threads;
use crate::backend::{Array, with_room};
use crate::error::Result;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

const ENTRIES: usize = 16;
/// The channels that are staged at a time, and the filters that are multiplied at a time.
const CHANNELS: usize = 8;
const FILTERS: usize = 48;

fn squares(job: &Job) -> Job {
    Job {
        slides: job.slides.map(|slide| Slide { count: slide.count.div_ceil(2), taps: 4, stride: 2, ..slide }),
        ..*job
    }
}

/// Whether the products that it saves outweigh its transforms.
pub fn suits(job: &Job) -> bool {
    job.slides.iter().all(|slide| (slide.taps, slide.stride, slide.dilation) == (3, 1, 1) && slide.count >= 4)
        && job.channels.min(job.filters) >= 24
        && job.samples * squares(job).positions() >= 48
}

/// From one entry's matrix to the next. An odd number of cache lines keeps them from competing for the same sets.
fn entry_step(len: usize) -> usize {
    (len + MOST_LANES).next_multiple_of(MOST_LANES) | MOST_LANES
}

/// `None` if a result is not finite: the transforms turn an infinity into NaN.
pub fn forward<F: Lane>(job: &Job, x: &[F], weight: &[F], bias: Option<&[F]>) -> Result<Option<Array>> {
    let (tiler, squares, channels) = (Tiler::<F>::new(), squares(job), job.channels);
    let (all, width, lanes) = (job.groups * job.filters, tiler.width(), tiler.lanes());
    let (filters_step, least) = (entry_step(all * channels), if channels < 256 { 64 } else { 128 });
    let transformed = Fresh::<F>::new(&[ENTRIES, filters_step])?;
    threads::for_ranges((all * channels).div_ceil(MOST_LANES), 64, &|part| {
        let pairs = part.start * MOST_LANES..(all * channels).min(part.end * MOST_LANES);
        transform_filters(weight, pairs, &transformed, filters_step);
    });
    // SAFETY: each entry's matrix has been written, and nothing writes to it again.
    let filters_of = |entry: usize| unsafe {
        std::slice::from_raw_parts(transformed.start.get().add(entry * filters_step), all * channels)
    };

    let blocks = Blocks::new(&squares, (tiler.block() / (ENTRIES * channels)).clamp(least, 256), lanes);
    let parts = job.parts(job.groups * blocks.count).min(job.filters.div_ceil(16));
    let (tasks, out, is_spoilt) =
        (job.groups * blocks.count * parts, Fresh::new(&job.output())?, AtomicBool::new(false));
    threads::try_ranges(tasks, job.grain(tasks), &|tasks| {
        let (mut stage, most) =
            (Stage::new(&blocks.bands, [blocks.samples, CHANNELS], F::ZERO)?, blocks.most_positions());
        let route =
            Route { steps: [CHANNELS * stage.plane, stage.pitch], width, apart: (channels + 1) * width, chunk: lanes };
        let (stride, mut moves) = (most.next_multiple_of(MOST_LANES), with_room(most)?);
        let steps = [most.div_ceil(width) * route.apart, FILTERS * stride].map(entry_step);
        let (mut windows, mut sums) = (Scratch::new(ENTRIES * steps[0])?, Scratch::new(ENTRIES * steps[1])?);
        let mut room = Scratch::new(8 * stride)?;
        for task in tasks {
            let ((samples, band), group) =
                (blocks.at(&squares, task / parts % blocks.count), task / parts / blocks.count);
            route.plan(samples.len(), band, &mut moves);
            for first in (0..channels).step_by(CHANNELS) {
                let staged = CHANNELS.min(channels - first);
                for (i, sample) in samples.clone().enumerate() {
                    stage.load(x, band, job.planes(sample, group)[0] + first, i * CHANNELS, staged);
                }
                transform_windows(&stage, staged, &moves, &mut windows[first * width..], [width, steps[0]]);
            }
            let own = share(job.filters, parts, task % parts);
            for first in own.clone().step_by(FILTERS) {
                let (filters, mut is_finite) = (first..own.end.min(first + FILTERS), true);
                for entry in 0..ENTRIES {
                    let sizes = [filters.len(), channels, samples.len() * band.len()];
                    let left = Matrix::rows(&filters_of(entry)[(group * job.filters + first) * channels..], channels);
                    let to = (sums[entry * steps[1]..][..FILTERS * stride].as_mut_ptr(), stride);
                    // SAFETY: there is room for that many filters and positions.
                    unsafe { tiler.multiply(sizes, left, (&windows[entry * steps[0]..], route.apart), to, false) };
                }
                let block = Block { job, samples: samples.clone(), group, filters, band, steps: [stride, steps[1]] };
                transform_sums(block, &sums, bias, &mut room, &out, &mut is_finite);
                if !is_finite {
                    is_spoilt.store(true, Relaxed);
                }
            }
        }
        Ok(())
    })?;
    // SAFETY: the tasks cover the output.
    Ok((!is_spoilt.into_inner()).then(|| unsafe { out.finish() }))
}

/// Applies a transform of one axis down the columns of a square, and then along its rows.
macro_rules! both_ways {
    ($zero:expr, $from:literal => $to:literal, |$y:ident, $x:ident| $element:expr, |$line:pat_param| $transform:expr) => {{
        let (mut columns, mut square) = ([[$zero; $from]; $to], [[$zero; $to]; $to]);
        for $x in 0..$from {
            let mut line = [$zero; $from];
            for $y in 0..$from {
                line[$y] = $element;
            }
            let $line = line;
            let line = $transform;
            for y in 0..$to {
                columns[y][$x] = line[y];
            }
        }
        for y in 0..$to {
            let $line = columns[y];
            square[y] = $transform;
        }
        square
    }};
}

in_vectors! {
    /// `pairs` counts the channels of all filters, and starts on a whole vector.
    fn transform_filters<'a, F, V>(weight: &'a [F], pairs: Range<usize>, to: &'a Fresh<F>, step: usize) {
        let (zero, half, mut taps) = (Simd::<V>::splat(F::ZERO), Simd::splat(F::of(0.5)), [[F::ZERO; 64]; 9]);
        for first in pairs.clone().step_by(64) {
            let count = (pairs.end - first).min(64);
            for (i, filter) in weight[first * 9..][..count * 9].as_chunks::<9>().0.iter().enumerate() {
                for tap in 0..9 {
                    taps[tap][i % 64] = filter[tap];
                }
            }
            for at in (0..count).step_by(V::LANES) {
                let square = both_ways!(zero, 3 => 4, |y, x| Simd::load(&taps[3 * y + x], at), |[a, b, c]| {
                    [a, (a + c + b).times_plus(half, zero), (a + c - b).times_plus(half, zero), c]
                });
                for entry in 0..ENTRIES {
                    // SAFETY: the ranges are disjoint, and after the last there is room for a vector. It is only written.
                    let to = unsafe { to.part(entry * step + first + at, V::LANES) };
                    square[entry / 4][entry % 4].init(to);
                }
            }
        }
    }
}

in_vectors! {
    /// `steps` lead from one channel's row to the next, and from one entry's panels to the next.
    fn transform_windows<'a, F, V>(stage: &'a Stage<F>, channels: usize, moves: &'a [[usize; 2]], to: &'a mut [F], steps: [usize; 2]) {
        let taps: &[usize; ENTRIES] = stage.taps.first_chunk().expect("a window has 16 taps");
        for channel in 0..channels {
            for &[source, target] in moves {
                let (from, to) = (&stage.room[channel * stage.plane + source..], &mut to[channel * steps[0] + target..]);
                let square = both_ways!(Simd::<V>::splat(F::ZERO), 4 => 4, |y, x| Simd::load(from, taps[4 * y + x]), |[a, b, c, d]| {
                    [a - c, b + c, c - b, b - d]
                });
                for entry in 0..ENTRIES {
                    square[entry / 4][entry % 4].store(to, entry * steps[1]);
                }
            }
        }
    }
}

/// Some filters at a block of squares.
struct Block<'a> {
    job: &'a Job,
    samples: Range<usize>,
    group: usize,
    filters: Range<usize>,
    band: Band,
    /// From one filter's sums to the next, and from one entry's to the next.
    steps: [usize; 2],
}

in_vectors! {
    fn transform_sums<'a, F, V>(
        block: Block<'a>,
        sums: &'a [F],
        bias: Option<&'a [F]>,
        room: &'a mut [F],
        out: &'a Fresh<F>,
        is_finite: &'a mut bool,
    ) {
        let Block { job, samples, group, filters, band, steps: [stride, step] } = block;
        let ((corners, lines), zero) = (room.split_at_mut(4 * stride), Simd::<V>::splat(F::ZERO));
        let ([height, width], [top, left]) = (job.slides.map(|slide| slide.count), band.first.map(|first| 2 * first));
        let (sizes, mut check) = ([(height - top).min(2 * band.count[0]), (width - left).min(2 * band.count[1])], zero);
        for (i, filter) in filters.enumerate() {
            let bias = Simd::splat(bias.map_or(F::ZERO, |bias| bias[group * job.filters + filter]));
            for at in (0..samples.len() * band.len()).step_by(V::LANES) {
                let sums = &sums[i * stride + at..];
                let square = both_ways!(zero, 4 => 2, |y, x| Simd::load(sums, (4 * y + x) * step), |[a, b, c, d]| {
                    [a + b + c, b - c - d]
                });
                check = (square[0][0] + square[0][1] + (square[1][0] + square[1][1])).times_plus(zero, check);
                for corner in 0..4 {
                    (square[corner / 2][corner % 2] + bias).store(corners, corner * stride + at);
                }
            }
            for (line, corners) in lines.chunks_exact_mut(2 * stride).zip(corners.chunks_exact(2 * stride)) {
                for (pair, (&left, &right)) in line.as_chunks_mut().0.iter_mut().zip(corners.iter().zip(&corners[stride..])) {
                    *pair = [left, right];
                }
            }
            for (i, sample) in samples.clone().enumerate() {
                let start = (job.planes(sample, group)[1] + filter) * height * width + top * width + left;
                // A band is whole rows of squares or a part of one, so its two sets of lines are the task's own.
                for (below, rows) in [sizes[0].div_ceil(2), sizes[0] / 2].into_iter().enumerate().filter(|(_, rows)| *rows > 0) {
                    // SAFETY: as above.
                    let to = unsafe { out.part(start + below * width, 2 * (rows - 1) * width + sizes[1]) };
                    let lines = &lines[2 * (below * stride + i * band.len())..];
                    rows::init_rows(to, lines, [2 * band.count[1], 2 * width], [rows, sizes[1]]);
                }
            }
        }
        *is_finite = check.sum() == F::ZERO;
    }
}
