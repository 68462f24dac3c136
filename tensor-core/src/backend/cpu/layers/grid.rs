//! Sampling of images and volumes at the points of a grid.
//!
//! A block of points finds its pixels and their weights once, in vectors, and each channel then reads those.

use super::{GRAIN, Lane, UninitArray, vectorized, zeroed};
use crate::backend::Array;
use crate::backend::cpu::threads;
use crate::backend::layers::{Implementation, Job, only};
use crate::dtype::arithmetic::Rounding;
use crate::dtype::convert::convert;
use crate::dtype::level::Isa;
use crate::dtype::{Element, Table, table};
use crate::error::Result;
use crate::ir::{GridFilter, GridPadding, GridSample, Layer};
use std::ops::Range;

pub const FUSED: Implementation = Implementation {
    name: "fused",
    widens: true,
    supports: |job| !job.has_empty_input() && job.inputs[0].shape()[2..].iter().product::<usize>() < OUTSIDE as usize,
    forward: |job| Ok(Some((KERNELS.at(job.dtype).forward)(&Sampling::new(job)?)?.into())),
    backward: Some(|job, _, gradients| {
        let (sampling, gradient) = (Sampling::new(job)?, only(gradients).contiguous()?);
        job.each(&|input| KERNELS.at(job.dtype).gradients[input](&sampling, &gradient))
    }),
};

struct Kernels {
    forward: fn(&Sampling) -> Result<Array>,
    gradients: [fn(&Sampling, &Array) -> Result<Array>; 2],
}

static KERNELS: Table<Kernels> = table!(Float, |T| Kernels {
    forward: forward::<<T as Element>::Compute>,
    gradients: [input_gradient::<<T as Element>::Compute>, grid_gradient::<<T as Element>::Compute>],
});

const BLOCK: usize = 256;
/// A place from here on is outside the image. Three of them add up without overflow.
const OUTSIDE: u32 = 1 << 30;

/// A job, with its inputs contiguous.
struct Sampling {
    layer: GridSample,
    x: Array,
    grid: Array,
    channels: usize,
    axes: usize,
    /// The pixels along one axis that a point reads.
    taps: usize,
    /// Of one channel of one image.
    pixels: usize,
    points: usize,
}

impl Sampling {
    fn new(job: &Job) -> Result<Sampling> {
        let Layer::GridSample(layer) = job.layer else { unreachable!("it samples a grid") };
        let (x, grid) = (job.inputs[0].contiguous()?, job.inputs[1].contiguous()?);
        let (channels, axes, pixels) = (x.shape()[1], x.shape().len() - 2, x.shape()[2..].iter().product());
        let taps = match layer.filter {
            GridFilter::Nearest => 1,
            GridFilter::Linear => 2,
            GridFilter::Cubic => 4,
        };
        Ok(Sampling { layer, channels, axes, taps, pixels, points: grid.shape()[1..=axes].iter().product(), x, grid })
    }

    /// The pixels that a point reads.
    fn corners(&self) -> usize {
        self.taps.pow(self.axes as u32)
    }

    /// Where a corner's tap along an axis is among those of [`Block`].
    #[inline(always)]
    fn tap(&self, corner: usize, axis: usize) -> usize {
        axis * self.taps + (corner >> (axis as u32 * self.taps.ilog2())) % self.taps
    }

    fn plane<F: Lane>(&self, image: usize, channel: usize) -> &[F] {
        &self.x.data()[(image * self.channels + channel) * self.pixels..][..self.pixels]
    }

    /// Shares the blocks of all images among threads, and calls `work` with each when it is located.
    fn each_block<F: Lane>(&self, work: &(dyn Fn(&Block<F>) + Sync)) {
        let in_image = self.points.div_ceil(BLOCK);
        threads::for_ranges(self.x.shape()[0] * in_image, GRAIN.div_ceil(BLOCK * self.channels), &|range| {
            let mut block = Block::new();
            for index in range {
                locate(&mut block, self, index / in_image, index % in_image * BLOCK);
                work(&block);
            }
        });
    }
}

/// Points that follow each other in one image's grid.
#[repr(C, align(64))]
struct Block<F> {
    /// For each corner, its place in a plane, and its weight, which is zero outside.
    places: [[u32; BLOCK]; 16],
    weights: [[F; BLOCK]; 16],
    /// For each tap of each axis, its share of a place, its weight, and that weight's derivative by the coordinate.
    tap_places: [[u32; BLOCK]; 8],
    tap_weights: [[F; BLOCK]; 8],
    tap_slopes: [[F; BLOCK]; 8],
    image: usize,
    points: Range<usize>,
}

