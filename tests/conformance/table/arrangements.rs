//! The shape ops and products that are composed of others.

use crate::compare::{EXACT, Tolerance, ulps};
use crate::row::rows;
use tensor_core::prelude::*;

/// An element that repeats gets a sum as its gradient.
const REPEATS: Tolerance = EXACT.summed();
const PRODUCTS: Tolerance = ulps(4, 8).complex(8, 16).cancels();

rows! {
    "movedim": Element, EXACT, |x; c| x.movedim(c.list("a"), c.list("b"));
    "repeat_interleave": Element, REPEATS, |x; c| x.repeat_interleave(c.get("n"), c.int("axis"));
    "repeat_interleave_with": Element, REPEATS, |x, counts: i64; c| x.repeat_interleave_with(counts, c.int("axis"));
    "diag": Element, EXACT, |x; c| x.diag(c.int("offset"));
    "diag_embed": Element, EXACT, |x; c| x.diag_embed(c.int("offset"));
    "trace": Element, ulps(2, 0).cancels(), |x| x.trace();
    "meshgrid": Element, REPEATS, |a, b, c| Tensor::meshgrid([a, b, c]).to_vec();
    "unfold": Element, REPEATS, |x; c| x.unfold(c.int("axis"), c.get("size"), c.get("step"));
    "diff": Number, EXACT, |x; c| x.diff(c.int("axis"));
    "pad_circular": Element, REPEATS, |x; c| x.pad_circular(c.list("pads"));
    "bmm": Number, PRODUCTS, |a, b| a.bmm(b);
    "cross": Number, PRODUCTS, |a, b; c| a.cross(b, c.int("axis"));
    "kron": Number, PRODUCTS, |a, b| a.kron(b);
    "tensordot": Number, PRODUCTS, |a, b; c| a.tensordot(b, c.list("i"), c.list("j"));
}
