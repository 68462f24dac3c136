//! Quantized weights, which stay packed on the device.

use super::Gpu;
use super::call::Key;
use super::driver::GROUP;
use super::matmul::{Product, matrix, matrix_strides, narrowed};
use super::matvec::in_runs;
use crate::backend::Array;
use crate::backend::layers::{Gradients, Implementation, Job, Outputs, only};
use crate::dtype::{DType, Kind, Quantization};
use crate::error::Result;
use crate::ir::Layer;
use crate::layout::Dims;
use smallvec::smallvec;

/// More rows of inputs than this share the work of unpacking the weights, and go to the matrix product.
const MOST_ROWS: usize = 8;
/// The most bytes of a weight that are unpacked at a time, on all but small devices. Each slab costs two launches.
const SLAB: usize = 64 << 20;

pub const LINEAR: Implementation = Implementation {
    name: "blocks",
    widens: false,
    supports: |job| !job.has_empty_input(),
    forward,
    backward: Some(backward),
};

/// The blocks in order, each aligned as in a new array.
fn packed(kind: Quantization, blocks: &Array) -> Result<Array> {
    if blocks.layout().offset().is_multiple_of(kind.block_size()) { blocks.contiguous() } else { blocks.copied() }
}

/// A job's kind, its blocks, and `[m, k, n]`.
fn parts(job: &Job) -> Result<(Quantization, Array, [usize; 3])> {
    let (Layer::QuantizedLinear(kind), [x, blocks]) = (job.layer, &job.inputs[..]) else {
        unreachable!("it is checked")
    };
    let k = blocks.shape()[1] * kind.block_len();
    Ok((kind, packed(kind, blocks)?, [x.numel() / k, k, blocks.shape()[0]]))
}

/// The first row and the count of each slab. A multiple of 64 rows keeps each part of a product aligned.
fn slabs(gpu: &Gpu, dtype: DType, k: usize, n: usize) -> impl Iterator<Item = (usize, usize)> {
    let step = (SLAB.min(gpu.traits.memory / 32) / dtype.size() / k / 64).max(1) * 64;
    (0..n).step_by(step).map(move |first| (first, step.min(n - first)))
}

fn forward(job: &mut Job) -> Result<Option<Outputs>> {
    let (gpu, (kind, blocks, [m, k, n])) = (job.gpu(), parts(job)?);
    let x = in_runs(&job.inputs[0].reshape(&[m, k])?)?;
    let mut shape = Dims::from_slice(job.inputs[0].shape());
    *shape.last_mut().expect("it is checked") = n;
    if m <= MOST_ROWS {
        let out = Array::on_gpu(gpu, x.kind(), &shape)?;
        gpu.matvec(Some(kind), &x, (&blocks, blocks.numel() / n), None, &out)?;
        return Ok(Some(out.into()));
    }
    // Halves go to the tensor cores as they are. Wider inputs keep the digits of an f32.
    let x = if x.dtype() == DType::Float64 { x.cast(DType::Float32)?.contiguous()? } else { x };
    let (rounded, mut out) = (Array::on_gpu(gpu, x.kind(), &[m, k])?, None);
    for (first, count) in slabs(gpu, x.dtype(), k, n) {
        let weight = Array::on_gpu(gpu, x.kind(), &[count, k])?;
        gpu.unpack(kind, &narrowed(&blocks, 0, first, count), &weight, (first == 0).then_some([&x, &rounded]))?;
        let product = gpu.matmul(&rounded, &weight.transposed(), None, &[])?;
        if count == n {
            out = Some(product);
            break;
        }
        let whole = out.take().map_or_else(|| Array::on_gpu(gpu, x.kind(), &[m, n]), Ok)?;
        gpu.copy(&product, &narrowed(out.insert(whole), 1, first, count))?;
    }
    Ok(Some(out.expect("there is a slab").reshape(&shape)?.into()))
}

fn backward(job: &Job, _: &[Array], gradients: &[Option<Array>]) -> Result<Gradients> {
    let (gpu, (kind, blocks, [m, k, n])) = (job.gpu(), parts(job)?);
    let (grad, mut total) = (only(gradients).reshape(&[m, n])?, None);
    for (first, count) in slabs(gpu, grad.dtype(), k, n) {
        let weight = gpu.dequantize(kind, &narrowed(&blocks, 0, first, count), grad.dtype(), &[count, k])?;
        let result = if count == n { grad.dtype() } else { grad.dtype().compute() };
        let part =
            gpu.multiply(&Product { result, ..Product::new([&narrowed(&grad, 1, first, count), &weight]) }, &[])?;
        match &total {
            Some(total) => gpu.add_to(total, &part)?,
            None => total = Some(part),
        }
    }
    Ok(smallvec![Some(total.expect("there is a slab").reshape(job.inputs[0].shape())?)])
}

impl Gpu {
    /// The elements, rounded from f32 to a float dtype.
    pub fn dequantize(
        &'static self,
        kind: Quantization,
        blocks: &Array,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Array> {
        let out = Array::on_gpu(self, Kind::of(dtype), shape)?;
        self.unpack(kind, &packed(kind, blocks)?, &out, None).map(|()| out)
    }

    /// Writes the values of [`packed`] blocks to `out`. It also rounds the first of `inputs`, which is [`in_runs`], into
    /// the second. What is written is new.
    fn unpack(
        &'static self,
        kind: Quantization,
        blocks: &Array,
        out: &Array,
        inputs: Option<[&Array; 2]>,
    ) -> Result<()> {
        needs_driver!();
        let (x, dtype) = (inputs.map(|[x, _]| x), out.dtype());
        let x_sizes = x.map_or([0; 3], |x| [matrix_strides(x)[0], matrix(x)[1] / 8, x.numel() / 8]);
        let mut call = self.call();
        call.out(out).input(blocks).sizes([out.numel() / 8]).out(inputs.map(|[_, rounded]| rounded));
        let write = || self.streaming_text(include_str!("kernels/dequantize.c"), dtype, Some(kind));
        let (key, threads) =
            (smallvec![kind as u64, dtype as u64], x_sizes[2].next_multiple_of(GROUP) + out.numel() / 8);
        call.input(x).sizes(x_sizes);
        call.launch(Key::Other("dequantize", key), format_args!("dequantize_{kind}"), &write, threads, None)
    }
}
