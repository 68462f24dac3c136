//! Order statistics, searches, counts and distances.

use super::reductions::over;
use crate::compare::{EXACT, Tolerance, ulps};
use crate::row::rows;
use tensor_core::{Ordered, prelude::*};

const SUMS: Tolerance = ulps(8, 8).cancels();

rows! {
    "unique": Ordered, EXACT, |x| x.unique();
    "unique_inverse": Ordered, EXACT, |x| x.unique_inverse();
    "unique_counts": Ordered, EXACT, |x| x.unique_counts();
    "median": Real, ulps(0, 1), |x; c| over!(c, x.median(_));
    "quantile": Float, SUMS, |x; c| match c.numbers("q")[..] {
        [q] => over!(c, x.quantile([q], _)),
        ref q => over!(c, x.quantile([q], _)),
    };
    "cummax": Ordered, EXACT.summed(), |x; c| x.cummax(c.int("axis"));
    "cummin": Ordered, EXACT.summed(), |x; c| x.cummin(c.int("axis"));
    "logcumsumexp": Float, ulps(4, 16).cancels(), |x; c| x.logcumsumexp(c.int("axis"));
    "searchsorted": Ordered, EXACT, |table, x| table.searchsorted(x);
    "searchsorted_right": Ordered, EXACT, |table, x| table.searchsorted_right(x);
    "isin": Ordered, EXACT, |x, others| x.isin(others);
    "bincount": Integer, EXACT, |x; c| x.bincount(c.get("n"));
    "bincount_with": Float, SUMS, |x: i64, weights; c| x.bincount_with(weights, c.get("n"));
    "histc": Float, EXACT, |x; c| x.histc(c.get("bins"), c.get::<f64>("low"), c.get::<f64>("high"));
    "nansum": Float, SUMS, |x; c| over!(c, x.nansum(_));
    "nanmean": Float, SUMS, |x; c| over!(c, x.nanmean(_));
    "cov": Differentiable, SUMS, |x| x.cov();
    "cdist": Float, ulps(8, 16).cancels(), |a, b; c| a.cdist(b, c.get::<f64>("p"));
}
