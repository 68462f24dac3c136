//! Stochastic gradient descent.

use super::engine::{Engine, Range, Recipe, optimizer};
use super::update::{Update, plus};
use crate::dtype::Float;
use smallvec::smallvec;

tensor_core_macros::define_builtin_ops! {
    fn sgd<T: Float>(x: &mut T::Wide, g: T, rate: T::Wide, decay: T::Wide) {
        *x = plus(*x, -rate, plus(g.wide(), decay, *x));
    }

    fn sgd_momentum<T: Float>(x: &mut T::Wide, velocity: &mut T::Wide, g: T, rate: T::Wide, decay: T::Wide, momentum: T::Wide) {
        *velocity = momentum * *velocity + plus(g.wide(), decay, *x);
        *x = plus(*x, -rate, *velocity);
    }

    fn sgd_nesterov<T: Float>(x: &mut T::Wide, velocity: &mut T::Wide, g: T, rate: T::Wide, decay: T::Wide, momentum: T::Wide) {
        let g = plus(g.wide(), decay, *x);
        *velocity = momentum * *velocity + g;
        *x = plus(*x, -rate, g + momentum * *velocity);
    }
}

const MOMENTUM: usize = 2;
const NESTEROV: usize = 3;

static SGD: Recipe = Recipe {
    name: "Sgd",
    settings: &[
        ("learning_rate", Range::NotNegative, 0.0),
        ("weight_decay", Range::NotNegative, 0.0),
        ("momentum", Range::NotNegative, 0.0),
        ("nesterov", Range::Flag, 0.0),
    ],
    moments: |settings| if settings[MOMENTUM] == 0.0 { &[] } else { &["momentum_buffer"] },
    update: |settings, _| match *settings {
        [rate, decay, 0.0, _] => Update { kernels: sgd::kernels(), numbers: smallvec![rate, decay] },
        [.., 0.0] => Update { kernels: sgd_momentum::kernels(), numbers: settings[..NESTEROV].into() },
        _ => Update { kernels: sgd_nesterov::kernels(), numbers: settings[..NESTEROV].into() },
    },
};

/// Stochastic gradient descent. By default it has no momentum and no weight decay.
#[doc(alias = "SGD", alias = "Momentum")]
#[derive(Clone, Debug)]
pub struct Sgd(Engine);

optimizer!(Sgd, SGD);

impl Sgd {
    /// Sets how much of its velocity a parameter keeps from step to step.
    #[must_use]
    #[track_caller]
    pub fn momentum(self, momentum: f64) -> Sgd {
        self.with(MOMENTUM, momentum)
    }

    /// Sets whether the [`momentum`](Self::momentum) is Nesterov's.
    #[must_use]
    pub fn nesterov(self, nesterov: bool) -> Sgd {
        self.with(NESTEROV, nesterov.into())
    }
}
