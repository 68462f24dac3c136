//! Loads a state dict: all of it, or nothing.

use super::visit;
use super::visit::Tied;
use crate::backend::Array;
use crate::error::{Error, ErrorKind, Result};
use crate::tensor::{Raw, TensorMap};
use std::collections::HashSet;

pub(super) fn load(tensors: Vec<(String, &mut Raw)>, state: &TensorMap) -> Result<()> {
    let groups = visit::tie("load_state_dict", tensors)?;
    let mut problems = Vec::new();
    let mut values = Vec::with_capacity(groups.len());
    for group in &groups {
        values.push(value_of(group, state, &mut problems).map_err(|error| error.within("load_state_dict"))?);
    }
    let known: HashSet<&str> = groups.iter().flatten().map(|(path, _)| path.as_str()).collect();
    problems.extend(
        state.keys().filter(|key| !known.contains(key)).map(|key| (ErrorKind::Index, format!("extra key {key:?}"))),
    );
    if let Some((kind, _)) = problems.first() {
        let list: String = problems.iter().flat_map(|(_, problem)| ["\n  ", problem]).collect();
        return Err(Error::new(*kind, format!("load_state_dict: the state does not fit the module:{list}")));
    }
    for (group, value) in groups.into_iter().zip(values) {
        let value = value.expect("a group with no value has a problem");
        for (_, field) in group {
            (field.array, field.trace) = (value.clone(), None);
        }
    }
    Ok(())
}

/// What the fields of one group are to hold. Without it, `problems` says why.
fn value_of(group: &Tied, state: &TensorMap, problems: &mut Vec<(ErrorKind, String)>) -> Result<Option<Array>> {
    if !group.iter().any(|(path, _)| state.contains_key(path)) {
        problems.extend(group.iter().map(|(path, _)| (ErrorKind::Index, format!("missing key {path:?}"))));
    }
    let mut first: Option<(&str, Array)> = None;
    for (path, field) in group {
        let Some(given) = state.get_any(path) else { continue };
        let (given, before) = (given.raw.read("load_state_dict"), problems.len());
        if given.shape() != field.shape() {
            let problem = format!("{path:?} has shape {:?}, but the module has {:?}", given.shape(), field.shape());
            problems.push((ErrorKind::Shape, problem));
        }
        let (from, to) = (given.dtype(), field.dtype());
        if !(from == to || from.is_float() && to.is_float() || from.is_complex() && to.is_complex()) {
            problems.push((ErrorKind::DType, format!("{path:?} is {from}, but the module has {to}")));
        }
        if problems.len() > before {
            continue;
        }
        let value = given.cast(to)?.contiguous()?;
        match &first {
            None => first = Some((path, value)),
            Some((_, tied)) if tied.has_same_bits(&value)? => {}
            Some((other, _)) => {
                problems.push((ErrorKind::Value, format!("{path:?} differs from {other:?}, to which it is tied")))
            }
        }
    }
    first.map(|(_, value)| value.to(group[0].1.device())).transpose()
}