impl<F: Lane> Block<F> {
    #[inline(always)]
    fn new() -> Block<F> {
        Block {
            places: [[0; BLOCK]; 16],
            weights: [[F::ZERO; BLOCK]; 16],
            tap_places: [[0; BLOCK]; 8],
            tap_weights: [[F::ZERO; BLOCK]; 8],
            tap_slopes: [[F::ZERO; BLOCK]; 8],
            image: 0,
            points: 0..0,
        }
    }

    /// Where its points are in a channel of the result.
    #[inline(always)]
    fn within(&self, sampling: &Sampling, channel: usize) -> usize {
        (self.image * sampling.channels + channel) * sampling.points + self.points.start
    }
}

#[inline(always)]
fn floor<F: Lane, I: Isa>(x: F) -> F {
    x.round_to_integer::<I>(Rounding::Down)
}

/// Takes positions among `size` pixels to where the padding reads them, and multiplies the `slopes` by its derivative.
#[inline(always)]
fn pad<F: Lane, I: Isa>(layer: GridSample, size: F, positions: &mut [F], slopes: &mut [F]) {
    let (one, last) = (F::of(1.0), size - F::of(1.0));
    let (low, span) = if layer.align_corners { (F::ZERO, last) } else { (F::of(-0.5), size) };
    if layer.padding == GridPadding::Reflection {
        for (x, slope) in positions.iter_mut().zip(slopes.iter_mut()) {
            let distance = (*x - low).magnitude::<I>();
            let flips = floor::<F, I>(distance / span);
            let (rest, is_even) = (distance - flips * span, floor::<F, I>(flips * F::of(0.5)) * F::of(2.0) == flips);
            *slope = *slope * if is_even == (*x >= low) { one } else { F::ZERO - one };
            let mirrored = if is_even { low + rest } else { low + span - rest };
            *x = if span == F::ZERO { F::ZERO } else { mirrored };
        }
    }
    if layer.padding != GridPadding::Zeros {
        for (x, slope) in positions.iter_mut().zip(slopes) {
            *slope = if (*x <= F::ZERO) | (*x >= last) { F::ZERO } else { *slope };
            let above = if *x <= F::ZERO { F::ZERO } else { *x };
            *x = if above >= last { last } else { above };
        }
    }
}

/// Fills the taps of one axis, from the coordinates along it.
#[inline(always)]
fn find_taps<F: Lane, I: Isa>(block: &mut Block<F>, sampling: &Sampling, axis: usize, at: &mut [F]) {
    let (&Sampling { layer, taps, .. }, shape, len) = (sampling, &sampling.x.shape()[2..], at.len().min(BLOCK));
    let (size, stride) = (F::of(shape[axis] as f64), shape[axis + 1..].iter().product::<usize>() as u32);
    let (one, half, at, last) = (F::of(1.0), F::of(0.5), &mut at[..len], shape[axis] as u32 - 1);
    let (scale, shift) = if layer.align_corners { ((size - one) * half, F::ZERO) } else { (size * half, half) };
    let (mut slopes, mut pixels) = ([scale; BLOCK], [F::ZERO; BLOCK]);
    at.iter_mut().for_each(|x| *x = (*x + one) * scale - shift);
    if layer.filter != GridFilter::Cubic {
        pad::<F, I>(layer, size, at, &mut slopes);
    }
    for tap in 0..taps {
        let own = axis * taps + tap;
        let (weights, tap_slopes) = (&mut block.tap_weights[own], &mut block.tap_slopes[own]);
        // Before a point a pixel's weight falls with the coordinate, and after it, it rises.
        let (step, sign) =
            (F::of(tap as f64 + 1.0 - (taps / 2) as f64), F::of(if tap < taps / 2 { 1.0 } else { -1.0 }));
        if layer.filter == GridFilter::Nearest {
            for i in 0..len {
                (pixels[i], weights[i]) = (at[i].round_to_integer::<I>(Rounding::NearestEven), one);
            }
        } else {
            // The weight as a polynomial of the distance: a line, or Keys's kernel with `a = -0.75`.
            let [a, b, c, d] = match (taps, tap) {
                (2, _) => [0.0, 0.0, -1.0, 1.0],
                (_, 1 | 2) => [1.25, -2.25, 0.0, 1.0],
                _ => [-0.75, 3.75, -6.0, 3.0],
            }
            .map(F::of);
            for i in 0..len {
                let before = floor::<F, I>(at[i]);
                let distance = (at[i] - before - step) * sign;
                (pixels[i], weights[i]) = (before + step, ((a * distance + b) * distance + c) * distance + d);
                tap_slopes[i] = ((F::of(3.0) * a * distance + b + b) * distance + c) * sign * slopes[i];
            }
        }
        if layer.filter == GridFilter::Cubic {
            pad::<F, I>(layer, size, &mut pixels[..len], &mut [F::ZERO; BLOCK]);
        }
        for i in 0..len {
            let is_inside = (pixels[i] >= F::ZERO) & (pixels[i] < size);
            // A size of over 2²⁴ may have been rounded up.
            let place = (convert::<F, i32>(pixels[i]) as u32).min(last).wrapping_mul(stride);
            block.tap_places[own][i] = if is_inside { place } else { OUTSIDE };
            weights[i] = if is_inside { weights[i] } else { F::ZERO };
            tap_slopes[i] = if is_inside { tap_slopes[i] } else { F::ZERO };
        }
    }
}

