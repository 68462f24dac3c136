//! Ops that take index tensors or masks.

use crate::compare::{EXACT, Tolerance, ulps};
use crate::row::rows;
use tensor_core::prelude::*;

/// A position that repeats gets a sum as its gradient.
const READS: Tolerance = EXACT.summed();
/// A position that repeats gets a sum as its value.
const ADDS: Tolerance = ulps(2, 0).cancels();

rows! {
    "index_select": Element, READS, |x, index: i64; c| x.index_select(c.int("axis"), index);
    "gather": Element, READS, |x, index: i64; c| x.gather(c.int("axis"), index);
    "scatter": Element, EXACT, |x, index: i64, source; c| x.scatter(c.int("axis"), index, source);
    "scatter/number": Element, EXACT, |x, index: i64; c| x.scatter(c.int("axis"), index, c.number::<T>("n"));
    "scatter_add": Element, ADDS, |x, index: i64, source; c| x.scatter_add(c.int("axis"), index, source);
    "index_add": Element, ADDS, |x, index: i64, source; c| x.index_add(c.int("axis"), index, source);
    "gather/index_dtypes": Integer, ADDS.summed(), |x: f64, index| {
        vec![x.gather(1, index), x.index_select(1, &index.select(0, 1)), x.scatter_add(1, index, x.narrow(1, 0, 2))]
    };
    "masked_select": Element, READS, |x, mask: bool| x.masked_select(mask);
    "nonzero": Element, EXACT, |x| x.nonzero();
    "one_hot": Integer, EXACT, |x; c| x.one_hot(c.int("classes"));
}
