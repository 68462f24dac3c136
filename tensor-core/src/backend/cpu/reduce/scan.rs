//! Running sums and products, and the linear recurrence that their gradients need.

use super::Split;
use crate::backend::cpu::threads;
use crate::backend::{Array, filled};
use crate::dtype::arithmetic::{Arithmetic, Basics};
use crate::dtype::convert::convert;
use crate::dtype::{Element, Table, kind, table};
use crate::error::Result;
use num_complex::Complex;

/// The fewest elements that are worth another thread.
const GRAIN: usize = 8192;

/// Runs along an axis of a contiguous array, from its end if asked. It takes the compute dtype of the
/// dtype that its entry sums to.
type Scan = fn(&Array, usize, bool) -> Result<Array>;

pub static CUMSUMS: Table<Scan> = table!(Element, |T| cumsum::<Summed<T>>);
pub static CUMPRODS: Table<Scan> = table!(Element, |T| cumprod::<Summed<T>>);

/// `y[i] = a[i] * y[i - 1] + b[i]`, where the first `y` is the first `b`.
type Recurrence = fn(&Array, &Array, usize, bool) -> Result<Array>;

pub static RECURRENCES: Table<Recurrence> = table!(Differentiable, |T| recurrence::<Summed<T>>);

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
    scan::<T>([x, x], axis, reverse, |x| x.plus(Default::default()), |total, x, _| total.plus(x))
}

fn cumprod<T: Running>(x: &Array, axis: usize, reverse: bool) -> Result<Array> {
    scan::<T>([x, x], axis, reverse, |x| x, |total, x, _| total.times(x))
}

fn recurrence<T: Running>(a: &Array, b: &Array, axis: usize, reverse: bool) -> Result<Array> {
    scan::<T>([a, b], axis, reverse, |b| b, |total, a, b| total.times(a).plus(b))
}

/// Each total starts as `open` applied to the first element of the second input.
fn scan<T: Running>(
    inputs: [&Array; 2],
    axis: usize,
    reverse: bool,
    open: impl Fn(T::Total) -> T::Total + Sync,
    step: impl Fn(T::Total, T::Total, T::Total) -> T::Total + Sync,
) -> Result<Array> {
    let mut result = Array::zeros(kind::<T>(), inputs[0].shape())?;
    let Split { len, inner, .. } = Split::at(result.shape(), axis);
    let [a, b] = inputs.map(|input| input.as_slice::<T>().expect("it is contiguous"));
    let (plane, place) = (len * inner, |i: usize| if reverse { len - 1 - i } else { i });
    threads::try_parts(result.data_mut::<T>().expect("the array is new"), plane, GRAIN, |first, part| {
        let mut totals = filled(T::Total::default(), inner)?;
        let (a, b) = (&a[first * plane..], &b[first * plane..]);
        if inner == 1 {
            // Each step waits for the one before, so two rows go side by side.
            for (to, (a, b)) in part.chunks_mut(2 * len).zip(a.chunks(2 * len).zip(b.chunks(2 * len))) {
                let (to, other) = to.split_at_mut(len);
                let ((a, other_a), (b, other_b)) = (a.split_at(len), b.split_at(len));
                let mut total = open(convert(b[place(0)]));
                to[place(0)] = convert(total);
                let mut advance = |at: usize| {
                    total = step(total, convert(a[at]), convert(b[at]));
                    to[at] = convert(total);
                };
                if other.is_empty() {
                    (1..len).map(place).for_each(advance);
                    continue;
                }
                let (other, a, b) = (&mut other[..len], &other_a[..len], &other_b[..len]);
                let mut total = open(convert(b[place(0)]));
                other[place(0)] = convert(total);
                for at in (1..len).map(place) {
                    advance(at);
                    total = step(total, convert(a[at]), convert(b[at]));
                    other[at] = convert(total);
                }
            }
            return Ok(());
        }
        for (to, (a, b)) in part.chunks_mut(plane).zip(a.chunks(plane).zip(b.chunks(plane))) {
            let start = place(0) * inner;
            for ((to, total), &b) in to[start..].iter_mut().zip(&mut totals).zip(&b[start..]) {
                *total = open(convert(b));
                *to = convert(*total);
            }
            for at in (1..len).map(|i| place(i) * inner) {
                for ((to, total), (&a, &b)) in to[at..].iter_mut().zip(&mut totals).zip(a[at..].iter().zip(&b[at..])) {
                    *total = step(*total, convert(a), convert(b));
                    *to = convert(*total);
                }
            }
        }
        Ok(())
    })?;
    Ok(result)
}
