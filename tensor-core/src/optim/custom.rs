//! Optimizers that users write.

use super::engine::{Engine, LEARNING_RATE, Range, Recipe, WEIGHT_DECAY, optimizer};
use crate::backend::Array;
use crate::dtype::{DType, Float};
use crate::error::{Result, bail};
use crate::tensor::{Raw, Tensor, no_grad};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

/// The update of one parameter, which [`Custom`] makes an optimizer of.
///
/// ```
/// use tensor_core::{nn, optim, prelude::*};
///
/// define_ops! {
///     fn lion<T: Float>(weight: &mut T, momentum: &mut T::Wide, g: T, rate: T, decay: T) {
///         *weight -= rate * ((0.9 * *momentum + 0.1 * g.wide()).sign().cast::<T>() + decay * *weight);
///         *momentum = 0.99 * *momentum + 0.01 * g.wide();
///     }
/// }
///
/// struct Lion;
///
/// impl optim::Rule for Lion {
///     const NAME: &str = "Lion";
///     const STATE: &[&str] = &["exp_avg"];
///
///     fn update<T: Float>(&self, parameter: optim::Parameter<T>) {
///         lion(parameter.weight, &mut parameter.state[0], parameter.grad, parameter.learning_rate, parameter.weight_decay);
///     }
/// }
///
/// let (mut layer, mut optimizer) = (nn::Linear::<bf16>::new(3, 2), optim::Custom::new(Lion, 1e-3));
/// layer.forward(&Tensor::ones([3])).sum(..).backward();
/// optimizer.step(&mut layer);
/// assert!(optimizer.state_dict().contains_key("state.weight.exp_avg"));
/// ```
pub trait Rule: Send + Sync + 'static {
    /// The optimizer's name, in messages and in its state dict.
    const NAME: &'static str;
    /// The names of the tensors that it keeps for each parameter. They start as zeros, and have the parameter's shape.
    const STATE: &'static [&'static str];

    /// Writes the new weight and state. It runs inside `no_grad`, once for each parameter that has a gradient.
    fn update<T: Float>(&self, parameter: Parameter<'_, T>);
}

/// One parameter in one step.
///
/// `T` is f32 or f64: a half-precision parameter comes as its master copy, and a complex one with its two parts along a
/// last axis.
#[derive(Debug)]
#[non_exhaustive]
pub struct Parameter<'a, T: Float> {
    /// The parameter's path, or the first of a tied one's.
    pub key: &'a str,
    /// Its values.
    pub weight: &'a mut Tensor<T>,
    /// Its gradient.
    pub grad: &'a Tensor<T>,
    /// A tensor for each of [`Rule::STATE`]. `.wide()` gives a tensor their type, and `.cast()` takes it back.
    pub state: &'a mut [Tensor<T::Wide>],
    /// How many steps this parameter has taken, with this one.
    pub count: usize,
    /// The optimizer's.
    pub learning_rate: f64,
    /// The optimizer's, or 0 if [`decay_only`](Custom::decay_only) leaves this parameter out.
    pub weight_decay: f64,
}

/// A [`Rule`] without its type.
pub trait AnyRule: Send + Sync {
    fn run(&self, key: &str, arrays: (&mut Array, &mut [Array], &Array), count: u64, settings: &[f64]) -> Result<()>;
}

impl<R: Rule> AnyRule for R {
    fn run(&self, key: &str, arrays: (&mut Array, &mut [Array], &Array), count: u64, settings: &[f64]) -> Result<()> {
        let run = if arrays.0.dtype() == DType::Float64 { run::<R, f64> } else { run::<R, f32> };
        run(self, key, arrays, count as usize, settings)
    }
}

fn run<R: Rule, T: Float>(
    rule: &R,
    key: &str,
    (value, moments, gradient): (&mut Array, &mut [Array], &Array),
    count: usize,
    settings: &[f64],
) -> Result<()> {
    let (grad, stand_in) = (&Raw::from(gradient.cast(T::DTYPE)?).typed(), Array::zeros(value.kind(), &[0])?);
    // A mistake in a rule shows in the first step, so that one can be taken back, at the price of a copy.
    let (before, device) = ((count == 1).then(|| (value.clone(), moments.to_vec())), value.device());
    // The tensors alone hold the buffers, so that they can be written where they are.
    let take = |array: &mut Array| Raw::from(std::mem::replace(array, stand_in.clone()));
    let (mut weight, mut state) =
        (take(value).typed::<T>(), Vec::from_iter(moments.iter_mut().map(|moment| take(moment).typed())));
    let (learning_rate, weight_decay) = (settings[LEARNING_RATE], settings[WEIGHT_DECAY]);
    let parameter = Parameter { key, weight: &mut weight, grad, state: &mut state, count, learning_rate, weight_decay };
    let outcome = catch_unwind(AssertUnwindSafe(|| no_grad(|| rule.update(parameter))));
    *value = weight.raw.array;
    moments.iter_mut().zip(state).for_each(|(moment, tensor)| *moment = tensor.raw.array);
    let outcome = outcome.map(|()| {
        for (array, name) in [&mut *value].into_iter().chain(&mut *moments).zip(["weight"].iter().chain(R::STATE)) {
            if array.shape() != gradient.shape() {
                bail!(
                    Shape,
                    "the rule {} gave the {name} of the parameter {key:?} the shape {:?}; each keeps the parameter's, {:?}",
                    R::NAME,
                    array.shape(),
                    gradient.shape()
                );
            }
            *array = array.to(device)?;
        }
        Ok(())
    });
    if let Some((weight, state)) = before.filter(|_| !matches!(outcome, Ok(Ok(())))) {
        *value = weight;
        moments.clone_from_slice(&state);
    }
    outcome.unwrap_or_else(|panic| resume_unwind(panic))
}

/// The optimizer of a [`Rule`]. It keeps ties, state by key, master copies and a state dict, as the built-in ones do.
#[derive(Clone, Debug)]
pub struct Custom(Engine);

optimizer!(Custom);

impl Custom {
    /// An optimizer with this rate and no weight decay.
    ///
    /// # Panics
    /// If the rate is negative or not finite, or the rule's state has a name twice, one with a dot, `step` or `master`.
    #[track_caller]
    pub fn new<R: Rule>(rule: R, learning_rate: f64) -> Custom {
        for (i, name) in R::STATE.iter().enumerate() {
            let is_free = !name.contains('.') && !["step", "master"].contains(name) && !R::STATE[..i].contains(name);
            assert!(
                is_free,
                "{}: a state can't be named {name:?}; names differ, have no dot, and are not step or master",
                R::NAME
            );
        }
        let recipe = const {
            &Recipe {
                name: R::NAME,
                settings: &[("learning_rate", Range::NotNegative, 0.0), ("weight_decay", Range::NotNegative, 0.0)],
                moments: |_| R::STATE,
                update: |_, _| unreachable!("the rule does it"),
            }
        };
        Custom(Engine { custom: Some(Arc::new(rule)), ..Engine::new(recipe) }).with(LEARNING_RATE, learning_rate)
    }
}
