//! Python's `x[..]` with tensors, and the composed gathers and scatters.

use super::written;
use crate::compare::{EXACT, Tolerance, ulps};
use crate::row::{Call, rows};
use tensor_core::{Reduce, prelude::*};

/// A position that repeats, and a source that broadcasts, get a sum as their gradient.
const MOVES: Tolerance = EXACT.summed();

/// Calls a method with the index that the case names, made of two index tensors and a mask.
macro_rules! indexed {
    ($call:ident, $index:ident, $m:ident, $x:ident.$method:ident(_ $(, $source:expr)?)) => {{
        let (i, j) = (&$index.select(0, 0), &$index.select(0, 1));
        match $call.text("form") {
            "i" => $x.$method(i $(, $source)?),
            ":,i" => $x.$method((.., i) $(, $source)?),
            "...,i" => $x.$method((Ellipsis, i) $(, $source)?),
            "i,j" => $x.$method((i, j) $(, $source)?),
            ":,i,j" => $x.$method((.., i, j) $(, $source)?),
            "i,:,j" => $x.$method((i, .., j) $(, $source)?),
            "column,j" => $x.$method((&i.unsqueeze(1), j) $(, $source)?),
            "0,:,i" => $x.$method((0, .., i) $(, $source)?),
            "i0,:,j" => $x.$method((&i.select(0, 0), .., j) $(, $source)?),
            "i,1:" => $x.$method((i, 1..) $(, $source)?),
            "None,i,None,j" => $x.$method((NewAxis, i, NewAxis, j) $(, $source)?),
            "::2,None,...,i" => $x.$method((Step(.., 2), NewAxis, Ellipsis, i) $(, $source)?),
            "-1,None,1:" => $x.$method((-1, NewAxis, 1..) $(, $source)?),
            "m" => $x.$method($m $(, $source)?),
            ":,m" => $x.$method((.., $m) $(, $source)?),
            "m,1:" => $x.$method(($m, 1..) $(, $source)?),
            "m,i0" => $x.$method(($m, &i.slice(..1)) $(, $source)?),
            "i0,m" => $x.$method((&i.slice(..1), $m) $(, $source)?),
            form => panic!("{form} is no known form"),
        }
    }};
}

fn reduce(call: &Call) -> Reduce {
    let names = ["sum", "prod", "mean", "amax", "amin"];
    [Reduce::Sum, Reduce::Prod, Reduce::Mean, Reduce::Max, Reduce::Min][call.choice("reduce", &names)]
}

rows! {
    "index": Element, MOVES, |x, index: i64, m: bool; c| indexed!(c, index, m, x.index(_));
    "index_put": Element, MOVES, |x, index: i64, m: bool, source; c| {
        written(x, |x| indexed!(c, index, m, x.index_put(_, source)))
    };
    "index_put/number": Element, EXACT, |x, index: i64, m: bool; c| {
        let one = Tensor::<T>::ones(()).item();
        written(x, |x| indexed!(c, index, m, x.index_put(_, one)))
    };
    "slice/new_axes": Element, EXACT, |x| x.slice((NewAxis, Ellipsis, NewAxis, 1..));
    "slice_assign/new_axes": Element, MOVES, |x, y| written(x, |x| x.slice_assign((NewAxis, Ellipsis, NewAxis, 1..), y));
    "take_along_dim": Element, MOVES, |x, index: i64; c| x.take_along_dim(index, c.int("axis"));
    "masked_scatter": Element, EXACT, |x, mask: bool, source| x.masked_scatter(mask, source);
    "scatter_reduce": Real, ulps(4, 4).cancels(), |x, index: i64, source; c| {
        x.scatter_reduce(c.int("axis"), index, source, reduce(c), c.flag("own"))
    };
}
