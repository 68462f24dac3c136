//! Half types go to cuDNN, channels last. A pass that it does not take falls to our own kernels.

use super::{Conv, Pass, im2col};
use crate::backend::gpu::cuda::cudnn::{ALIGNMENT, Graph};
use crate::backend::layers::{Implementation, Job, Outputs, only};
use crate::backend::{Array, profile};
use crate::dtype::DType;
use crate::error::Result;
use crate::layout::{Dims, Layout, count};

/// The most elements of an operand in one call. With more, cuDNN has only slow engines.
const MOST_ELEMENTS: usize = i32::MAX as usize;

pub const CUDNN: Implementation = Implementation {
    name: "cuDNN",
    widens: false,
    supports,
    forward,
    backward: Some(|job, _, gradients| {
        let run = |conv: &Conv, pass, operands: [&Array; 2], bias: Option<&Array>| {
            try_pass(conv, pass, operands, bias)?.map_or_else(
                || {
                    profile::implementation(im2col::IM2COL.name);
                    im2col::run(conv, pass, operands, bias)
                },
                Ok,
            )
        };
        Conv::new(job).gradients(job, &channels_last(only(gradients))?, &run)
    }),
};

fn supports(job: &Job) -> bool {
    // Older cards have no tensor cores for the dtype.
    let least = if job.dtype == DType::BFloat16 { 80 } else { 70 };
    let (gpu, is_half) = (job.gpu(), matches!(job.dtype, DType::Float16 | DType::BFloat16));
    is_half && gpu.traits.architecture >= least && !job.has_empty_input() && gpu.driver.cudnn().is_some()
}

fn forward(job: &mut Job) -> Result<Option<Outputs>> {
    // The backward pass gets these, and so converts neither again.
    for operand in &mut job.inputs[..2] {
        *operand = channels_last(operand)?;
    }
    let conv = Conv::new(job);
    let operands = Conv::operands(conv.passes[0], &job.inputs[0], &job.inputs[1]);
    Ok(try_pass(&conv, conv.passes[0], operands, job.inputs.get(2))?.map(Outputs::from))
}

/// The array itself if it is dense, channels last and aligned, and else such a copy.
fn channels_last(x: &Array) -> Result<Array> {
    let order = Layout::channels_last_order(x.shape().len());
    if x.layout().is_dense_in(&order) && (x.layout().offset() * x.kind().size).is_multiple_of(ALIGNMENT) {
        return Ok(x.clone());
    }
    x.copied_in(Some(&order))
}

/// How many samples one call takes, if cuDNN can do the pass at all.
fn samples_per_call(conv: &Conv, pass: Pass) -> Option<usize> {
    let ([input, weight, output], windows) = (&conv.shapes, &conv.windows);
    let padded = (0..3).map(|axis| windows.input[axis] + 2 * windows.padding[axis]);
    let settings = padded.chain(windows.stride).chain(windows.dilation).chain([weight.iter().product()]);
    if settings.max() > Some(MOST_ELEMENTS) {
        return None;
    }
    let sizes = [count(&input[1..]).ok()?, count(&output[1..]).ok()?];
    // The setting that tests 64-bit indices on small tensors tests the splitting too.
    let most = (MOST_ELEMENTS / sizes[0].max(sizes[1])).min(if conv.gpu.always_64_bit { 9 } else { usize::MAX });
    if input[0] <= most {
        return Some(input[0]);
    }
    // Each call must start at an aligned address. A weight's gradient would be rounded once for each call.
    let aligned = ALIGNMENT / 2;
    let step = if sizes.iter().all(|size| size.is_multiple_of(aligned)) { 1 } else { aligned };
    (pass != Pass::WeightGradient && most >= step).then_some(most / step * step)
}

/// `None` if cuDNN has no engine for it.
fn try_pass(conv: &Conv, pass: Pass, given: [&Array; 2], bias: Option<&Array>) -> Result<Option<Array>> {
    let (Some(cudnn), Some(per_call)) = (conv.gpu.driver.cudnn(), samples_per_call(conv, pass)) else {
        return Ok(None);
    };
    let (gpu, shape, batch) = (conv.gpu, &conv.shapes[pass as usize], conv.shapes[0][0]);
    let result = Array::on_gpu_in(gpu, given[0].kind(), shape, &Layout::channels_last_order(shape.len()))?;
    if let Some(bias) = bias {
        // cuDNN adds its sums to this in f32. Adding the bias afterwards would round twice, and move more bytes.
        gpu.copy(&bias.reshape(&[bias.numel(), 1, 1, 1][..shape.len() - 1])?, &result)?;
    }
    let mut whole = vec![channels_last(given[0])?, channels_last(given[1])?];
    whole.insert(pass as usize, result.clone());

    let windows = &conv.windows;
    let [stride, padding, dilation] =
        [windows.stride, windows.padding, windows.dilation].map(|sizes| Dims::from_slice(&sizes[5 - shape.len()..]));
    let (dtype, adds) = (result.dtype(), bias.is_some());
    let mut graph = Graph { pass, dtype, shapes: conv.shapes.clone(), stride, padding, dilation, adds };
    for first in (0..batch).step_by(per_call) {
        let samples = per_call.min(batch - first);
        let [input, output] = [&whole[0], &whole[2]].map(|x| x.view(x.layout().slice(0, first, samples, 1)));
        (graph.shapes[0][0], graph.shapes[2][0]) = (samples, samples);
        if !cudnn.convolve(gpu, &graph, [&input, &whole[1], &output])? {
            return Ok(None);
        }
    }
    Ok(Some(result))
}