vectorized! {
    fn locate<'a, F, I>(block: &'a mut Block<F>, sampling: &'a Sampling, image: usize, first: usize) {
        let (axes, len) = (sampling.axes, BLOCK.min(sampling.points - first));
        (block.image, block.points) = (image, first..first + len);
        let grid = &sampling.grid.data::<F>()[(image * sampling.points + first) * axes..][..len * axes];
        // A point's coordinates go from the last axis to the first.
        let [x, y, z] = &mut [[F::ZERO; BLOCK]; 3];
        if axes == 2 {
            for (i, point) in (0..len).zip(grid.as_chunks::<2>().0) {
                [x[i], y[i]] = *point;
            }
        } else {
            for (i, point) in (0..len).zip(grid.as_chunks::<3>().0) {
                [x[i], y[i], z[i]] = *point;
            }
        }
        for (axis, coordinates) in [z, y, x].into_iter().skip(3 - axes).enumerate() {
            find_taps::<F, I>(block, sampling, axis, &mut coordinates[..len]);
        }
        let Block { places, weights, tap_places, tap_weights, .. } = block;
        for (corner, (places, weights)) in places.iter_mut().zip(weights).take(sampling.corners()).enumerate() {
            let (a, b) = (sampling.tap(corner, 0), sampling.tap(corner, 1));
            for i in 0..len {
                places[i] = tap_places[a][i].wrapping_add(tap_places[b][i]);
                weights[i] = tap_weights[a][i] * tap_weights[b][i];
            }
            if axes == 3 {
                let c = sampling.tap(corner, 2);
                for i in 0..len {
                    (places[i], weights[i]) = (places[i].wrapping_add(tap_places[c][i]), weights[i] * tap_weights[c][i]);
                }
            }
        }
    }
}

/// Outside, it reads the last pixel. It stays a call, since single loads are faster than a vector's gather.
#[inline(never)]
fn fetch<F: Lane>(plane: &[F], places: &[u32], values: &mut [F; BLOCK]) {
    let Some(last) = plane.len().checked_sub(1) else { return };
    for (value, &place) in values.iter_mut().zip(places) {
        *value = plane[last.min(place as usize)];
    }
}

/// Adds the pixels at the `places`, times their `factors`, to the `sums`.
#[inline(always)]
fn add_pixels<F: Lane>(plane: &[F], places: &[u32], factors: &[F], values: &mut [F; BLOCK], sums: &mut [F]) {
    fetch(plane, &places[..sums.len()], values);
    for (((sum, &place), &factor), &value) in sums.iter_mut().zip(places).zip(factors).zip(&*values) {
        *sum = *sum + if place < OUTSIDE { value * factor } else { F::ZERO };
    }
}

fn forward<F: Lane>(sampling: &Sampling) -> Result<Array> {
    let shape = [&sampling.x.shape()[..2], &sampling.grid.shape()[1..=sampling.axes]].concat();
    let result = UninitArray::<F>::new(&shape)?;
    sampling.each_block(&|block| sample(block, sampling, &result));
    // SAFETY: the blocks cover the points, and each writes every channel.
    Ok(unsafe { result.finish() })
}

vectorized! {
    fn sample<'a, F, I>(block: &'a Block<F>, sampling: &'a Sampling, result: &'a UninitArray<F>) {
        let mut values = [F::ZERO; BLOCK];
        for channel in 0..sampling.channels {
            // SAFETY: one thread has this block.
            let sums = zeroed(unsafe { result.part(block.within(sampling, channel), block.points.len()) });
            let plane = sampling.plane(block.image, channel);
            for corner in 0..sampling.corners() {
                add_pixels(plane, &block.places[corner], &block.weights[corner], &mut values, sums);
            }
        }
    }
}

