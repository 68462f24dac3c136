//! Max and average pooling over the last two axes.
//!
//! Many small windows are taken side by side, in a [staged](super::stage) band. Few or large ones are taken in turn.
//! Images that have their channels last keep that order, and take those side by side.

mod channels_last;

use super::simd::in_vectors;
use super::stage::{Band, Bands, SPARE, Slide, Stage};
use super::{GRAIN, Lane, Order, Scratch, UninitArray, rows, vectorized, zeroed};
use crate::backend::cpu::simd::Simd;
use crate::backend::cpu::threads;
use crate::backend::cpu::threads::Shared;
use crate::backend::{Array, filled};
use crate::dtype::{Element, Table, kind, table};
use crate::error::Result;
use crate::ir::{NOWHERE, PoolGeometry as Geometry, Window};
use std::hint::select_unpredictable;
use std::mem::MaybeUninit;

/// The windows whose sums are taken side by side, the most taps that they have, and about the elements of a staged band.
const STEP: usize = 64;
const MOST_TAPS: usize = 64;
const STAGED: usize = 4096;

pub struct Kernels {
    /// The maxima, and their places in their planes as u32. Those may be empty unless the flag asks for them.
    pub max: fn(&Geometry, &Array, bool) -> Result<[Array; 2]>,
    /// Adds each element of an output to its place.
    pub scatter: fn(&Geometry, &Array, &Array) -> Result<Array>,
    /// The flag says whether padding counts in the divisor.
    pub average: fn(&Geometry, &Array, bool) -> Result<Array>,
    /// The transpose of `average`.
    pub spread: fn(&Geometry, &Array, bool) -> Result<Array>,
}

pub static KERNELS: Table<Kernels> = table!(Float, |T| Kernels {
    max: max::<<T as Element>::Compute>,
    scatter: scatter::<<T as Element>::Compute>,
    average: average::<<T as Element>::Compute>,
    spread: spread::<<T as Element>::Compute>
});

/// What a window covers along one axis.
#[derive(Clone, Copy)]
struct Span {
    /// Its first position inside the input, and how many it has there.
    first: usize,
    count: usize,
    /// How many it has inside the padded input.
    padded: usize,
}

impl Geometry {
    #[inline(always)]
    fn span(&self, axis: usize, index: usize) -> Span {
        let Window { kernel, stride, padding, dilation, .. } = &self.window;
        let (kernel, padding, dilation, size) = (kernel[axis], padding[axis], dilation[axis], self.input[2 + axis]);
        let start = index * stride[axis];
        if start >= padding && start + (kernel - 1) * dilation < padding + size {
            return Span { first: start - padding, count: kernel, padded: kernel };
        }
        let before = |end: usize| end.saturating_sub(start).div_ceil(dilation).min(kernel);
        let first = (start + before(padding) * dilation).saturating_sub(padding);
        Span { first, count: before(padding + size) - before(padding), padded: before(size + 2 * padding) }
    }

    /// Calls `visit` with the index of each window of a plane, and its spans.
    #[inline(always)]
    fn each(&self, mut visit: impl FnMut(usize, [Span; 2])) {
        for i in 0..self.output[2] {
            let down = self.span(0, i);
            for j in 0..self.output[3] {
                visit(i * self.output[3] + j, [down, self.span(1, j)]);
            }
        }
    }

    /// Calls `visit` with each place that a window covers.
    #[inline(always)]
    fn places(&self, [down, across]: [Span; 2], mut visit: impl FnMut(usize)) {
        let mut start = down.first.wrapping_mul(self.input[3]).wrapping_add(across.first);
        for _ in 0..down.count {
            let mut place = start;
            for _ in 0..across.count {
                visit(place);
                place = place.wrapping_add(self.window.dilation[1]);
            }
            start = start.wrapping_add(self.window.dilation[0].wrapping_mul(self.input[3]));
        }
    }

    fn first_place(&self, [down, across]: [Span; 2]) -> u32 {
        if down.count.min(across.count) == 0 { NOWHERE } else { (down.first * self.input[3] + across.first) as u32 }
    }

