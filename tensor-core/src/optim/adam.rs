//! Adam and AdamW.

use super::engine::{Engine, LEARNING_RATE, Range, Recipe, WEIGHT_DECAY, optimizer};
use super::update::{Update, plus};
use crate::backend::Kernel;
use crate::dtype::{Float, Table};
use smallvec::smallvec;

// `new1` and `new2` are `1 - beta1` and `1 - beta2`, taken in f64. The bias corrections are in `rate` and `eps`.
tensor_core_macros::define_builtin_ops! {
    fn adam<T: Float>(x: &mut T::Wide, m: &mut T::Wide, v: &mut T::Wide, g: T, decay: T::Wide, new1: T::Wide, beta2: T::Wide, new2: T::Wide, rate: T::Wide, eps: T::Wide) {
        descend(x, m, v, plus(g.wide(), decay, *x), new1, beta2, new2, rate, eps);
    }

    fn adamw<T: Float>(x: &mut T::Wide, m: &mut T::Wide, v: &mut T::Wide, g: T, kept: T::Wide, new1: T::Wide, beta2: T::Wide, new2: T::Wide, rate: T::Wide, eps: T::Wide) {
        *x *= kept;
        descend(x, m, v, g.wide(), new1, beta2, new2, rate, eps);
    }
}

tensor_core_macros::define_ops! {
    fn descend<T: Float>(x: &mut T, m: &mut T, v: &mut T, g: T, new1: T, beta2: T, new2: T, rate: T, eps: T) {
        *m = if new1 == 1 { g } else { *m + (g - *m) * new1 };
        *v = plus(new2 * g * g, beta2, *v);
        *x = plus(*x, -rate, *m / (v.sqrt() + eps));
    }
}

const BETA1: usize = 2;
const BETA2: usize = 3;
const EPS: usize = 4;

const fn settings(weight_decay: f64) -> [(&'static str, Range, f64); 5] {
    [
        ("learning_rate", Range::NotNegative, 0.0),
        ("weight_decay", Range::NotNegative, weight_decay),
        ("beta1", Range::BelowOne, 0.9),
        ("beta2", Range::BelowOne, 0.999),
        ("eps", Range::NotNegative, 1e-8),
    ]
}

static ADAM: Recipe = Recipe {
    name: "Adam",
    settings: &settings(0.0),
    moments: |_| &["exp_avg", "exp_avg_sq"],
    update: |settings, step| update(adam::kernels(), settings[WEIGHT_DECAY], settings, step),
};

static ADAMW: Recipe = Recipe {
    name: "AdamW",
    settings: &settings(0.01),
    moments: ADAM.moments,
    update: |settings, step| {
        update(adamw::kernels(), 1.0 - settings[LEARNING_RATE] * settings[WEIGHT_DECAY], settings, step)
    },
};

fn update(kernels: &'static Table<Kernel>, decay: f64, settings: &[f64], step: u64) -> Update {
    let correction = |beta: f64| -libm::expm1(step as f64 * libm::log(beta));
    let (beta1, beta2) = (settings[BETA1], settings[BETA2]);
    let root = correction(beta2).sqrt();
    let (rate, eps) = (settings[LEARNING_RATE] * root / correction(beta1), settings[EPS] * root);
    Update { kernels, numbers: smallvec![decay, 1.0 - beta1, beta2, 1.0 - beta2, rate, eps] }
}

/// Adam. Its weight decay is added to the gradient, and is 0 by default.
#[derive(Clone, Debug)]
pub struct Adam(Engine);

/// Adam with a weight decay that shrinks the parameters directly, and is 0.01 by default.
#[derive(Clone, Debug)]
pub struct AdamW(Engine);

macro_rules! adam_like {
    ($name:ident, $rule:ident) => {
        optimizer!($name, $rule);

        impl $name {
            /// Sets how slowly the averages of the gradient and of its square forget: 0.9 and 0.999 by default.
            #[must_use]
            #[track_caller]
            pub fn betas(self, beta1: f64, beta2: f64) -> $name {
                self.with(BETA1, beta1).with(BETA2, beta2)
            }

            /// Sets what is added to the divisor: 1e-8 by default.
            #[must_use]
            #[track_caller]
            pub fn eps(self, eps: f64) -> $name {
                self.with(EPS, eps)
            }
        }
    };
}
adam_like!(Adam, ADAM);
adam_like!(AdamW, ADAMW);
