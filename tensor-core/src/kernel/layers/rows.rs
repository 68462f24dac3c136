//! Loops along a row, to be inlined into code that is compiled per vector level.

use super::Lane;
use std::hint::black_box;

/// Running values in a fold: one widest vector of f32.
const LANES: usize = 16;
/// Elements that are summed in their own type before the sum moves to an f64.
const BLOCK: usize = 1024;

/// Combines `term` of each column of `rows`, which are of one length, in an order that no vector level changes.
#[inline(always)]
fn fold<F: Lane, const N: usize>(
    rows: [&[F]; N],
    (start, end): (usize, usize),
    neutral: F,
    term: impl Fn([F; N]) -> F,
    combine: impl Fn(F, F) -> F,
) -> F {
    let (mut lanes, mut column, mut rows) = ([neutral; LANES], [neutral; N], rows);
    for row in &mut rows {
        *row = &row[start..end];
    }
    let chunks = (end - start) / LANES;
    for chunk in 0..chunks {
        #[allow(clippy::needless_range_loop, reason = "the lane indexes the rows too")]
        for lane in 0..LANES {
            for row in 0..N {
                column[row] = rows[row].as_chunks::<LANES>().0[chunk][lane];
            }
            lanes[lane] = combine(lanes[lane], term(column));
        }
    }
    // Seen through, each halving would make the compiler narrow the vectors of the steps before it.
    let mut result = neutral;
    if chunks > 0 {
        let lanes = black_box(lanes);
        let mut quarter = [neutral; 4];
        for lane in 0..4 {
            quarter[lane] = combine(combine(lanes[lane], lanes[lane + 8]), combine(lanes[lane + 4], lanes[lane + 12]));
        }
        let [a, b, c, d] = black_box(quarter);
        result = combine(combine(a, c), combine(b, d));
    }
    let mut at = chunks * LANES;
    while at < end - start {
        for row in 0..N {
            column[row] = rows[row][at];
        }
        result = combine(result, term(column));
        at += 1;
    }
    result
}

/// The sum of `term` over the columns of `rows`.
#[inline(always)]
pub fn sum<F: Lane, const N: usize>(rows: [&[F]; N], term: impl Fn([F; N]) -> F + Copy) -> f64 {
    let (len, mut start, mut total) = (rows[0].len(), 0, 0.0);
    while start < len {
        total += fold(rows, (start, len.min(start + BLOCK)), F::ZERO, term, |a, b| a + b).into();
        start += BLOCK;
    }
    total
}

/// The greatest element that is not NaN.
#[inline(always)]
pub fn greatest<F: Lane>(row: &[F]) -> F {
    fold([row], (0, row.len()), F::LOWEST, |[x]| x, |a, b| if b > a { b } else { a })
}

/// `to += from`.
#[inline(always)]
pub fn add<F: Lane>(to: &mut [F], from: &[F]) {
    for (to, &from) in to.iter_mut().zip(from) {
        *to = *to + from;
    }
}
