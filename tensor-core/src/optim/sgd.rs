//! Stochastic gradient descent.

use super::engine::{Engine, Range, Rule, Update, optimizer};
use crate::dtype::Float;
use smallvec::smallvec;

tensor_core_macros::define_builtin_ops! {
    fn sgd<T: Float>(x: T, g: T, rate: T, decay: T) -> T {
        (x - rate * (g + decay * x)).detach()
    }

    fn sgd_momentum<T: Float>(x: T, velocity: T, g: T, rate: T, decay: T, momentum: T) -> (T, T) {
        let velocity = momentum * velocity + (g + decay * x);
        ((x - rate * velocity).detach(), velocity.detach())
    }

    fn sgd_nesterov<T: Float>(x: T, velocity: T, g: T, rate: T, decay: T, momentum: T) -> (T, T) {
        let g = g + decay * x;
        let velocity = momentum * velocity + g;
        ((x - rate * (g + momentum * velocity)).detach(), velocity.detach())
    }
}

const MOMENTUM: usize = 2;
const NESTEROV: usize = 3;

static SGD: Rule = Rule {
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
