//! Max and average pooling over the last two axes.

use super::{Fresh, GRAIN, Lane, vectorized, zeroed};
use crate::backend::Array;
use crate::backend::cpu::threads;
use crate::backend::cpu::threads::Shared;
use crate::dtype::{Element, Table, kind, table};
use crate::error::Result;
use crate::ir::Window;

/// The place of the maximum of a window that holds only padding. Planes have fewer elements than this.
pub const NOWHERE: u32 = u32::MAX;

/// The shapes of a pooling, which agree with each other. No plane is empty.
#[derive(Clone, Copy)]
pub struct Geometry {
    pub window: Window,
    pub input: [usize; 4],
    pub output: [usize; 4],
}

pub struct Kernels {
    /// The maxima, and their places in their planes as u32.
    pub max: fn(&Geometry, &Array) -> Result<[Array; 2]>,
    /// Adds each element of an output to its place.
    pub scatter: fn(&Geometry, &Array, &Array) -> Result<Array>,
    /// The transpose of `scatter`.
    pub gather: fn(&Geometry, &Array, &Array) -> Result<Array>,
    /// The flag says whether padding counts in the divisor.
    pub average: fn(&Geometry, &Array, bool) -> Result<Array>,
    /// The transpose of `average`.
    pub spread: fn(&Geometry, &Array, bool) -> Result<Array>,
}

