//! 3 by 3 convolution by Winograd's F(2×2, 3×3), which takes 16 products for a square of results where sums take 36.
//!
//! The windows of 4 by 4 and the filters are transformed, each of the 16 entries is a matrix product over the channels,
//! and a last transform gives the squares. Its constants are 1 and 1/2, and each result meets only its own window, so it
//! is about as accurate as the sums are.
//!
//! But the transforms mix a window's values, so a weight of zero would still pass on the rounding errors of a huge value
//! beneath it. Kernels with such a weight are [`Uneven`], and take plain sums.

use super::blocks::{Columns, Route, share};
use super::{GRAIN, Job};
use crate::backend::cpu::layers::simd::in_vectors;
use crate::backend::cpu::layers::stage::{Band, Slide, Stage};
use crate::backend::cpu::layers::{Lane, Scratch, UninitArray, rows};
use crate::backend::cpu::matmul::{Matrix, Tiler};
use crate::backend::cpu::memory::{LINE, prefetch};
use crate::backend::cpu::simd::{MAX_LANES, Simd};
use crate::backend::cpu::threads;
use crate::backend::{Array, with_room};
use crate::error::Result;
use crate::sort::order_by;
use std::hint::black_box;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

const ENTRIES: usize = 16;
/// The channels that are staged at a time, and the filters that are multiplied at a time.
const CHANNELS: usize = 8;
const FILTERS: usize = 48;
/// How many bytes ahead the weights are asked for: those of a whole model come from main memory.
const AHEAD: usize = 3072;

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
        && job.samples * squares(job).positions() >= 16
}

/// From one entry's matrix to the next. An odd number of cache lines keeps them from competing for the same sets.
fn entry_step(len: usize) -> usize {
    (len + MAX_LANES).next_multiple_of(MAX_LANES) | MAX_LANES
}

/// A matrix of filters by channels for each entry.
struct Transformed<F> {
    all: Scratch<F>,
    /// From one filter to the next, and from one entry to the next.
    steps: [usize; 2],
}

impl<F: Lane> Transformed<F> {
    fn new(filters: usize, channels: usize) -> Result<Self> {
        let pitch = channels.next_multiple_of(MAX_LANES);
        let steps = [pitch, entry_step(filters * pitch)];
        // SAFETY: only `matrix` reads it.
        Ok(Transformed { all: unsafe { Scratch::unset(ENTRIES * steps[1]) }?, steps })
    }

    /// # Safety
    /// Nothing writes meanwhile, and only what has been written is read.
    unsafe fn matrix(&self, entry: usize, filter: usize) -> Matrix<'_, F> {
        Matrix::rows(&self.all[entry * self.steps[1] + filter * self.steps[0]..], self.steps[0])
    }
}

/// The 3 by 3 kernels in which one weight is zero or next to nothing beside another. The transforms take zeros in
/// their place, and their terms are added afterwards. So a few chance zeros don't slow a whole layer down.
struct Uneven {
    /// Each is a filter's number times the channels, plus a channel.
    kernels: Mutex<Vec<usize>>,
    /// With more than this, plain sums for all kernels are faster.
    most: usize,
    gives_up: AtomicBool,
}

impl Uneven {
    /// The least ratio of two weights in a kernel that is transformed. One in 20,000 random kernels is below it.
    const RATIO: f64 = 1.0 / 262_144.0;

    /// Notes the kernels from `first` on whose flag is set.
    #[cold]
    fn note<F: Lane>(&self, first: usize, flags: &[F], weight: &[F]) {
        let mut kernels = self.kernels.lock().unwrap_or_else(PoisonError::into_inner);
        for (kernel, _) in (first..).zip(flags).filter(|&(_, &flag)| flag != F::ZERO) {
            // The padding's zeros would have to meet an infinite weight.
            if kernels.len() == self.most || !rows::is_finite(&weight[kernel * 9..][..9]) {
                return self.gives_up.store(true, Relaxed);
            }
            kernels.push(kernel);
        }
    }

