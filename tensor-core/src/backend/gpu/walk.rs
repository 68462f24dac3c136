//! The fewest axes that walk several layouts together.

use crate::layout::{Dims, Layout};
use smallvec::{SmallVec, smallvec};

pub struct Walk {
    /// Innermost first. There is one at least.
    pub sizes: Dims,
    /// Those of each layout.
    pub strides: SmallVec<[Dims; 4]>,
}

impl Walk {
    /// Walks the axes of `shape` in row-major order, leaving out the last `skipped` of each layout. `None` is one value.
    pub fn new<'a>(shape: &[usize], layouts: impl Iterator<Item = Option<&'a Layout>>, skipped: usize) -> Walk {
        let layouts: SmallVec<[_; 4]> = layouts.collect();
        let mut walk = Walk { sizes: Dims::new(), strides: smallvec![Dims::new(); layouts.len()] };
        for (back, &size) in shape.iter().rev().enumerate().filter(|(_, size)| **size != 1) {
            let strides =
                layouts.iter().map(|layout| layout.map_or(0, |layout| layout.stride_from_end(back + skipped)));
            let goes_on = |run: usize| {
                strides.clone().zip(&walk.strides).all(|(next, own)| own[own.len() - 1].checked_mul(run) == Some(next))
            };
            match walk.sizes.last_mut() {
                Some(run) if goes_on(*run) => *run *= size,
                _ => {
                    walk.sizes.push(size);
                    walk.strides.iter_mut().zip(strides).for_each(|(own, next)| own.push(next));
                }
            }
        }
        walk.pad(1);
        walk
    }

    /// Adds outer axes of size 1, up to `rank`.
    pub fn pad(&mut self, rank: usize) {
        let rank = rank.max(self.sizes.len());
        self.sizes.resize(rank, 1);
        self.strides.iter_mut().for_each(|strides| strides.resize(rank, 0));
    }
}
