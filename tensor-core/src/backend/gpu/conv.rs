//! Convolution as matrix products, over bands of the unfolded image that fit a bounded scratch.

use super::Gpu;
use super::call::Written;
use crate::backend::layers::{self, Implementation, channel_sums, only};
use crate::backend::{Array, Fold};
use crate::error::Result;
use crate::ir::ConvGeometry as Geometry;

/// The elements of a band's scratch: twice those of the input and the result, within these bounds. One position or the
/// weight alone may have more.
const SCRATCH: [usize; 2] = [8 << 20, 64 << 20];
/// The most positions that one thread sums for a depthwise weight's gradient.
const SUMMED: usize = 128;

pub const IM2COL: Implementation = Implementation {
    name: "im2col",
    widens: true,
    supports: |_| true,
    forward: |job| Ok(Some(forward(&Job::new(job), &job.inputs[0], &job.inputs[1], job.inputs.get(2))?.into())),
    backward: Some(|job, _, gradients| {
        job.each(&|input| match input {
            0 => input_gradient(&Job::new(job), &job.inputs[1], only(gradients)),
            1 => weight_gradient(&Job::new(job), &job.inputs[0], only(gradients)),
            _ => channel_sums(only(gradients)),
        })
    }),
};

/// Some output positions of some samples.
#[derive(Clone, Copy)]
struct Band {
    sample: usize,
    samples: usize,
    first: usize,
    len: usize,
}

struct Job {
    gpu: &'static Gpu,
    geometry: Geometry,
    /// Whether the operands were widened from a half type.
    of_halves: bool,
    /// The filters of a group, the weights of a filter, and the positions of an output plane.
    filters: usize,
    depth: usize,
    positions: usize,
}

impl Job {
    fn new(job: &layers::Job) -> Job {
        let geometry @ Geometry { weight, output, groups, .. } = job.conv();
        let (of_halves, depth) = (job.dtype != job.dtype.compute(), weight[1..].iter().product());
        Job {
            gpu: job.gpu(),
            geometry,
            of_halves,
            filters: weight[0] / groups,
            depth,
            positions: output[2] * output[3],
        }
    }

    /// Products of one row would leave a library idle, so such a convolution has kernels of its own.
    fn is_depthwise(&self) -> bool {
        self.filters == 1 && self.geometry.weight[1] == 1
    }