    /// The bands of a plane, if its windows are to be taken side by side.
    fn bands(&self) -> Option<Bands> {
        let Geometry { window, input, output } = self;
        let slides = [0, 1].map(|axis| Slide {
            size: input[2 + axis],
            count: output[2 + axis],
            taps: window.kernel[axis],
            stride: window.stride[axis],
            dilation: window.dilation[axis],
            padding: window.padding[axis] as isize,
        });
        let suits = window.kernel[0] * window.kernel[1] <= MOST_TAPS && output[2] * output[3] >= STEP / 4;
        suits.then(|| Bands::staging(slides, STAGED))
    }
}

impl Span {
    #[inline(always)]
    fn counted(self, count_padding: bool) -> f64 {
        (if count_padding { self.padded } else { self.count }) as f64
    }
}

/// What is given a staged band: where its results start, and room for those laid out as on the stage.
type FillBand<'a, F> = dyn FnMut(&Stage<F>, Band, usize, &mut [F], &mut [MaybeUninit<F>]) + 'a;

/// `start` gives each thread the function that writes all the results of a band. It has the length of a span to plan for.
fn by_band<'a, F: Lane>(
    x: &Array,
    (bands, shape): (Bands, [usize; 4]),
    padding: F,
    start: &(dyn Fn(usize) -> Result<Box<FillBand<'a, F>>> + Sync),
) -> Result<Array> {
    let (x, out, count) = (x.contiguous()?, UninitArray::<F>::new(&shape)?, bands.count());
    threads::try_ranges(shape[0] * shape[1] * count, GRAIN.div_ceil(2 * bands.most[0] * bands.most[1]), &|tasks| {
        let mut stage = Stage::new(&bands, [1, 1], padding)?;
        let len = stage.span(bands.at(0)).next_multiple_of(SPARE);
        let (mut room, mut fill) = (Scratch::new(len)?, start(len)?);
        for task in tasks {
            let (plane, band) = (task / count, bands.at(task % count));
            let at = plane * shape[2] * shape[3] + bands.start(band);
            stage.load(x.data(), band, plane, 0, 1);
            // SAFETY: each band of each plane is in one task.
            fill(&stage, band, at, &mut room, unsafe { out.part(at, band.len()) });
        }
        Ok(())
    })?;
    // SAFETY: the bands cover the planes.
    Ok(unsafe { out.finish() })
}

/// Fills a plane of the result, which starts as zeros, from its index and the same plane of the source.
type Fill<'a, F> = &'a (dyn Fn(usize, &[F], &mut [F]) + Sync);

fn by_plane<F: Lane>(from: &Array, shape: [usize; 4], fill: Fill<F>) -> Result<Array> {
    let (from, out) = (from.contiguous()?, UninitArray::<F>::new(&shape)?);
    let (from_len, len) = (from.shape()[2] * from.shape()[3], shape[2] * shape[3]);
    threads::for_ranges(shape[0] * shape[1], GRAIN.div_ceil(from_len + len), &|planes| {
        for plane in planes {
            // SAFETY: each plane is in one range.
            fill(plane, &from.data()[plane * from_len..][..from_len], zeroed(unsafe { out.part(plane * len, len) }));
        }
    });
    // SAFETY: every plane was zeroed first.
    Ok(unsafe { out.finish() })
}

/// As in PyTorch, the first of equal maxima wins, and the last NaN.
#[inline(always)]
#[allow(clippy::eq_op)]
fn wins<F: Lane>(next: F, best: F) -> bool {
    (next > best) | (next != next)
}

