//! Brings arrays of any layout into the form that the kernels take, and lays out what they write.

use super::problem::is_aligned;
use crate::backend::Array;
use crate::backend::gpu::Gpu;
use crate::backend::gpu::terms::in_batches;
use crate::dtype::DType;
use crate::error::Result;
use crate::layout::{Dims, Layout};
use crate::sort::sort_few;

/// The size of the axis `back` places before the last, which is 1 if there is none.
pub fn size_from_end(shape: &[usize], back: usize) -> usize {
    shape.iter().rev().nth(back).copied().unwrap_or(1)
}

/// The first `count` columns.
pub fn columns(x: &Array, count: usize) -> Array {
    x.view(x.layout().slice(x.shape().len() - 1, 0, count, 1))
}

/// `x` as `[batches, heads, rows, columns]`, [aligned](is_aligned). It is copied only if it has to be, and then without
/// what it repeats. Columns are padded with zeros.
pub fn as_tensor(gpu: &'static Gpu, x: &Array, batch: &[usize], heads: usize) -> Result<Array> {
    let [rows, count] = [1, 0].map(|back| size_from_end(x.shape(), back));
    let (mut x, padded) = (x.clone(), count.next_multiple_of(8));
    if !is_aligned(&x) {
        let distinct = x.unbroadcast()?;
        let shape = [&distinct.shape()[..x.shape().len() - 1], &[padded]].concat();
        x = match padded == count {
            true => Array::on_gpu(gpu, x.kind(), &shape)?,
            false => Array::zeros_on(gpu.device, x.kind(), &shape)?,
        };
        gpu.copy(&distinct, &columns(&x, count))?;
    }
    let whole = Dims::from_iter(batch.iter().copied().chain([heads, rows, padded]));
    x.broadcast_to(&whole)?.reshape(&[batch.iter().product(), heads, rows, padded])
}

/// A bias as [`Problem`](super::problem::Problem) holds it.
pub fn as_bias(bias: &Array, batch: &[usize], dtype: DType) -> Result<Array> {
    let mut bias = if bias.dtype() == dtype { bias.clone() } else { bias.cast(DType::Float32)? };
    if size_from_end(bias.shape(), 0) > 1 && bias.layout().stride_from_end(0) != 1 {
        bias = bias.copied()?;
    }
    in_batches(&bias, batch)
}

/// Room for the gradients of these tensors, each laid out as its tensor is. Those that are the parts of one packed
/// projection get the parts of one array, which the backward pass of the split then finds already joined.
pub fn room_for_gradients(gpu: &'static Gpu, inputs: &[Array]) -> Result<Vec<Array>> {
    let mut gradients = vec![None; inputs.len()];
    for (first, input) in inputs.iter().enumerate() {
        if gradients[first].is_some() {
            continue;
        }
        let mut parts = Dims::from_iter((first..inputs.len()).filter(|&i| inputs[i].buffer_id() == input.buffer_id()));
        sort_few(&mut parts, |&i| inputs[i].layout().offset());
        if let Some(whole) = packed(parts.iter().map(|&i| inputs[i].layout())) {
            let room = Array::on_gpu(gpu, input.kind(), whole.shape())?;
            for (i, layout) in parts.iter().map(|&i| (i, inputs[i].layout())) {
                let offset = layout.offset() - whole.offset();
                gradients[i] =
                    Some(room.view(Layout::strided(layout.shape().into(), layout.strides().into(), offset)?));
            }
        } else {
            let order = input.layout().memory_order().unwrap_or_else(|| (0..4).collect());
            gradients[first] = Some(Array::on_gpu_in(gpu, input.kind(), input.shape(), &order)?);
        }
    }
    Ok(gradients.into_iter().flatten().collect())
}

/// The contiguous matrix of which these are the columns, from left to right, if there is one.
fn packed<'a>(parts: impl Iterator<Item = &'a Layout>) -> Option<Layout> {
    let as_matrix = |part: &Layout| {
        let part = part.memory_order().map_or_else(|| part.clone(), |order| part.permute(&order));
        let axes = part.shape().iter().zip(part.strides()).rev().filter(|(size, _)| **size > 1);
        let mut run = 1;
        for (size, &stride) in axes {
            if stride != run {
                break;
            }
            run *= size;
        }
        part.reshape(&[part.numel() / run, run]).ok()?
    };
    let matrices = parts.map(as_matrix).collect::<Option<Vec<_>>>()?;
    Layout::joined(&Vec::from_iter(&matrices), 1).filter(Layout::is_contiguous)
}
