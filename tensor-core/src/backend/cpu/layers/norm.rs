//! Layer and RMS normalisation, a few rows at a time while they are in cache.

use super::{Fresh, GRAIN, Lane, rows, total, vectorized, zeroed};
use crate::backend::Array;
use crate::backend::cpu::threads;
use crate::dtype::{Element, Table, table};
use crate::error::Result;
use std::mem::MaybeUninit;

/// The most partial sums of the weight's gradient. Their number does not depend on the threads.
const BLOCKS: usize = 32;
/// Rows that go through each stage together, so that their sums, divisions and roots overlap.
const GROUP: usize = 8;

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

/// What is taken off each of up to [`GROUP`] rows, and what it is then multiplied by.
#[inline(always)]
fn moments<F: Lane>(rule: Rule, x: &[F], width: usize) -> ([F; GROUP], [F; GROUP]) {
    let (mut sums, mut means, mut scales) = ([0.0; GROUP], [F::ZERO; GROUP], [F::ZERO; GROUP]);
    if rule.centred {
        for (sum, row) in sums.iter_mut().zip(x.chunks(width)) {
            *sum = rows::sum([row], |[x]| x);
        }
        for i in 0..GROUP {
            means[i] = F::of(sums[i] / width as f64);
        }
    }
    for ((sum, mean), row) in sums.iter_mut().zip(means).zip(x.chunks(width)) {
        *sum = rows::sum([row], |[x]| (x - mean) * (x - mean));
    }
    for i in 0..GROUP {
        scales[i] = F::of(1.0 / (sums[i] / width as f64 + rule.eps).sqrt());
    }
    (means, scales)
}

vectorized! {
    fn normalise<'a, F, I>(rule: Rule, x: &'a [F], weight: &'a [F], bias: &'a [F], out: &'a mut [MaybeUninit<F>]) {
        let width = weight.len();
        assert!(bias.len() == width && x.len() == out.len());
        for (x, out) in x.chunks(GROUP * width).zip(out.chunks_mut(GROUP * width)) {
            let (means, scales) = moments(rule, x, width);
            for row in 0..x.len().div_ceil(width) {
                let (x, out) = (&x[row * width..][..width], &mut out[row * width..][..width]);
                let (mean, scale) = (means[row], scales[row]);
                for (((out, &x), &weight), &bias) in out.iter_mut().zip(x).zip(weight).zip(bias) {
                    out.write((x - mean) * scale * weight + bias);
                }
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
        let (width, share) = (weight.len(), 1.0 / weight.len() as f64);
        assert!(grad.len() == x.len() && dx.len() == x.len());
        let (dweight, dbias) = sums.split_at_mut(width);
        let group = GROUP * width;
        for ((x, grad), dx) in x.chunks(group).zip(grad.chunks(group)).zip(dx.chunks_mut(group)) {
            let ((means, scales), count) = (moments(rule, x, width), x.len().div_ceil(width));
            let mut lines = [(F::ZERO, F::ZERO); GROUP];
            for row in 0..count {
                let (x, grad, mean) = (&x[row * width..][..width], &grad[row * width..][..width], means[row]);
                let shift = if rule.centred { rows::sum([grad, weight], |[g, w]| g * w) } else { 0.0 };
                let slope = rows::sum([grad, weight, x], |[g, w, x]| g * w * (x - mean));
                lines[row] = (F::of(shift * share), F::of(slope * share * scales[row].into()));
            }
            for row in 0..count {
                let at = row * width;
                let (x, grad, dx) = (&x[at..][..width], &grad[at..][..width], &mut dx[at..][..width]);
                let (mean, scale, (shift, slope)) = (means[row], scales[row], lines[row]);
                for (((dx, &x), &grad), &weight) in dx.iter_mut().zip(x).zip(grad).zip(weight) {
                    dx.write((grad * weight - shift - (x - mean) * scale * slope) * scale);
                }
                for ((sum, &x), &grad) in dweight.iter_mut().zip(x).zip(grad) {
                    *sum = *sum + grad * ((x - mean) * scale);
                }
                rows::add(dbias, grad);
            }
        }
    }
}
