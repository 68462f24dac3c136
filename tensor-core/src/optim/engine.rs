//! What all optimizers do around their update formula.

use super::custom::AnyRule;
use super::update::{Slot, Update};
use super::wide;
use crate::backend::{Array, profile};
use crate::error::{Result, bail};
use crate::nn::visit::Tied;
use crate::nn::{Module, visit};
use crate::tensor::steps::stepped_apart;
use crate::tensor::{Edge, trace};
use indexmap::IndexMap;
use std::collections::HashSet;
use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;

/// The settings that every rule starts with.
pub const LEARNING_RATE: usize = 0;
pub const WEIGHT_DECAY: usize = 1;

/// The values that a setting may have.
#[derive(Clone, Copy)]
pub enum Range {
    NotNegative,
    BelowOne,
    Flag,
}

impl Range {
    pub fn check(self, name: &str, value: f64) -> Result<()> {
        let (fits, wanted) = match self {
            Range::NotNegative => ((0.0..f64::INFINITY).contains(&value), "finite and not negative"),
            Range::BelowOne => ((0.0..1.0).contains(&value), "at least 0 and below 1"),
            Range::Flag => (value == 0.0 || value == 1.0, "0 or 1"),
        };
        if !fits {
            bail!(Value, "{name} must be {wanted}, but it is {value}");
        }
        Ok(())
    }
}

/// What tells one optimizer from another.
pub struct Recipe {
    /// As in messages and state dicts.
    pub name: &'static str,
    /// Each with its default.
    pub settings: &'static [(&'static str, Range, f64)],
    /// The names of the running averages that it keeps with these settings.
    pub moments: fn(&[f64]) -> &'static [&'static str],
    /// The formula for a parameter's step of this number, from 1.
    pub update: fn(&[f64], u64) -> Update,
}

/// Whether the parameter with a path and a shape is decayed.
type DecayTest = dyn Fn(&str, &[usize]) -> bool + Send + Sync;

// A step that panics changes nothing, so optimizers may cross `catch_unwind` whatever their test holds.
impl RefUnwindSafe for Engine {}
impl UnwindSafe for Engine {}

#[derive(Clone)]
pub struct Engine {
    pub rule: &'static Recipe,
    pub settings: Vec<f64>,
    pub decays: Arc<DecayTest>,
    /// A user's update, in place of the recipe's.
    pub custom: Option<Arc<dyn AnyRule>>,
    pub steps: usize,
    pub slots: IndexMap<String, Slot>,
    /// Whether the slots were loaded, and have not met a module yet.
    pub unproven: bool,
}

impl Engine {
    pub fn new(rule: &'static Recipe) -> Engine {
        let settings = rule.settings.iter().map(|&(_, _, default)| default).collect();
        Engine {
            rule,
            settings,
            decays: Arc::new(|_, _| true),
            custom: None,
            steps: 0,
            slots: IndexMap::new(),
            unproven: false,
        }
    }

    pub fn set(&mut self, setting: usize, value: f64) -> Result<()> {
        let (name, range, _) = self.rule.settings[setting];
        range.check(name, value).map_err(|error| error.within(self.rule.name))?;
        self.settings[setting] = value;
        let kept = (self.rule.moments)(&self.settings).len();
        self.slots.values_mut().for_each(|slot| slot.moments.truncate(kept));
        Ok(())
    }

