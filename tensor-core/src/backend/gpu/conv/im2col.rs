//! Our own convolution: matrix products, over bands of the unfolded input that fit a bounded scratch. Half types are
//! multiplied as they are, summed in f32, and rounded once.

use super::{Conv, Pass};
use crate::backend::gpu::call::Written;
use crate::backend::gpu::{Feed, Source};
use crate::backend::layers::{Implementation, only};
use crate::backend::{Array, Fold};
use crate::dtype::Kind;
use crate::error::Result;

/// The elements of a band's scratch: twice those of the input and the result, within these bounds. One position or the
/// weight alone may have more.
const SCRATCH: [usize; 2] = [8 << 20, 64 << 20];
/// The most positions that one thread sums for a depthwise weight's gradient.
const SUMMED: usize = 128;

pub const IM2COL: Implementation = Implementation {
    name: "im2col",
    widens: false,
    supports: |_| true,
    forward: |job| {
        let conv = Conv::new(job);
        let operands = Conv::operands(conv.passes[0], &job.inputs[0], &job.inputs[1]);
        Ok(Some(run(&conv, conv.passes[0], operands, job.inputs.get(2))?.into()))
    },
    backward: Some(|job, _, gradients| Conv::new(job).gradients(job, &only(gradients).contiguous()?, &run)),
};

/// The result is contiguous. A weight's gradient is in the compute dtype.
pub fn run(conv: &Conv, pass: Pass, [a, b]: [&Array; 2], bias: Option<&Array>) -> Result<Array> {
    needs_driver!();
    let (a, b, bias) = (a.contiguous()?, b.contiguous()?, bias.map(Array::contiguous).transpose()?);
    match pass {
        Pass::Forward => conv.forward(&a, &b, bias.as_ref()),
        Pass::InputGradient => conv.input_gradient(&a, &b, bias.as_ref()),
        Pass::WeightGradient => conv.weight_gradient(&a, &b),
    }
}

/// Some output positions of some samples.
#[derive(Clone, Copy)]
struct Band {
    sample: usize,
    samples: usize,
    first: usize,
    len: usize,
}

impl Conv {
    fn batch(&self) -> usize {
        self.shapes[0][0]
    }

    fn channels(&self) -> usize {
        self.shapes[0][1]
    }

    /// Of one group.
    fn filters(&self) -> usize {
        self.shapes[1][0] / self.groups
    }

    /// The weights of one filter.
    fn taps(&self) -> usize {
        self.shapes[1][1..].iter().product()
    }

    /// Of one channel of the output.
    fn positions(&self) -> usize {
        self.windows.output.iter().product()
    }

    /// Products of one row would leave a library idle, so such a convolution has kernels of its own.
    fn is_depthwise(&self) -> bool {
        self.filters() == 1 && self.shapes[1][1] == 1
    }

    fn bands(&self) -> impl Iterator<Item = Band> {
        let (batch, positions) = (self.batch(), self.positions());
        let whole: usize = [0, 2].map(|end| self.shapes[end].iter().product::<usize>()).iter().sum();
        let scratch = whole.saturating_mul(2).clamp(SCRATCH[0], SCRATCH[1]);
        let each = (self.groups * (self.taps() + self.filters())).max(1);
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
        kernel: Written,
        out: &Array,
        inputs: &[Option<&Array>],
        count: usize,
        sizes: &[usize],
    ) -> Result<()> {
        let mut call = self.gpu.call();
        inputs.iter().fold(call.out(out), |call, &input| call.input(input));
        call.windows(count, &self.windows).sizes(sizes.iter().copied()).run(kernel, count)
    }

    /// Maps `x` to an array of `shape` by a depthwise kernel.
    fn depthwise(
        &self,
        name: &'static str,
        shape: &[usize],
        [x, weight]: [&Array; 2],
        bias: Option<&Array>,
    ) -> Result<Array> {
        let (out, sizes) = (Array::on_gpu(self.gpu, x.kind(), shape)?, [self.groups, bias.is_some().into()]);
        self.slide(Written::new(name, x.dtype()), &out, &[Some(x), Some(weight), bias], out.numel(), &sizes)
            .map(|()| out)
    }

    /// `[groups, taps, samples * len]`.
    fn unfold(&self, x: &Array, Band { sample, samples, first, len }: Band) -> Result<Array> {
        let out = Array::on_gpu(self.gpu, x.kind(), &[self.groups, self.taps(), samples * len])?;
        let (x, channels) = (x.view(x.layout().slice(0, sample, samples, 1)), self.channels());
        let (kernel, sizes) = (Written::new("im2col", x.dtype()), [channels, samples, first, len]);
        self.slide(kernel, &out, &[Some(&x)], channels * samples * len, &sizes).map(|()| out)
    }

