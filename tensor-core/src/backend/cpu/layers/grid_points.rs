//! Finds the pixels that a block of a grid's points read, and their weights.

use super::{Lane, vectorized};
use crate::backend::Array;
use crate::backend::layers::Job;
use crate::dtype::arithmetic::Rounding;
use crate::dtype::convert::convert;
use crate::dtype::level::Isa;
use crate::error::Result;
use crate::ir::{GridFilter, GridPadding, GridSample, Layer};
use std::ops::Range;

pub const BLOCK: usize = 256;
/// A place from here on is outside the image. Three of them add up without overflow.
pub const OUTSIDE: u32 = 1 << 30;
/// Of an axis. From here on, an f32 counts in steps of 1.
pub const MOST_SIZE: usize = 1 << 23;

/// A job, with its inputs contiguous.
pub struct Sampling {
    layer: GridSample,
    pub x: Array,
    pub grid: Array,
    pub channels: usize,
    pub axes: usize,
    /// The pixels along one axis that a point reads.
    pub taps: usize,
    /// Of one channel of one image.
    pub pixels: usize,
    pub points: usize,
}

impl Sampling {
    pub fn new(job: &Job) -> Result<Sampling> {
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
    pub fn corners(&self) -> usize {
        self.taps.pow(self.axes as u32)
    }

    /// Where a corner's tap along an axis is among those of [`Block`].
    #[inline(always)]
    pub fn tap(&self, corner: usize, axis: usize) -> usize {
        axis * self.taps + (corner >> (axis as u32 * self.taps.ilog2())) % self.taps
    }
}

/// Points that follow each other in one image's grid. Past the last of them it holds any values.
#[repr(C, align(64))]
pub struct Block<F> {
    /// For each corner, its place in a plane, and its weight.
    pub places: [[u32; BLOCK]; 16],
    pub weights: [[F; BLOCK]; 16],
    /// For each tap of each axis, its share of a place, its weight, and that weight's derivative by the coordinate.
    tap_places: [[u32; BLOCK]; 8],
    pub tap_weights: [[F; BLOCK]; 8],
    pub tap_slopes: [[F; BLOCK]; 8],
    /// Working memory: the coordinates along each axis, their derivatives, and a tap's pixels.
    coordinates: [[F; BLOCK]; 3],
    slopes: [F; BLOCK],
    pixels: [F; BLOCK],
    pub image: usize,
    pub points: Range<usize>,
}

impl<F: Lane> Block<F> {
    #[inline(always)]
    pub fn new() -> Block<F> {
        Block {
            places: [[0; BLOCK]; 16],
            weights: [[F::ZERO; BLOCK]; 16],
            tap_places: [[0; BLOCK]; 8],
            tap_weights: [[F::of(1.0); BLOCK]; 8],
            tap_slopes: [[F::ZERO; BLOCK]; 8],
            coordinates: [[F::ZERO; BLOCK]; 3],
            slopes: [F::ZERO; BLOCK],
            pixels: [F::ZERO; BLOCK],
            image: 0,
            points: 0..0,
        }
    }
}

#[inline(always)]
fn floor<F: Lane, I: Isa>(x: F) -> F {
    x.round_to_integer::<I>(Rounding::Down)
}

/// Takes positions among `size` pixels to where the padding reads them, and tells `chain` the derivatives of that.
#[inline(always)]
fn pad<F: Lane, I: Isa>(layer: GridSample, size: F, positions: &mut [F; BLOCK], mut chain: impl FnMut(usize, F)) {
    let (one, last) = (F::of(1.0), size - F::of(1.0));
    let (low, span) = if layer.align_corners { (F::ZERO, last) } else { (F::of(-0.5), size) };
    if layer.padding == GridPadding::Reflection {
        for (i, x) in positions.iter_mut().enumerate() {
            let distance = (*x - low).magnitude::<I>();
            let flips = floor::<F, I>(distance / span);
            let (rest, is_even) = (distance - flips * span, floor::<F, I>(flips * F::of(0.5)) * F::of(2.0) == flips);
            chain(i, if is_even == (*x >= low) { one } else { F::ZERO - one });
            let mirrored = if is_even { low + rest } else { low + span - rest };
            *x = if span == F::ZERO { F::ZERO } else { mirrored };
        }
    }
    if layer.padding != GridPadding::Zeros {
        for (i, x) in positions.iter_mut().enumerate() {
            chain(i, if (*x > F::ZERO) & (*x < last) { one } else { F::ZERO });
            let above = if *x > F::ZERO { *x } else { F::ZERO };
            *x = if above >= last { last } else { above };
        }
    }
}

/// The shares of a place that whole numbers have along an axis.
#[inline(always)]
fn place<F: Lane>(pixels: &[F; BLOCK], last: u32, stride: u32, places: &mut [u32; BLOCK]) {
    let shift = MOST_SIZE as f32;
    for (place, &pixel) in places.iter_mut().zip(pixels) {
        // The sum has the number in its low bits. A negative or a larger one, or NaN, gives more than any `last`.
        let pixel = (convert::<F, f32>(pixel) + shift).to_bits().wrapping_sub(shift.to_bits());
        *place = if pixel <= last { pixel.wrapping_mul(stride) } else { OUTSIDE };
    }
}

/// Fills the taps of one axis. The nearest pixel keeps its first weight, which is 1.
#[inline(always)]
fn find_taps<F: Lane, I: Isa>(block: &mut Block<F>, sampling: &Sampling, axis: usize) {
    let (&Sampling { layer, taps, .. }, shape) = (sampling, &sampling.x.shape()[2..]);
    let (size, stride) = (F::of(shape[axis] as f64), shape[axis + 1..].iter().product::<usize>() as u32);
    let (one, half, last) = (F::of(1.0), F::of(0.5), shape[axis] as u32 - 1);
    let (scale, shift) = if layer.align_corners { ((size - one) * half, F::ZERO) } else { (size * half, half) };
    let (at, slopes, pixels) = (&mut block.coordinates[axis], &mut block.slopes, &mut block.pixels);
    at.iter_mut().for_each(|x| *x = (*x + one) * scale - shift);
    if layer.filter == GridFilter::Nearest {
        pad::<F, I>(layer, size, at, |_, _| ());
        at.iter_mut().for_each(|x| *x = x.round_to_integer::<I>(Rounding::NearestEven));
        return place(at, last, stride, &mut block.tap_places[axis]);
    }
    // A line is drawn where the padding takes the point, and a cubic through the padded pixels around it.
    slopes.fill(scale);
    if layer.filter == GridFilter::Linear {
        pad::<F, I>(layer, size, at, |i, slope| slopes[i] = slopes[i] * slope);
    }
    for tap in 0..taps {
        let own = axis * taps + tap;
        let (places, weights, tap_slopes) =
            (&mut block.tap_places[own], &mut block.tap_weights[own], &mut block.tap_slopes[own]);
        // The distance from a pixel before the point grows with the coordinate, and that from one after it shrinks.
        let (step, sign) =
            (F::of(tap as f64 + 1.0 - (taps / 2) as f64), F::of(if tap < taps / 2 { 1.0 } else { -1.0 }));
        // The weight as a polynomial of the distance: a line, or Keys's kernel with `a = -0.75`.
        let [a, b, c, d] = match (taps, tap) {
            (2, _) => [0.0, 0.0, -1.0, 1.0],
            (_, 1 | 2) => [1.25, -2.25, 0.0, 1.0],
            _ => [-0.75, 3.75, -6.0, 3.0],
        }
        .map(F::of);
        for i in 0..BLOCK {
            pixels[i] = floor::<F, I>(at[i]) + step;
        }
        if layer.filter == GridFilter::Cubic {
            pad::<F, I>(layer, size, pixels, |_, _| ());
        }
        place(pixels, last, stride, places);
        for i in 0..BLOCK {
            let distance = (at[i] - floor::<F, I>(at[i]) - step) * sign;
            let weight = ((a * distance + b) * distance + c) * distance + d;
            let slope = ((F::of(3.0) * a * distance + (b + b)) * distance + c) * sign * slopes[i];
            weights[i] = if places[i] < OUTSIDE { weight } else { F::ZERO };
            tap_slopes[i] = if places[i] < OUTSIDE { slope } else { F::ZERO };
        }
    }
}

vectorized! {
    pub fn locate<'a, F, I>(block: &'a mut Block<F>, sampling: &'a Sampling, image: usize, first: usize) {
        let (axes, len) = (sampling.axes, BLOCK.min(sampling.points - first));
        (block.image, block.points) = (image, first..first + len);
        let grid = &sampling.grid.data::<F>()[(image * sampling.points + first) * axes..][..len * axes];
        // A point's coordinates go from the last axis to the first.
        let [a, b, c] = &mut block.coordinates;
        if axes == 2 {
            for (i, point) in (0..len).zip(grid.as_chunks::<2>().0) {
                [b[i], a[i]] = *point;
            }
        } else {
            for (i, point) in (0..len).zip(grid.as_chunks::<3>().0) {
                [c[i], b[i], a[i]] = *point;
            }
        }
        for axis in 0..axes {
            find_taps::<F, I>(block, sampling, axis);
        }
        let Block { places, weights, tap_places, tap_weights, .. } = block;
        for (corner, (places, weights)) in places.iter_mut().zip(weights).take(sampling.corners()).enumerate() {
            let (a, b) = (sampling.tap(corner, 0), sampling.tap(corner, 1));
            for i in 0..BLOCK {
                places[i] = tap_places[a][i].wrapping_add(tap_places[b][i]);
                weights[i] = tap_weights[a][i] * tap_weights[b][i];
            }
            if axes == 3 {
                let c = sampling.tap(corner, 2);
                for i in 0..BLOCK {
                    (places[i], weights[i]) = (places[i].wrapping_add(tap_places[c][i]), weights[i] * tap_weights[c][i]);
                }
            }
        }
    }
}
