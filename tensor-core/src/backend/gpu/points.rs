//! Resampling along an axis, and distances between points.

use super::call::Written;
use super::driver::GROUP;
use super::reduce::three;
use crate::backend::Array;
use crate::backend::layers::{Implementation, Job, only, sum_to};
use crate::error::Result;
use crate::ir::Layer;

/// The planes that a thread of `resample` takes, and the points of each side that a group of `distances` takes.
const PLANES: usize = 4;
const POINTS: usize = 32;

pub const RESAMPLE: Implementation = Implementation {
    name: "fused",
    widens: true,
    supports: |job| !job.has_empty_input(),
    forward: |job| Ok(Some(resampled(job, &job.inputs[0], false)?.into())),
    backward: Some(|job, _, gradients| job.each(&|_| resampled(job, only(gradients), true))),
};

const MANHATTAN: Layer = Layer::Distances { p: 1.0 };
const CHEBYSHEV: Layer = Layer::Distances { p: f64::INFINITY };

pub const DISTANCES: Implementation = Implementation {
    name: "fused",
    widens: true,
    supports: |job| (job.layer == MANHATTAN || job.layer == CHEBYSHEV && !job.is_tracked()) && !job.has_empty_input(),
    forward: |job| Ok(Some(job.distances(&|[a, b]| distances(job, a, b))?.into())),
    backward: Some(|job, _, gradients| job.each(&|input| manhattan_gradient(job, input, only(gradients)))),
};

fn resampled(job: &Job, x: &Array, transposed: bool) -> Result<Array> {
    job.resampled(x, transposed, &|x, len| {
        let (gpu, [outer, size, inner]) = (job.gpu(), three(x));
        let (positions, weights) = (job.inputs[1].to(gpu.device)?.contiguous()?, job.inputs[2].contiguous()?);
        let (taps, all) = (positions.shape()[1], positions.numel());
        let order = transposed.then(|| gpu.order_of_positions(&positions.reshape(&[1, all, 1])?, len)).transpose()?;
        let (out, variant) =
            (Array::on_gpu(gpu, x.kind(), &[outer, len, inner])?, if transposed { "transposed" } else { "" });
        (gpu.call().out(&out).input3(x).input(&positions).input(&weights).pointer(order.as_ref()))
            .sizes([outer, size, len, inner, taps, all])
            .run(Written { variant, ..Written::new("resample", x.dtype()) }, outer.div_ceil(PLANES) * len * inner)?;
        Ok(out)
    })
}

fn distances(job: &Job, a: &Array, b: &Array) -> Result<Array> {
    let (gpu, [batch, m, d], n) = (job.gpu(), three(a), b.shape()[1]);
    let join = if job.layer == MANHATTAN { "add" } else { "maximum" };
    let (out, groups) =
        (Array::on_gpu(gpu, a.kind(), &[batch, m, n])?, batch * m.div_ceil(POINTS) * n.div_ceil(POINTS));
    (gpu.call().out(&out).input3(a).input3(b).sizes([batch, m, n, d]))
        .run(Written { join, ..Written::new("distances", a.dtype()) }, groups * GROUP)?;
    Ok(out)
}

fn manhattan_gradient(job: &Job, input: usize, gradient: &Array) -> Result<Array> {
    let (gpu, (axes, points)) = (job.gpu(), job.points()?);
    let gradient = gradient.reshape(&[points[0].shape()[0], points[0].shape()[1], points[1].shape()[1]])?;
    let (own, others, gradient) =
        (&points[input], &points[1 - input], if input == 0 { gradient } else { gradient.transposed() });
    let (out, [_, m, d]) = (Array::on_gpu(gpu, own.kind(), own.shape())?, three(own));
    (gpu.call().out(&out).input3(own).input3(others).input3(&gradient).sizes([out.numel(), m, others.shape()[1], d]))
        .run(Written::new("manhattan_backward", own.dtype()), out.numel())?;
    sum_to(&out.reshape(&[&axes[..], &[m, d]].concat())?, job.inputs[input].shape())
}
