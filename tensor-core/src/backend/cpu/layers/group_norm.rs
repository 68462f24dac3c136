//! Normalisation of each group of channels of each sample of `[batch, channels, ..]`.

use super::{GRAIN, Lane, UninitArray, rows, vectorized};
use crate::backend::Array;
use crate::backend::cpu::threads;
use crate::dtype::{Element, Table, table};
use crate::error::Result;

/// They take the number of groups and `eps`. The input is not empty.
pub struct Kernels {
    /// From the input, the weight and the bias: the result and two statistics of each group, unless squares have left
    /// the dtype's range.
    pub forward: Forward,
    /// From the input, the weight, those statistics and the result's gradient: the input's gradient, and each sample's
    /// share of those of the weight and of the bias.
    pub backward: fn(usize, [&Array; 5]) -> Result<[Array; 3]>,
}

type Forward = fn(usize, f64, [&Array; 3]) -> Result<Option<[Array; 3]>>;

pub static KERNELS: Table<Kernels> = table!(Float, |T| Kernels {
    forward: forward::<<T as Element>::Compute>,
    backward: backward::<<T as Element>::Compute>
});

/// One group of one sample.
#[derive(Clone, Copy)]
struct Group {
    /// Counted through all samples.
    index: usize,
    first_channel: usize,
    channels: usize,
    /// The elements of a channel.
    run: usize,
}

/// Makes an array of the input's shape and two of `[batch, numbers]`. `fill` must write its group's part of each.
fn by_group<F: Lane>(
    x: &Array,
    [groups, numbers]: [usize; 2],
    fill: &(dyn Fn(Group, &[UninitArray<F>; 3]) + Sync),
) -> Result<[Array; 3]> {
    let (samples, channels) = (x.shape()[0], x.shape()[1] / groups);
    let run = x.numel() / (samples * groups * channels);
    let results =
        [UninitArray::new(x.shape())?, UninitArray::new(&[samples, numbers])?, UninitArray::new(&[samples, numbers])?];
    threads::for_ranges(samples * groups, GRAIN.div_ceil(channels * run), &|range| {
        range
            .for_each(|index| fill(Group { index, first_channel: index % groups * channels, channels, run }, &results));
    });
    // SAFETY: both callers write the whole group that they are given, and the groups cover the arrays.
    Ok(results.map(|result| unsafe { result.finish() }))
}

/// The statistics are pairs: the mean and its rounding error, and the inverse deviation and its inverse square.
fn forward<F: Lane>(groups: usize, eps: f64, [x, weight, bias]: [&Array; 3]) -> Result<Option<[Array; 3]>> {
    let (x, weight, bias) = (x.contiguous()?, weight.contiguous()?, bias.contiguous()?);
    let results = by_group::<F>(&x, [groups, 2 * groups], &|group, results| {
        normalize(group, eps, [x.data(), weight.data(), bias.data()], results);
    })?;
    let limit = F::MAX.into().sqrt();
    let is_safe = |pair: &[F]| (limit.recip()..limit).contains(&pair[1].into());
    Ok(results[2].data::<F>().chunks(2).all(is_safe).then_some(results))
}

fn backward<F: Lane>(groups: usize, [x, weight, means, spreads, grad]: [&Array; 5]) -> Result<[Array; 3]> {
    let (x, weight, grad) = (x.contiguous()?, weight.contiguous()?, grad.contiguous()?);
    by_group::<F>(&x, [groups, x.shape()[1]], &|group, results| {
        let [mean, spread] = [means, spreads].map(|pairs| &pairs.data::<F>()[2 * group.index..]);
        differentiate(group, [x.data(), weight.data(), grad.data()], [mean[0], mean[1], spread[0]], results);
    })
}

vectorized! {
    up_to_avx2;
    fn normalize<'a, F, I>(group: Group, eps: f64, data: [&'a [F]; 3], results: &'a [UninitArray<F>; 3]) {
        let (Group { index, first_channel, channels, run }, [x, weight, bias]) = (group, data);
        let len = channels * run;
        let x = &x[index * len..][..len];
        let mean = F::of(rows::sum([x], |[x]| x) / len as f64);
        let (mut rest, mut variance) = (F::ZERO, rows::sum([x], |[x]| (x - mean) * (x - mean)) / len as f64);
        // The mean's rounding error matters only if the deviation is smaller than the mean.
        if mean.into().abs() > variance.sqrt() {
            rest = F::of(rows::sum([x], |[x]| x - mean) / len as f64);
            variance = rows::sum([x], |[x]| (x - mean - rest) * (x - mean - rest)) / len as f64;
        }
        let variance = variance + eps;
        let inverse = variance.sqrt().recip();
        // SAFETY: the parts belong to this group, which one thread has.
        let [out, means, spreads] =
            unsafe { [results[0].part(index * len, len), results[1].part(2 * index, 2), results[2].part(2 * index, 2)] };
        means.write_copy_of_slice(&[mean, rest]);
        spreads.write_copy_of_slice(&[F::of(inverse), F::of(variance)]);
        for (channel, (out, x)) in (first_channel..).zip(out.chunks_exact_mut(run).zip(x.chunks_exact(run))) {
            let (scale, bias) = (F::of(weight[channel].into() * inverse), bias[channel]);
            for (out, &x) in out.iter_mut().zip(x) {
                out.write((x - mean - rest) * scale + bias);
            }
        }
    }
}

vectorized! {
    up_to_avx2;
    fn differentiate<'a, F, I>(group: Group, data: [&'a [F]; 3], statistics: [F; 3], results: &'a [UninitArray<F>; 3]) {
        let (Group { index, first_channel, channels, run }, [x, weight, grad]) = (group, data);
        let (len, [mean, rest, _], inverse): (_, _, f64) = (channels * run, statistics, statistics[2].into());
        let (x, weight, grad) = (&x[index * len..][..len], &weight[first_channel..], &grad[index * len..][..len]);
        // SAFETY: the parts belong to this group, which one thread has.
        let [dx, dweight, dbias] = unsafe {
            let first = index * channels;
            [results[0].part(index * len, len), results[1].part(first, channels), results[2].part(first, channels)]
        };
        let (mut sums, mut moments) = (0.0, 0.0);
        for (channel, (x, grad)) in x.chunks_exact(run).zip(grad.chunks_exact(run)).enumerate() {
            let (sum, moment) = (rows::sum([grad], |[g]| g), rows::sum([grad, x], |[g, x]| g * (x - mean - rest)));
            dweight[channel].write(F::of(moment * inverse));
            dbias[channel].write(F::of(sum));
            sums += sum * weight[channel].into();
            moments += moment * weight[channel].into();
        }
        let (shift, slope) = (F::of(sums * inverse / len as f64), F::of(moments * inverse.powi(3) / len as f64));
        for (channel, dx) in dx.chunks_exact_mut(run).enumerate() {
            let scale = F::of(weight[channel].into() * inverse);
            for ((dx, &x), &grad) in dx.iter_mut().zip(&x[channel * run..]).zip(&grad[channel * run..]) {
                dx.write(grad * scale - shift - (x - mean - rest) * slope);
            }
        }
    }
}
