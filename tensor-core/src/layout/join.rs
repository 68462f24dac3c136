//! Finds the whole of which some views are the parts.

use super::{Dims, Layout};

impl Layout {
    /// The layout that gives `parts` when it is cut along `axis`, if there is one. No part may be empty.
    pub fn joined(parts: &[&Layout], axis: usize) -> Option<Layout> {
        let first = parts.first()?;
        let (mut shape, mut strides) = (Dims::from_slice(&first.shape), Dims::from_slice(&first.strides));
        shape[axis] = parts.iter().try_fold(0usize, |total, part| total.checked_add(part.shape[axis]))?;
        // The stride of an axis with one position says nothing.
        if let (1, Some(second)) = (first.shape[axis], parts.get(1)) {
            strides[axis] = second.offset.checked_sub(first.offset)?;
        }
        let mut offset = first.offset;
        for part in parts {
            let agrees = |at: usize| {
                (at == axis || part.shape[at] == shape[at]) && (part.shape[at] == 1 || part.strides[at] == strides[at])
            };
            if part.numel == 0 || part.offset != offset || !(0..shape.len()).all(agrees) {
                return None;
            }
            offset = offset.checked_add(strides[axis].checked_mul(part.shape[axis])?)?;
        }
        Layout::strided(shape, strides, first.offset).ok()
    }
}
