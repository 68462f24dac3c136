//! An optimizer's state dict.
//!
//! | Key, for the optimizer `AdamW` | Value |
//! |---|---|
//! | `AdamW.version`, `AdamW.steps` | an i64 |
//! | `AdamW.learning_rate`, and each other setting | an f64 |
//! | `state.PATH.step` | an i64 |
//! | `state.PATH.exp_avg`, each other moment, and `state.PATH.master` | f32 or f64, of one shape |
//!
//! All of it is tensors, so that it survives being merged into a larger checkpoint. The keys under `state.` load alone
//! too, as PyTorch has them once its parameters' numbers are replaced by their paths.

use super::engine::Engine;
use super::update::Slot;
use crate::backend::Array;
use crate::dtype::{DType, Element};
use crate::error::{Error, ErrorKind, Result, bail};
use crate::tensor::{AnyTensor, Tensor, TensorMap};
use std::collections::HashSet;

const VERSION: i64 = 1;

pub fn save(engine: &Engine) -> TensorMap {
    let (name, mut state) = (engine.rule.name, TensorMap::new());
    state.insert(format!("{name}.version"), Tensor::number(VERSION));
    state.insert(format!("{name}.steps"), Tensor::number(engine.steps as i64));
    for ((setting, ..), &value) in engine.rule.settings.iter().zip(&engine.settings) {
        state.insert(format!("{name}.{setting}"), Tensor::number(value));
    }
    let names = (engine.rule.moments)(&engine.settings);
    // A slot that lacks a moment, which a setting has just turned on, is as good as new.
    for (path, slot) in engine.slots.iter().filter(|(_, slot)| slot.moments.len() == names.len()) {
        state.insert(format!("state.{path}.step"), Tensor::number(slot.steps as i64));
        for (part, array) in names.iter().zip(&slot.moments).chain(slot.master.iter().map(|master| (&"master", master)))
        {
            state.insert(format!("state.{path}.{part}"), AnyTensor { raw: array.clone().into() });
        }
    }
    state
}

/// What `old` becomes with this state.
pub fn load(old: &Engine, state: &TensorMap) -> Result<Engine> {
    let name = old.rule.name;
    if !state.is_empty() && state.keys().all(|key| key.starts_with("state.")) {
        return load(old, &with_settings(old, state));
    }
    check_version(name, state)?;
    let mut reader = Reader { state, read: HashSet::from([format!("{name}.version")]), problems: Vec::new() };
    let mut new =
        Engine { decays: old.decays.clone(), custom: old.custom.clone(), unproven: true, ..Engine::new(old.rule) };
    new.steps = reader.count(format!("{name}.steps")) as usize;
    for (&(setting, range, _), value) in old.rule.settings.iter().zip(&mut new.settings) {
        *value = reader.number(format!("{name}.{setting}")).unwrap_or(*value);
        reader.problems.extend(range.check(setting, *value).err().map(|error| error.to_string()));
    }
    let names = (old.rule.moments)(&new.settings);
    for (path, _) in state.keys().filter_map(|key| key.strip_prefix("state.")?.rsplit_once('.')) {
        if !new.slots.contains_key(path) {
            new.slots.insert(path.to_owned(), reader.slot(path, names, old.slots.get(path)));
        }
    }
    let extra = state.keys().filter(|key| !reader.read.contains(*key));
    reader.problems.extend(extra.map(|key| format!("extra key {key:?}")));
    if !reader.problems.is_empty() {
        let list = reader.problems.join("\n  ");
        return Err(Error::new(
            ErrorKind::Format,
            format!("load_state_dict: the state does not fit this {name}:\n  {list}"),
        ));
    }
    Ok(new)
}

