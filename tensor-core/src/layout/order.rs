//! The order in which a tensor's axes lie in memory. An order lists the axes from the outermost to the innermost.

use super::{Dims, Layout, count};
use crate::error::Result;

impl Layout {
    /// Without gaps and from the start of a buffer, with its axes in this order.
    pub fn in_order(shape: &[usize], order: &[usize]) -> Result<Layout> {
        count(shape)?;
        let (mut strides, mut step) = (Dims::from_slice(shape), 1);
        for &axis in order.iter().rev() {
            step *= std::mem::replace(&mut strides[axis], step).max(1);
        }
        Layout::strided(Dims::from_slice(shape), strides, 0)
    }

    /// The order of `[batch, channels, ..]` that has the channels innermost.
    pub fn channels_last_order(rank: usize) -> Dims {
        [0].into_iter().chain(2..rank).chain([1]).collect()
    }

    /// The order of the axes, unless that is row-major or elements repeat. Axes of size 1 keep their places.
    pub fn memory_order(&self) -> Option<Dims> {
        if self.contiguous || !self.is_disjoint() {
            return None;
        }
        let places = || (0..self.shape.len()).filter(|&axis| self.shape[axis] > 1);
        let (mut sorted, mut order): (Dims, Dims) = (places().collect(), (0..self.shape.len()).collect());
        crate::sort::sort_few(&mut sorted, |&axis| std::cmp::Reverse(self.strides[axis]));
        places().zip(sorted).for_each(|(place, axis)| order[place] = axis);
        (!order.is_sorted()).then_some(order)
    }

    /// Whether the elements follow each other without gaps when the axes are walked in this order.
    pub fn is_dense_in(&self, order: &[usize]) -> bool {
        self.permute(order).contiguous
    }
}

/// The place of each axis in `order`, which is the permutation that undoes it.
pub fn inverse_order(order: &[usize]) -> Dims {
    let mut inverse = Dims::from_slice(order);
    order.iter().enumerate().for_each(|(place, &axis)| inverse[axis] = place);
    inverse
}

/// The [order](Layout::memory_order) that an elementwise result of `shape` takes from its operands: that of the first
/// which is not broadcast. But one with its channels last goes before any other, so that a model which has converted
/// its images does not convert them back.
pub fn result_order<'a>(shape: &[usize], operands: impl Iterator<Item = &'a Layout>) -> Option<Dims> {
    let mut first = None;
    for layout in operands.filter(|layout| super::same_shape(layout.shape(), shape) && layout.is_disjoint()) {
        let order = layout.memory_order();
        if order.is_some() && shape.len() > 2 && layout.stride_from_end(shape.len() - 2) == 1 {
            return order;
        }
        first.get_or_insert(order);
    }
    first.flatten()
}
