//! Max, average and adaptive pooling, channels first or last. A thread makes one position of the result, so the gradients
//! need no atomics.

use super::Gpu;
use super::call::Written;
use super::driver::LARGE;
use super::windows::Windows;
use crate::backend::Array;
use crate::backend::layers::{Gradients, Implementation, Job, Outputs, only};
use crate::dtype::{Kind, kind};
use crate::error::Result;
use crate::ir::{Layer, NOWHERE, PoolGeometry};
use crate::layout::{Dims, count};

pub const FUSED: Implementation = Implementation {
    name: "fused",
    widens: false,
    supports: |job| {
        // The place of a maximum has 32 bits. The shape rule of sliding windows has seen to that.
        let Windows { input, output, .. } = Pooling::new(job).windows;
        [input, output].iter().all(|sizes| count(sizes).is_ok_and(|count| count < NOWHERE as usize))
            || !is_adaptive(job)
    },
    forward: |job| forward(job).map(Some),
    backward: Some(backward),
};

struct Pooling {
    gpu: &'static Gpu,
    windows: Windows,
    output: Dims,
    /// The axis of the channels.
    channels: usize,
    is_max: bool,
}

fn is_adaptive(job: &Job) -> bool {
    matches!(job.layer, Layer::AdaptivePool { .. })
}

impl Pooling {
    fn new(job: &Job) -> Pooling {
        let (gpu, input) = (job.gpu(), job.inputs[0].shape());
        if let Layer::AdaptivePool { axes, size, greatest } = job.layer {
            let (first, size) = (input.len() - axes, &size[..axes]);
            let windows = Windows::new([&input[first..], size, &[], &[], &[], &[]]);
            let output = input[..first].iter().chain(size).copied().collect();
            return Pooling { gpu, windows, output, channels: first - 1, is_max: greatest };
        }
        let PoolGeometry { window: w, output, .. } = job.pool();
        let windows = Windows::new([&input[2..], &output[2..], &w.kernel, &w.stride, &w.padding, &w.dilation]);
        Pooling { gpu, windows, output: output.into(), channels: 1, is_max: matches!(job.layer, Layer::MaxPool(_)) }
    }

    fn is_channels_last(&self, x: &Array) -> bool {
        !x.layout().is_contiguous() && x.shape()[self.channels] > 1 && x.layout().strides()[self.channels] == 1
    }

    fn order(&self, channels_last: bool) -> Dims {
        let mut order: Dims = (0..self.output.len()).collect();
        order[self.channels..].rotate_left(channels_last.into());
        order
    }

    /// Runs a kernel that writes `results`. All arrays are dense in one layout.
    fn run(
        &self,
        name: &'static str,
        job: &Job,
        channels_last: bool,
        results: &[Option<&Array>],
        inputs: &[&Array],
    ) -> Result<()> {
        needs_driver!();
        let out = results[0].expect("there is a result");
        let inner = if channels_last { self.output[self.channels] } else { 1 };
        let run = if out.kind().size == 2 { 8 } else { 4 };
        let starts = inputs.iter().map(|input| input.layout().offset());
        let has_runs = job.inputs[0].numel() >= LARGE && starts.chain([inner]).all(|n| n.is_multiple_of(run));
        let variant = [["sliding", "sliding_runs"], ["adaptive", "adaptive_runs"]][usize::from(is_adaptive(job))];
        let (variant, lanes) = if has_runs { (variant[1], run) } else { (variant[0], 1) };
        let count_padding = matches!(job.layer, Layer::AvgPool { count_padding: true, .. });

        let (mut call, count) = (self.gpu.call(), out.numel() / lanes);
        results.iter().for_each(|&result| _ = call.out(result));
        inputs.iter().for_each(|&input| _ = call.input(input));
        call.windows(count, &self.windows).sizes([inner / lanes, count_padding.into()]);
        call.sizes(results.get(1).map(|places| places.is_some().into()));
        call.run(Written { variant, ..Written::new(name, out.dtype()) }, count)
    }
}

fn forward(job: &Job) -> Result<Outputs> {
    needs_driver!();
    let pooling = Pooling::new(job);
    let channels_last = pooling.is_channels_last(&job.inputs[0]);
    let order = pooling.order(channels_last);
    let new = |kind: &'static Kind| Array::on_gpu_in(pooling.gpu, kind, &pooling.output, &order);
    let x = job.inputs[0].dense_in(&order)?;
    let (out, places) = (new(x.kind())?, (pooling.is_max && job.is_tracked()).then(|| new(kind::<u32>())).transpose()?);
    match pooling.is_max {
        true => pooling.run("max_pool", job, channels_last, &[Some(&out), places.as_ref()], &[&x])?,
        false => pooling.run("avg_pool", job, channels_last, &[Some(&out)], &[&x])?,
    }
    // The input is not kept, so its layout is, for its gradient.
    let layout = job.is_tracked().then(|| Array::from_vec(vec![channels_last], &[])).transpose()?;
    Ok(Outputs { saved: places.into_iter().chain(layout).collect(), ..out.into() })
}

fn backward(job: &Job, saved: &[Array], gradients: &[Option<Array>]) -> Result<Gradients> {
    needs_driver!();
    let (pooling, gradient) = (Pooling::new(job), only(gradients));
    let channels_last = saved.last().map_or_else(|| pooling.is_channels_last(gradient), |layout| layout.data()[0]);
    let order = pooling.order(channels_last);
    let gradient = gradient.dense_in(&order)?;
    let out = Array::on_gpu_in(pooling.gpu, gradient.kind(), job.inputs[0].shape(), &order)?;
    match pooling.is_max {
        true => pooling.run("max_pool_backward", job, channels_last, &[Some(&out)], &[&gradient, &saved[0]])?,
        false => pooling.run("avg_pool_backward", job, channels_last, &[Some(&out)], &[&gradient])?,
    }
    Ok([Some(out)].into_iter().collect())
}
