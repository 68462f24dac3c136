//! The loops over a tile of rows that fold, add up or broadcast.

use crate::backend::cpu::reduce::lanes::{Greatest, Join, Maximum, Minimum, Sum, fold_run};
use crate::backend::cpu::vectorize::{Vectorized, up_to_avx2, vectorize};
use crate::dtype::arithmetic::Arithmetic;
use crate::dtype::convert::convert;
use crate::dtype::level::{Baseline, Isa};
use crate::dtype::{DType, Element, Table, table};
use crate::formula::Across;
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

/// Writes one element for each row. Only a sum of floats takes products, and only `Max` and `Min` need a column.
pub fn fold_loop(across: Across, dtype: DType, of_products: bool) -> TileLoop {
    static SUMS: Table<TileLoop> = table!(Number, |T| fold::<Sum, <<T as Element>::Sum as Element>::Compute, 0>);
    static MAXIMA: Table<TileLoop> = table!(Ordered, |T| fold::<Maximum, <T as Element>::Compute, 0>);
    static MINIMA: Table<TileLoop> = table!(Ordered, |T| fold::<Minimum, <T as Element>::Compute, 1>);
    match (across, dtype) {
        (Across::Sum, DType::Float32) if of_products => dot::<f32>,
        (Across::Sum, DType::Float64) if of_products => dot::<f64>,
        (Across::Sum, _) => *SUMS.at(dtype),
        (Across::Max | Across::Any, _) => *MAXIMA.at(dtype),
        (Across::Min | Across::All, _) => *MINIMA.at(dtype),
        (Across::Peak, DType::Float32) => fold::<Greatest, f32, -1>,
        (Across::Peak, _) => fold::<Greatest, f64, -1>,
        (Across::Mean, _) => unreachable!("a schedule has none"),
    }
}

/// Only `fold` and `dot` make one, under the contract of a [`TileLoop`].
struct Fold<J, T>(Terms, PhantomData<(J, T)>);
struct Dot<T>(Terms, PhantomData<T>);

/// An empty row gives `EMPTY`, where -1 stands for negative infinity.
unsafe fn fold<J: Join<T>, T: Element, const EMPTY: i8>(terms: Terms) {
    if terms.columns == 0 {
        let empty: T = convert(if EMPTY < 0 { f32::NEG_INFINITY } else { EMPTY.into() });
        // SAFETY: the caller's.
        (0..terms.rows).for_each(|row| unsafe { terms.to.at::<T>(row).write(empty) });
    } else if const { T::DTYPE.is_float() } {
        vectorize(Fold::<J, T>(terms, PhantomData));
    } else {
        Fold::<J, T>(terms, PhantomData).run::<Baseline>();
    }
}

unsafe fn dot<T: Element + Arithmetic>(terms: Terms) {
    // SAFETY: the caller's.
    if terms.columns == 0 { unsafe { fold::<Sum, T, 0>(terms) } } else { vectorize(Dot::<T>(terms, PhantomData)) }
}

/// Folds the terms `at(row, column)`.
#[inline(always)]
unsafe fn each_row<J: Join<T>, T: Element>(terms: Terms, at: impl Fn(usize, usize) -> T) {
    let Terms { to, rows, columns, .. } = terms;
    let mut first = 0;
    // SAFETY: the caller's.
    unsafe {
        // A short row is one chain of joins, so several go side by side.
        while columns < 16 && first + 8 <= rows {
            let mut totals = [T::default(); 8];
            (0..8).for_each(
                #[inline(always)]
                |r| totals[r] = J::neutral(at(first + r, 0)),
            );
            for column in 0..columns {
                (0..8).for_each(
                    #[inline(always)]
                    |r| totals[r] = J::join(totals[r], at(first + r, column)),
                );
            }
            (0..8).for_each(
                #[inline(always)]
                |r| to.at::<T>(first + r).write(totals[r]),
            );
            first += 8;
        }
        for row in first..rows {
            to.at::<T>(row).write(fold_run::<J, T>(
                columns,
                #[inline(always)]
                |column| at(row, column),
            ));
        }
    }
}

impl<J: Join<T>, T: Element> Vectorized for Fold<J, T> {
    type Output = ();

    #[inline(always)]
    fn run<I: Isa>(self) {
        let a = self.0.a;
        // SAFETY: the contract of a `TileLoop`.
        unsafe {
            each_row::<J, T>(
                self.0,
                #[inline(always)]
                |row, column| a.at::<T>(row).add(column).read(),
            )
        }
    }
}

impl<T: Element + Arithmetic> Vectorized for Dot<T> {
    type Output = ();

    #[inline(always)]
    fn run<I: Isa>(self) {
        let Terms { a, b, .. } = self.0;
        // SAFETY: the contract of a `TileLoop`.
        unsafe {
            each_row::<Sum, T>(
                self.0,
                #[inline(always)]
                |row, column| a.at::<T>(row).add(column).read().times(b.at::<T>(row).add(column).read()),
            )
        }
    }
}

/// Adds each term to its total, of the dtype `to`. Rows may share their totals. Complex numbers go as pairs of floats.
pub fn add_loop(from: DType, to: DType) -> TileLoop {
    match (from.part(), to.part()) {
        (DType::Float32, DType::Float32) => |terms| up_to_avx2(Add::<f32, f32>(terms, PhantomData)),
        (DType::Float32, DType::Float64) => |terms| up_to_avx2(Add::<f32, f64>(terms, PhantomData)),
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
            unsafe { self.columns::<1>(rows.clone(), self.columns::<8>(rows.clone(), self.columns::<32>(rows, 0))) };
        }
    }
}

/// Fills each row of `to` with the one element of that row of `a`. It may write 32 bytes past a row's end, which is why
/// it goes in order.
pub fn broadcast_loop(size: usize) -> TileLoop {
    struct Spread<const SIZE: usize, const N: usize>(Terms);

    impl<const SIZE: usize, const N: usize> Vectorized for Spread<SIZE, N> {
        type Output = ();

        #[inline(always)]
        fn run<I: Isa>(self) {
            let Terms { a, to, rows, columns, .. } = self.0;
            for row in 0..rows {
                // SAFETY: the contract of a `TileLoop`.
                unsafe {
                    let (run, mut at) = ([a.at::<[u8; SIZE]>(row).read(); N], to.at::<[[u8; SIZE]; N]>(row));
                    let end = at.byte_add(columns * SIZE);
                    while at < end {
                        at.write(run);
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
