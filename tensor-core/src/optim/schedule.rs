//! Learning rates as functions of the step.

use super::engine::Range;
use crate::error::OrPanic;

/// A learning rate for each step, counted from 0. It has no state, so there is nothing to save:
/// `optimizer.set_learning_rate(schedule.rate(optimizer.steps()))`.
///
/// The constructors panic if a rate is negative or not finite.
#[doc(alias = "lr_scheduler")]
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Schedule {
    curve: Curve,
    warm_up: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Curve {
    Linear { peak: f64, end: f64, steps: usize },
    Cosine { peak: f64, end: f64, steps: usize },
    Noam { scale: f64, peak_step: f64 },
}

#[track_caller]
fn rate(value: f64) -> f64 {
    Range::NotNegative.check("Schedule: a rate", value).or_panic();
    value
}

impl Schedule {
    /// One rate throughout, to follow a [`warm_up`](Self::warm_up).
    #[track_caller]
    pub fn constant(rate: f64) -> Schedule {
        Schedule::linear(rate, rate, 0)
    }

    /// A straight line from `peak` to `end`, which it reaches after `steps` in all, and keeps.
    #[track_caller]
    pub fn linear(peak: f64, end: f64, steps: usize) -> Schedule {
        Schedule { curve: Curve::Linear { peak: rate(peak), end: rate(end), steps }, warm_up: 0 }
    }

    /// Half a cosine wave from `peak` to `end`, which it reaches after `steps` in all, and keeps.
    #[doc(alias = "CosineAnnealingLR")]
    #[track_caller]
    pub fn cosine(peak: f64, end: f64, steps: usize) -> Schedule {
        Schedule { curve: Curve::Cosine { peak: rate(peak), end: rate(end), steps }, warm_up: 0 }
    }

    /// The original Transformer's: `factor / sqrt(width) * min(1 / sqrt(n), n / warm_up^1.5)`, where `n` is `step + 1`.
    ///
    /// # Panics
    /// If `width` or `warm_up` is 0.
    #[doc(alias = "NoamDecay")]
    #[track_caller]
    pub fn noam(width: usize, warm_up: usize, factor: f64) -> Schedule {
        assert!(
            width > 0 && warm_up > 0,
            "Schedule::noam: the width ({width}) and the warm-up ({warm_up}) must be above 0"
        );
        Schedule {
            curve: Curve::Noam { scale: rate(factor) / (width as f64).sqrt(), peak_step: warm_up as f64 },
            warm_up: 0,
        }
    }

    /// Starts with a straight rise from 0, at step 0, to the curve's first rate, at step `steps`.
    /// The curve follows, and still ends at the step where it did.
    ///
    /// # Panics
    /// If the curve ends before the warm-up does.
    #[doc(alias = "warmup")]
    #[must_use]
    #[track_caller]
    pub fn warm_up(self, steps: usize) -> Schedule {
        if let Curve::Linear { peak, end, steps: all } | Curve::Cosine { peak, end, steps: all } = self.curve {
            assert!(
                steps <= all || peak == end,
                "Schedule::warm_up: {steps} steps are more than the schedule's {all}, which include the warm-up"
            );
        }
        Schedule { warm_up: steps, ..self }
    }

    /// The rate of the step that follows `step` others.
    pub fn rate(&self, step: usize) -> f64 {
        let since = step.saturating_sub(self.warm_up) as f64;
        let progress = |steps: usize| match step {
            _ if step < self.warm_up => 0.0,
            _ if step >= steps => 1.0,
            _ => since / (steps - self.warm_up) as f64,
        };
        let rate = match self.curve {
            Curve::Linear { peak, end, steps } => end + (peak - end) * (1.0 - progress(steps)),
            Curve::Cosine { peak, end, steps } => {
                end + (peak - end) * (1.0 + libm::cos(std::f64::consts::PI * progress(steps))) / 2.0
            }
            Curve::Noam { scale, peak_step } => {
                scale * (since + 1.0).sqrt().recip().min((since + 1.0) / (peak_step * peak_step.sqrt()))
            }
        };
        if step < self.warm_up { rate * step as f64 / self.warm_up as f64 } else { rate }
    }
}