fn max<F: Lane>(geometry: &Geometry, x: &Array, with_places: bool) -> Result<[Array; 2]> {
    if Order::of(x) == Order::ChannelsLast {
        return channels_last::max::<F>(geometry, x, with_places);
    }
    let mut places = Array::zeros(kind::<u32>(), if with_places { &geometry.output } else { &[0] })?;
    let all = Shared(places.data_mut::<u32>().expect("the array is new").as_mut_ptr());
    let part = |at: usize, len: usize| match with_places {
        // SAFETY: `places` has the output's shape, and goes with a part of that, which is filled once.
        true => unsafe { std::slice::from_raw_parts_mut(all.get().add(at), len) },
        false => &mut [],
    };
    let maxima = match geometry.bands() {
        Some(bands) => by_band::<F>(x, (bands, geometry.output), F::LOWEST, &|len| {
            let (Window { kernel, dilation, .. }, mut found) = (geometry.window, filled(F::ZERO, len)?);
            // Positions have 32 bits, and wrap on their way out of the padding.
            let row = dilation[0].wrapping_mul(geometry.input[3]);
            let reach = |tap: usize| (tap / kernel[1]).wrapping_mul(row).wrapping_add(tap % kernel[1] * dilation[1]);
            let reaches: Vec<u32> = (0..kernel[0] * kernel[1]).map(|tap| reach(tap) as u32).collect();
            Ok(Box::new(move |stage, band, at, room, out| {
                let places = part(at, band.len());
                max_of_band(geometry, stage, band, &reaches, (room, &mut found), (out, places));
            }))
        }),
        None => by_plane::<F>(x, geometry.output, &|plane, x, out| {
            let places = part(plane * out.len(), out.len());
            geometry.each(|index, spans| {
                let mut best = (F::LOWEST, geometry.first_place(spans));
                geometry.places(spans, |at| best = select_unpredictable(wins(x[at], best.0), (x[at], at as u32), best));
                out[index] = best.0;
                places.get_mut(index).into_iter().for_each(|place| *place = best.1);
            });
        }),
    };
    Ok([maxima?, places])
}

in_vectors! {
    /// `reaches` has how far each tap lies from the window's corner in the plane. The places may be empty.
    fn max_of_band<'a, F, V>(
        geometry: &'a Geometry,
        stage: &'a Stage<F>,
        band: Band,
        reaches: &'a [u32],
        rooms: (&'a mut [F], &'a mut [F]),
        results: (&'a mut [MaybeUninit<F>], &'a mut [u32]),
    ) {
        let ((maxima, found), (out, places), staged) = (rooms, results, &*stage.room);
        for at in (0..stage.span(band)).step_by(4 * V::LANES) {
            // The number of the best tap is kept as a float, so that one comparison chooses both.
            let (mut best, mut winner) = ([Simd::<V>::splat(F::LOWEST); 4], [Simd::splat(F::ZERO); 4]);
            for (&tap, number) in stage.taps.iter().zip(0i8..) {
                let (next, number) = (Simd::<V>::several::<4>(staged, at + tap), Simd::splat(number.into()));
                for i in 0..4 {
                    (best[i], winner[i]) = (next[i].if_above(best[i], next[i], best[i]), next[i].if_above(best[i], number, winner[i]));
                }
            }
            for i in 0..4 {
                best[i].store(maxima, at + i * V::LANES);
                winner[i].store(found, at + i * V::LANES);
            }
        }
        let (Window { stride, padding, .. }, len) = (geometry.window, band.count[1]);
        rows::init_rows(out, maxima, [stage.pitch, len], band.count);
        for (row, places) in places.chunks_exact_mut(len).enumerate() {
            let maxima = &maxima[row * stage.pitch..][..len];
            let first = [band.first[0] + row, band.first[1]];
            let [top, left] = [0, 1].map(|axis| (first[axis] * stride[axis]).wrapping_sub(padding[axis]));
            let (mut corner, mut lost) = (top.wrapping_mul(geometry.input[3]).wrapping_add(left) as u32, false);
            for ((place, &winner), &best) in places.iter_mut().zip(&found[row * stage.pitch..]).zip(maxima) {
                let reach = reaches[Into::<f64>::into(winner) as i32 as usize];
                (*place, corner) = (corner.wrapping_add(reach), corner.wrapping_add(stride[1] as u32));
                lost |= best == F::LOWEST;
            }
            // If a window is all negative infinity, its first tap may lie in the padding.
            for column in (0..if lost { len } else { 0 }).filter(|&column| maxima[column] == F::LOWEST) {
                places[column] = geometry.first_place([geometry.span(0, first[0]), geometry.span(1, first[1] + column)]);
            }
        }
    }
}

