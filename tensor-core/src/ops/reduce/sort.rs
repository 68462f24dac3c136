//! Sorting. The values are gathered by their positions, and get their gradient from that.

use super::Reduction;
use crate::autograd::Op;
use crate::error::{Result, bail};
use crate::kernel::reduce;
use crate::layout::{Dims, axis_index};
use crate::ops::Primitive;
use crate::tensor::Raw;

#[track_caller]
pub fn argsort(op: &'static str, x: &Raw, axis: i128, descending: bool, count: Option<usize>) -> Result<Raw> {
    let axis = axis_index(op, axis, x.shape())?;
    let len = x.shape()[axis];
    if let Some(count) = count.filter(|&count| count > len) {
        bail!(Shape, "{op}: can't take {count} elements from axis {axis} of shape {:?}", x.shape());
    }
    let mut order: Dims = (0..x.rank()).collect();
    order.swap(axis, x.rank() - 1);
    let rows = x.array.view(x.array.layout().permute(&order)).contiguous()?;
    let positions = reduce::argsort(&rows, count.unwrap_or(len), descending)?;
    let positions = positions.view(positions.layout().permute(&order)).contiguous()?;
    let primitive = || Primitive::Reduction(Reduction::Argsort { axis, descending, count });
    Ok(Op::new(op, &[x]).traced_as(primitive).finish_untracked(positions))
}
