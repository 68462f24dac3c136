//! Branches, loops, and the sequences and optionals that they carry.

use super::super::call::{Call, axis_of, size, sizes, values};
use super::super::graph::{Block, Value};
use super::super::interpreter::Mode;
use super::math::{Shaped, cat, full, list, stack};
use super::shape::split_into;
use super::{Operator, operators};
use crate::backend::with_room;
use crate::dtype::DType;
use crate::error::{Result, bail};
use crate::tensor::Raw;
use std::sync::Arc;

pub const OPERATORS: &[Operator] = operators! { |c|
    "If/1/* then_branch else_branch" => {
        if c.frame.mode == Mode::Folding {
            c.eagerly()?;
        }
        let branch = c.graph(if c.number(0)? { "then_branch" } else { "else_branch" })?;
        c.frame.block(branch, Vec::new())
    },
    "Loop/*/* body" => repeat(c),
    "Scan/*/* body num_scan_inputs directions scan_input_axes scan_input_directions scan_output_axes \
     scan_output_directions" => if c.node.opset < 9 { scan_batch(c) } else { scan(c, c.all()?) },

    "SequenceEmpty/0 dtype" => c.dtype("dtype", DType::Float32).map(|_| sequence(Vec::new())),
    "SequenceConstruct/*" => c.all().map(sequence),
    "SequenceLength/1" => list(vec![items(c.value(0)?)?.len() as i64])?.shaped(&[]),
    "SequenceAt/2" => {
        let items = items(c.value(0)?)?;
        Ok(items[place(c.number(1)?, items.len(), 0)?].clone())
    },
    "SequenceInsert/3" => {
        let mut items = Arc::unwrap_or_clone(items(c.value(0)?)?);
        items.insert(place(c.number_or(2, items.len() as i64)?, items.len(), 1)?, c.input(1)?);
        Ok(sequence(items))
    },
    "SequenceErase/2" => {
        let mut items = Arc::unwrap_or_clone(items(c.value(0)?)?);
        items.remove(place(c.number_or(1, -1)?, items.len(), 0)?);
        Ok(sequence(items))
    },
    "SplitToSequence/1+1 axis keepdims" => split_to_sequence(c).map(sequence),
    "ConcatFromSequence/1 axis new_axis" => {
        let (items, axis) = (items(c.value(0)?)?, c.int("axis", 0)?.into());
        if c.flag("new_axis")? { stack(&items, axis) } else { cat(&items, axis) }
    },
    "SequenceMap/*/* body" => map_sequence(c),

    "Optional/1 type" => if c.has(0) { c.value(0) } else { Ok(Value::Nothing) },
    "OptionalHasElement/1" => list(vec![!matches!(c.value(0), Err(_) | Ok(Value::Nothing))])?.shaped(&[]),
    "OptionalGetElement/1" => match c.value(0)? {
        Value::Nothing => bail!(Value, "the optional has no value"),
        value => Ok(value),
    },
};

fn sequence(items: Vec<Raw>) -> Value {
    Value::Sequence(Arc::new(items))
}

fn items(value: Value) -> Result<Arc<Vec<Raw>>> {
    match value {
        Value::Sequence(items) => Ok(items),
        _ => bail!(Format, "a sequence is needed"),
    }
}

fn tensor(value: Value) -> Result<Raw> {
    match value {
        Value::Tensor(raw) => Ok(raw),
        _ => bail!(Format, "a tensor is needed"),
    }
}

/// A position among `len` items, or up to `beyond` after them.
fn place(at: i64, len: usize, beyond: usize) -> Result<usize> {
    match usize::try_from(if at < 0 { at + len as i64 } else { at }) {
        Ok(at) if at < len + beyond => Ok(at),
        _ => bail!(Index, "position {at} is out of range for a sequence of {len}"),
    }
}

fn split_to_sequence(c: &Call) -> Result<Vec<Raw>> {
    let x = c.input(0)?;
    let axis = c.axis(&x, 0)?;
    if c.has(1) && c.peek(1)?.rank() > 0 {
        return split_into(&x, axis, &sizes(&c.list(1)?)?);
    }
    let (len, each) = (x.shape()[axis], size(c.number_or(1, 1)?)?.max(1));
    // Each item takes memory, even if it has no elements.
    drop(with_room::<Raw>(len / each)?);
    if !c.has(1) && c.int("keepdims", 1)? == 0 {
        return x.unstack(axis as i128);
    }
    split_into(&x, axis, &Vec::from_iter((0..len).step_by(each).map(|start| each.min(len - start))))
}

/// Runs a body, whose first outputs replace `state`. Each later one joins its list in `collected`.
fn step(
    c: &mut Call,
    body: &Block,
    inputs: Vec<Value>,
    carried: usize,
    collected: &mut [Vec<Raw>],
) -> Result<Vec<Value>> {
    let mut outputs = c.frame.block(body, inputs)?;
    for (list, output) in collected.iter_mut().zip(outputs.split_off(carried)) {
        list.push(tensor(output)?);
    }
    Ok(outputs)
}

/// The node's body, and an empty list for each of its outputs after those that are `carried`.
fn body<'a>(c: &Call<'a, '_>, carried: usize) -> Result<(&'a Block, Vec<Vec<Raw>>)> {
    c.eagerly()?;
    let body = c.graph("body")?;
    match body.outputs.len().checked_sub(carried) {
        Some(count) => Ok((body, vec![Vec::new(); count])),
        None => bail!(Format, "its body has {} outputs, but must carry {carried}", body.outputs.len()),
    }
}