/// A plane has one thread, so its terms are always added in the same order.
fn input_gradient<F: Lane>(sampling: &Sampling, gradient: &Array) -> Result<Array> {
    let &Sampling { channels, pixels, points, .. } = sampling;
    let result = UninitArray::<F>::new(sampling.x.shape())?;
    let planes = sampling.x.shape()[0] * channels;
    // The planes of an image are kept together where that leaves no thread idle, since they share the work of `locate`.
    let least = GRAIN.div_ceil(points).max(channels.min(planes / threads::num_threads()));
    threads::for_ranges(planes, least, &|planes| {
        // SAFETY: the ranges are disjoint.
        let sums = zeroed(unsafe { result.part(planes.start * pixels, planes.len() * pixels) });
        let mut block = Block::<F>::new();
        for image in planes.start / channels..planes.end.div_ceil(channels) {
            for first in (0..points).step_by(BLOCK) {
                locate(&mut block, sampling, image, first);
                for plane in planes.start.max(image * channels)..planes.end.min((image + 1) * channels) {
                    let gradient = &gradient.data()[plane * points..][block.points.clone()];
                    spread(
                        &block,
                        sampling.corners(),
                        gradient,
                        &mut sums[(plane - planes.start) * pixels..][..pixels],
                    );
                }
            }
        }
    });
    // SAFETY: the ranges cover the result.
    Ok(unsafe { result.finish() })
}

/// Adds a block's gradient to the pixels that it came from. For a place outside, the last one gets a zero.
fn spread<F: Lane>(block: &Block<F>, corners: usize, gradient: &[F], plane: &mut [F]) {
    let (Some(last), mut terms) = (plane.len().checked_sub(1), [F::ZERO; BLOCK]) else { return };
    for (places, weights) in block.places.iter().zip(&block.weights).take(corners) {
        for (((term, &place), &weight), &gradient) in terms.iter_mut().zip(places).zip(weights).zip(gradient) {
            *term = if place < OUTSIDE { weight * gradient } else { F::ZERO };
        }
        for (&term, &place) in terms[..gradient.len()].iter().zip(places) {
            let sum = &mut plane[last.min(place as usize)];
            *sum = *sum + term;
        }
    }
}

fn grid_gradient<F: Lane>(sampling: &Sampling, gradient: &Array) -> Result<Array> {
    let result = UninitArray::<F>::new(sampling.grid.shape())?;
    sampling.each_block(&|block| differentiate(block, sampling, gradient.data(), &result));
    // SAFETY: the blocks cover the points.
    Ok(unsafe { result.finish() })
}

vectorized! {
    fn differentiate<'a, F, I>(block: &'a Block<F>, sampling: &'a Sampling, gradient: &'a [F], result: &'a UninitArray<F>) {
        let (axes, len) = (sampling.axes, block.points.len().min(BLOCK));
        // The nearest pixel does not change with the point.
        let corners = if sampling.taps == 1 { 0 } else { sampling.corners() };
        let (mut values, mut of_weights) = ([F::ZERO; BLOCK], [[F::ZERO; BLOCK]; 16]);
        for channel in 0..sampling.channels {
            let (plane, gradient) = (sampling.plane(block.image, channel), &gradient[block.within(sampling, channel)..]);
            for (places, sums) in block.places.iter().zip(&mut of_weights).take(corners) {
                add_pixels(plane, places, gradient, &mut values, &mut sums[..len]);
            }
        }
        let start = (block.image * sampling.points + block.points.start) * axes;
        // SAFETY: one thread has this block.
        let to = unsafe { result.part(start, len * axes) };
        for axis in 0..axes {
            let mut sums = [F::ZERO; BLOCK];
            for (corner, of_weight) in of_weights.iter().enumerate().take(corners) {
                values = *of_weight;
                for other in 0..axes {
                    let factors = if other == axis { &block.tap_slopes } else { &block.tap_weights };
                    let factors = &factors[sampling.tap(corner, other)];
                    (0..len).for_each(|i| values[i] = values[i] * factors[i]);
                }
                (0..len).for_each(|i| sums[i] = sums[i] + values[i]);
            }
            to.chunks_exact_mut(axes).zip(sums).for_each(|(point, sum)| _ = point[axes - 1 - axis].write(sum));
        }
    }
}
