//! The sum of squares, for a norm.

use crate::backend::Array;
use crate::backend::cpu::threads;
use crate::backend::cpu::vectorize::{Vectorized, vectorize};
use crate::dtype::DType;
use crate::dtype::level::Isa;

/// Of a contiguous array of f32 or f64.
pub fn sum_of_squares(array: &Array) -> f64 {
    if array.dtype() == DType::Float32 { summed(array.data::<f32>()) } else { summed(array.data::<f64>()) }
}

/// In f64, where the square of an f32 can't overflow, and in fixed blocks, so that threads change nothing.
fn summed<F: Copy + Into<f64> + Sync>(values: &[F]) -> f64 {
    const BLOCK: usize = 1 << 15;
    let mut sums = vec![0.0; values.len().div_ceil(BLOCK)];
    threads::for_parts(&mut sums, 1, 1, &|first, sums| {
        for (sum, block) in sums.iter_mut().zip(values[first * BLOCK..].chunks(BLOCK)) {
            *sum = vectorize(Squares(block));
        }
    });
    sums.iter().sum()
}

struct Squares<'a, F>(&'a [F]);

impl<F: Copy + Into<f64>> Vectorized for Squares<'_, F> {
    type Output = f64;

    #[inline(always)]
    fn run<I: Isa>(self) -> f64 {
        let (whole, rest) = self.0.as_chunks::<32>();
        let mut lanes = [0.0; 32];
        for chunk in whole {
            for (lane, &x) in lanes.iter_mut().zip(chunk) {
                *lane += x.into() * x.into();
            }
        }
        lanes.iter().sum::<f64>() + rest.iter().map(|&x| x.into() * x.into()).sum::<f64>()
    }
}
