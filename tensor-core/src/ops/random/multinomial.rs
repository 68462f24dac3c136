//! Positions drawn in proportion to weights.

use super::generator::drawing;
use crate::backend::{self, Check, Draw, profile};
use crate::error::{Result, bail};
use crate::layout::Dims;
use crate::tensor::Raw;

/// If it `waits` for a GPU to check the weights, then no error moves the generator.
#[track_caller]
pub fn sample(weights: &Raw, count: usize, replacement: bool, waits: bool) -> Result<Raw> {
    const OP: &str = "multinomial";
    let _op = profile::op(OP);
    let Some((1.., rows)) = weights.shape().split_last() else {
        bail!(Shape, "{OP}: needs weights along a last axis, but the shape is {:?}", weights.shape());
    };
    let shape: Dims = rows.iter().copied().chain([count]).collect();
    let needed = if replacement { 1 } else { count.max(1) };
    let (drawn, site) = (if needed > 1 { weights.shape() } else { &shape }, Check::Weights { needed }.of(OP));
    drawing(OP, Draw::Uniform64, drawn, |from| {
        let positions = backend::multinomial(&weights.array, [count, needed], (from, drawn), site);
        let positions = Raw::from(positions.and_then(|all| all.reshape(&shape)).map_err(|error| error.within(OP))?);
        if waits { positions.settled() } else { Ok(positions) }
    })
}