    /// Adds the terms of the kernels to the result.
    fn add_terms<F: Lane>(self, job: &Job, x: &[F], weight: &[F], result: &mut [F]) {
        let noted = self.kernels.into_inner().unwrap_or_else(PoisonError::into_inner);
        let mut kernels = Vec::from_iter(order_by(&noted, |&kernel| kernel as u64).map(|at| noted[at]));
        kernels.dedup();
        let ([down, across], plane, all) = (job.slides, job.positions(), job.groups * job.filters);
        let grain = if kernels.is_empty() { return } else { GRAIN * all / (9 * kernels.len()) };
        threads::for_parts(result, plane, grain.max(plane), &|first, planes| {
            for (index, to) in (first..).zip(planes.chunks_exact_mut(plane)) {
                let (sample, filter) = (index / all, index % all);
                let own = &kernels[kernels.partition_point(|&kernel| kernel < filter * job.channels)..];
                for &kernel in own.iter().take_while(|&&kernel| kernel / job.channels == filter) {
                    let channel = job.planes(sample, filter / job.filters)[0] + kernel % job.channels;
                    for (tap, &weight) in weight[kernel * 9..][..9].iter().enumerate() {
                        let (rows, top) = down.inside(0, tap / 3, down.count);
                        let (columns, left) = across.inside(0, tap % 3, across.count);
                        for (y, row) in (top..).zip(rows.filter(|_| !columns.is_empty())) {
                            let from = &x[(channel * down.size + y) * across.size + left..];
                            let to = &mut to[row * across.count..][columns.clone()];
                            to.iter_mut().zip(from).for_each(|(to, &x)| *to = *to + weight * x);
                        }
                    }
                }
            }
        });
    }
}

