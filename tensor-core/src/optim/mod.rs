//! Optimizers, gradient clipping and learning-rate schedules.
//!
//! ```
//! use tensor_core::{optim, prelude::*};
//!
//! let mut x = Tensor::<f32>::new([3.0, -2.0]).with_grad();
//! let (mut optimizer, schedule) = (optim::Adam::new(0.0), optim::Schedule::cosine(0.2, 0.0, 200).warm_up(10));
//! while optimizer.steps() < 200 {
//!     x.zero_grad();
//!     (&x - 1).square().sum(..).backward();
//!     optim::clip_grad_norm(&x, 1.0);
//!     optimizer.set_learning_rate(schedule.rate(optimizer.steps()));
//!     optimizer.step(&mut x);
//! }
//! assert!(x.to_vec().iter().all(|x| (x - 1.0).abs() < 1e-2));
//! ```

mod adam;
mod clip;
mod custom;
mod engine;
mod rmsprop;
mod schedule;
mod sgd;
mod state;
mod update;
pub(crate) mod wide;

pub use adam::{Adam, AdamW};
pub use clip::{clip_grad_norm, clip_grad_value};
pub use custom::{Custom, Parameter, Rule};
pub use rmsprop::RmsProp;
pub use schedule::Schedule;
pub use sgd::Sgd;

use crate::error::{OrPanic, Result};
use crate::nn::Module;
use crate::tensor::TensorMap;

/// Moves a module's parameters along their gradients.
///
/// State is kept by each parameter's path, so an optimizer serves one module: step several as a tuple.
/// The state is f32 or f64, with a complex number as its two parts. A half-precision parameter has an f32 master
/// copy there, so that updates below its precision add up.
pub trait Optimizer {
    /// Updates each parameter that has a gradient, in place unless its memory is shared. Tied parameters
    /// are updated once, and stay tied. The gradients stay too: see [`Module::zero_grad`].
    ///
    /// # Panics
    /// If the module has no parameters, a tracked field is not a leaf, tied fields differ in their values, or
    /// the state is another module's or a replaced parameter's. Nothing is changed then, nor if memory is refused.
    #[track_caller]
    fn step(&mut self, module: &mut dyn Module) {
        self.try_step(module).or_panic();
    }

    /// [`step`](Self::step), or an error.
    fn try_step(&mut self, module: &mut dyn Module) -> Result<()>;

    /// The number of steps taken, which the state dict keeps.
    fn steps(&self) -> usize;

    /// The rate of the next step.
    #[doc(alias = "lr")]
    fn learning_rate(&self) -> f64;

    /// Sets the rate of the next steps, as from a [`Schedule`].
    ///
    /// # Panics
    /// If it is negative or not finite.
    #[doc(alias = "set_lr")]
    #[track_caller]
    fn set_learning_rate(&mut self, rate: f64);

    /// The settings, the step counts and each parameter's state. Later steps don't change it.
    fn state_dict(&self) -> TensorMap;

    /// Goes on from a [`state_dict`](Self::state_dict), with its settings. The state then serves whichever
    /// parameters have its paths, so loading an optimizer's own state lets it go on after one was replaced.
    ///
    /// # Errors
    /// If it is of another optimizer or format version, or is damaged. Nothing is changed then.
    fn load_state_dict(&mut self, state: &TensorMap) -> Result<()>;
}
