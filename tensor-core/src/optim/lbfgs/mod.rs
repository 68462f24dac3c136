//! L-BFGS.

mod flat;
mod history;
mod iterate;
mod search;

use super::recipe::{LEARNING_RATE, Range, Setting, Settings};
use super::selection::{Selection, selection_methods};
use super::stored::{Reader, header};
use crate::dtype::{DType, Float};
use crate::error::{OrPanic, Result};
use crate::nn::{Module, visit};
use crate::tensor::{Raw, Tensor, TensorMap, enable_grad, no_grad, trace};
use flat::{Flat, Problem};
use history::History;
use std::panic::{AssertUnwindSafe, RefUnwindSafe, UnwindSafe, catch_unwind, resume_unwind};

const MAX_ITER: usize = 1;
const MAX_EVAL: usize = 2;
const TOLERANCE_GRAD: usize = 3;
const TOLERANCE_CHANGE: usize = 4;
const HISTORY_SIZE: usize = 5;
const LINE_SEARCH: usize = 6;

const SETTINGS: &[Setting] = &[
    ("learning_rate", Range::NotNegative, 0.0),
    ("max_iter", Range::Count, 20.0),
    ("max_eval", Range::Count, 0.0),
    ("tolerance_grad", Range::NotNegative, 1e-7),
    ("tolerance_change", Range::NotNegative, 1e-9),
    ("history_size", Range::Count, 100.0),
    ("line_search", Range::Flag, 1.0),
];

/// L-BFGS, a quasi-Newton method for a smooth loss with no noise. It is PyTorch's, with `line_search_fn="strong_wolfe"`.
///
/// A step evaluates the loss many times, so it takes a closure, and this is no [`Optimizer`](super::Optimizer). It keeps
/// two vectors of the parameters' size for each entry of its history, and waits for a GPU in each iteration.
///
/// ```
/// use tensor_core::{optim, prelude::*};
///
/// let mut x = Tensor::<f64>::new([3.0, -2.0]).with_grad();
/// optim::Lbfgs::new(1.0).step(&mut x, |x| (x - 1).cosh().sum(..));
/// assert_close!(x, Tensor::<f64>::ones([2]), atol = 1e-4);
/// ```
#[doc(alias = "LBFGS")]
#[derive(Clone)]
pub struct Lbfgs {
    settings: Settings,
    selection: Selection,
    steps: usize,
    history: Option<History>,
}

// A step that panics changes nothing, whatever the selection holds.
impl RefUnwindSafe for Lbfgs {}
impl UnwindSafe for Lbfgs {}

struct Closure<'a, M: ?Sized, F>(&'a mut M, F);

impl<M: Module + ?Sized, T: Float, F: FnMut(&M) -> Tensor<T>> Problem for Closure<'_, M, F> {
    fn fields(&mut self) -> Vec<(String, &mut Raw)> {
        visit::tensors_mut(self.0)
    }

    fn loss(&mut self) -> Result<f64> {
        self.0.zero_grad();
        let loss = enable_grad(|| (self.1)(self.0));
        loss.try_backward()?;
        Ok(loss.raw.array.host()?.scalar(0).parts().0)
    }
}

impl Lbfgs {
    /// An optimizer with the default settings, whose iterations first try this multiple of their direction: usually 1.
    ///
    /// # Panics
    /// Here and in each setting, if a value is out of its range.
    #[track_caller]
    pub fn new(learning_rate: f64) -> Lbfgs {
        let settings = Settings::new("Lbfgs", SETTINGS);
        Lbfgs { settings, selection: Selection::default(), steps: 0, history: None }.with(LEARNING_RATE, learning_rate)
    }

    /// Sets the most iterations of a step: 20 by default.
    #[must_use]
    pub fn max_iter(self, iterations: usize) -> Lbfgs {
        self.with(MAX_ITER, iterations as f64)
    }

    /// Sets how many evaluations of the loss end a step. The default is 0, which stands for 1.25 times `max_iter`.
    #[must_use]
    pub fn max_eval(self, evaluations: usize) -> Lbfgs {
        self.with(MAX_EVAL, evaluations as f64)
    }

    /// Sets how small the largest element of the gradient is when a step ends early: 1e-7 by default.
    #[must_use]
    #[track_caller]
    pub fn tolerance_grad(self, tolerance: f64) -> Lbfgs {
        self.with(TOLERANCE_GRAD, tolerance)
    }

    /// Sets how little the loss or the parameters change when a step ends early: 1e-9 by default.
    #[must_use]
    #[track_caller]
    pub fn tolerance_change(self, tolerance: f64) -> Lbfgs {
        self.with(TOLERANCE_CHANGE, tolerance)
    }

