//! Running sums and products.

use super::Split;
use crate::backend::Array;
use crate::backend::cpu::threads::{self, Shared};
use crate::backend::cpu::vectorize::{Vectorized, up_to_avx2};
use crate::dtype::arithmetic::{Arithmetic, Basics};
use crate::dtype::convert::convert;
use crate::dtype::level::{Baseline, Isa};
use crate::dtype::{Element, Table, kind, table};
use crate::error::Result;
use num_complex::Complex;
use std::mem::MaybeUninit;

/// The fewest elements that are worth another thread.
const GRAIN: usize = 8192;
/// With fewer columns than this, a few lines at a time have their totals in registers.
const NARROW: usize = 16;
const ABREAST: usize = 4;
/// The least and the most columns that are otherwise taken together.
const COLUMNS: [usize; 2] = [256, 2048];

/// Runs along an axis of a contiguous array, from its end if asked. It takes the compute dtype of the
/// dtype that its entry sums to.
type Scan = fn(&Array, usize, bool) -> Result<Array>;

pub static CUMSUMS: Table<Scan> = table!(Element, |T| cumsum::<Summed<T>>);
pub static CUMPRODS: Table<Scan> = table!(Element, |T| cumprod::<Summed<T>>);

type Summed<T> = <<T as Element>::Sum as Element>::Compute;

/// A running total can't be added pairwise, so it is kept in double precision.
trait Running: Element {
    type Total: Element + Arithmetic;
}

macro_rules! running {
    ($($ty:ty => $wide:ty),*) => {$(impl Running for $ty { type Total = $wide; })*};
}
running!(i64 => i64, u64 => u64, f32 => f64, f64 => f64, Complex<f32> => Complex<f64>, Complex<f64> => Complex<f64>);

fn cumsum<T: Running>(x: &Array, axis: usize, reverse: bool) -> Result<Array> {
    // A sum starts from 0, which turns a first -0 into 0.
    scan::<T>(x, axis, reverse, |x| x.plus(Default::default()), |total, x| total.plus(x))
}

fn cumprod<T: Running>(x: &Array, axis: usize, reverse: bool) -> Result<Array> {
    scan::<T>(x, axis, reverse, |x| x, |total, x| total.times(x))
}

/// Each total starts as `open` applied to its first element.
fn scan<T: Running>(
    x: &Array,
    axis: usize,
    reverse: bool,
    open: impl Fn(T::Total) -> T::Total + Sync,
    step: impl Fn(T::Total, T::Total) -> T::Total + Sync,
) -> Result<Array> {
    let Split { outer, len, inner } = Split::at(x.shape(), axis);
    let from = x.as_slice::<T>().expect("it is contiguous");
    // SAFETY: the lines cover it.
    let result = unsafe { Array::uninit(kind::<T>(), x.shape()) }?;
    if from.is_empty() {
        return Ok(result);
    }
    let (to, stride) = (Shared(result.as_mut_ptr().cast::<T>()), if reverse { inner.wrapping_neg() } else { inner });
    let (lines, first) = (Lines { from, to, len, stride, open, step }, if reverse { (len - 1) * inner } else { 0 });
    let start = |plane: usize, column: usize| first + plane * len * inner + column;
    if inner < NARROW {
        threads::for_ranges(outer, GRAIN.div_ceil(len * inner).max(ABREAST / inner), &|planes| {
            let mut starts = planes.flat_map(|plane| (0..inner).map(move |column| start(plane, column)));
            loop {
                // SAFETY: each line is in one range.
                unsafe {
                    match [(); ABREAST].map(|()| starts.next()) {
                        [Some(a), Some(b), Some(c), Some(d)] => lines.abreast([a, b, c, d]),
                        rest => return rest.into_iter().flatten().for_each(|start| lines.abreast([start])),
                    }
                }
            }
        });
    } else {
        // With few planes, the threads share out their columns.
        let most = inner.div_ceil(threads::num_threads().div_ceil(outer)).clamp(COLUMNS[0], COLUMNS[1]);
        let (width, tiles) = (most.min(inner), inner.div_ceil(most));
        threads::for_ranges(outer * tiles, GRAIN.div_ceil(len * width), &|tasks| {
            for (plane, column) in tasks.map(|task| (task / tiles, task % tiles * width)) {
                let work = Columns { lines: &lines, start: start(plane, column), count: width.min(inner - column) };
                if const { T::DTYPE.is_float() } { up_to_avx2(work) } else { work.run::<Baseline>() }
            }
        });
    }
    Ok(result)
}

/// The lines of a scan. Each has `len` elements that are `stride` apart, which wraps if they run backwards.
struct Lines<'a, T, Open, Step> {
    from: &'a [T],
    to: Shared<T>,
    len: usize,
    stride: usize,
    open: Open,
    step: Step,
}

impl<T: Running, Open, Step> Lines<'_, T, Open, Step>
where
    Open: Fn(T::Total) -> T::Total,
    Step: Fn(T::Total, T::Total) -> T::Total,
{
    /// Writes the total after the element `at`, and gives it.
    ///
    /// # Safety
    /// That is an element of a line that no other thread has.
    #[inline(always)]
    unsafe fn advance(&self, [from, to]: [*mut T; 2], before: Option<T::Total>, at: usize) -> T::Total {
        // SAFETY: the caller's.
        unsafe {
            let x = convert(from.add(at).read());
            let total = if let Some(before) = before { (self.step)(before, x) } else { (self.open)(x) };
            to.add(at).write(convert(total));
            total
        }
    }

    /// Loops hold these themselves, or each write would make them read the pointers again.
    #[inline(always)]
    fn starts(&self) -> [*mut T; 2] {
        [self.from.as_ptr().cast_mut(), self.to.get()]
    }

    /// Each step waits for the one before, so several lines go side by side.
    ///
    /// # Safety
    /// These are the starts of lines that no other thread has.
    unsafe fn abreast<const N: usize>(&self, mut places: [usize; N]) {
        let (all, stride) = (self.starts(), self.stride);
        // SAFETY: the caller's.
        unsafe {
            let mut totals = places.map(|at| self.advance(all, None, at));
            for _ in 1..self.len {
                for (at, total) in places.iter_mut().zip(&mut totals) {
                    *at = at.wrapping_add(stride);
                    *total = self.advance(all, Some(*total), *at);
                }
            }
        }
    }
}

/// Lines that are neighbours. Invariant: they are real ones, which no other thread has.
struct Columns<'a, L> {
    lines: &'a L,
    start: usize,
    count: usize,
}

impl<T: Running, Open, Step> Vectorized for Columns<'_, Lines<'_, T, Open, Step>>
where
    Open: Fn(T::Total) -> T::Total,
    Step: Fn(T::Total, T::Total) -> T::Total,
{
    type Output = ();

    #[inline(always)]
    fn run<I: Isa>(self) {
        let Columns { lines, mut start, count } = self;
        let (all, mut totals) = (lines.starts(), [MaybeUninit::uninit(); COLUMNS[1]]);
        let totals = &mut totals[..count];
        // SAFETY: the invariant, and the first row sets the totals.
        unsafe {
            for (column, total) in totals.iter_mut().enumerate() {
                total.write(lines.advance(all, None, start.wrapping_add(column)));
            }
            for _ in 1..lines.len {
                start = start.wrapping_add(lines.stride);
                for (column, total) in totals.iter_mut().enumerate() {
                    total.write(lines.advance(all, Some(total.assume_init()), start.wrapping_add(column)));
                }
            }
        }
    }
}
