//! Positions drawn in proportion to weights.

use crate::backend::{Array, Check, with_room};
use crate::dtype::kind;
use crate::error::Result;

/// `count` positions for each row of contiguous f64 weights. If a row needs more than one weight above zero, no position
/// repeats, and there is a uniform draw for each weight. Else there is one for each position.
pub fn multinomial(
    weights: &Array,
    [count, needed]: [usize; 2],
    check: &Check,
    draws: &dyn Fn() -> Result<Array>,
) -> Result<Array> {
    let classes = weights.shape()[weights.shape().len() - 1];
    let rows = weights.data::<f64>().chunks(classes);
    for (index, row) in rows.clone().enumerate() {
        let bad = row.iter().copied().find(|weight| !(0.0..f64::INFINITY).contains(weight));
        let positives = row.iter().filter(|&&weight| weight > 0.0).count();
        if bad.is_some() || positives < needed {
            return Err(check.refused_weights(index, bad, positives));
        }
    }
    let (mut result, draws) = (Array::zeros(kind::<i64>(), &[rows.len(), count])?, draws()?);
    let draws = draws.data::<f64>().chunks(if needed > 1 { classes } else { count.max(1) });
    let outs = result.data_mut::<i64>().expect("the array is new").chunks_mut(count.max(1));
    for ((row, draws), out) in rows.zip(draws).zip(outs) {
        if needed > 1 { without_replacement(row, draws, out) } else { with_replacement(row, draws, out) }?;
    }
    Ok(result)
}

fn with_replacement(weights: &[f64], draws: &[f64], out: &mut [i64]) -> Result<()> {
    // Scaled so that the total neither overflows nor is subnormal: then a draw times it stays below it.
    let largest = weights.iter().copied().fold(0.0, f64::max);
    let mut total = 0.0;
    let mut ends = with_room(weights.len())?;
    for weight in weights {
        total += weight / largest;
        ends.push(total);
    }
    for (out, draw) in out.iter_mut().zip(draws) {
        *out = ends.partition_point(|&end| end <= draw * total) as i64;
    }
    Ok(())
}

/// A race: each position arrives after an exponential time whose rate is its weight, and the first ones win.
fn without_replacement(weights: &[f64], draws: &[f64], out: &mut [i64]) -> Result<()> {
    // In the order of `f64::total_cmp`. A weight of zero never arrives.
    let arrival = |(&weight, &draw): (&f64, &f64)| {
        if weight == 0.0 {
            return u64::MAX;
        }
        let bits = (libm::log(-libm::log1p(-draw)) - libm::log(weight)).to_bits();
        bits ^ ((bits as i64 >> 63) as u64 | 1 << 63)
    };
    let first = crate::sort::least(weights.iter().zip(draws).map(arrival), out.len(), with_room(weights.len())?);
    out.iter_mut().zip(first).for_each(|(out, position)| *out = position as i64);
    Ok(())
}