    #[track_caller]
    pub fn step(&mut self, module: &mut dyn Module) -> Result<()> {
        let _op = profile::op(self.rule.name);
        trace::refuse("step");
        let groups = visit::tie("step", visit::tensors_mut(module))?;
        self.check(&groups)?;
        // All the memory is taken first, so that a refusal leaves everything as it was.
        let mut pending = Vec::new();
        for mut group in groups {
            let Some(gradient) = gradient_of(&group) else { continue };
            let leaf = visit::leaf(group[0].1).map(Edge::identity);
            // `check` lets another leaf in only where there are no moments.
            let is_known =
                self.slots.get(&group[0].0).is_some_and(|slot| slot.leaf.is_none_or(|own| Some(own) == leaf));
            let mut new = (!is_known).then(Slot::default);
            let slot = new.as_mut().unwrap_or_else(|| &mut self.slots[&group[0].0]);
            let moments = (self.rule.moments)(&self.settings).len();
            let gradient = lent(&mut group, &mut |value| slot.prepare(value, &gradient, moments))
                .map_err(|error| error.within("step"))?;
            pending.push((group, leaf, new, gradient));
        }
        let mut settings = self.settings.clone();
        for (mut group, leaf, new, gradient) in pending {
            let path = group[0].0.clone();
            settings[WEIGHT_DECAY] =
                if (self.decays)(&path, group[0].1.shape()) { self.settings[WEIGHT_DECAY] } else { 0.0 };
            self.slots.extend(new.map(|new| (path.clone(), new)));
            let slot = &mut self.slots[&path];
            let count = slot.steps + 1;
            slot.leaf = leaf;
            let mut update = |weight: &mut Array, moments: &mut [Array]| match &self.custom {
                Some(rule) => rule.run(&path, (weight, moments, &gradient), count, &settings),
                None => (self.rule.update)(&settings, count).run(weight, moments, &gradient),
            };
            lent(&mut group, &mut |value| slot.step(value, &mut update)).map_err(|error| error.within("step"))?;
            let stepped = group[0].1.origin.as_ref().map(Edge::stepped);
            group.iter_mut().for_each(|(_, field)| field.origin = stepped.clone());
        }
        (self.steps, self.unproven) = (self.steps + 1, false);
        Ok(())
    }

