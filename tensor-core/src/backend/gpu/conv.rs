//! Convolution as matrix products, over bands of the unfolded image that fit a bounded scratch.

use super::Gpu;
use super::call::Written;
use crate::backend::cpu::layers::conv::{Geometry, Kernels};
use crate::backend::{Array, Fold};
use crate::dtype::Bits;
use crate::error::Result;

/// The most elements of a band's scratch, unless one position or the weight alone has more.
const SCRATCH: usize = 8 << 20;

pub static KERNELS: Kernels = Kernels { forward, input_gradient, weight_gradient };

/// Some output positions of some samples.
#[derive(Clone, Copy)]
struct Band {
    sample: usize,
    samples: usize,
    first: usize,
    len: usize,
}

struct Job<'a> {
    gpu: &'static Gpu,
    geometry: &'a Geometry,
    /// The filters of a group, the weights of a filter, and the positions of an output plane.
    filters: usize,
    depth: usize,
    positions: usize,
}

impl Job<'_> {
    fn new<'a>(geometry: &'a Geometry, on: &Array) -> Job<'a> {
        let Geometry { weight, output, groups, .. } = geometry;
        let (gpu, depth) = (on.gpu().expect("it is on a device"), weight[1..].iter().product());
        Job { gpu, geometry, filters: weight[0] / groups, depth, positions: output[2] * output[3] }
    }

    /// `besides` is the scratch that a sample needs whatever its positions.
    fn bands(&self, besides: usize) -> impl Iterator<Item = Band> {
        let (batch, positions) = (self.geometry.input[0], self.positions);
        let each = (self.geometry.groups * (self.depth + self.filters)).max(1);
        let (len, samples) = ((SCRATCH / each).clamp(1, positions), (SCRATCH / (each * positions + besides)).max(1));
        (0..batch).step_by(samples).flat_map(move |sample| {
            let samples = samples.min(batch - sample);
            (0..positions).step_by(len).map(move |first| Band {
                sample,
                samples,
                first,
                len: len.min(positions - first),
            })
        })
    }

    fn windows(&self, count: usize, band: Band) -> impl Iterator<Item = usize> {
        let Geometry { input, weight, output, stride, padding, dilation, .. } = *self.geometry;
        let planes = [count, input[2], input[3], output[2], output[3], weight[2], weight[3]];
        planes.into_iter().chain([stride, padding, dilation, [band.first, band.len]].into_iter().flatten())
    }

    /// `[samples, groups, depth, len]`, from a contiguous input.
    fn unfold(&self, x: &Array, band: Band) -> Result<Array> {
        let out = Array::on_gpu(self.gpu, x.kind(), &[band.samples, self.geometry.groups, self.depth, band.len])?;
        let samples = x.view(x.layout().slice(0, band.sample, band.samples, 1));
        (self.gpu.call().out(&out).input(&samples).sizes(self.windows(out.numel(), band)))
            .run(Written::new("unfold", x.dtype()), out.numel())?;
        Ok(out)
    }

    /// `[groups, filters, depth]`.
    fn weights(&self, weight: &Array) -> Result<Array> {
        weight.reshape(&[self.geometry.groups, self.filters, self.depth])
    }

    /// `[batch, groups, filters, positions]`.
    fn grouped(&self, output: &Array) -> Result<Array> {
        output.reshape(&[self.geometry.output[0], self.geometry.groups, self.filters, self.positions])
    }

    fn multiply(&self, a: &Array, b: &Array, band: Band) -> Result<Array> {
        self.gpu.matmul(a, b, None, &[band.samples, self.geometry.groups])
    }
}

impl Band {
    fn of(self, grouped: &Array) -> Array {
        grouped.view(grouped.layout().slice(0, self.sample, self.samples, 1).slice(3, self.first, self.len, 1))
    }
}

fn forward(geometry: &Geometry, x: &Array, weight: &Array, bias: Option<&Array>) -> Result<Array> {
    let job = Job::new(geometry, x);
    let (x, weights, out) =
        (x.contiguous()?, job.weights(weight)?, Array::on_gpu(job.gpu, x.kind(), &geometry.output)?);
    let (grouped, bias) =
        (job.grouped(&out)?, bias.map(|bias| bias.reshape(&[geometry.groups, job.filters, 1])).transpose()?);
    for band in job.bands(0) {
        let (product, to) = (job.multiply(&weights, &job.unfold(&x, band)?, band)?, band.of(&grouped));
        match &bias {
            Some(bias) => job.gpu.map(super::Source::Sum, &[&product, bias].map(super::Feed::Array), &[&to], None)?,
            None => job.gpu.copy(&product, &to)?,
        }
    }
    Ok(out)
}

fn input_gradient(geometry: &Geometry, weight: &Array, grad: &Array) -> Result<Array> {
    let job = Job::new(geometry, grad);
    let (weights, grad) = (job.weights(weight)?.transposed(), job.grouped(grad)?);
    let out = Array::full_on(job.gpu.device, grad.kind(), &geometry.input, Bits::default())?;
    let per_sample: usize = geometry.input[1..].iter().product();
    for band in job.bands(0) {
        let (parts, count) = (job.multiply(&weights, &band.of(&grad), band)?, band.samples * per_sample);
        (job.gpu.call().out(&out).input(&parts).sizes(job.windows(count, band)).sizes([band.sample * per_sample]))
            .run(Written::new("refold", out.dtype()), count)?;
    }
    Ok(out)
}

fn weight_gradient(geometry: &Geometry, x: &Array, grad: &Array) -> Result<Array> {
    let job = Job::new(geometry, grad);
    let (x, grad) = (x.contiguous()?, job.grouped(grad)?);
    let out = Array::full_on(job.gpu.device, grad.kind(), &geometry.weight, Bits::default())?;
    for band in job.bands(out.numel()).filter(|_| out.numel() > 0) {
        let each = job.multiply(&band.of(&grad), &job.unfold(&x, band)?.transposed(), band)?;
        job.gpu.add_to(&out, &job.gpu.fold(Fold::Sum, &each, &[0], &geometry.weight)?)?;
    }
    Ok(out)
}
