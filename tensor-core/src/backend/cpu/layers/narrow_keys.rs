//! Attention to keys and values of a narrower dtype than the queries have, as a half-precision cache holds them.

use super::attention::{Attention, KERNELS};
use crate::backend::Array;
use crate::backend::cpu::threads;
use crate::error::Result;
use crate::layout::{Dims, Layout};

/// With more queries than this, widening all keys at once costs little beside the products.
pub const FEW_QUERIES: usize = 128;

/// Each head is widened just before it is read, so the wide copy stays in the processor's cache.
pub fn attend(job: &Attention) -> Result<Array> {
    let (shape, dtype) = (job.query.shape(), job.query.dtype());
    let one = |head: usize| {
        let of = |array: &Array| matrix(array, head);
        let (key, value) = (&of(job.key)?.cast(dtype)?, &of(job.value)?.cast(dtype)?);
        let (query, bias, keep) = (&of(job.query)?, job.bias.map(of).transpose()?, job.keep.map(of).transpose()?);
        (KERNELS.at(dtype).forward)(&Attention { query, key, value, bias: bias.as_ref(), keep: keep.as_ref(), ..*job })
    };
    let (rows, width) = (&shape[..shape.len() - 1], job.value.shape()[shape.len() - 1]);
    let each = rows[rows.len() - 1] * width * dtype.size();
    Array::from_bytes_with(job.query.kind(), &[rows, &[width]].concat(), |all| {
        threads::try_parts(all, each, 1, |first, part| {
            for (head, to) in (first..).zip(part.chunks_exact_mut(each)) {
                to.copy_from_slice(one(head)?.bytes().expect("one matrix is contiguous"));
            }
            Ok(())
        })
    })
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