    /// `[groups, filters, taps]`.
    fn weights(&self, weight: &Array) -> Result<Array> {
        weight.reshape(&[self.groups, self.filters(), self.taps()])
    }

    /// A band of an output, as `[groups, filters, samples, len]`.
    fn band_of(&self, output: &Array, band: Band) -> Result<Array> {
        let all = output.reshape(&[self.batch(), self.groups, self.filters(), self.positions()])?;
        let own = all.layout().slice(0, band.sample, band.samples, 1).slice(3, band.first, band.len, 1);
        Ok(all.view(own.permute(&[1, 2, 0, 3])))
    }

    /// The same as `[groups, filters, samples * len]`.
    fn matrices_of(&self, output: &Array, band: Band) -> Result<Array> {
        self.band_of(output, band)?.reshape(&[self.groups, self.filters(), band.samples * band.len])
    }

    /// In the compute dtype.
    fn multiply(&self, a: &Array, b: &Array) -> Result<Array> {
        self.gpu.matmul_widened(a, b, &[self.groups])
    }

    fn forward(&self, x: &Array, weight: &Array, bias: Option<&Array>) -> Result<Array> {
        if self.is_depthwise() {
            return self.depthwise("depthwise_conv", &self.shapes[2], [x, weight], bias);
        }
        let (out, weights) = (Array::on_gpu(self.gpu, x.kind(), &self.shapes[2])?, self.weights(weight)?);
        let bias = bias.map(|bias| bias.reshape(&[self.groups, self.filters(), 1, 1])).transpose()?;
        for band in self.bands() {
            let to = self.band_of(&out, band)?;
            let product = self.multiply(&weights, &self.unfold(x, band)?)?.reshape(to.shape())?;
            match &bias {
                Some(bias) => self.gpu.map(Source::Sum, &[&product, bias].map(Feed::Array), &[&to], None)?,
                None => self.gpu.map(Source::Cast, &[Feed::Array(&product)], &[&to], None)?,
            }
        }
        Ok(out)
    }

    fn input_gradient(&self, weight: &Array, grad: &Array, bias: Option<&Array>) -> Result<Array> {
        if self.is_depthwise() {
            return self.depthwise("depthwise_conv_backward_input", &self.shapes[0], [grad, weight], bias);
        }
        let (gpu, dtype, shape) = (self.gpu, grad.dtype(), &self.shapes[0]);
        let (out, weights) = (Array::on_gpu(gpu, grad.kind(), shape)?, self.weights(weight)?.transposed());
        // Where a sample of a half type takes several bands, its sums are kept in f32 until the last.
        let is_split = dtype != dtype.compute() && self.bands().next().is_some_and(|band| band.len < self.positions());
        let sums = is_split.then(|| Array::on_gpu(gpu, Kind::of(dtype.compute()), &shape[1..])).transpose()?;
        let per_sample: usize = shape[1..].iter().product();
        for band @ Band { sample, samples, first, len } in self.bands() {
            let parts = self.multiply(&weights, &self.matrices_of(grad, band)?)?;
            let (to, start) = sums.as_ref().map_or((&out, sample * per_sample), |sums| (sums, 0));
            let kernel = Written { dtypes: [to.dtype(), dtype], ..Written::new("col2im", dtype) };
            let sizes = [self.channels(), samples, first, len, start, bias.is_some().into()];
            self.slide(kernel, to, &[Some(&parts), bias], samples * per_sample, &sizes)?;
            if is_split && first + len == self.positions() {
                gpu.map(Source::Cast, &[Feed::Array(to)], &[&out.view(out.layout().slice(0, sample, 1, 1))], None)?;
            }
        }
        Ok(out)
    }

    fn weight_gradient(&self, x: &Array, grad: &Array) -> Result<Array> {
        let (gpu, wide, weight) = (self.gpu, Kind::of(x.dtype().compute()), &self.shapes[1]);
        let lanes = self.positions().div_ceil(SUMMED).next_power_of_two();
        let shape = [self.batch(), self.groups * self.taps(), lanes];
        if self.is_depthwise() && (1..=SCRATCH[0]).contains(&shape.into_iter().fold(1, usize::saturating_mul)) {
            let (parts, kernel) =
                (Array::on_gpu(gpu, wide, &shape)?, Written::new("depthwise_conv_backward_weight", x.dtype()));
            self.slide(kernel, &parts, &[Some(x), Some(grad)], parts.numel(), &[lanes])?;
            return gpu.fold(Fold::Sum, &parts, &[0, 2], weight);
        }
        let mut total = None;
        for band in self.bands() {
            let part = self.multiply(&self.matrices_of(grad, band)?, &self.unfold(x, band)?.transposed())?;
            match &total {
                Some(total) => gpu.add_to(total, &part)?,
                None => total = Some(part),
            }
        }
        total.map_or_else(|| Array::zeros_on(gpu.device, wide, weight), |sum| sum.reshape(weight))
    }
}
