//! 3 by 3 convolution by Winograd's F(2×2, 3×3), which takes 16 products for a square of results where sums take 36.
//!
//! The windows of 4 by 4 and the filters are transformed, each of the 16 entries is a matrix product over the channels,
//! and a last transform gives the squares. Its constants are 1 and 1/2, and each result meets only its own window, so it
//! is about as accurate as the sums are.
//!
//! But the transforms mix a window's values, so a weight of zero would still pass on the rounding errors of a huge value
//! beneath it. Kernels with such a weight are [`Uneven`], and take plain sums.

use super::Job;
use super::images::positions;
use super::implicit::Target;
use super::patch::Windows;
use crate::backend::cpu::matmul::{Buffer, View};
use crate::backend::cpu::memory::{LINE, prefetch};
use crate::backend::cpu::simd::{FloatVector, MAX_LANES, Simd};
use crate::error::Result;
use std::array::from_fn;
use std::hint::black_box;

pub const ENTRIES: usize = 16;

/// Whether the products that it saves outweigh its transforms.
pub fn suits(job: &Job) -> bool {
    job.slides.iter().all(|slide| (slide.taps, slide.stride, slide.dilation) == (3, 1, 1) && slide.count >= 4)
        && job.channels.min(job.filters) >= 24
        && job.slides.iter().fold(job.samples, |squares, slide| squares * slide.count.div_ceil(2)) >= 16
}

/// Room for a matrix for each entry: the first, and the bytes from one to the next. An odd number of cache lines keeps them
/// from competing for the same sets.
pub fn matrices(room: &mut Buffer, rows: usize, columns: usize) -> Result<(View, isize)> {
    let entry = (rows * columns * size_of::<f32>()).next_multiple_of(LINE) | LINE;
    Ok((View::rows(room.reserve(ENTRIES * entry)?, columns, size_of::<f32>()), entry as isize))
}

/// A kernel in which one weight is zero or next to nothing beside another. The transform takes zeros in its place, and
/// its terms are added apart. So a few chance zeros don't slow a whole layer down.
#[derive(Clone)]
pub struct Uneven {
    channel: usize,
    /// Its filter's place in the panel.
    column: usize,
    weights: [f32; 9],
}

impl Uneven {
    /// The least ratio of two weights in a kernel that is transformed. One in 20,000 random kernels is below it.
    const RATIO: f32 = 1.0 / 262_144.0;

    /// With more than this among so many kernels, plain sums for all are faster.
    pub fn most(kernels: usize) -> usize {
        kernels / 64
    }

    /// Adds the kernel's terms to the sums of these squares. A corner of a square's entries reaches only one of its results.
    ///
    /// # Safety
    /// The windows have the kernel's channel, and the sums its column.
    pub unsafe fn add_terms(&self, windows: Windows, squares: [usize; 3], sums: View, entry: isize) {
        let taps: [[isize; 4]; 4] = from_fn(|y| from_fn(|x| windows.tap(y, x)));
        for (square, at) in positions(squares).enumerate() {
            let (window, mut results) = (windows.corners.from(at, self.channel).start, [0.0; 4]);
            // SAFETY: the caller's.
            unsafe {
                for (taps, weights) in taps.windows(2).zip(self.weights.as_chunks::<3>().0) {
                    for (x, weight) in weights.iter().enumerate() {
                        let met = [taps[0][x], taps[0][x + 1], taps[1][x], taps[1][x + 1]];
                        for (result, tap) in results.iter_mut().zip(met) {
                            *result += weight * window.offset(tap).cast::<f32>().read();
                        }
                    }
                }
                for ((corner, sign), result) in [(0, 1.0), (3, -1.0), (12, -1.0), (15, 1.0)].into_iter().zip(results) {
                    *sums.shifted(corner * entry).at::<f32>(square, self.column) += sign * result;
                }
            }
        }
    }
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

// Each transform is `unsafe` on the same terms: the CPU has the instructions of `V`, and the views hold whole vectors of
// all that the fields name.

/// `sizes[0]` channels of `sizes[1]` filters.
pub struct Kernels<'a> {
    /// A row for each tap of each channel, and which of those nine rows each tap has.
    pub from: View,
    pub taps: [usize; 9],
    pub sizes: [usize; 2],
    /// A row for each channel, and the bytes from one entry's rows to the next.
    pub to: View,
    pub entry: isize,
    /// The number of the first channel.
    pub channel: usize,
    /// The uneven kernels so far, and the most that there may be.
    pub uneven: &'a mut Vec<Uneven>,
    pub most: usize,
}

