//! Max and average pooling. A thread makes one element of the result, so the gradients need no atomics.

use super::call::Written;
use crate::backend::Array;
use crate::backend::layers::{Implementation, Job, Outputs, only};
use crate::dtype::kind;
use crate::error::Result;
use crate::ir::{Layer, PoolGeometry, Window};

pub const MAX: Implementation = Implementation {
    name: "fused",
    widens: true,
    supports: |_| true,
    forward: |job| {
        let places = Array::on_gpu(job.gpu(), kind::<u32>(), &job.pool().output)?;
        let maxima = slide("max_pool", job, job.pool().output, &[&job.inputs[0]], Some(&places))?;
        Ok(Some(Outputs { saved: vec![places], ..maxima.into() }))
    },
    backward: Some(|job, saved, gradients| {
        job.each(&|_| slide("to_maxima", job, job.pool().input, &[only(gradients), &saved[0]], None))
    }),
};

pub const AVERAGE: Implementation = Implementation {
    forward: |job| Ok(Some(slide("average_pool", job, job.pool().output, &[&job.inputs[0]], None)?.into())),
    backward: Some(|job, _, gradients| job.each(&|_| slide("spread", job, job.pool().input, &[only(gradients)], None))),
    ..MAX
};

fn slide(name: &'static str, job: &Job, shape: [usize; 4], inputs: &[&Array], places: Option<&Array>) -> Result<Array> {
    needs_driver!();
    let PoolGeometry { window: Window { kernel, stride, padding, dilation, .. }, input, output } = job.pool();
    let count_padding = if let Layer::AvgPool { count_padding, .. } = job.layer { Some(count_padding) } else { None };
    let gpu = job.gpu();
    let inputs = inputs.iter().map(|input| input.contiguous()).collect::<Result<Vec<_>>>()?;
    let out = Array::on_gpu(gpu, inputs[0].kind(), &shape)?;
    let mut call = gpu.call();
    [&out].into_iter().chain(places).for_each(|result| _ = call.out(result));
    inputs.iter().for_each(|input| _ = call.input(input));
    call.sizes([out.numel(), input[2], input[3], output[2], output[3]]);
    call.sizes([kernel, stride, padding, dilation].into_iter().flatten().chain(count_padding.map(usize::from)));
    call.run(Written::new(name, out.dtype()), out.numel())?;
    drop(call);
    Ok(out)
}
