//! Attention to keys and values of a narrower dtype than the queries have, as a half-precision cache holds them.

use super::attention::{Attention, KERNELS};
use crate::backend::Array;
use crate::backend::cpu::threads;
use crate::error::Result;
use crate::layout::{Dims, Layout};

/// Each head is widened just before it is read, so the wide copy stays in the processor's cache.
pub fn attend(job: &Attention) -> Result<Array> {
    let (shape, dtype) = (job.query.shape(), job.query.dtype());
    let leading = &shape[..shape.len() - 2];
    let mut heads: Vec<Option<Result<Array>>> = (0..leading.iter().product()).map(|_| None).collect();
    let one = |head: usize| {
        let of = |array: &Array| matrix(array, head);
        let (key, value) = (&of(job.key)?.cast(dtype)?, &of(job.value)?.cast(dtype)?);
        let (query, bias, keep) = (&of(job.query)?, job.bias.map(of).transpose()?, job.keep.map(of).transpose()?);
        (KERNELS.at(dtype).forward)(&Attention { query, key, value, bias: bias.as_ref(), keep: keep.as_ref(), ..*job })
    };
    threads::for_parts(&mut heads, 1, 1, &|first, part| {
        (first..).zip(part).for_each(|(head, result)| *result = Some(one(head)));
    });
    let heads = heads.into_iter().flatten().collect::<Result<Vec<Array>>>()?;
    let (queries, width) = (heads[0].shape()[0], heads[0].shape()[1]);
    let joined = Array::concatenate(job.query.kind(), &[heads.len() * queries, width], 0, &Vec::from_iter(&heads))?;
    joined.reshape(&[leading, &[queries, width]].concat())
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
