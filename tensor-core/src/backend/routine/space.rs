//! The fewest axes that walk the operands of a routine together.

use crate::layout::{Dims, Layout};
use smallvec::SmallVec;

/// Its first axis runs along a row. The others, of which there is one at least, go outwards.
pub struct Space {
    pub sizes: Dims,
    /// For each axis, those of all operands.
    strides: SmallVec<[usize; 32]>,
    operands: usize,
}

/// A layout that broadcasts to the shape, and whether it lacks the last axis. `None` is one value.
pub type Laid<'a> = Option<(&'a Layout, bool)>;

impl Space {
    /// With no axes yet.
    pub fn empty(operands: usize) -> Space {
        Space { sizes: Dims::new(), strides: SmallVec::new(), operands }
    }

    /// If it `has_rows`, the last axis of `shape` stays as it is.
    pub fn new(shape: &[usize], operands: &[Laid], has_rows: bool) -> Space {
        let mut space = Space::empty(operands.len());
        for (back, &size) in shape.iter().rev().enumerate() {
            let is_row = has_rows && back == 0;
            let stride = |operand: &Laid| {
                operand
                    .and_then(|(layout, lacks)| Some(layout.stride_from_end(back.checked_sub(lacks.into())?)))
                    .unwrap_or(0)
            };
            let last = space.sizes.len().checked_sub(1).filter(|&last| last >= has_rows.into());
            let goes_on = |&last: &usize| {
                operands
                    .iter()
                    .enumerate()
                    .all(|(k, next)| space.stride(last, k).checked_mul(space.sizes[last]) == Some(stride(next)))
            };
            match last.filter(goes_on) {
                _ if size == 1 && !is_row => {}
                Some(last) => space.sizes[last] *= size,
                None => space.push(size, operands.iter().map(stride)),
            }
        }
        while space.sizes.len() < 2 {
            space.push(1, operands.iter().map(|_| 0));
        }
        space
    }

    /// Adds an outermost axis.
    pub fn push(&mut self, size: usize, strides: impl Iterator<Item = usize>) {
        self.sizes.push(size);
        self.strides.extend(strides);
    }

    #[inline]
    pub fn stride(&self, axis: usize, operand: usize) -> usize {
        self.strides[axis * self.operands + operand]
    }

    /// The elements of a row.
    pub fn len(&self) -> usize {
        self.sizes[0]
    }

    pub fn rows(&self) -> usize {
        self.sizes[1..].iter().product()
    }

    pub fn swap(&mut self, a: usize, b: usize) {
        self.sizes.swap(a, b);
        (0..self.operands).for_each(|k| self.strides.swap(a * self.operands + k, b * self.operands + k));
    }

    /// Whether an operand stays where it is along an axis that has more places than one.
    pub fn repeats(&self, axis: usize, operand: usize) -> bool {
        self.sizes[axis] != 1 && self.stride(axis, operand) == 0
    }
}