    /// Sets how many iterations it remembers: 100 by default.
    #[must_use]
    pub fn history_size(self, size: usize) -> Lbfgs {
        self.with(HISTORY_SIZE, size as f64)
    }

    /// Sets whether an iteration searches for a point that meets the strong Wolfe conditions, as it does by default.
    /// If not, it goes as far as the rate says, as PyTorch's does by default.
    #[doc(alias = "line_search_fn")]
    #[must_use]
    pub fn line_search(self, searches: bool) -> Lbfgs {
        self.with(LINE_SEARCH, searches.into())
    }

    selection_methods!(selection);

    #[track_caller]
    fn with(mut self, setting: usize, value: f64) -> Lbfgs {
        self.settings.set(setting, value).or_panic();
        self
    }

    /// Lowers the one-element tensor that `loss` computes from the module, and returns what that was before.
    ///
    /// It clears the module's gradients and calls `backward` itself, for each evaluation.
    ///
    /// # Panics
    /// If the loss has no gradient, or for the reasons of [`Optimizer::step`](super::Optimizer::step). The parameters
    /// and the state are as they were then, and after a panic in `loss` too.
    #[track_caller]
    pub fn step<M: Module + ?Sized, T: Float>(&mut self, module: &mut M, loss: impl FnMut(&M) -> Tensor<T>) -> f64 {
        self.try_step(module, loss).or_panic()
    }

    /// [`step`](Self::step), or an error.
    #[track_caller]
    pub fn try_step<M: Module + ?Sized, T: Float>(
        &mut self,
        module: &mut M,
        loss: impl FnMut(&M) -> Tensor<T>,
    ) -> Result<f64> {
        trace::refuse("step");
        self.solve(&mut Closure(module, loss)).map_err(|error| error.within("step"))
    }

    fn solve(&mut self, problem: &mut dyn Problem) -> Result<f64> {
        let mut flat = Flat::new(problem, &self.selection)?;
        let history =
            self.history.as_ref().map(|history| history.arranged(&flat.parts, flat.dtype, flat.device)).transpose()?;
        let step = if flat.dtype == DType::Float64 { iterate::step::<f64> } else { iterate::step::<f32> };
        let outcome = catch_unwind(AssertUnwindSafe(|| no_grad(|| step(&mut flat, history, &self.settings.values))));
        if !matches!(outcome, Ok(Ok(_))) {
            flat.restore();
        }
        let (loss, history) = outcome.unwrap_or_else(|panic| resume_unwind(panic))?;
        (self.history, self.steps) = (history, self.steps + 1);
        Ok(loss)
    }

    /// The number of steps taken, which the state dict keeps.
    pub fn steps(&self) -> usize {
        self.steps
    }

    /// The rate of the next step.
    pub fn learning_rate(&self) -> f64 {
        self.settings.values[LEARNING_RATE]
    }

    /// Sets the rate of the next steps.
    ///
    /// # Panics
    /// If it is negative or not finite.
    #[track_caller]
    pub fn set_learning_rate(&mut self, rate: f64) {
        self.set_setting("learning_rate", rate);
    }

    /// As [`Optimizer::setting`](super::Optimizer::setting).
    #[track_caller]
    pub fn setting(&self, name: &str) -> f64 {
        self.settings.values[self.settings.place(name).or_panic()]
    }

    /// As [`Optimizer::set_setting`](super::Optimizer::set_setting).
    #[track_caller]
    pub fn set_setting(&mut self, name: &str, value: f64) {
        self.settings.place(name).and_then(|place| self.settings.set(place, value)).or_panic();
    }

    /// The settings, the step count and a copy of the history, by the module's keys.
    #[track_caller]
    pub fn state_dict(&self) -> TensorMap {
        let mut state = header(&self.settings, self.steps);
        self.history
            .iter()
            .try_for_each(|history| history.save(&mut state))
            .map_err(|error| error.within("state_dict"))
            .or_panic();
        state
    }

    /// Goes on from a [`state_dict`](Self::state_dict), with its settings.
    ///
    /// # Errors
    /// If it is of another optimizer or format version, or is damaged. Nothing is changed then.
    pub fn load_state_dict(&mut self, state: &TensorMap) -> Result<()> {
        let (mut reader, settings, steps) = Reader::open(&self.settings, state)?;
        let history = History::load(&mut reader)?;
        reader.finish()?;
        (self.settings, self.steps, self.history) = (settings, steps, history);
        Ok(())
    }
}

impl std::fmt::Debug for Lbfgs {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_map().entries(self.settings.iter()).entry(&"steps", &self.steps).finish()
    }
}
