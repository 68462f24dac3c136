//! The ops that only move elements.
//!
//! Axes are counted from the front. Sizes and positions are as the user wrote them, so that -1 and a
//! negative position mean the same when a free axis has another size. The shape ops that have no variant
//! here are made of those that do.

use crate::layout::Cut;

/// An op that copies nothing where strides allow it. It has one input and one result unless stated.
#[derive(Clone, Debug, PartialEq)]
pub enum View {
    /// One size may be -1.
    Reshape(Vec<i128>),
    /// To the shape of a second input.
    ReshapeAs,
    /// -1 keeps a size.
    Expand(Vec<i128>),
    /// To the shape of a second input.
    ExpandAs,
    Permute(Vec<usize>),
    /// The axis has size 1.
    Squeeze(usize),
    Unsqueeze(usize),
    /// Merges `start..=end`.
    Flatten {
        start: usize,
        end: usize,
    },
    /// One size may be -1.
    Unflatten {
        axis: usize,
        sizes: Vec<i128>,
    },
    Contiguous,
    Slice(Vec<Cut>),
    /// Unlike a slice, it is an error if it does not fit.
    Narrow {
        axis: usize,
        start: i128,
        len: usize,
    },
    Diagonal {
        offset: i128,
        a: usize,
        b: usize,
    },
    /// A result for each size.
    Split {
        axis: usize,
        sizes: Vec<usize>,
    },
    /// A result for each position of an axis that is not free.
    Unstack(usize),
}

/// An op with one result in new memory. An index has any integer dtype, and is never negative.
#[derive(Clone, Debug, PartialEq)]
pub enum Movement {
    /// Of any number of inputs.
    Cat(usize),
    /// Of any number of inputs.
    Stack(usize),
    Flip(Vec<usize>),
    /// Of `(x, value)`, where the value has no axes. `(before, after)` for every axis; a negative one crops.
    Pad(Vec<(i128, i128)>),
    /// Of `(x, index)`: `index_select`, with all the axes of the index in the place of this one.
    Take(usize),
    /// Of `(x, index)`.
    Gather(usize),
    /// Of `(x, index, source)`. The source has no axes, or is at least as large as the index along each.
    Scatter {
        axis: usize,
        add: bool,
    },
    /// Of `(x, index, source)`, where the index has one axis and the source none or as many as `x`.
    IndexAdd(usize),
    /// Of `(x, source)`, where the source broadcasts to the slice.
    SliceAssign(Vec<Cut>),
    /// Of `(x, mask)`, which broadcast. The result's size depends on the mask's values.
    MaskedSelect,
    /// The size of the result's first axis depends on the values.
    Nonzero,
    /// The size of an axis, as an i64 with no axes.
    Size(usize),
    /// The i64 positions `0..size` of an axis.
    Positions(usize),
}
