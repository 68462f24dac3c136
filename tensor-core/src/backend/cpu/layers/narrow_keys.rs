//! Attention to keys and values of a narrower dtype than the queries have, as a half-precision cache holds them.

use super::attention::{Attention, KERNELS};
use crate::backend::Array;
use crate::backend::cpu::threads;
use crate::dtype::{DType, Element};
use crate::error::Result;
use crate::layout::{Dims, Layout};

/// Each head is widened just before it is read, so the wide copy stays in the processor's cache.
pub fn attend(job: &Attention) -> Result<Array> {
    if job.query.dtype() == DType::Float64 { by_head::<f64>(job) } else { by_head::<f32>(job) }
}

fn by_head<F: Element>(job: &Attention) -> Result<Array> {
    let (mut shape, last) = (Dims::from_slice(job.query.shape()), job.query.shape().len() - 1);
    shape[last] = job.value.shape()[last];
    let (mut result, each) = (Array::zeros(job.query.kind(), &shape)?, shape[last - 1] * shape[last]);
    threads::try_parts(result.data_mut::<F>().expect("the array is new"), each, 1, |first, part| {
        for (head, to) in (first..).zip(part.chunks_mut(each)) {
            let of = |array: &Array| matrix(array, head);
            let (query, key, value) = (&of(job.query)?, &of(job.key)?.cast(F::DTYPE)?, &of(job.value)?.cast(F::DTYPE)?);
            let (bias, keep) = (job.bias.map(of).transpose()?, job.keep.map(of).transpose()?);
            let one = Attention { query, key, value, bias: bias.as_ref(), keep: keep.as_ref(), ..*job };
            to.copy_from_slice((KERNELS.of::<F>().forward)(&one)?.data());
        }
        Ok(())
    })?;
    Ok(result)
}

fn matrix(array: &Array, mut head: usize) -> Result<Array> {
    let (layout, leading) = (array.layout(), array.shape().len() - 2);
    let mut offset = layout.offset();
    for (size, stride) in layout.shape()[..leading].iter().zip(layout.strides()).rev() {
        (offset, head) = (offset + head % size * stride, head / size);
    }
    let [shape, strides] = [layout.shape(), layout.strides()].map(|all| Dims::from_slice(&all[leading..]));
    Ok(array.view(Layout::strided(shape, strides, offset)?))
}