/// The parameters' state alone, as PyTorch has it, with this optimizer's settings.
fn with_settings(engine: &Engine, state: &TensorMap) -> TensorMap {
    let (mut whole, mut steps) = (save(&Engine { slots: Default::default(), ..engine.clone() }), 0);
    for (key, tensor) in state.iter() {
        let (path, part) = key.rsplit_once('.').unwrap_or_default();
        // PyTorch counts in floats, and its SGD not at all. It keeps a half-precision parameter's state in that dtype.
        let count = state.get_any(&format!("{path}.step")).map_or(Ok(0), |count| count.cast::<i64>().try_item());
        steps = steps.max(*count.as_ref().unwrap_or(&0));
        let is_half = tensor.dtype().is_narrow();
        whole.insert(key, if is_half { tensor.cast::<f32>().into() } else { tensor.clone() });
        if let Ok(count) = count
            && (part == "step" || !state.contains_key(&format!("{path}.step")))
        {
            whole.insert(format!("{path}.step"), Tensor::number(count));
        }
    }
    whole.insert(format!("{}.steps", engine.rule.name), Tensor::number(steps));
    whole
}

fn check_version(name: &str, state: &TensorMap) -> Result<()> {
    let key = format!("{name}.version");
    match state.get::<i64>(&key).and_then(|version| version.try_item()) {
        Ok(VERSION) => Ok(()),
        Ok(version) => {
            bail!(Format, "load_state_dict: the {name} state has version {version}, and only {VERSION} is known")
        }
        Err(_) => match state.keys().find(|other| *other != key && other.ends_with(".version")) {
            Some(other) => bail!(Format, "load_state_dict: this is no state of {name}: it has {other:?}, not {key:?}"),
            None => bail!(Format, "load_state_dict: this is no state of {name}: it has no int64 {key:?}"),
        },
    }
}

/// Gathers every problem, and which keys were asked for.
struct Reader<'a> {
    state: &'a TensorMap,
    read: HashSet<String>,
    problems: Vec<String>,
}

impl Reader<'_> {
    fn get(&mut self, key: &str) -> Option<Array> {
        self.read.insert(key.to_owned());
        let found = self.state.get_any(key).map(|tensor| tensor.raw.array.clone());
        self.problems.extend(found.is_none().then(|| format!("missing key {key:?}")));
        found
    }

    fn number<T: Element>(&mut self, key: String) -> Option<T> {
        let array = self.get(&key)?;
        if array.dtype() != T::DTYPE || array.numel() != 1 {
            self.problems.push(format!("{key:?} is {} {:?}, not one {}", array.dtype(), array.shape(), T::DTYPE));
            return None;
        }
        let array = array.host().map_err(|error| self.problems.push(format!("{key:?}: {error}"))).ok()?;
        Some(array.data()[0])
    }

    fn count(&mut self, key: String) -> u64 {
        let count = self.number::<i64>(key.clone()).unwrap_or(0);
        self.problems.extend((count < 0).then(|| format!("{key:?} is negative")));
        count as u64
    }

    /// `old` shows the parameter's shape, if the optimizer has met it.
    fn slot(&mut self, path: &str, names: &[&str], old: Option<&Slot>) -> Slot {
        let key = |part: &str| format!("state.{path}.{part}");
        let mut slot = Slot { steps: self.count(key("step")), ..Slot::default() };
        let mut like = old.and_then(|old| old.arrays().next()).cloned();
        for &part in names.iter().chain(self.state.contains_key(&key("master")).then_some(&"master")) {
            let Some(array) = self.get(&key(part)) else { continue };
            let (dtype, shape) = (array.dtype(), array.shape());
            if dtype != DType::Float32 && (dtype != DType::Float64 || part == "master") {
                self.problems.push(format!("{:?} can't be {dtype}", key(part)));
                continue;
            }
            let like = like.get_or_insert_with(|| array.clone());
            if (dtype, shape) != (like.dtype(), like.shape()) {
                self.problems.push(format!(
                    "{:?} is {dtype} {shape:?}, not {} {:?}",
                    key(part),
                    like.dtype(),
                    like.shape()
                ));
            }
            if part == "master" { slot.master = Some(array) } else { slot.moments.push(array) }
        }
        slot
    }
}