    fn check(&self, groups: &[Tied]) -> Result<()> {
        if groups.iter().all(|group| group[0].1.origin.is_none()) {
            bail!(
                Autograd,
                "step: the module has no parameters; a tensor is one after `with_grad()`, and until `freeze()`"
            );
        }
        let mut newcomer = None;
        for group in groups {
            let (path, field) = &group[0];
            let Some(edge) = &field.origin else { continue };
            if !edge.is_leaf() {
                let (op, at) = edge.maker();
                bail!(
                    Autograd,
                    "step: {path:?} is the result of `{op}` at {at}, and only a leaf can be trained; \
                    call `with_grad()` after the `{op}`, or mark the field `#[module(skip)]`"
                );
            }
            check_tie(group)?;
            check_clones(group, edge, self.slots.get(path))
                .map_err(|error| error.within(format_args!("step: {path:?}")))?;
            let (kind, shape) = wide::form(&field.array);
            match self.slots.get(path).map(|slot| slot.arrays().next()) {
                Some(Some(kept)) if kept.shape() != &shape[..] || kept.dtype() != kind.dtype => {
                    bail!(
                        Shape,
                        "step: the optimizer's state for {path:?} is {} {:?}, but the parameter needs {} {shape:?}; \
                        is it another module's?",
                        kept.dtype(),
                        kept.shape(),
                        kind.dtype
                    );
                }
                None if gradient_of(group).is_some() => newcomer = newcomer.or(Some(path)),
                _ => {}
            }
            let owner = self.slots.get(path).filter(|slot| !slot.moments.is_empty()).and_then(|slot| slot.leaf);
            if owner.is_some_and(|owner| owner != edge.identity()) {
                bail!(
                    Autograd,
                    "step: the optimizer's state for {path:?} belongs to another tensor; give each module its own \
                    optimizer, or step them as one tuple. If the parameter was replaced on purpose, hand the state \
                    over with `optimizer.load_state_dict(&optimizer.state_dict())`"
                );
            }
        }
        if let Some(newcomer) = newcomer.filter(|_| self.unproven) {
            let paths: HashSet<_> = groups.iter().flatten().map(|(path, _)| path).collect();
            if let Some(stray) = self.slots.keys().find(|path| !paths.contains(path)) {
                bail!(
                    Index,
                    "step: the loaded state has {stray:?}, which the module lacks, and nothing for {newcomer:?}; \
                    is it another module's?"
                );
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.rule.settings.iter().map(|(name, ..)| name);
        f.debug_map().entries(names.zip(&self.settings)).entry(&"steps", &self.steps).finish()
    }
}

/// Refuses a clone of a parameter whose steps never reach the model.
fn check_clones(group: &Tied, leaf: &Edge, slot: Option<&Slot>) -> Result<()> {
    let steps = &leaf.node.steps;
    steps.check_kept()?;
    let has_stepped = slot.is_some_and(|slot| slot.steps > 0 && slot.leaf == Some(leaf.identity()));
    if has_stepped && leaf.version() == 0 && !steps.is_trained() {
        return Err(stepped_apart("this optimizer has stepped a clone of it before, which no forward pass has used"));
    }
    // Tied fields that were stepped apart may have the same values all the same.
    let versions = group.iter().filter_map(|(_, field)| Some(field.origin.as_ref()?.version()));
    steps.check_gradient(versions.min().unwrap_or(0))
}

/// Refuses tied fields that were written to one at a time, since a step would keep only the first one's values.
fn check_tie(group: &Tied) -> Result<()> {
    let (path, first) = (&group[0].0, &group[0].1.array);
    for (other, field) in &group[1..] {
        if first.device() != field.device() {
            return Err(first
                .device()
                .clash(field.device())
                .within(format_args!("step: {path:?} and {other:?} are tied")));
        }
        if !first.has_same_bits(&field.array)? {
            bail!(
                Value,
                "step: {path:?} and {other:?} are tied, but their values differ, since one was stepped, loaded or \
                written to without the other; assign a clone of the right one to the other, and step and load a \
                module that holds both"
            );
        }
    }
    Ok(())
}

/// Runs `work` on a parameter's values while its fields let go of them, so that they can be written where they are.
fn lent<R>(group: &mut Tied, work: &mut dyn FnMut(&mut Array) -> Result<R>) -> Result<R> {
    struct Loan<'a, 'b>(&'a mut Tied<'b>, Array);

    impl Drop for Loan<'_, '_> {
        fn drop(&mut self) {
            self.0.iter_mut().for_each(|(_, field)| field.array = self.1.clone());
        }
    }
    let (value, stand_in) = (group[0].1.array.clone(), Array::zeros(group[0].1.kind(), &[0])?);
    group.iter_mut().for_each(|(_, field)| field.array = stand_in.clone());
    work(&mut Loan(group, value).1)
}

fn gradient_of(group: &Tied) -> Option<Array> {
    visit::leaf(group[0].1)?.gradient()?
}

/// Gives a wrapper of an [`Engine`] the methods that all optimizers have.
macro_rules! optimizer {
    ($name:ident, $rule:ident) => {
        optimizer!($name);

        impl $name {
            /// An optimizer with this rate and the default settings.
            ///
            /// # Panics
            /// Here and in each setting, if a value is out of its range.
            #[track_caller]
            pub fn new(learning_rate: f64) -> $name {
                $name(Engine::new(&$rule)).with($crate::optim::engine::LEARNING_RATE, learning_rate)
            }
        }
    };
    ($name:ident) => {
        impl $name {
            /// Sets how strongly parameters are pulled toward zero.
            #[must_use]
            #[track_caller]
            pub fn weight_decay(self, weight_decay: f64) -> $name {
                self.with($crate::optim::engine::WEIGHT_DECAY, weight_decay)
            }

            /// Decays only the parameters whose path and shape pass a test, such as `|_, shape| shape.len() > 1`.
            /// The state dict does not keep the test.
            #[must_use]
            pub fn decay_only(mut self, test: impl Fn(&str, &[usize]) -> bool + Send + Sync + 'static) -> $name {
                self.0.decays = std::sync::Arc::new(test);
                self
            }

            #[track_caller]
            fn with(mut self, setting: usize, value: f64) -> $name {
                $crate::error::OrPanic::or_panic(self.0.set(setting, value));
                self
            }
        }

        impl $crate::optim::Optimizer for $name {
            #[track_caller]
            fn try_step(&mut self, module: &mut dyn $crate::nn::Module) -> $crate::Result<()> {
                self.0.step(module)
            }

            fn steps(&self) -> usize {
                self.0.steps
            }

            fn learning_rate(&self) -> f64 {
                self.0.settings[$crate::optim::engine::LEARNING_RATE]
            }

            fn set_learning_rate(&mut self, rate: f64) {
                $crate::error::OrPanic::or_panic(self.0.set($crate::optim::engine::LEARNING_RATE, rate));
            }

            fn state_dict(&self) -> $crate::TensorMap {
                $crate::optim::state::save(&self.0)
            }

            fn load_state_dict(&mut self, state: &$crate::TensorMap) -> $crate::Result<()> {
                self.0 = $crate::optim::state::load(&self.0, state)?;
                Ok(())
            }
        }
    };
}
pub(super) use optimizer;