/// `None` if many kernels are uneven, or if a result is not finite: the transforms turn an infinity into NaN.
pub fn forward<F: Lane>(job: &Job, x: &[F], weight: &[F], bias: Option<&[F]>) -> Result<Option<Array>> {
    let (tiler, squares, channels) = (Tiler::<F>::new(), squares(job), job.channels);
    let (all, width, lanes) = (job.groups * job.filters, tiler.width(), tiler.lanes());
    let least = if channels < 256 { 64 } else { 128 };
    let blocks = Columns::new(&squares, (tiler.block() / (ENTRIES * channels)).clamp(least, 256), lanes);
    // Filters that few blocks use are transformed as they are needed, a cache's worth at a time.
    let is_shared = blocks.count > 2;
    let (filters_at_once, depth) =
        if is_shared { (FILTERS, channels) } else { (FILTERS / 4, channels.min(tiler.block() / ENTRIES / 16)) };
    let most = all * channels / 64 * if is_shared { 1 } else { blocks.count };
    let uneven = Uneven { kernels: Mutex::default(), most, gives_up: false.into() };
    let shared = is_shared.then(|| Transformed::new(all, depth)).transpose()?;
    if let Some(shared) = &shared {
        threads::for_ranges(all, 1024usize.div_ceil(channels), &|filters| {
            transform_filters(weight, filters.start * channels, [channels, depth], filters, shared, &uneven);
        });
    }
    let parts = job.parts(job.groups * blocks.count).min(job.filters.div_ceil(16));
    let (tasks, out) = (job.groups * blocks.count * parts, UninitArray::new(&job.output())?);
    threads::try_ranges(tasks, job.grain(tasks), &|tasks| {
        let (mut stage, most) =
            (Stage::new(&blocks.bands, [blocks.samples, CHANNELS], F::ZERO)?, blocks.most_positions());
        let route =
            Route { steps: [CHANNELS * stage.plane, stage.pitch], width, apart: (channels + 1) * width, chunk: lanes };
        let (stride, mut moves) = (most.next_multiple_of(MAX_LANES), with_room(most + 1)?);
        let steps = [most.div_ceil(width) * route.apart, FILTERS * stride].map(entry_step);
        // SAFETY: each transform and product writes the whole vectors that the next one reads.
        let (mut windows, mut sums) =
            unsafe { (Scratch::unset(ENTRIES * steps[0])?, Scratch::unset(ENTRIES * steps[1])?) };
        let own_filters = Transformed::new(if is_shared { 0 } else { filters_at_once }, depth)?;
        let mut room = Scratch::new(4 * stride)?;
        for task in tasks.take_while(|_| !uneven.gives_up.load(Relaxed)) {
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
            let columns = (samples.len() * band.len()).next_multiple_of(lanes);
            for first in own.clone().step_by(filters_at_once) {
                let (filters, mut is_finite) = (first..own.end.min(first + filters_at_once), true);
                for channel in (0..channels).step_by(depth) {
                    let (filter, sizes) =
                        (group * job.filters + first, [filters.len(), depth.min(channels - channel), columns]);
                    let (transformed, row) = shared.as_ref().map_or((&own_filters, 0), |shared| (shared, filter));
                    if !is_shared {
                        let (kernel, sizes) = (filter * channels + channel, [channels, sizes[1]]);
                        transform_filters(weight, kernel, sizes, 0..filters.len(), transformed, &uneven);
                    }
                    // The transform may have stopped early.
                    if uneven.gives_up.load(Relaxed) {
                        return Ok(());
                    }
                    for entry in 0..ENTRIES {
                        let right = (&windows[entry * steps[0] + channel * width..], route.apart);
                        let to = (sums[entry * steps[1]..][..FILTERS * stride].as_mut_ptr(), stride);
                        // SAFETY: those filters are transformed, and there is room for their sums.
                        unsafe { tiler.multiply(sizes, transformed.matrix(entry, row), right, to, channel > 0) };
                    }
                }
                let block = Squares { job, samples: samples.clone(), group, filters, band, steps: [stride, steps[1]] };
                transform_sums(block, &sums, bias, &mut room, &out, &mut is_finite);
                if !is_finite {
                    uneven.gives_up.store(true, Relaxed);
                }
            }
        }
        Ok(())
    })?;
    if uneven.gives_up.load(Relaxed) {
        return Ok(None);
    }
    // SAFETY: the tasks cover the output.
    let mut result = unsafe { out.finish() };
    uneven.add_terms(job, x, weight, result.data_mut().expect("the array is new"));
    Ok(Some(result))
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
    /// Writes `filters` from the kernels from `first` on: `sizes[1]` channels out of the `sizes[0]` of each filter.
    fn transform_filters<'a, F, V>(
        weight: &'a [F],
        first: usize,
        sizes: [usize; 2],
        filters: Range<usize>,
        to: &'a Transformed<F>,
        uneven: &'a Uneven,
    ) {
        let (zero, half, mut last) = (Simd::<V>::splat(F::ZERO), Simd::splat(F::of(0.5)), [F::ZERO; 10 * MAX_LANES]);
        let ([pitch, step], start) = (to.steps, to.all.part.cast::<F>());
        assert!(sizes[1] <= pitch && filters.end * pitch <= step);
        for (i, filter) in filters.enumerate().take_while(|_| !uneven.gives_up.load(Relaxed)) {
            for at in (0..sizes[1]).step_by(V::LANES) {
                let kernel = first + i * sizes[0] + at;
                let mut from = &weight[kernel * 9..];
                for line in 0..(9 * size_of::<V>()).div_ceil(LINE) {
                    prefetch(from.as_ptr().cast::<u8>().wrapping_add(AHEAD + line * LINE));
                }
                if from.len() < 10 * V::LANES {
                    last[..from.len()].copy_from_slice(from);
                    from = &last;
                }
                let mut taps = [zero; 9];
                for first in (0..9).step_by(V::LANES) {
                    let count = V::LANES.min(9 - first);
                    taps[first..][..count].copy_from_slice(&Simd::across(&from[first..], 9)[..count]);
                }
                let [least, greatest] = Simd::magnitudes(&taps);
                let flags = greatest.if_above(least * Simd::splat(F::of(1.0 / Uneven::RATIO)), half, zero);
                if flags.sum() != F::ZERO {
                    let mut lanes = [F::ZERO; MAX_LANES];
                    flags.store(&mut lanes, 0);
                    uneven.note(kernel, &lanes[..V::LANES.min(sizes[1] - at)], weight);
                    for tap in &mut taps {
                        *tap = flags.if_above(zero, zero, *tap);
                    }
                }
                let square = both_ways!(zero, 3 => 4, |y, x| taps[3 * y + x], |[a, b, c]| {
                    let mean = (a + c).mul_add(half, zero);
                    [a, b.mul_add(half, mean), b.mul_add(zero - half, mean), c]
                });
                // SAFETY: each filter is one caller's, and its rows have room for whole vectors.
                let first = unsafe { start.add(filter * pitch + at) };
                for entry in 0..ENTRIES {
                    // SAFETY: as above.
                    let to = unsafe { std::slice::from_raw_parts_mut(first.add(entry * step).cast(), V::LANES) };
                    square[entry / 4][entry % 4].init(to);
                }
            }
        }
    }
}

