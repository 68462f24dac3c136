//! The loops over a tile of rows that add it to totals, broadcast into it, or move every other element.

use crate::backend::cpu::vectorize::{Vectorized, up_to_avx2, vectorize};
use crate::dtype::arithmetic::Arithmetic;
use crate::dtype::convert::convert;
use crate::dtype::level::{Baseline, Isa};
use crate::dtype::{DType, Element};
use std::marker::PhantomData;

/// The first element of a tile, and the bytes to the next row. The elements of a row are adjacent.
#[derive(Clone, Copy)]
pub struct Place {
    pub start: *mut u8,
    pub row: usize,
}

impl Place {
    pub const NOWHERE: Place = Place { start: std::ptr::null_mut(), row: 0 };

    #[inline(always)]
    pub fn at<T>(self, row: usize) -> *mut T {
        self.start.wrapping_add(row.wrapping_mul(self.row)).cast()
    }
}

/// The work on the elements of `a`, or on their products with those of `b` unless that is `NOWHERE`.
#[derive(Clone, Copy)]
pub struct Terms {
    pub a: Place,
    pub b: Place,
    pub to: Place,
    pub rows: usize,
    pub columns: usize,
}

/// # Safety
/// `a` and `b` are tiles of the dtype that it is for, and `to` has what it writes.
pub type TileLoop = unsafe fn(Terms);

/// Adds each term to its total, of the dtype `to`. Rows may share their totals. Complex numbers go as pairs of floats.
pub fn add_loop(from: DType, to: DType) -> TileLoop {
    match (from.part(), to.part()) {
        (DType::Float32, DType::Float32) => |terms| vectorize(Add::<f32, f32>(terms, PhantomData)),
        (DType::Float32, DType::Float64) => |terms| vectorize(Add::<f32, f64>(terms, PhantomData)),
        (DType::Float64, DType::Float64) => |terms| up_to_avx2(Add::<f64, f64>(terms, PhantomData)),
        _ => unreachable!("only gradients are summed"),
    }
}

struct Add<T, A>(Terms, PhantomData<(T, A)>);

impl<T: Element + Arithmetic, A: Element + Arithmetic> Add<T, A> {
    /// Adds up `rows`, `N` columns at a time from `column` on, and returns the first column that is left.
    #[inline(always)]
    unsafe fn columns<const N: usize>(&self, rows: std::ops::Range<usize>, mut column: usize) -> usize {
        let Terms { a, b, to, columns, .. } = self.0;
        // SAFETY: the contract of a `TileLoop`.
        unsafe {
            while column + N <= columns {
                let mut sums = [T::default(); N];
                for row in rows.clone() {
                    let mut terms = a.at::<T>(row).add(column).cast::<[T; N]>().read();
                    if !b.start.is_null() {
                        let factors = b.at::<T>(row).add(column).cast::<[T; N]>().read();
                        (0..N).for_each(
                            #[inline(always)]
                            |l| terms[l] = terms[l].times(factors[l]),
                        );
                    }
                    (0..N).for_each(
                        #[inline(always)]
                        |l| sums[l] = sums[l].plus(terms[l]),
                    );
                }
                let totals = &mut *to.at::<A>(rows.start).add(column).cast::<[A; N]>();
                (0..N).for_each(
                    #[inline(always)]
                    |l| totals[l] = totals[l].plus(convert(sums[l])),
                );
                column += N;
                // Keeps the loop vectoriser from gathering across vectors that are whole already.
                std::hint::black_box(());
            }
        }
        column
    }
}

impl<T: Element + Arithmetic, A: Element + Arithmetic> Vectorized for Add<T, A> {
    type Output = ();

    #[inline(always)]
    fn run<I: Isa>(self) {
        let together = if self.0.to.row == 0 { 16 } else { 1 };
        for first in (0..self.0.rows).step_by(together) {
            let rows = first..self.0.rows.min(first + together);
            // SAFETY: the contract of a `TileLoop`.
            unsafe { self.columns::<1>(rows.clone(), self.columns::<8>(rows.clone(), self.columns::<64>(rows, 0))) };
        }
    }
}

/// Fills each row of `to` with the one element of that row of `a`. It may write 64 bytes past a row's end, which is why
/// it goes in order.
pub fn broadcast_loop(size: usize) -> TileLoop {
    struct Spread<const SIZE: usize, const N: usize>(Terms);

    impl<const SIZE: usize, const N: usize> Vectorized for Spread<SIZE, N> {
        type Output = ();

        #[inline(always)]
        fn run<I: Isa>(self) {
            let Terms { a, to, rows, columns, .. } = self.0;
            // SAFETY: the contract of a `TileLoop`.
            unsafe {
                let run = |row: usize| [a.at::<[u8; SIZE]>(row).read(); N];
                if columns <= N {
                    return (0..rows).for_each(|row| to.at::<[[u8; SIZE]; N]>(row).write(run(row)));
                }
                for row in 0..rows {
                    let (runs, mut at) = ([run(row); 2], to.at::<[[[u8; SIZE]; N]; 2]>(row));
                    let end = at.byte_add(columns.wrapping_mul(SIZE));
                    while at < end {
                        at.write(runs);
                        at = at.add(1);
                        std::hint::black_box(());
                    }
                }
            }
        }
    }
    match size {
        1 => |terms| up_to_avx2(Spread::<1, 32>(terms)),
        2 => |terms| Spread::<2, 16>(terms).run::<Baseline>(),
        4 => |terms| up_to_avx2(Spread::<4, 8>(terms)),
        8 => |terms| up_to_avx2(Spread::<8, 4>(terms)),
        _ => |terms| Spread::<16, 2>(terms).run::<Baseline>(),
    }
}

/// For elements of this size, if there are such loops: one that copies every other element of `a`, and one that writes
/// those of `a` and `b` by turns.
pub fn pair_loops(size: usize) -> Option<[TileLoop; 2]> {
    struct Pairs<T, const ZIPS: bool>(Terms, PhantomData<T>);

    impl<T: Copy, const ZIPS: bool> Vectorized for Pairs<T, ZIPS> {
        type Output = ();

        #[inline(always)]
        fn run<I: Isa>(self) {
            let Terms { a, b, to, rows, columns } = self.0;
            let bytes = columns * size_of::<T>();
            let is_one_run = match ZIPS {
                true => [a.row, b.row, to.row] == [bytes, bytes, 2 * bytes],
                false => [a.row, to.row] == [2 * bytes, bytes],
            };
            let (runs, len) = if is_one_run { (1, rows * columns) } else { (rows, columns) };
            for run in 0..runs {
                let (a, b, to, mut i) = (a.at::<T>(run), b.at::<T>(run), to.at::<T>(run), 0);
                while i < len {
                    // SAFETY: the contract of a `TileLoop`, where the tile of pairs has twice the columns.
                    unsafe {
                        if ZIPS {
                            to.cast::<[T; 2]>().add(i).write([a.add(i).read(), b.add(i).read()]);
                        } else {
                            to.add(i).write(a.cast::<[T; 2]>().add(i).cast::<T>().read());
                        }
                    }
                    i = i.wrapping_add(1);
                }
            }
        }
    }

    fn both<T: Copy>() -> [TileLoop; 2] {
        [
            |terms| up_to_avx2(Pairs::<T, false>(terms, PhantomData)),
            |terms| up_to_avx2(Pairs::<T, true>(terms, PhantomData)),
        ]
    }
    match size {
        2 => Some(both::<u16>()),
        4 => Some(both::<u32>()),
        _ => None,
    }
}
