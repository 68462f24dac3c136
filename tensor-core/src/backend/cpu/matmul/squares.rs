//! The tiles of a bf16 product for Arm's BFMMLA, which multiplies two rows by two columns, four terms deep.

use super::loops::{Tiles, Wide};
use crate::backend::cpu::memory::load;
use crate::backend::cpu::simd::Access;

/// A vector of four f32, which holds a square of sums row by row, or two words of four bf16.
pub trait SquareProduct: Wide<Lane = f32> {
    /// Adds the products of each word of `rows` with each word of `columns`.
    ///
    /// # Safety
    /// The CPU has the instruction.
    unsafe fn add_square(self, rows: Self, columns: Self) -> Self;
}

/// As [`tiles`](super::loops::tiles), with `R` pairs of rows. The elements of `a` and `b` are words.
///
/// # Safety
/// As for that loop.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
pub unsafe fn tiles<V: SquareProduct, const R: usize, const C: usize>(job: &Tiles, start: usize, end: usize) {
    let &Tiles { cols, depth, panels, a, b, c, addend, .. } = job;
    // SAFETY: every access is within the extents that `Tiles` states.
    unsafe {
        for top in (start..end).step_by(2 * R) {
            for panel in 0..panels {
                let mut sums = [[[V::zero(); 2]; C]; R];
                for p in 0..depth {
                    let mut rows = [V::zero(); R];
                    for i in 0..R {
                        // A row past the end repeats the last one, and is not stored.
                        let words =
                            [top + 2 * i, (top + 2 * i + 1).min(end - 1)].map(|row| load::<u64>(a.at::<u8>(row, p)));
                        rows[i] = load(words.as_ptr());
                    }
                    for j in 0..2 * C {
                        let columns = load(b.at::<V>(p, panel).add(j));
                        for i in 0..R {
                            sums[i][j / 2][j % 2] = sums[i][j / 2][j % 2].add_square(rows[i], columns);
                        }
                    }
                }
                let sums: [[[[u64; 2]; 2]; C]; R] = load(sums.as_ptr());
                for row in top..end.min(top + 2 * R) {
                    for (j, [left, right]) in sums[(row - top) / 2].iter().enumerate() {
                        let (column, count) = (panel * cols + 4 * j, (cols - 4 * j).min(4));
                        let mut sum: V = load([left[(row - top) % 2], right[(row - top) % 2]].as_ptr());
                        if let Some(addend) = addend {
                            sum = sum.add(<V as Access<f32>>::load_first(addend.at(row, column), count));
                        }
                        sum.store_first(c.at::<f32>(row, column), count);
                    }
                }
            }
        }
    }
}
