//! Loops along a row, to be inlined into code that is compiled per vector level.

use super::{Lane, vectorized};
use crate::backend::cpu::reduce::lanes::{Greatest, Join, Sum, fold_lanes};
use std::mem::MaybeUninit;

/// Elements that are summed in their own type before the sum moves to an f64.
const BLOCK: usize = 1024;

/// Joins `term` of each column of `rows` in `start..end`, which is not empty.
#[inline(always)]
fn fold<J: Join<F>, F: Lane, const N: usize>(
    mut rows: [&[F]; N],
    (start, end): (usize, usize),
    term: impl Fn([F; N]) -> F,
) -> F {
    for row in &mut rows {
        *row = &row[start..end];
    }
    fold_lanes::<J, F, false>(
        end - start,
        #[inline(always)]
        |i| {
            let mut column = [F::ZERO; N];
            for row in 0..N {
                // SAFETY: the fold asks only for columns below the rows' length.
                column[row] = unsafe { rows[row].as_ptr().add(i).read() };
            }
            term(column)
        },
    )
}

/// The sum of `term` over the columns of `rows`.
#[inline(always)]
pub fn sum<F: Lane, const N: usize>(rows: [&[F]; N], term: impl Fn([F; N]) -> F + Copy) -> f64 {
    let (len, mut start, mut total) = (rows[0].len(), 0, 0.0);
    while start < len {
        total += fold::<Sum, F, N>(rows, (start, len.min(start + BLOCK)), term).into();
        start += BLOCK;
    }
    total
}

/// The greatest element that is not NaN.
#[inline(always)]
pub fn greatest<F: Lane>(row: &[F]) -> F {
    if row.is_empty() { F::LOWEST } else { fold::<Greatest, F, 1>([row], (0, row.len()), |[x]| x) }
}

/// `to += from`.
#[inline(always)]
pub fn add<F: Lane>(to: &mut [F], from: &[F]) {
    for (to, &from) in to.iter_mut().zip(from) {
        *to = *to + from;
    }
}

pub fn is_finite<F: Lane>(row: &[F]) -> bool {
    vectorized! {
        fn check<'a, F, I>(row: &'a [F], finite: &'a mut bool) {
            *finite = row.iter().fold(true, |finite, &x| finite & (x * F::ZERO == F::ZERO));
        }
    }
    let mut finite = true;
    check(row, &mut finite);
    finite
}

/// Fills `to` from the start of `from`. A short run is two moves that overlap, where `memcpy` would be a call.
#[inline(always)]
pub fn copy<T: Copy>(to: &mut [T], from: &[T]) {
    #[inline(always)]
    fn ends<T: Copy, const N: usize>(to: &mut [T], from: &[T]) {
        let last = to.len() - N;
        to[..N].copy_from_slice(&from[..N]);
        to[last..][..N].copy_from_slice(&from[last..][..N]);
    }
    let from = &from[..to.len()];
    match to.len() {
        4..8 => ends::<T, 4>(to, from),
        8..16 => ends::<T, 8>(to, from),
        16..=32 => ends::<T, 16>(to, from),
        _ => to.copy_from_slice(from),
    }
}

/// [`copy`], to memory that is not initialised.
#[inline(always)]
pub fn init<T: Copy>(to: &mut [MaybeUninit<T>], from: &[T]) {
    // SAFETY: the layouts are the same, and nothing is written through the shared slice.
    copy(to, unsafe { std::slice::from_raw_parts(from.as_ptr().cast(), from.len()) });
}
