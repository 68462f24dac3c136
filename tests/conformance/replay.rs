//! Values and gradients against the recording, across vector levels, layouts and lengths.

use crate::compare::Bound;
use crate::fixture::{Case, Expected};
use crate::gradients::{differentiable, fused, is_tracked, recorded, tracked};
use crate::harness::{Outcome, caught, check_each, check_each_at_every_level};
use crate::layouts::{Layout, unrepeated};
use crate::row::Row;
use crate::values::Values;
use std::sync::Arc;
use tensor_core::{cpu::Level, prelude::*};

/// One below, at and one above each lane count, and past the unrolled loops of the widest.
const LENGTHS: [usize; 17] = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 65, 129];
/// More than one of the blocks in which half types and strided runs are staged.
const LONG: usize = 1100;

#[test]
fn at_every_vector_level() {
    check_each_at_every_level(|row, case| replay(row, case, &[Layout::Contiguous]));
}

#[test]
fn in_every_layout() {
    use Layout::*;
    check_each(|row, case| {
        // A vector has too few axes for most layouts, so it is repeated as the rows of a matrix.
        let matrix = match case.inputs.first().map(|input| &input.shape[..]) {
            Some(&[count]) if case.pointwise => Some(cycled(case, 0, &[2, count])),
            _ => None,
        };
        let case = matrix.as_ref().unwrap_or(case);
        let rank = case.inputs.iter().map(|input| input.shape.len()).max();
        let repeats = case.inputs.iter().any(|input| unrepeated(input) != input.shape);
        let applies = |layouts: &&[Layout]| match layouts {
            [Transposed] | [Padded] => rank > Some(1),
            [Broadcast] => repeats,
            [_] => rank.is_some(),
            _ => case.inputs.len() + case.upstream.len() > 1,
        };
        let choices: [&[Layout]; 6] =
            [&[Transposed], &[Strided], &[Offset], &[Padded], &[Broadcast], &[Transposed, Contiguous, Strided]];
        choices
            .into_iter()
            .filter(applies)
            .try_for_each(|layouts| replay(row, case, layouts).map_err(|error| format!("as {layouts:?}: {error}")))
    });
}

#[test]
fn at_lengths_around_the_lane_counts() {
    check_each_at_every_level(|row, case| {
        // A variant runs the loops of its op's main row.
        if !case.pointwise || row.name != row.op() {
            return Ok(());
        }
        // Each dtype and level takes its own third of the lengths.
        let turn = (case.dtype as usize + Level::current() as usize) % 3;
        LENGTHS.into_iter().skip(turn).step_by(3).try_for_each(|length| resized(row, case, &[length]))
    });
}

#[test]
fn long_empty_and_without_axes() {
    check_each(|row, case| {
        let shapes: [&[usize]; 4] = [&[], &[0], &[2, 0, 3], &[LONG]];
        let applies = |shape: &&[usize]| case.pointwise && (*shape != [LONG] || row.name == row.op());
        shapes.into_iter().filter(applies).try_for_each(|shape| resized(row, case, shape))
    });
}

#[test]
fn recorded_gradients_are_the_fused_ones() {
    check_each(|row, case| {
        if case.gradients.is_empty() {
            return Ok(());
        }
        let inputs = tracked(&case.tensors());
        let (outputs, leaves) = (row.run(case, &inputs), differentiable(&inputs));
        let upstream = placed(&case.upstream, &[Layout::Contiguous], 0);
        let by_recording = recorded(&outputs, &upstream, &leaves);
        let bound = gradient_bound(row, case);
        bound.check("recorded gradient", case, &by_recording, &case.gradients)?;
        // This covers the elements too at which PyTorch's answer is left out.
        let by_loops: Vec<Expected> =
            fused(&outputs, &upstream, &leaves).iter().map(|g| Values::of(g).into()).collect();
        bound.check("against the fused one, recorded gradient", case, &by_recording, &by_loops)
    });
}

fn resized(row: &Row, case: &Case, shape: &[usize]) -> Outcome {
    // Each length starts somewhere else, so that the loops' tails meet many values.
    let start = shape.iter().product::<usize>() * 7 + 5;
    replay(row, &cycled(case, start, shape), &[Layout::Contiguous]).map_err(|error| format!("as {shape:?}: {error}"))
}

/// The elements of a pointwise case, from `start` on and round again, in another shape.
pub fn cycled(case: &Case, start: usize, shape: &[usize]) -> Case {
    let count = case.inputs[0].elements.len();
    let positions: Vec<usize> = (0..shape.iter().product()).map(|i| (start + i) % count).collect();
    case.rearranged(&positions, shape)
}

/// Each tensor in the next of `layouts`.
fn placed(values: &[Arc<Values>], layouts: &[Layout], skip: usize) -> Vec<AnyTensor> {
    values.iter().zip(layouts.iter().cycle().skip(skip)).map(|(values, layout)| layout.place(values)).collect()
}

fn gradient_bound(row: &Row, case: &Case) -> Bound {
    let broadcasts = crate::table::is_elementwise(row) && case.inputs.iter().any(|x| x.shape != case.inputs[0].shape);
    if broadcasts { row.tolerance.summed().gradients } else { row.tolerance.gradients }
}

fn names_an_op(message: &str) -> bool {
    message.split_once(": ").is_some_and(|(start, _)| !start.contains(' ') || start.contains(" of shapes "))
}

pub fn replay(row: &Row, case: &Case, layouts: &[Layout]) -> Outcome {
    let inputs = placed(&case.inputs, layouts, 0);
    if case.refused {
        // A device raises an error in the data at the next read.
        let read = |outputs: Vec<AnyTensor>| outputs.iter().for_each(|output| drop(output.to(Device::Cpu)));
        return match caught(|| read(row.run(case, &inputs))) {
            Ok(_) => Err("no error, where PyTorch raises one".into()),
            // Ours start with the op's name. Rust's own, such as an index out of bounds, would be a crash.
            Err(message) if names_an_op(&message) => Ok(()),
            Err(message) => Err(format!("the error names no op: {message}")),
        };
    }
    let inputs = tracked(&inputs);
    let outputs = row.run(case, &inputs);
    row.tolerance.values.check("output", case, &outputs, &case.outputs)?;
    if case.gradients.is_empty() {
        return if outputs.iter().any(is_tracked) { Err("an output is tracked".into()) } else { Ok(()) };
    }
    let gradients = fused(&outputs, &placed(&case.upstream, layouts, inputs.len()), &differentiable(&inputs));
    gradient_bound(row, case).check("gradient", case, &gradients, &case.gradients)
}

#[test]
fn untracked_and_leaving_the_inputs_alone() {
    check_each(|row, case| {
        if case.refused {
            return Ok(());
        }
        let inputs = case.tensors();
        row.tolerance.values.check("output", case, &row.run(case, &inputs), &case.outputs)?;
        let before: Vec<Expected> = case.inputs.iter().map(|input| Values::clone(input).into()).collect();
        crate::compare::EXACT.values.check("afterwards, input", case, &inputs, &before)
    });
}