pub static KERNELS: Table<Kernels> = table!(Float, |T| Kernels {
    max: max::<<T as Element>::Compute>,
    scatter: scatter::<<T as Element>::Compute>,
    gather: gather::<<T as Element>::Compute>,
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

/// The windows of a plane, by row and by column.
struct Windows {
    spans: [Vec<Span>; 2],
    dilation: [usize; 2],
    width: usize,
}

impl Windows {
    fn new(&Geometry { window, input, output }: &Geometry) -> Windows {
        let spans = [0, 1].map(|axis| {
            let (padding, size) = (window.padding[axis], input[2 + axis]);
            let span = |index: usize| {
                let start = index * window.stride[axis];
                let before =
                    |end: usize| end.saturating_sub(start).div_ceil(window.dilation[axis]).min(window.kernel[axis]);
                let first = (start + before(padding) * window.dilation[axis]).saturating_sub(padding);
                Span { first, count: before(padding + size) - before(padding), padded: before(size + 2 * padding) }
            };
            (0..output[2 + axis]).map(span).collect()
        });
        Windows { spans, dilation: window.dilation, width: input[3] }
    }

    /// Calls `visit` with the index of each window, and its spans.
    #[inline(always)]
    fn each(&self, mut visit: impl FnMut(usize, [Span; 2])) {
        for (i, &down) in self.spans[0].iter().enumerate() {
            for (j, &across) in self.spans[1].iter().enumerate() {
                visit(i * self.spans[1].len() + j, [down, across]);
            }
        }
    }

    /// Calls `visit` with each place that a window covers.
    #[inline(always)]
    fn places(&self, [down, across]: [Span; 2], mut visit: impl FnMut(usize)) {
        let mut start = down.first.wrapping_mul(self.width).wrapping_add(across.first);
        for _ in 0..down.count {
            let mut place = start;
            for _ in 0..across.count {
                visit(place);
                place = place.wrapping_add(self.dilation[1]);
            }
            start = start.wrapping_add(self.dilation[0].wrapping_mul(self.width));
        }
    }
}

fn divisor<F: Lane>([down, across]: [Span; 2], count_padding: bool) -> F {
    let [down, across] = if count_padding { [down.padded, across.padded] } else { [down.count, across.count] };
    F::of(down as f64 * across as f64)
}

/// Fills a plane of the result, which starts as zeros, from its index and the same plane of the source.
type Fill<'a, F> = &'a (dyn Fn(usize, &[F], &mut [F]) + Sync);

fn by_plane<F: Lane>(from: &Array, shape: [usize; 4], fill: Fill<F>) -> Result<Array> {
    let (from, out) = (from.contiguous()?, Fresh::<F>::new(&shape)?);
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
fn better<F: Lane>(best: (F, u32), next: (F, u32)) -> (F, u32) {
    let wins = (next.0 > best.0) | (next.0 != next.0);
    (std::hint::select_unpredictable(wins, next.0, best.0), std::hint::select_unpredictable(wins, next.1, best.1))
}

fn max<F: Lane>(geometry: &Geometry, x: &Array) -> Result<[Array; 2]> {
    let &Geometry { window, input, output } = geometry;
    let halving = Window { kernel: [2; 2], stride: [2; 2], padding: [0; 2], dilation: [1; 2], ceil: window.ceil };
    let halves = window == halving && output[2..] == [input[2] / 2, input[3] / 2];
    let (windows, mut places) = (Windows::new(geometry), Array::zeros(kind::<u32>(), &output)?);
    let start = Shared(places.data_mut::<u32>().expect("the array is new").as_mut_ptr());
    let maxima = by_plane::<F>(x, output, &|plane, x, out| {
        // SAFETY: `places` has the output's shape, and each plane is filled once.
        let places = unsafe { std::slice::from_raw_parts_mut(start.get().add(plane * out.len()), out.len()) };
        if halves {
            return max_of_squares(x, input[3], out, places);
        }
        windows.each(|index, spans @ [down, across]| {
            let first =
                if down.count.min(across.count) == 0 { NOWHERE } else { (down.first * input[3] + across.first) as u32 };
            let mut best = (F::LOWEST, first);
            windows.places(spans, |place| best = better(best, (x[place], place as u32)));
            (out[index], places[index]) = best;
        });
    })?;
    Ok([maxima, places])
}

/// The usual pooling, of 2 by 2 squares that tile the plane.
fn max_of_squares<F: Lane>(x: &[F], width: usize, out: &mut [F], places: &mut [u32]) {
    const SWEEP: usize = 512;
    let half = width / 2;
    // Short rows would not fill vectors, so a sweep goes on through several, and skips what lies between.
    let rows = (SWEEP / width).max(1);
    let (mut maxima, mut found) = ([F::ZERO; SWEEP], [0; SWEEP]);
    for (sweep, (out, places)) in out.chunks_mut(rows * half).zip(places.chunks_mut(rows * half)).enumerate() {
        let start = 2 * sweep * rows * width;
        if rows == 1 {
            squares(x, [start, start + width], out, places);
            continue;
        }
        let len = (out.len() / half - 1) * width + half;
        squares(x, [start, start + width], &mut maxima[..len], &mut found[..len]);
        for (row, (out, places)) in out.chunks_mut(half).zip(places.chunks_mut(half)).enumerate() {
            out.copy_from_slice(&maxima[row * width..][..half]);
            places.copy_from_slice(&found[row * width..][..half]);
        }
    }
}

vectorized! {
    /// The maxima of squares that lie side by side, given where their upper and their lower rows start.
    fn squares<'a, F, I>(x: &'a [F], starts: [usize; 2], out: &'a mut [F], places: &'a mut [u32]) {
        let pairs = x[starts[0]..].as_chunks().0.iter().zip(x[starts[1]..].as_chunks().0);
        let (mut above, mut below) = (starts[0] as u32, starts[1] as u32);
        for ((out, place), (&[a, b], &[c, d])) in out.iter_mut().zip(places).zip(pairs) {
            (*out, *place) = better(better((a, above), (b, above.wrapping_add(1))), better((c, below), (d, below.wrapping_add(1))));
            (above, below) = (above.wrapping_add(2), below.wrapping_add(2));
        }
    }
}

fn scatter<F: Lane>(geometry: &Geometry, grad: &Array, places: &Array) -> Result<Array> {
    by_plane::<F>(grad, geometry.input, &|plane, grad, dx| {
        for (&grad, &place) in grad.iter().zip(&places.data::<u32>()[plane * grad.len()..]) {
            if let Some(dx) = dx.get_mut(place as usize) {
                *dx = *dx + grad;
            }
        }
    })
}

fn gather<F: Lane>(geometry: &Geometry, x: &Array, places: &Array) -> Result<Array> {
    by_plane::<F>(x, geometry.output, &|plane, x, out| {
        let places = &places.data::<u32>()[plane * out.len()..];
        for (out, &place) in out.iter_mut().zip(places) {
            *out = x.get(place as usize).copied().unwrap_or(F::ZERO);
        }
    })
}

fn average<F: Lane>(geometry: &Geometry, x: &Array, count_padding: bool) -> Result<Array> {
    let windows = Windows::new(geometry);
    by_plane::<F>(x, geometry.output, &|_, x, out| {
        windows.each(|index, spans| {
            let mut sum = 0.0;
            windows.places(spans, |place| sum += x[place].into());
            out[index] = F::of(sum) / divisor(spans, count_padding);
        });
    })
}

fn spread<F: Lane>(geometry: &Geometry, grad: &Array, count_padding: bool) -> Result<Array> {
    let windows = Windows::new(geometry);
    by_plane::<F>(grad, geometry.input, &|_, grad, dx| {
        windows.each(|index, spans| {
            let share = grad[index] / divisor(spans, count_padding);
            windows.places(spans, |place| dx[place] = dx[place] + share);
        });
    })
}
