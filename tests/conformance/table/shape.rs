//! Views, joins and the other ops that only move elements.

use super::written;
use crate::compare::{EXACT, Tolerance};
use crate::row::{Call, rows};
use std::ops::Range;
use tensor_core::{Step, prelude::*};

/// An element that is used more than once gets a sum as its gradient.
const REUSED: Tolerance = EXACT.summed();

/// Python's `[index, start:end:step]`.
fn slices(call: &Call) -> (i64, Step<Range<i64>, i64>) {
    let span = call.list("span");
    (call.int("index"), Step(span[0]..span[1], span[2]))
}

rows! {
    "reshape": Element, EXACT, |x; c| x.reshape(c.list("shape"));
    "reshape_as": Element, EXACT, |x; c| x.reshape_as(&Tensor::<u8>::zeros(c.list("shape")));
    "flatten": Element, EXACT, |x; c| x.flatten(c.int("start"), c.int("end"));
    "unflatten": Element, EXACT, |x; c| x.unflatten(c.int("axis"), c.list("sizes"));
    "squeeze": Element, EXACT, |x; c| x.squeeze(c.int("axis"));
    "unsqueeze": Element, EXACT, |x; c| x.unsqueeze(c.int("axis"));
    "transpose": Element, EXACT, |x; c| x.transpose(c.int("a"), c.int("b"));
    "t": Element, EXACT, |x| x.t();
    "permute": Element, EXACT, |x; c| x.permute(c.list("order"));
    "expand": Element, REUSED, |x; c| x.expand(c.list("shape"));
    "expand_as": Element, REUSED, |x; c| x.expand_as(&Tensor::<u8>::zeros(c.list("shape")));
    "contiguous": Element, EXACT, |x| x.contiguous();
    "detach": Element, EXACT, |x| x.detach();
    "select": Element, EXACT, |x; c| x.select(c.int("axis"), c.int("index"));
    "narrow": Element, EXACT, |x; c| x.narrow(c.int("axis"), c.int("start"), c.int("len"));
    "slice": Element, EXACT, |x; c| x.slice(slices(c));
    "diagonal": Element, EXACT, |x; c| x.diagonal(c.int("offset"), c.int("a"), c.int("b"));
    "size_tensor": Element, EXACT, |x; c| x.size_tensor(c.int("axis"));
    "arange_along": Element, EXACT, |x; c| x.arange_along(c.int("axis"));

    "cat": Element, EXACT, |; c| Tensor::cat(&c.inputs::<T>(), c.int("axis"));
    "stack": Element, EXACT, |; c| Tensor::stack(&c.inputs::<T>(), c.int("axis"));
    "unstack": Element, EXACT, |x; c| x.unstack(c.int("axis"));
    "split": Element, EXACT, |x; c| x.split(c.int("size"), c.int("axis"));
    "split_sizes": Element, EXACT, |x; c| x.split_sizes(c.list("sizes"), c.int("axis"));
    "chunk": Element, EXACT, |x; c| x.chunk(c.int("chunks"), c.int("axis"));

    "flip": Element, EXACT, |x; c| x.flip(c.list("axes"));
    "roll": Element, EXACT, |x; c| x.roll(c.int("shift"), c.int("axis"));
    "repeat": Element, REUSED, |x; c| x.repeat(c.list("counts"));
    "pad": Element, EXACT, |x; c| x.pad(c.list("pads"), c.int("value"));
    "pad_reflect": Element, REUSED, |x; c| x.pad_reflect(c.list("pads"));
    "pad_replicate": Element, REUSED, |x; c| x.pad_replicate(c.list("pads"));
    "tril": Element, EXACT, |x; c| x.tril(c.int("diagonal"));
    "triu": Element, EXACT, |x; c| x.triu(c.int("diagonal"));
    "slice_assign": Element, REUSED, |x, source; c| written(x, |x| x.slice_assign(slices(c), source));
    "slice_assign/number": Element, EXACT, |x; c| written(x, |x| x.slice_assign(slices(c), c.number::<T>("source")));
}