/// What a body gave as this output, one step after another along `axis`. With no steps, the file's type says the rest.
fn stacked(body: &Block, output: usize, steps: &[Raw], axis: i64) -> Result<Value> {
    let declared = &body.declared[output];
    let empty = || full(declared.dtype.unwrap_or(DType::Float32), &declared.least_shape(), 0.0)?.unsqueeze(axis.into());
    Ok(Value::Tensor(match steps {
        [] => empty().and_then(|empty| super::math::narrow(&empty, axis_of(&empty, axis)?, 0, 0))?,
        _ => stack(steps, axis.into())?,
    }))
}

fn repeat(c: &mut Call) -> Result<Vec<Value>> {
    // The state starts with the condition.
    let carried = c.count().max(2) - 1;
    let (body, mut collected) = body(c, carried)?;
    let (most, is_conditional) = (c.number_or(0, i64::MAX)?, c.has(1));
    let mut state = vec![if is_conditional { c.value(1)? } else { Value::Tensor(full(DType::Bool, &[], 1.0)?) }];
    for at in 2..c.count() {
        state.push(c.value(at)?);
    }
    for count in 0..most {
        if values::<bool>(&tensor(state[0].clone())?)? != [true] {
            break;
        }
        state.insert(0, Value::Tensor(list(vec![count])?.shaped(&[])?));
        state = step(c, body, state, carried, &mut collected)?;
    }
    state.remove(0);
    for (at, steps) in collected.iter().enumerate() {
        state.push(stacked(body, carried + at, steps, 0)?);
    }
    Ok(state)
}

fn scan(c: &mut Call, mut inputs: Vec<Raw>) -> Result<Vec<Value>> {
    let Some(carried) = inputs.len().checked_sub(c.positive("num_scan_inputs", None)?) else {
        bail!(Format, "it has fewer inputs than it scans");
    };
    let (body, mut collected) = body(c, carried)?;
    let setting = |c: &Call, name, at: usize| {
        Ok::<_, crate::Error>(c.ints(name)?.and_then(|list| list.get(at)).map_or(0, |&n| n))
    };
    let mut scanned = inputs.split_off(carried);
    for (at, x) in scanned.iter_mut().enumerate() {
        *x = x.move_axes("scan", &[setting(c, "scan_input_axes", at)?.into()], &[0])?;
        if setting(c, "scan_input_directions", at)? != 0 || setting(c, "directions", at)? != 0 {
            *x = x.flip(&[0])?;
        }
    }
    let len = scanned[0].shape()[0];
    if scanned.iter().any(|x| x.shape()[0] != len) {
        bail!(Shape, "the inputs that it scans differ in length");
    }
    let mut state = Vec::from_iter(inputs.into_iter().map(Value::Tensor));
    for at in 0..len {
        for x in &scanned {
            state.push(Value::Tensor(x.select(0, at as i128)?));
        }
        state = step(c, body, state, carried, &mut collected)?;
    }
    for (at, mut steps) in collected.into_iter().enumerate() {
        if setting(c, "scan_output_directions", at)? != 0 {
            steps.reverse();
        }
        state.push(stacked(body, carried + at, &steps, setting(c, "scan_output_axes", at)?)?);
    }
    Ok(state)
}

/// Opset 8 scans each sample of a batch, and takes their lengths first.
fn scan_batch(c: &mut Call) -> Result<Vec<Value>> {
    let inputs = (1..c.count()).map(|at| c.input(at)).collect::<Result<Vec<_>>>()?;
    let (last, lengths) = (c.input(c.count().max(2) - 1)?, c.optional_list::<i64>(0)?);
    let (len, mut samples) = (last.shape()[axis_of(&last, 1)?], vec![Vec::new(); c.node.outputs.len()]);
    let carried = inputs.len().saturating_sub(c.positive("num_scan_inputs", None)?);
    for sample in 0..last.shape()[0] {
        let own = lengths.as_ref().and_then(|lengths| lengths.get(sample)).map_or(Ok(len), |&own| size(own))?;
        let resized = |at: usize, x: Raw, change: i128| match at < carried {
            true => Ok(x),
            false => super::math::pad_along(&x, 0, (0, change), 0.0),
        };
        let spare = len as i128 - own.min(len) as i128;
        let one = inputs.iter().enumerate().map(|(at, x)| resized(at, x.select(0, sample as i128)?, -spare));
        for (at, (list, output)) in samples.iter_mut().zip(scan(c, one.collect::<Result<_>>()?)?).enumerate() {
            list.push(resized(at, tensor(output)?, spare)?);
        }
    }
    samples.iter().map(|samples| stack(samples, 0).map(Value::Tensor)).collect()
}

fn map_sequence(c: &mut Call) -> Result<Vec<Value>> {
    let (body, mut collected) = body(c, 0)?;
    let inputs = (0..c.count().max(1)).map(|at| c.value(at)).collect::<Result<Vec<_>>>()?;
    for at in 0..items(inputs[0].clone())?.len() {
        let item = |input: &Value| match input {
            Value::Sequence(items) => Ok(Value::Tensor(items[place(at as i64, items.len(), 0)?].clone())),
            _ => Ok(input.clone()),
        };
        step(c, body, inputs.iter().map(item).collect::<Result<_>>()?, 0, &mut collected)?;
    }
    Ok(collected.into_iter().map(sequence).collect())
}