impl Kernels<'_> {
    /// Whether few enough kernels are uneven.
    #[inline(always)]
    pub unsafe fn transform<V: FloatVector<Lane = f32>>(mut self) -> bool {
        let Kernels { from, sizes: [channels, filters], to, entry, .. } = self;
        let (zero, half, order) = (Simd::<V>::splat(0.0), Simd::splat(0.5), self.taps);
        for channel in 0..channels {
            let mut column = 0;
            while column < filters {
                let (mut taps, from) = ([zero; 9], from.from(9 * channel, column));
                for (tap, row) in taps.iter_mut().zip(order) {
                    // SAFETY: the caller's.
                    tap.0 = unsafe { V::load(from.at(row, 0)) };
                }
                let [least, greatest] = Simd::magnitudes(&taps);
                let flags = greatest.if_above(least * Simd::splat(1.0 / Uneven::RATIO), half, zero);
                if flags.sum() != 0.0 {
                    let mut lanes = [0.0; MAX_LANES];
                    flags.store(&mut lanes, 0);
                    // SAFETY: the caller's.
                    if !unsafe { self.note(channel, column, &lanes[..V::LANES.min(filters - column)]) } {
                        return false;
                    }
                    for tap in &mut taps {
                        *tap = flags.if_above(zero, zero, *tap);
                    }
                }
                let square = both_ways!(zero, 3 => 4, |y, x| taps[3 * y + x], |[a, b, c]| {
                    let mean = (a + c).mul_add(half, zero);
                    [a, b.mul_add(half, mean), b.mul_add(zero - half, mean), c]
                });
                // SAFETY: the caller's.
                unsafe { store_entries(square, to.at(channel, column), entry) };
                column += V::LANES;
            }
        }
        true
    }

    /// Notes the kernels from column `first` on whose flag is set, if there is room.
    #[cold]
    unsafe fn note(&mut self, channel: usize, first: usize, flags: &[f32]) -> bool {
        for (column, _) in (first..).zip(flags).filter(|&(_, &flag)| flag != 0.0) {
            if self.uneven.len() == self.most || self.uneven.try_reserve(1).is_err() {
                return false;
            }
            // SAFETY: the caller's.
            let weight = |tap: usize| unsafe { self.from.at::<f32>(9 * channel + self.taps[tap], column).read() };
            self.uneven.push(Uneven { channel: self.channel + channel, column, weights: from_fn(weight) });
        }
        true
    }
}

#[inline(always)]
unsafe fn store_entries<V: FloatVector<Lane = f32>>(square: [[Simd<V>; 4]; 4], to: *mut f32, entry: isize) {
    // Without `black_box`, the compiler keeps a pointer for each vector, and those don't fit the registers.
    let mut to = black_box(to);
    for vector in square.as_flattened() {
        // SAFETY: the caller's.
        unsafe { vector.0.store(to) };
        to = to.wrapping_byte_offset(entry);
    }
}

/// The windows of `count` squares, with `pitch` channels.
pub struct Inputs {
    pub windows: Windows,
    pub count: [usize; 3],
    pub pitch: usize,
    /// A row for each square, and the bytes from one entry's rows to the next.
    pub to: View,
    pub entry: isize,
}

impl Inputs {
    #[inline(always)]
    pub unsafe fn transform<V: FloatVector<Lane = f32>>(&self) {
        let &Inputs { windows, count, pitch, to, entry } = self;
        let zero = Simd::<V>::splat(0.0);
        for (square, at) in positions(count).enumerate() {
            let (corner, mut channel) = (windows.corners.run(at), 0);
            while channel < pitch {
                let from = black_box(corner.at::<f32>(0, channel));
                // SAFETY: the caller's.
                unsafe {
                    let entries = both_ways!(zero, 4 => 4, |y, x| Simd(V::load(from.wrapping_byte_offset(windows.tap(y, x)))), |[a, b, c, d]| {
                        [a - c, b + c, c - b, b - d]
                    });
                    store_entries(entries, to.at(square, channel), entry);
                }
                channel += V::LANES;
            }
        }
    }
}

/// The sums of some `squares` for `columns` filters, which give `count` results.
pub struct Outputs {
    /// A row for each square, and the bytes from one entry's rows to the next.
    pub sums: View,
    pub entry: isize,
    pub squares: [usize; 3],
    pub count: [usize; 3],
    pub columns: usize,
    /// It alone need not hold whole vectors.
    pub target: Target,
}

impl Outputs {
    /// How many squares ahead the memory for the results is asked for.
    const AHEAD: usize = 3;

    /// Whether all the sums are finite. The transforms turn an infinity into NaN.
    #[inline(always)]
    pub unsafe fn transform<V: FloatVector<Lane = f32>>(&self) -> bool {
        let &Outputs { sums, entry, squares, count, columns, target } = self;
        let (zero, [_, down, across]) = (Simd::<V>::splat(0.0), target.sums.steps);
        let mut check = zero;
        for (square, [sample, row, left]) in positions(squares).enumerate() {
            let (corner, mut column) = (target.sums.offset([sample, 2 * row, 2 * left]), 0);
            let exists = [true, 2 * left + 1 < count[2], 2 * row + 1 < count[1]];
            while column < columns {
                let (mut from, lanes) = (black_box(sums.at::<f32>(square, column)), V::LANES.min(columns - column));
                // SAFETY: the caller's.
                unsafe {
                    let mut entries = [zero; ENTRIES];
                    for vector in &mut entries {
                        (vector.0, from) = (V::load_first(from, lanes), from.wrapping_byte_offset(entry));
                    }
                    let results =
                        both_ways!(zero, 4 => 2, |y, x| entries[4 * y + x], |[a, b, c, d]| [a + b + c, b - c - d]);
                    check = (results[0][0] + results[0][1] + (results[1][0] + results[1][1])).mul_add(zero, check);
                    let mut bias = zero;
                    if let Some(all) = target.bias {
                        bias.0 = V::load_first(all.cast::<f32>().add(column), lanes);
                    }
                    for (y, x) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
                        if exists[x] && exists[2 * y] {
                            let place = corner.wrapping_add(y as isize * down).wrapping_add(x as isize * across);
                            let at = |start: *mut u8| start.wrapping_offset(place).cast::<f32>().wrapping_add(column);
                            let (mut result, to) = ((results[y][x] + bias).0, at(target.sums.start));
                            prefetch(to.cast::<u8>().wrapping_offset(across.wrapping_mul(2 * Self::AHEAD as isize)));
                            if let Some(residual) = target.residual {
                                result = result.add(V::load_first(at(residual), lanes));
                            }
                            if target.relu { result.relu() } else { result }.store_first(to, lanes);
                        }
                    }
                }
                column += V::LANES;
            }
        }
        check.sum() == 0.0
    }
}