    fn bands(&self) -> impl Iterator<Item = Band> {
        let (Geometry { input, output, groups, .. }, positions) = (self.geometry, self.positions);
        let whole: usize = [input, output].map(|shape| shape.iter().product::<usize>()).iter().sum();
        let scratch = whole.saturating_mul(2).clamp(SCRATCH[0], SCRATCH[1]);
        let (batch, each) = (input[0], (groups * (self.depth + self.filters)).max(1));
        let (len, samples) = ((scratch / each).clamp(1, positions), (scratch / each / positions).max(1));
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

    /// Runs a kernel of `windows.c` with `count` threads.
    fn slide(
        &self,
        name: &'static str,
        out: &Array,
        inputs: &[Option<&Array>],
        count: usize,
        sizes: &[usize],
    ) -> Result<()> {
        let Geometry { input, weight, output, stride, padding, dilation, .. } = self.geometry;
        let inputs = inputs.iter().map(|input| input.map(Array::contiguous).transpose()).collect::<Result<Vec<_>>>()?;
        let mut call = self.gpu.call();
        inputs.iter().fold(call.out(out), |call, input| call.input(input.as_ref()));
        call.sizes([count, input[2], input[3], output[2], output[3], weight[2], weight[3]]);
        call.sizes([&stride, &padding, &dilation, sizes].into_iter().flatten().copied());
        call.run(Written::new(name, out.dtype()), count)
    }

    /// `[groups, depth, samples * len]`, from a contiguous input.
    fn unfold(&self, x: &Array, Band { sample, samples, first, len }: Band) -> Result<Array> {
        let out = Array::on_gpu(self.gpu, x.kind(), &[self.geometry.groups, self.depth, samples * len])?;
        let (x, channels) = (x.view(x.layout().slice(0, sample, samples, 1)), self.geometry.input[1]);
        self.slide("unfold", &out, &[Some(&x)], channels * samples * len, &[channels, samples, first, len])?;
        Ok(out)
    }

    /// `[groups, filters, depth]`.
    fn weights(&self, weight: &Array) -> Result<Array> {
        weight.reshape(&[self.geometry.groups, self.filters, self.depth])
    }

    /// A band of a contiguous output, as `[groups, filters, samples, len]`.
    fn band_of(&self, output: &Array, band: Band) -> Result<Array> {
        let all = output.reshape(&[self.geometry.output[0], self.geometry.groups, self.filters, self.positions])?;
        let own = all.layout().slice(0, band.sample, band.samples, 1).slice(3, band.first, band.len, 1);
        Ok(all.view(own.permute(&[1, 2, 0, 3])))
    }

    /// The same as `[groups, filters, samples * len]`.
    fn matrices_of(&self, output: &Array, band: Band) -> Result<Array> {
        self.band_of(output, band)?.reshape(&[self.geometry.groups, self.filters, band.samples * band.len])
    }

    fn multiply(&self, a: &Array, b: &Array) -> Result<Array> {
        self.gpu.product([a, b], None, &[self.geometry.groups], self.of_halves)
    }
}

fn forward(job: &Job, x: &Array, weight: &Array, bias: Option<&Array>) -> Result<Array> {
    needs_driver!();
    let geometry = &job.geometry;
    let (x, out) = (x.contiguous()?, Array::on_gpu(job.gpu, x.kind(), &geometry.output)?);
    if job.is_depthwise() {
        let sizes = [geometry.groups, bias.is_some().into()];
        return job.slide("depthwise", &out, &[Some(&x), Some(weight), bias], out.numel(), &sizes).map(|()| out);
    }
    let weights = job.weights(weight)?;
    let bias = bias.map(|bias| bias.reshape(&[geometry.groups, job.filters, 1, 1])).transpose()?;
    for band in job.bands() {
        let to = job.band_of(&out, band)?;
        let product = job.multiply(&weights, &job.unfold(&x, band)?)?.reshape(to.shape())?;
        match &bias {
            Some(bias) => job.gpu.map(super::Source::Sum, &[&product, bias].map(super::Feed::Array), &[&to], None)?,
            None => job.gpu.copy(&product, &to)?,
        }
    }
    Ok(out)
}

fn input_gradient(job: &Job, weight: &Array, grad: &Array) -> Result<Array> {
    needs_driver!();
    let geometry = &job.geometry;
    let (grad, out) = (grad.contiguous()?, Array::on_gpu(job.gpu, grad.kind(), &geometry.input)?);
    let (channels, per_sample) = (geometry.input[1], geometry.input[1..].iter().product::<usize>());
    if job.is_depthwise() {
        return job
            .slide("depthwise_inputs", &out, &[Some(&grad), Some(weight)], out.numel(), &[channels])
            .map(|()| out);
    }
    let weights = job.weights(weight)?.transposed();
    for band @ Band { sample, samples, first, len } in job.bands() {
        let parts = job.multiply(&weights, &job.matrices_of(&grad, band)?)?;
        let sizes = [channels, samples, first, len, sample * per_sample];
        job.slide("refold", &out, &[Some(&parts)], samples * per_sample, &sizes)?;
    }
    Ok(out)
}

fn weight_gradient(job: &Job, x: &Array, grad: &Array) -> Result<Array> {
    needs_driver!();
    let geometry = &job.geometry;
    let (x, grad) = (x.contiguous()?, grad.contiguous()?);
    let lanes = job.positions.div_ceil(SUMMED).next_power_of_two();
    let shape = [geometry.input[0], geometry.groups * job.depth, lanes];
    if job.is_depthwise() && (1..=SCRATCH[0]).contains(&shape.into_iter().fold(1, usize::saturating_mul)) {
        let parts = Array::on_gpu(job.gpu, x.kind(), &shape)?;
        job.slide("depthwise_weights", &parts, &[Some(&x), Some(&grad)], parts.numel(), &[lanes])?;
        return job.gpu.fold(Fold::Sum, &parts, &[0, 2], &geometry.weight);
    }
    let mut total = None;
    for band in job.bands() {
        let part = job.multiply(&job.matrices_of(&grad, band)?, &job.unfold(&x, band)?.transposed())?;
        match &total {
            Some(total) => job.gpu.add_to(total, &part)?,
            None => total = Some(part),
        }
    }
    total.map_or_else(
        || Array::zeros_on(job.gpu.device, x.kind(), &geometry.weight),
        |sum| sum.reshape(&geometry.weight),
    )
}
