//! Positions drawn in proportion to weights, on the host.

use super::generator::draw_readable;
use crate::backend::{Array, Draw, profile, with_room};
use crate::dtype::{DType, Scalar, kind};
use crate::error::{Error, Result, bail};
use crate::layout::Dims;
use crate::tensor::Raw;

#[track_caller]
pub(super) fn sample(weights: &Raw, count: usize, replacement: bool) -> Result<Raw> {
    let _op = profile::kernel("multinomial", [&weights.array], || 0);
    let Some(&classes @ 1..) = weights.shape().last() else {
        bail!(Shape, "multinomial: needs weights along a last axis, but the shape is {:?}", weights.shape());
    };
    let named = |error: Error| error.within("multinomial");
    let (device, weights) =
        (weights.device(), weights.array.host().and_then(|all| all.into_cast(DType::Float64)).map_err(named)?);
    let rows = weights.data::<f64>().chunks(classes);
    for (index, row) in rows.clone().enumerate() {
        check_row(index, row, if replacement { 1 } else { count.max(1) })?;
    }
    let mut shape = Dims::from_slice(weights.shape());
    shape[weights.shape().len() - 1] = count;
    let mut result = Array::zeros(kind::<i64>(), &shape).map_err(named)?;
    let independent = replacement || count <= 1;
    let draws = draw_readable("multinomial", Draw::Uniform64, if independent { &shape } else { weights.shape() })?;
    let draws = draws.data::<f64>().chunks(if independent { count.max(1) } else { classes });
    let outs = result.data_mut::<i64>().expect("the array is new").chunks_mut(count.max(1));
    for ((row, draws), out) in rows.zip(draws).zip(outs) {
        if independent { with_replacement(row, draws, out) } else { without_replacement(row, draws, out) }
            .map_err(named)?;
    }
    Raw::from(result).to(device)
}

fn check_row(index: usize, row: &[f64], needed: usize) -> Result<()> {
    if let Some(&bad) = row.iter().find(|weight| !(0.0..f64::INFINITY).contains(*weight)) {
        bail!(
            Value,
            "multinomial: a weight must be finite and not negative, but row {index} has {}",
            Scalar::Float(bad)
        );
    }
    match row.iter().filter(|&&weight| weight > 0.0).count() {
        0 => bail!(Value, "multinomial: the weights of row {index} are all zero"),
        positive if positive < needed => {
            bail!(
                Value,
                "multinomial: can't draw {needed} without replacement from row {index}, which has {positive} weights above zero"
            )
        }
        _ => Ok(()),
    }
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
