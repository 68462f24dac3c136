//! What all optimizers do around their update formula.

use super::wide;
use super::wide::make_reusable;
use crate::backend::{Array, Input, Kernel};
use crate::dtype::{Scalar, Table};
use crate::error::{Result, bail};
use crate::nn::visit::Tied;
use crate::nn::{Module, visit};
use crate::ops::elementwise::{apply_raw, eq, if_else};
use crate::tensor::Argument::{Borrowed, Owned};
use crate::tensor::{Edge, Raw, trace};
use indexmap::IndexMap;
use smallvec::SmallVec;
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
pub struct Rule {
    /// As in messages and state dicts.
    pub name: &'static str,
    /// Each with its default.
    pub settings: &'static [(&'static str, Range, f64)],
    /// The names of the running averages that it keeps with these settings.
    pub moments: fn(&[f64]) -> &'static [&'static str],
    /// The formula for a parameter's step of this number, from 1.
    pub update: fn(&[f64], u64) -> Update,
}

/// An op from `(parameter, moments.., gradient, numbers..)` to `(parameter, moments..)`.
pub struct Update {
    pub kernels: &'static Table<Kernel>,
    pub numbers: SmallVec<[f64; 8]>,
}

/// One parameter's state. Its arrays have the parameter's [`wide::form`].
#[derive(Clone, Default)]
pub struct Slot {
    pub steps: u64,
    /// The identity of the leaf that it serves. A loaded slot takes the first that it meets.
    pub leaf: Option<u64>,
    pub moments: Vec<Array>,
    pub master: Option<Array>,
    /// What the master was last rounded to. Holding it makes any write to the parameter move that elsewhere.
    pub rounded: Option<Array>,
}

impl Slot {
    pub fn arrays(&self) -> impl Iterator<Item = &Array> {
        self.moments.iter().chain(&self.master)
    }
}

/// Whether the parameter with a path and a shape is decayed.
type DecayTest = dyn Fn(&str, &[usize]) -> bool + Send + Sync;

// A step that panics changes nothing, so optimizers may cross `catch_unwind` whatever their test holds.
impl RefUnwindSafe for Engine {}
impl UnwindSafe for Engine {}

#[derive(Clone)]
pub struct Engine {
    pub rule: &'static Rule,
    pub settings: Vec<f64>,
    pub decays: Arc<DecayTest>,
    pub steps: usize,
    pub slots: IndexMap<String, Slot>,
    /// Whether the slots were loaded, and have not met a module yet.
    pub unproven: bool,
}

