//! Layer and RMS normalisation, a row at a time while it is in cache.

use super::{Fresh, GRAIN, Lane, rows, total, vectorized, zeroed};
use crate::dtype::{Element, Table, table};
use crate::error::Result;
use crate::kernel::{Array, threads};
use std::mem::MaybeUninit;

/// The most partial sums of the weight's gradient. Their number does not depend on the threads.
const BLOCKS: usize = 32;

/// How a row is normalised.
#[derive(Clone, Copy)]
pub struct Rule {
    /// Whether the mean is taken off.
    pub centred: bool,
    pub eps: f64,
}

/// The weight has the shape of a row.
pub struct Kernels {
    /// From the input, the weight and the bias.
    pub forward: fn(Rule, [&Array; 3]) -> Result<Array>,
    /// The gradients of those three, from the input, the weight and the result's gradient.
    pub backward: fn(Rule, [&Array; 3]) -> Result<[Array; 3]>,
}

pub static KERNELS: Table<Kernels> = table!(Float, |T| Kernels {
    forward: forward::<<T as Element>::Compute>,
    backward: backward::<<T as Element>::Compute>
});

fn forward<F: Lane>(rule: Rule, [x, weight, bias]: [&Array; 3]) -> Result<Array> {
    let (x, weight, bias) = (x.contiguous()?, weight.contiguous()?, bias.contiguous()?);
    let (out, width) = (Fresh::<F>::new(x.shape())?, weight.numel().max(1));
    threads::for_ranges(x.numel() / width, GRAIN.div_ceil(width), &|rows| {
        let (start, len) = (rows.start * width, rows.len() * width);
        // SAFETY: the ranges are disjoint.
        normalise(rule, &x.data()[start..][..len], weight.data(), bias.data(), unsafe { out.part(start, len) });
    });
    // SAFETY: the ranges cover the rows, which were written whole.
    Ok(unsafe { out.finish() })
}

fn backward<F: Lane>(rule: Rule, [x, weight, grad]: [&Array; 3]) -> Result<[Array; 3]> {
    let (x, weight, grad) = (x.contiguous()?, weight.contiguous()?, grad.contiguous()?);
    let width = weight.numel();
    let count = x.numel() / width.max(1);
    let step = count.div_ceil((x.numel() / GRAIN).clamp(1, BLOCKS)).max(1);
    let blocks = count.div_ceil(step);
    let (dx, sums) = (Fresh::<F>::new(x.shape())?, Fresh::<F>::new(&[blocks, 2, width])?);
    threads::for_each(blocks, &|block| {
        let (start, len) = (block * step * width, step.min(count - block * step) * width);
        // SAFETY: each block has its own rows and its own sums.
        let (dx, sums) = unsafe { (dx.part(start, len), zeroed(sums.part(block * 2 * width, 2 * width))) };
        differentiate(rule, &x.data()[start..][..len], weight.data(), &grad.data()[start..][..len], dx, sums);
    });
    // SAFETY: the blocks cover the rows and the sums.
    let (dx, sums) = unsafe { (dx.finish(), sums.finish()) };
    let total = |skip: usize| total(sums.data::<F>().get(skip..).unwrap_or_default(), 2 * width, weight.shape());
    Ok([dx, total(0)?, total(width)?])
}

/// What is taken off a row, and what it is then multiplied by.
#[inline(always)]
fn moments<F: Lane>(rule: Rule, row: &[F]) -> (F, F) {
    let count = row.len() as f64;
    let mean = if rule.centred { F::of(rows::sum([row], |[x]| x) / count) } else { F::ZERO };
    let variance = rows::sum([row], |[x]| (x - mean) * (x - mean)) / count;
    (mean, F::of(1.0 / (variance + rule.eps).sqrt()))
}

vectorized! {
    fn normalise<'a, F, I>(rule: Rule, x: &'a [F], weight: &'a [F], bias: &'a [F], out: &'a mut [MaybeUninit<F>]) {
        let width = weight.len();
        assert!(bias.len() == width && x.len().is_multiple_of(width));
        for (x, out) in x.chunks_exact(width).zip(out.chunks_exact_mut(width)) {
            let (mean, scale) = moments(rule, x);
            for i in 0..width {
                out[i].write((x[i] - mean) * scale * weight[i] + bias[i]);
            }
        }
    }
}

vectorized! {
    /// Adds the gradients of the weight and of the bias to the two halves of `sums`.
    fn differentiate<'a, F, I>(
        rule: Rule,
        x: &'a [F],
        weight: &'a [F],
        grad: &'a [F],
        dx: &'a mut [MaybeUninit<F>],
        sums: &'a mut [F],
    ) {
        let width = weight.len();
        assert!(x.len().is_multiple_of(width));
        let (dweight, dbias) = sums.split_at_mut(width);
        for ((x, grad), dx) in x.chunks_exact(width).zip(grad.chunks_exact(width)).zip(dx.chunks_exact_mut(width)) {
            let (mean, scale) = moments(rule, x);
            let shift = if rule.centred { rows::sum([grad, weight], |[g, w]| g * w) } else { 0.0 };
            let slope = rows::sum([grad, weight, x], |[g, w, x]| g * w * ((x - mean) * scale));
            let (shift, slope) = (F::of(shift / width as f64), F::of(slope / width as f64));
            for i in 0..width {
                let normal = (x[i] - mean) * scale;
                dx[i].write((grad[i] * weight[i] - shift - normal * slope) * scale);
                dweight[i] = dweight[i] + grad[i] * normal;
            }
            rows::add(dbias, grad);
        }
    }
}
