//! Loops along an axis: folds, scans and sorting.
//!
//! They all work on contiguous memory, and cut it at places that depend on the shape alone. So their
//! results don't depend on the thread count or on the strides that the data first had.

mod deviations;
mod fold;
pub mod lanes;
mod order;
mod scan;
mod search;
mod slabs;
mod squares;

pub use deviations::squared_deviations;
pub use fold::{Folds, MAXIMA, MINIMA, PRODUCTS, SUMS, fold};
pub use order::{argsort, positions};
pub use scan::{CUMPRODS, CUMSUMS};
pub use search::{SEARCHES, bincount, first_occurrences, medians};
pub use squares::sum_of_squares;

use std::ops::Range;

/// A contiguous array as three axes, of which the middle one is worked along.
#[derive(Clone, Copy)]
pub struct Split {
    pub outer: usize,
    pub len: usize,
    pub inner: usize,
}

impl Split {
    /// Merges `axes`, and the axes on each side of them.
    #[inline]
    pub fn new(shape: &[usize], axes: Range<usize>) -> Split {
        let count = |sizes: &[usize]| sizes.iter().product();
        Split { outer: count(&shape[..axes.start]), inner: count(&shape[axes.end..]), len: count(&shape[axes]) }
    }

    #[inline]
    pub fn at(shape: &[usize], axis: usize) -> Split {
        Split::new(shape, axis..axis + 1)
    }
}