in_vectors! {
    /// `steps` lead from one channel's row to the next, and from one entry's panels to the next.
    fn transform_windows<'a, F, V>(stage: &'a Stage<F>, channels: usize, moves: &'a [[usize; 2]], to: &'a mut [F], steps: [usize; 2]) {
        // On a stage, the fourth tap of an axis is as far from the third as the second is from the first.
        let (taps, zero) = (&stage.taps[..ENTRIES], Simd::<V>::splat(F::ZERO));
        let ([across, down], [right, below]) = ([taps[1], taps[4]], [taps[2], taps[8]]);
        for channel in 0..channels {
            let (room, to) = (&stage.room[channel * stage.plane..], &mut to[channel * steps[0]..]);
            for &[source, target] in moves {
                let from = black_box(room[source..][..taps[ENTRIES - 1] + V::LANES].as_ptr());
                let tap = |y: usize, x: usize| {
                    from.wrapping_add([0, down, below, down.wrapping_add(below)][y]).wrapping_add([0, across, right, across.wrapping_add(right)][x])
                };
                // SAFETY: the last tap is the furthest.
                let square = both_ways!(zero, 4 => 4, |y, x| Simd::load(unsafe { std::slice::from_raw_parts(tap(y, x), V::LANES) }, 0), |[a, b, c, d]| {
                    [a - c, b + c, c - b, b - d]
                });
                Simd::store_spaced(square.as_flattened(), &mut to[target..], steps[1]);
            }
        }
    }
}

/// Some filters at a block of squares.
struct Squares<'a> {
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
        block: Squares<'a>,
        sums: &'a [F],
        bias: Option<&'a [F]>,
        lines: &'a mut [F],
        out: &'a UninitArray<F>,
        is_finite: &'a mut bool,
    ) {
        let Squares { job, samples, group, filters, band, steps: [stride, step] } = block;
        let zero = Simd::<V>::splat(F::ZERO);
        let ([height, width], [top, left]) = (job.slides.map(|slide| slide.count), band.first.map(|first| 2 * first));
        let (sizes, mut check) = ([(height - top).min(2 * band.count[0]), (width - left).min(2 * band.count[1])], zero);
        for (i, filter) in filters.enumerate() {
            let bias = Simd::splat(bias.map_or(F::ZERO, |bias| bias[group * job.filters + filter]));
            for at in (0..samples.len() * band.len()).step_by(V::LANES) {
                let sums = Simd::spaced::<ENTRIES>(&sums[i * stride + at..], step);
                let square = both_ways!(zero, 4 => 2, |y, x| sums[4 * y + x], |[a, b, c, d]| {
                    [a + b + c, b - c - d]
                });
                check = (square[0][0] + square[0][1] + (square[1][0] + square[1][1])).mul_add(zero, check);
                for (below, [left, right]) in square.into_iter().enumerate() {
                    (left + bias).store_zipped(right + bias, &mut lines[2 * (below * stride + at)..][..2 * V::LANES]);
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