fn scatter<F: Lane>(geometry: &Geometry, grad: &Array, places: &Array) -> Result<Array> {
    if Order::of(places) == Order::ChannelsLast {
        return channels_last::scatter::<F>(geometry, grad, places);
    }
    by_plane::<F>(grad, geometry.input, &|plane, grad, dx| {
        for (&grad, &place) in grad.iter().zip(&places.data::<u32>()[plane * grad.len()..]) {
            if let Some(dx) = dx.get_mut(place as usize) {
                *dx = *dx + grad;
            }
        }
    })
}

fn average<F: Lane>(geometry: &Geometry, x: &Array, count_padding: bool) -> Result<Array> {
    // Only sums of f64 can overflow.
    let is_sound = |means: &Array| size_of::<F>() < size_of::<f64>() || rows::is_finite(means.data::<F>());
    if Order::of(x) == Order::ChannelsLast {
        let means = channels_last::average::<F>(geometry, x, count_padding)?;
        if is_sound(&means) {
            return Ok(means);
        }
    } else if let Some(bands) = geometry.bands() {
        let means = by_band::<F>(x, (bands, geometry.output), F::ZERO, &|len| {
            let (mut divisors, mut made_for) = (filled(1.0, len)?, None);
            Ok(Box::new(move |stage, band, _, room, out| {
                for row in (0..band.count[0]).filter(|_| made_for != Some(band.first)) {
                    let down = geometry.span(0, band.first[0] + row).counted(count_padding);
                    for (to, column) in divisors[row * stage.pitch..][..band.count[1]].iter_mut().zip(band.first[1]..) {
                        *to = down * geometry.span(1, column).counted(count_padding);
                    }
                }
                made_for = Some(band.first);
                mean_of_band(stage, band, &divisors, room, out);
            }))
        })?;
        if is_sound(&means) {
            return Ok(means);
        }
    }
    by_plane::<F>(x, geometry.output, &|_, x, out| {
        geometry.each(|index, spans @ [down, across]| {
            let (count, mut sum) = (down.counted(count_padding) * across.counted(count_padding), 0.0);
            geometry.places(spans, |place| sum += x[place].into());
            let mut mean = sum / count;
            if !mean.is_finite() {
                let mut half = 0.0;
                geometry.places(spans, |place| half += x[place].into() / (2.0 * count));
                mean =
                    if half.is_finite() && count > 0.0 { (2.0 * half).clamp(f64::MIN, f64::MAX) } else { half / count };
            }
            out[index] = F::of(mean);
        });
    })
}

vectorized! {
    fn mean_of_band<'a, F, I>(
        stage: &'a Stage<F>,
        band: Band,
        divisors: &'a [f64],
        means: &'a mut [F],
        out: &'a mut [MaybeUninit<F>],
    ) {
        let staged = &*stage.room;
        for at in (0..stage.span(band)).step_by(STEP) {
            let mut sums = [0.0; STEP];
            for &tap in &stage.taps {
                for (sum, &next) in std::hint::black_box(&mut sums).iter_mut().zip(&staged[at + tap..][..STEP]) {
                    *sum += next.into();
                }
            }
            let (means, divisors) = (&mut means[at..][..STEP], &divisors[at..][..STEP]);
            for l in 0..STEP {
                means[l] = F::of(sums[l] / divisors[l]);
            }
        }
        rows::init_rows(out, means, [stage.pitch, band.count[1]], band.count);
    }
}

fn spread<F: Lane>(geometry: &Geometry, grad: &Array, count_padding: bool) -> Result<Array> {
    if Order::of(grad) == Order::ChannelsLast {
        return channels_last::spread::<F>(geometry, grad, count_padding);
    }
    by_plane::<F>(grad, geometry.input, &|_, grad, dx| {
        geometry.each(|index, spans @ [down, across]| {
            let share = grad[index] / F::of(down.counted(count_padding) * across.counted(count_padding));
            geometry.places(spans, |place| dx[place] = dx[place] + share);
        });
    })
}
