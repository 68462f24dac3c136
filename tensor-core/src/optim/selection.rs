//! Which of a module's parameters an optimizer takes, and whether they can be stepped.

use super::recipe::Range;
use crate::backend::Array;
use crate::error::{Result, bail};
use crate::nn::visit::{self, Tied};
use crate::tensor::Edge;
use crate::tensor::steps::stepped_apart;
use std::sync::Arc;

/// A function of a parameter's key and shape.
pub type ByParameter<R> = Option<Arc<dyn Fn(&str, &[usize]) -> R + Send + Sync>>;

/// A tied parameter goes by its first key.
#[derive(Clone, Default)]
pub struct Selection {
    pub only: ByParameter<bool>,
    pub rate_scale: ByParameter<f64>,
}

/// The fields that hold one parameter.
pub struct Picked<'a> {
    pub fields: Tied<'a>,
    pub rate_scale: f64,
}

impl Selection {
    /// The parameters that it takes, of all of a module's tensors.
    pub fn pick<'a>(&self, groups: Vec<Tied<'a>>) -> Result<Vec<Picked<'a>>> {
        let (mut picked, mut first_left) = (Vec::new(), None);
        for mut fields in groups {
            let (key, field) = &fields[0];
            let Some(edge) = &field.origin else { continue };
            if self.only.as_ref().is_some_and(|only| !only(key, field.shape())) {
                first_left.get_or_insert(fields.swap_remove(0).0);
                continue;
            }
            if !edge.is_leaf() {
                let (op, at) = edge.maker();
                bail!(
                    Autograd,
                    "{key:?} is the result of `{op}` at {at}, and only a leaf can be trained; \
                    call `with_grad()` after the `{op}`, or mark the field `#[module(skip)]`"
                );
            }
            check_tie(&fields)?;
            let rate_scale = self.rate_scale.as_ref().map_or(1.0, |scale| scale(key, field.shape()));
            Range::NotNegative
                .check("its rate_scale", rate_scale)
                .map_err(|error| error.within(format_args!("{key:?}")))?;
            picked.push(Picked { fields, rate_scale });
        }
        match (picked.is_empty(), first_left) {
            (false, _) => Ok(picked),
            (true, Some(key)) => {
                bail!(
                    Index,
                    "`only` picks none of the module's parameters, of which the first is {key:?}; a tied one goes by its first key"
                )
            }
            (true, None) => {
                bail!(
                    Autograd,
                    "the module has no parameters; a tensor is one after `with_grad()`, and until `freeze()`"
                )
            }
        }
    }
}

impl Picked<'_> {
    pub fn key(&self) -> &str {
        &self.fields[0].0
    }

    pub fn values(&self) -> &Array {
        &self.fields[0].1.array
    }

    pub fn leaf(&self) -> &Edge {
        visit::leaf(self.fields[0].1).expect("only leaves are picked")
    }

    /// As it is kept: that of a half type may be f32.
    pub fn gradient(&self) -> Option<Array> {
        self.leaf().gradient()?
    }

    /// Refuses a clone of a parameter whose steps never reach the model. `is_known` if this optimizer has stepped it.
    pub fn check_clones(&self, is_known: bool) -> Result<()> {
        let steps = &self.leaf().node.steps;
        let check = || {
            steps.check_kept(self.leaf().version())?;
            if is_known && steps.was_stepped_in_vain(self.leaf().version()) {
                return Err(stepped_apart(
                    "this optimizer has stepped a clone of it before, which no forward pass has used",
                ));
            }
            // Tied fields that were stepped apart may have the same values all the same.
            let versions = self.fields.iter().filter_map(|(_, field)| Some(field.origin.as_ref()?.version()));
            steps.check_gradient(versions.min().unwrap_or(0))
        };
        check().map_err(|error| error.within(format_args!("{:?}", self.key())))
    }

    /// Says that the fields hold the values of a new step.
    pub fn mark_stepped(&mut self) {
        let stepped = self.leaf().stepped();
        self.fields.iter_mut().for_each(|(_, field)| field.origin = Some(stepped.clone()));
    }

    /// Runs `work` on the values while the fields let go of them, so that they can be written where they are.
    pub fn lend<R>(&mut self, work: &mut dyn FnMut(&str, &mut Array) -> Result<R>) -> Result<R> {
        struct Loan<'a, 'b>(&'a mut Tied<'b>, Array);

        impl Drop for Loan<'_, '_> {
            fn drop(&mut self) {
                self.0.iter_mut().for_each(|(_, field)| field.array = self.1.clone());
            }
        }
        let (values, stand_in) = (self.values().clone(), Array::zeros(self.values().kind(), &[0])?);
        self.fields.iter_mut().for_each(|(_, field)| field.array = stand_in.clone());
        let Loan(fields, values) = &mut Loan(&mut self.fields, values);
        work(&fields[0].0, values)
    }
}

/// Refuses tied fields that were written to one at a time, since a step would keep only the first one's values.
fn check_tie(fields: &Tied) -> Result<()> {
    let (key, first) = (&fields[0].0, &fields[0].1.array);
    for (other, field) in &fields[1..] {
        if first.device() != field.device() {
            return Err(first.device().clash(field.device()).within(format_args!("{key:?} and {other:?} are tied")));
        }
        if !first.has_same_bits(&field.array)? {
            bail!(
                Value,
                "{key:?} and {other:?} are tied, but their values differ, since one was stepped, loaded or \
                written to without the other; assign a clone of the right one to the other, and step and load a \
                module that holds both"
            );
        }
    }
    Ok(())
}

/// The builder methods of a [`Selection`], which is at `self.$path`.
macro_rules! selection_methods {
    ($($path:tt)*) => {
        /// Steps only the parameters whose key and shape pass a test, such as `|_, shape| shape.len() == 2`. Give the
        /// others to another optimizer, and pass the whole module to both.
        ///
        /// A tied parameter goes by its first key. The state dict does not keep the test.
        #[doc(alias = "param_groups")]
        #[must_use]
        pub fn only(mut self, test: impl Fn(&str, &[usize]) -> bool + Send + Sync + 'static) -> Self {
            self.$($path)*.only = Some(std::sync::Arc::new(test));
            self
        }

        /// Multiplies the learning rate of each parameter by a factor, which follows from its key and shape. The state
        /// dict does not keep the function.
        #[must_use]
        pub fn rate_scale(mut self, factor: impl Fn(&str, &[usize]) -> f64 + Send + Sync + 'static) -> Self {
            self.$($path)*.rate_scale = Some(std::sync::Arc::new(factor));
            self
        }
    };
}
pub(super) use selection_methods;
