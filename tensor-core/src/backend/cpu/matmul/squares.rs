//! The tiles of a bf16 product for Arm's BFMMLA, which multiplies two rows by two columns, four terms deep.

use super::loops::Wide;
use super::tiles::Tiles;
use super::view::View;
use crate::backend::cpu::memory::load;

/// A vector of four f32, which holds a square of sums row by row, or two words of four bf16.
pub trait SquareProduct: Wide<Lane = f32> {
    /// Adds the products of each word of `rows` with each word of `columns`.
    ///
    /// # Safety
    /// The CPU has the instruction.
    unsafe fn add_square(self, rows: Self, columns: Self) -> Self;
}

/// As [`tiles`](super::tiles::tiles), with `R` pairs of rows. The elements of `a` and `b` are words.
///
/// # Safety
/// As for that loop.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
pub unsafe fn tiles<V: SquareProduct, const R: usize, const C: usize>(job: &Tiles, start: usize, end: usize) {
    let &Tiles { depth, panels, a, b, runs, .. } = job;
    // SAFETY: every access is within the extents that `Tiles` states.
    unsafe {
        for top in (start..end).step_by(2 * R) {
            let mut a_rows = [[a.start; 2]; R];
            for i in 0..R {
                a_rows[i] = job.a_rows::<2>(top + 2 * i);
            }
            for panel in 0..panels {
                let (mut sums, mut b_row) = ([[[V::zero(); 2]; C]; R], b.at::<V>(0, panel));
                for &run in runs {
                    for p in 0..depth {
                        let mut rows = [V::zero(); R];
                        for i in 0..R {
                            let words =
                                a_rows[i].map(|start| load::<u64>(View { start, ..a }.shifted(run).at::<u8>(0, p)));
                            rows[i] = load(words.as_ptr());
                        }
                        for j in 0..2 * C {
                            let columns = load(b_row.add(j));
                            for i in 0..R {
                                sums[i][j / 2][j % 2] = sums[i][j / 2][j % 2].add_square(rows[i], columns);
                            }
                        }
                        b_row = b_row.wrapping_byte_offset(b.row);
                    }
                }
                let sums: [[[[u64; 2]; 2]; C]; R] = load(sums.as_ptr());
                for i in 0..(end - top).min(2 * R) {
                    let row = sums[i / 2].map(|[left, right]| load::<V>([left[i % 2], right[i % 2]].as_ptr()));
                    job.store::<V, 1, C>([row], top + i, panel);
                }
            }
        }
    }
}
