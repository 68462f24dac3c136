//! RMSprop.

use super::engine::{Engine, Range, Recipe, optimizer};
use super::update::{Update, plus};
use crate::dtype::Float;
use smallvec::smallvec;

// `new` is `1 - alpha`, taken in f64.
tensor_core_macros::define_builtin_ops! {
    fn plain<T: Float>(x: &mut T::Wide, square: &mut T::Wide, g: T, rate: T::Wide, decay: T::Wide, alpha: T::Wide, new: T::Wide, eps: T::Wide) {
        let g = plus(g.wide(), decay, *x);
        *square = plus(new * g * g, alpha, *square);
        *x = plus(*x, -rate, g / (square.sqrt() + eps));
    }

    fn full<T: Float>(
        x: &mut T::Wide, square: &mut T::Wide, velocity: &mut T::Wide, mean: &mut T::Wide, g: T,
        rate: T::Wide, decay: T::Wide, alpha: T::Wide, new: T::Wide, eps: T::Wide, momentum: T::Wide, centered: T::Wide,
    ) {
        let g = plus(g.wide(), decay, *x);
        *square = plus(new * g * g, alpha, *square);
        *mean = *mean + (g - *mean) * new;
        *velocity = plus(g / (plus(*square, -centered, mean.square()).sqrt() + eps), momentum, *velocity);
        *x = plus(*x, -rate, *velocity);
    }
}

const ALPHA: usize = 2;
const EPS: usize = 3;
const MOMENTUM: usize = 4;
const CENTERED: usize = 5;

static RMSPROP: Recipe = Recipe {
    name: "RmsProp",
    settings: &[
        ("learning_rate", Range::NotNegative, 0.0),
        ("weight_decay", Range::NotNegative, 0.0),
        ("alpha", Range::BelowOne, 0.99),
        ("eps", Range::NotNegative, 1e-8),
        ("momentum", Range::NotNegative, 0.0),
        ("centered", Range::Flag, 0.0),
    ],
    moments: |settings| match settings {
        [.., 0.0, 0.0] => &["square_avg"],
        _ => &["square_avg", "momentum_buffer", "grad_avg"],
    },
    update: |settings, _| match *settings {
        [rate, decay, alpha, eps, 0.0, 0.0] => {
            Update { kernels: plain::kernels(), numbers: smallvec![rate, decay, alpha, 1.0 - alpha, eps] }
        }
        [rate, decay, alpha, eps, momentum, centered] => Update {
            kernels: full::kernels(),
            numbers: smallvec![rate, decay, alpha, 1.0 - alpha, eps, momentum, centered],
        },
        _ => unreachable!("there are six settings"),
    },
};

/// RMSprop, which divides each gradient by the root of a running average of its square.
#[doc(alias = "RMSprop")]
#[derive(Clone, Debug)]
pub struct RmsProp(Engine);

optimizer!(RmsProp, RMSPROP);

impl RmsProp {
    /// Sets how slowly the average forgets: 0.99 by default.
    #[must_use]
    #[track_caller]
    pub fn alpha(self, alpha: f64) -> RmsProp {
        self.with(ALPHA, alpha)
    }

    /// Sets what is added to the divisor: 1e-8 by default.
    #[must_use]
    #[track_caller]
    pub fn eps(self, eps: f64) -> RmsProp {
        self.with(EPS, eps)
    }

    /// Sets how much of its velocity a parameter keeps from step to step: none by default.
    #[must_use]
    #[track_caller]
    pub fn momentum(self, momentum: f64) -> RmsProp {
        self.with(MOMENTUM, momentum)
    }

    /// Sets whether the divisor is the gradient's deviation from its running average, and not from zero.
    #[must_use]
    pub fn centered(self, centered: bool) -> RmsProp {
        self.with(CENTERED, centered.into())
    }
}
