//! A sparse linear map along one axis, for resizing and adaptive pooling.

use super::{GRAIN, Lane, UninitArray, vectorized, zeroed};
use crate::backend::cpu::threads;
use crate::backend::{Array, filled};
use crate::dtype::{Element, Table, table};
use crate::error::Result;

/// Rows that share a pass over the taps, where each tap reads a single element.
const TOGETHER: usize = 8;

/// From `[outer, size, inner]`, the positions and the weights of `[outputs, taps]`, the size of the result's middle
/// axis, and whether the map is transposed. Nothing is empty, and a tap whose weight is zero is not read.
pub type Resample = fn([&Array; 3], usize, bool) -> Result<Array>;

pub static KERNELS: Table<Resample> = table!(Float, |T| resample::<<T as Element>::Compute>);

/// The taps of output `i` are `taps[starts[i]..starts[i + 1]]`.
struct Sparse<F> {
    starts: Vec<usize>,
    taps: Vec<(usize, F)>,
}

impl<F: Lane> Sparse<F> {
    fn new(positions: &Array, weights: &Array, len: usize, transposed: bool) -> Result<Sparse<F>> {
        let each = positions.shape()[1];
        let all = positions.data::<i64>().iter().zip(weights.data::<F>()).enumerate();
        let all = all.filter(|(_, (_, weight))| **weight != F::ZERO).map(|(at, (&position, &weight))| {
            if transposed { (position as usize, at / each, weight) } else { (at / each, position as usize, weight) }
        });
        let mut starts = filled(0, len + 2)?;
        all.clone().for_each(|(to, ..)| starts[to + 2] += 1);
        (2..len + 2).for_each(|to| starts[to] += starts[to - 1]);
        let mut taps = filled((0, F::ZERO), starts[len + 1])?;
        for (to, from, weight) in all {
            taps[starts[to + 1]] = (from, weight);
            starts[to + 1] += 1;
        }
        Ok(Sparse { starts, taps })
    }

    #[inline(always)]
    fn of(&self, output: usize) -> &[(usize, F)] {
        &self.taps[self.starts[output]..self.starts[output + 1]]
    }
}

fn resample<F: Lane>([x, positions, weights]: [&Array; 3], len: usize, transposed: bool) -> Result<Array> {
    let (x, map) =
        (x.contiguous()?, Sparse::<F>::new(&positions.contiguous()?, &weights.contiguous()?, len, transposed)?);
    let [outer, size, inner] = x.shape().try_into().expect("it has three axes");
    let (result, x) = (UninitArray::<F>::new(&[outer, len, inner])?, x.data::<F>());
    if inner == 1 {
        threads::for_ranges(outer, GRAIN.div_ceil(len + map.taps.len()), &|rows| {
            // SAFETY: the ranges are disjoint.
            let to = zeroed(unsafe { result.part(rows.start * len, rows.len() * len) });
            for (to, from) in to.chunks_mut(TOGETHER * len).zip(x[rows.start * size..].chunks(TOGETHER * size)) {
                along_rows(&map, [size, len], from, to);
            }
        });
    } else {
        threads::for_ranges(outer * len, GRAIN.div_ceil(inner), &|rows| {
            across_rows(&map, [size, len, inner], [rows.start, rows.end], x, &result);
        });
    }
    // SAFETY: the ranges cover the result, and each is written whole.
    Ok(unsafe { result.finish() })
}

fn along_rows<F: Lane>(map: &Sparse<F>, [size, len]: [usize; 2], from: &[F], to: &mut [F]) {
    // A short group repeats its last row.
    let last = to.len() / len - 1;
    let rows: [&[F]; TOGETHER] = std::array::from_fn(|row| &from[row.min(last) * size..][..size]);
    for output in 0..len {
        let mut sums = [F::ZERO; TOGETHER];
        for &(position, weight) in map.of(output) {
            (0..TOGETHER).for_each(|row| sums[row] = sums[row] + rows[row][position] * weight);
        }
        (0..TOGETHER).for_each(|row| to[row.min(last) * len + output] = sums[row]);
    }
}

vectorized! {
    up_to_avx2;
    fn across_rows<'a, F, I>(map: &'a Sparse<F>, sizes: [usize; 3], rows: [usize; 2], x: &'a [F], result: &'a UninitArray<F>) {
        let [size, len, inner] = sizes;
        for row in rows[0]..rows[1] {
            // SAFETY: one thread has this row.
            let (to, plane) = (unsafe { result.part(row * inner, inner) }, &x[row / len * size * inner..]);
            let (to, taps) = match *map.of(row % len) {
                [(a, of_a), (b, of_b), ref others @ ..] => {
                    for ((to, &a), &b) in to.iter_mut().zip(&plane[a * inner..][..inner]).zip(&plane[b * inner..][..inner]) {
                        to.write(a * of_a + b * of_b);
                    }
                    // SAFETY: it has just been written.
                    (unsafe { to.assume_init_mut() }, others)
                }
                ref few => (zeroed(to), few),
            };
            for &(position, weight) in taps {
                for (to, &from) in to.iter_mut().zip(&plane[position * inner..]) {
                    *to = *to + from * weight;
                }
            }
        }
    }
}
