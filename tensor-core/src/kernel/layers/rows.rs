//! Loops along a row, to be inlined into code that is compiled per vector level.

use super::Lane;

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
    let (mut lanes, mut at) = ([neutral; LANES], start);
    let (mut column, blank) = ([neutral; N], [neutral; LANES]);
    while at + LANES <= end {
        let mut chunks = [&blank; N];
        for row in 0..N {
            chunks[row] = rows[row][at..].first_chunk().expect("the rows are of one length");
        }
        for lane in 0..LANES {
            for row in 0..N {
                column[row] = chunks[row][lane];
            }
            lanes[lane] = combine(lanes[lane], term(column));
        }
        at += LANES;
    }
    let mut result = neutral;
    if at > start {
        // Seen through, the halving below makes the compiler cut the loop above into pairs of lanes.
        let mut lanes = std::hint::black_box(lanes);
        for half in [8, 4, 2, 1] {
            for lane in 0..half {
                lanes[lane] = combine(lanes[lane], lanes[lane + half]);
            }
        }
        result = lanes[0];
    }
    while at < end {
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
