//! What a trace keeps of the ops that only move elements, and how a program runs them again.
//!
//! Axes are counted from the front. Sizes and positions are as the user wrote them, so that -1 and a
//! negative position mean the same when a free axis has another size. The shape ops that have no variant
//! here are made of those that do.

use crate::error::{Result, bail};
use crate::layout::Cut;
use crate::tensor::Raw;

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

fn widened(sizes: &[usize]) -> Vec<i128> {
    sizes.iter().map(|&size| size as i128).collect()
}

impl View {
    /// Runs the op, which errors call `op`.
    #[track_caller]
    pub(crate) fn replay(&self, op: &'static str, inputs: &[&Raw]) -> Result<Vec<Raw>> {
        Ok(vec![match (self, inputs) {
            (View::Reshape(shape), [x]) => x.reshape_written(shape),
            (View::ReshapeAs, [x, like]) => x.reshape_as(like),
            (View::Expand(shape), [x]) => x.expand_written(op, shape),
            (View::ExpandAs, [x, like]) => x.expand_as(like),
            (View::Permute(order), [x]) => x.permute(&widened(order)),
            (View::Squeeze(axis), [x]) => x.squeeze(*axis as i128),
            (View::Unsqueeze(axis), [x]) => x.unsqueeze(*axis as i128),
            (View::Flatten { start, end }, [x]) => x.flatten(*start as i128, *end as i128),
            (View::Unflatten { axis, sizes }, [x]) => x.unflatten(*axis as i128, sizes),
            (View::Contiguous, [x]) => x.contiguous(),
            (View::Slice(cuts), [x]) => x.slice(op, cuts),
            (View::Narrow { axis, start, len }, [x]) => x.narrow(op, *axis as i128, *start, *len as i128),
            (View::Diagonal { offset, a, b }, [x]) => x.diagonal(*offset, *a as i128, *b as i128),
            (View::Split { axis, sizes }, [x]) => return x.split_sizes(op, sizes, *axis as i128),
            (View::Unstack(axis), [x]) => return x.unstack(*axis as i128),
            _ => bail!(Format, "{op}: can't take {} inputs", inputs.len()),
        }?])
    }
}

impl Movement {
    /// Runs the op, which errors call `op`.
    #[track_caller]
    pub(crate) fn replay(&self, op: &'static str, inputs: &[&Raw]) -> Result<Raw> {
        let alike = |a: &Raw, b: &Raw| a.dtype() == b.dtype();
        let all_alike = || inputs.iter().all(|input| alike(input, inputs[0]));
        let indexes = |index: &Raw| index.dtype().is_integer();
        match (self, inputs) {
            (Movement::Cat(axis), _) if all_alike() => Raw::cat(op, inputs, *axis as i128),
            (Movement::Stack(axis), _) if all_alike() => Raw::stack(inputs, *axis as i128),
            (Movement::Flip(axes), [x]) => x.flip(&widened(axes)),
            (Movement::Pad(pads), [x, value]) if all_alike() && value.rank() == 0 && pads.len() == x.rank() => {
                x.pad(pads, value)
            }
            (Movement::Take(axis), [x, index]) if indexes(index) => x.take(op, *axis as i128, index),
            (Movement::Gather(axis), [x, index]) if indexes(index) => x.gather(op, *axis as i128, index),
            (Movement::Scatter { axis, add }, [x, index, source]) if indexes(index) && alike(x, source) => {
                x.scatter(op, *axis as i128, index, source, *add)
            }
            (Movement::IndexAdd(axis), [x, index, source]) if indexes(index) && alike(x, source) => {
                x.index_add(*axis as i128, index, source)
            }
            (Movement::SliceAssign(cuts), [x, source]) if all_alike() => {
                let mut result = Raw::clone(x);
                result.assign_slice(cuts, source)?;
                Ok(result)
            }
            (Movement::MaskedSelect, [x, mask]) if mask.dtype() == crate::DType::Bool => x.masked_select(mask),
            (Movement::Nonzero, [x]) => x.nonzero(),
            (Movement::Size(axis), [x]) => x.size_tensor(*axis as i128),
            (Movement::Positions(axis), [x]) => x.arange_along(*axis as i128),
            _ => {
                let given: Vec<_> =
                    inputs.iter().map(|input| format!("{} {:?}", input.dtype(), input.shape())).collect();
                bail!(Format, "{op}: can't take the inputs ({})", given.join(", "))
            }
        }
    }
}
