//! A seeded generator, and the slow, plain definition of what it means to move elements.

use std::panic::{AssertUnwindSafe, catch_unwind};
use tensor_core::prelude::*;

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((z ^ (z >> 31)) % limit as u64) as usize
    }

    pub fn pick<V: Copy>(&mut self, options: &[V]) -> V {
        options[self.below(options.len())]
    }

    pub fn order(&mut self, rank: usize) -> Vec<usize> {
        let mut order: Vec<_> = (0..rank).collect();
        (1..rank).for_each(|i| order.swap(i, self.below(i + 1)));
        order
    }

    /// Whole numbers in `0..limit`.
    pub fn integers(&mut self, shape: &[usize], limit: usize) -> Tensor<i64> {
        Tensor::from_vec((0..shape.iter().product()).map(|_| self.below(limit) as i64).collect(), shape)
    }

    /// The same values, in memory with an offset, gaps and any order of the axes.
    pub fn scrambled<T: Element>(&mut self, x: &Tensor<T>) -> Tensor<T> {
        let order = self.order(x.rank());
        let inverse: Vec<_> = (0..x.rank()).map(|axis| order.iter().position(|&from| from == axis).unwrap()).collect();
        let stored = x.permute(&order).contiguous();
        let axis = self.pick(&[0, -1]);
        Tensor::stack(&[stored.zeros_like(), stored], axis).select(axis, 1).permute(inverse)
    }
}

/// 0, 1, 2 and so on.
pub fn counting(shape: &[usize]) -> Tensor<i64> {
    Tensor::from_vec((0..shape.iter().product::<usize>() as i64).collect(), shape)
}

/// Calls `visit` with each position of `shape`, in row-major order.
pub fn for_positions(shape: &[usize], mut visit: impl FnMut(&[usize])) {
    let mut position = vec![0; shape.len()];
    for _ in 0..shape.iter().product() {
        visit(&position);
        for axis in (0..shape.len()).rev() {
            position[axis] = (position[axis] + 1) % shape[axis];
            if position[axis] > 0 {
                break;
            }
        }
    }
}

/// The row-major index of `position`, with `at` in the place of its `axis`.
pub fn flat(shape: &[usize], position: &[usize], axis: usize, at: usize) -> usize {
    (0..shape.len()).fold(0, |flat, i| flat * shape[i] + if i == axis { at } else { position[i] })
}

#[track_caller]
pub fn assert_holds<T: Element>(x: Tensor<T>, shape: &[usize], values: &[T]) {
    assert_eq!((x.shape(), &x.to_vec()[..]), (shape, values));
}

/// The result, or the message of the panic.
pub fn attempt<R>(work: impl FnOnce() -> R) -> Result<R, String> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|panic| match panic.downcast::<String>() {
        Ok(message) => *message,
        Err(other) => other.downcast_ref::<&str>().copied().unwrap_or_default().to_owned(),
    })
}
