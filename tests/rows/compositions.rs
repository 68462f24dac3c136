//! Formulas that a macro puts together from steps, against the same steps in plain ops, at seeded shapes and layouts.

use crate::support::{assert_alike, leaf, on_device, stepwise};
use tensor_core::{Generator, prelude::*};

type Plain = fn(&Tensor<f64>, &Tensor<f64>) -> Tensor<f64>;

/// Each step changes a row `x`, with the help of a row `y`.
macro_rules! steps {
    ($($name:ident: |$x:ident, $y:ident| $formula:expr, $plain:expr;)*) => {
        define_ops! { $(fn $name($x: [f64], $y: [f64]) -> [f64] { $formula })* }
        mod plain {
            use super::*;
            $(pub fn $name($x: &Tensor<f64>, $y: &Tensor<f64>) -> Tensor<f64> { $plain })*
        }
    };
}

fn positions(x: &Tensor<f64>) -> Tensor<i64> {
    Tensor::arange(0, x.shape()[x.rank() - 1], 1)
}

steps! {
    sums: |x, y| (x * y).cumsum() / x.len(), (x * y).cumsum(-1) / x.shape()[x.rank() - 1];
    products: |x, y| (x + y).cos().cumprod(), (x + y).cos().cumprod(-1);
    forward: |x, y| y.recurrence(x.sin()), stepwise(y, &x.sin(), false);
    backward: |x, y| x.recurrence_reverse(if y > 1 { 0 } else { y.tanh() }),
        stepwise(x, &y.gt(1).if_else(0, y.tanh()), true);
    arms: |x, y| if y > 0 { x.cumsum() } else { x.recurrence_reverse(0.5) },
        y.gt(0).if_else(x.cumsum(-1), stepwise(x, &Tensor::new(0.5), true));
    rare: |x, y| if x[0] > y[0] { x.recurrence(x.softmax()[0]) } else { x * y },
        x.gt(y).narrow(-1, 0, 1).if_else(stepwise(x, &x.softmax(-1).narrow(-1, 0, 1), false), x * y);
    centred: |x, y| (x - x.mean()) * y, (x - x.mean(Keep(-1))) * y;
    after_best: |x, y| if x.positions() >= y.argmax() { x * y } else { x - x[y.argmin()] }, {
        let y = y.expand(x.shape());
        positions(x).ge(y.argmax(Keep(-1))).if_else(x * &y, x - x.gather(-1, &y.argmin(Keep(-1))))
    };
    noisy: |x, y| if x.rand_like() < 0.3 { y } else { x + y * x.randn_like() },
        x.rand_like().lt(0.3).if_else(y, x + y * x.randn_like());
}

/// Each formula takes pairs, runs its steps on their first elements, and gives halves.
macro_rules! compositions {
    ($($name:ident: $($step:ident)*;)*) => {$(
        #[test]
        fn $name() {
            define_ops! {
                fn formula(pairs: [[f64; 2]], y: [f64]) -> [[f64]; 2] {
                    let [x, other] = pairs;
                    $(let x = $step(x, y);)*
                    [x, x.sin() * other]
                }
            }
            check(stringify!($name), |pairs, y| formula(pairs, y), &[$(plain::$step),*]);
        }
    )*};
}

fn check(name: &str, formula: Plain, steps: &[Plain]) {
    on_device(|| {
        manual_seed(name.bytes().map(u64::from).sum());
        for order in [2, 1] {
            let below = |end: usize| Tensor::<i64>::randint(0, end, [1]).item() as usize;
            let (a, b, len) = (1 + below(3), 1 + below(5), if order == 2 { 2 + below(6) } else { 30 + below(40) });
            let shapes: [&[usize]; 3] = [&[a, b, len], &[a, 1, len], &[len]];
            let (pairs, y) = (leaf(&[a, b, 2 * len], below(4)), leaf(shapes[below(3)], below(4)));
            let plain = || {
                let [x, other] = [0, 1].map(|k| pairs.unflatten(-1, [len, 2]).select(-1, k));
                let x = steps.iter().fold(x, |x, step| step(&x, &y));
                Tensor::cat(&[x.clone(), x.sin() * other], -1)
            };
            let fused = || Generator::new(2).scope(|| formula(&pairs, &y));
            assert_alike(&[&pairs, &y], order, [&fused, &|| Generator::new(2).scope(plain)]);
        }
    });
}

compositions! {
    scans_of_scans: sums products backward;
    scans_between_reductions: centred forward centred;
    scans_in_arms: arms rare;
    an_arm_after_a_scan: backward rare sums;
    picks_of_scans: products after_best arms;
    draws_around_a_scan: noisy forward noisy;
    draws_and_picks: centred noisy after_best;
}
