//! The sums of absolute differences between two sets of points.

use super::{GRAIN, Lane, vectorized};
use crate::backend::Array;
use crate::backend::cpu::threads;
use crate::dtype::{Element, Table, table};
use crate::error::Result;

/// From `[batch, m, d]` and, transposed, `[batch, d, n]` to `[batch, m, n]`. Neither is empty.
pub type Manhattan = fn(&Array, &Array) -> Result<Array>;

pub static KERNELS: Table<Manhattan> = table!(Float, |T| manhattan::<<T as Element>::Compute>);

/// The coordinates that are added up before their sum joins the total, which keeps a long sum accurate.
const BLOCK: usize = 64;

fn manhattan<F: Lane>(points: &Array, others: &Array) -> Result<Array> {
    let (points, others) = (points.contiguous()?, others.contiguous()?);
    let ([batch, m, d], n) = (points.shape().try_into().expect("it has three axes"), others.shape()[2]);
    let mut result = Array::zeros(points.kind(), &[batch, m, n])?;
    threads::for_parts(result.data_mut::<F>().expect("the array is new"), n, GRAIN.div_ceil(d), &|first, part| {
        for (row, totals) in (first..).zip(part.chunks_mut(n)) {
            from_point(&points.data()[row * d..][..d], &others.data()[row / m * d * n..][..d * n], totals);
        }
    });
    Ok(result)
}

vectorized! {
    up_to_avx2;
    fn from_point<'a, F, I>(point: &'a [F], others: &'a [F], totals: &'a mut [F]) {
        let n = totals.len();
        for (part, totals) in totals.chunks_mut(256).enumerate() {
            for (point, others) in point.chunks(BLOCK).zip(others.chunks(BLOCK * n)) {
                let sums = &mut [F::ZERO; 256][..totals.len()];
                for (&x, others) in point.iter().zip(others.chunks(n)) {
                    for (sum, &y) in sums.iter_mut().zip(&others[part * 256..]) {
                        *sum = *sum + if x > y { x - y } else { y - x };
                    }
                }
                totals.iter_mut().zip(sums).for_each(|(total, sum)| *total = *total + *sum);
            }
        }
    }
}