impl Engine {
    pub fn new(rule: &'static Rule) -> Engine {
        let settings = rule.settings.iter().map(|&(_, _, default)| default).collect();
        Engine { rule, settings, decays: Arc::new(|_, _| true), steps: 0, slots: IndexMap::new(), unproven: false }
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
        trace::refuse("step");
        let groups = visit::tie("step", visit::tensors_mut(module))?;
        self.check(&groups)?;
        let mut settings = self.settings.clone();
        for mut group in groups {
            let Some(gradient) = gradient_of(&group) else { continue };
            let (path, parameter) = &group[0];
            settings[WEIGHT_DECAY] =
                if (self.decays)(path, parameter.shape()) { self.settings[WEIGHT_DECAY] } else { 0.0 };
            let index = self
                .slots
                .get_index_of(path)
                .unwrap_or_else(|| self.slots.insert_full(path.clone(), Slot::default()).0);
            let (slot, leaf) = (&mut self.slots[index], visit::leaf(parameter).map(Edge::identity));
            if std::mem::replace(&mut slot.leaf, leaf).is_some_and(|old| Some(old) != leaf) {
                // `check` lets another leaf in only where there are no moments.
                *slot = Slot { leaf, ..Slot::default() };
            }

            // The fields let go of the buffer, so that it can be updated where it is.
            let (mut value, stand_in) = (parameter.array.clone(), Array::zeros(parameter.kind(), &[0])?);
            group.iter_mut().for_each(|(_, field)| field.array = stand_in.clone());
            let outcome = update(self.rule, &settings, slot, &mut value, &gradient);
            group.iter_mut().for_each(|(_, field)| field.array = value.clone());
            outcome.map_err(|error| error.within("step"))?;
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

fn gradient_of(group: &Tied) -> Option<Array> {
    visit::leaf(group[0].1)?.gradient()?
}

/// Only refused memory or a device fails this, and leaves `value` as it was.
fn update(rule: &Rule, settings: &[f64], slot: &mut Slot, value: &mut Array, gradient: &Array) -> Result<()> {
    let (kind, shape) = wide::form(value);
    let (device, gradient) = (value.device(), wide::widen(&gradient.to(value.device())?)?);
    for array in slot.moments.iter_mut().chain(&mut slot.master).filter(|array| array.device() != device) {
        *array = array.to(device)?;
    }
    while slot.moments.len() < (rule.moments)(settings).len() {
        slot.moments.push(Array::zeros_on(device, kind, &shape)?);
    }
    let update = (rule.update)(settings, slot.steps + 1);
    if value.dtype().is_complex() {
        let mut parts = wide::widen(value)?;
        run(&update, &mut parts, &mut slot.moments, &gradient)?;
        *value = wide::narrow(&parts, value.kind())?;
    } else if value.dtype() == kind.dtype {
        slot.master = None;
        run(&update, value, &mut slot.moments, &gradient)?;
    } else {
        let master = master_of(slot, value)?;
        let master = slot.master.insert(master);
        run(&update, master, &mut slot.moments, &gradient)?;
        *value = wide::narrow(master, value.kind())?;
        slot.rounded = Some(value.clone());
    }
    slot.steps += 1;
    Ok(())
}

/// The master copy of a half-precision parameter, but for the elements that were set from outside since.
fn master_of(slot: &Slot, value: &Array) -> Result<Array> {
    let Some(master) = &slot.master else { return wide::widen(value) };
    if value.fills_buffer() && slot.rounded.as_ref().is_some_and(|rounded| rounded.buffer_id() == value.buffer_id()) {
        return Ok(master.clone());
    }
    let (rounded, current) = (wide::narrow(master, value.kind())?, Raw::from(value.clone()));
    let same = apply_raw(eq::kernels().at(value.dtype()), &mut [Owned(rounded.into()), Borrowed(&current)])?;
    let mut choice = [Owned(same), Owned(master.clone().into()), Owned(wide::widen(value)?.into())];
    Ok(apply_raw(if_else::kernel::<f32>(), &mut choice)?.array)
}

/// Updates the arrays where they are.
fn run(update: &Update, value: &mut Array, moments: &mut [Array], gradient: &Array) -> Result<()> {
    let (kernel, mut inputs) = (update.kernels.at(value.dtype()), SmallVec::<[Input; 12]>::new());
    for array in [value].into_iter().chain(moments) {
        make_reusable(array)?;
        inputs.push(Input::Owned(array));
    }
    inputs.push(Input::Borrowed(gradient));
    inputs
        .extend(update.numbers.iter().map(|&number| Input::Number((gradient.kind().encode)(Scalar::Float(number)).0)));
    kernel.forward(gradient.shape(), &mut inputs, false, false).map(drop)
}

/// Gives a wrapper of an [`Engine`] the methods that all optimizers have.
macro_rules! optimizer {
    ($name:ident, $rule:ident) => {
        impl $name {
            /// An optimizer with this rate and the default settings.
            ///
            /// # Panics
            /// Here and in each setting, if a value is out of its range.
            #[track_caller]
            pub fn new(learning_rate: f64) -> $name {
                $name(Engine::new(&$rule)).with($crate::optim::engine::LEARNING_RATE, learning_rate)
            }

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
