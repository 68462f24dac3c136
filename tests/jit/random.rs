//! Random programs, rich in the patterns that an optimiser rewrites. `scripts/check_onnx.py` runs them in ONNX Runtime.
//!
//! `JIT_FUZZ_ROUNDS` makes the run longer, and `JIT_FUZZ_SEED` makes it another.

use crate::any;
use crate::harness::Saved;
use tensor_core::{jit, nn, prelude::*};

const STEPS: usize = 10;

/// From all earlier values to the next.
type Step<T> = Box<dyn Fn(&[Tensor<T>]) -> Tensor<T>>;

pub fn below(bound: usize) -> usize {
    (Tensor::<f64>::rand(()).item() * bound as f64) as usize
}

pub fn pick<T: Clone>(items: &[T]) -> T {
    items[below(items.len())].clone()
}

fn shuffled(count: usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..count).collect();
    (1..count).for_each(|at| order.swap(at, below(at + 1)));
    order
}

/// Eighths, so that what only moves, adds or compares them is exact everywhere.
fn values<T: Float>(shape: &[usize]) -> Tensor<T> {
    (Tensor::<T>::randn(shape) * 8).round() / 8
}

/// An earlier value that `fits`, or else a weight of this shape.
fn operand<T: Float>(known: &[Tensor<T>], shape: &[usize], fits: &dyn Fn(&[usize]) -> bool) -> Step<T> {
    let fitting: Vec<_> = (0..known.len()).filter(|&at| fits(known[at].shape())).collect();
    if fitting.is_empty() || below(3) == 0 {
        let weight = values(shape);
        return Box::new(move |_| weight.clone());
    }
    let at = pick(&fitting);
    Box::new(move |all| all[at].clone())
}

/// An op on one of the latest values, or `None` if the one drawn does not suit its shape.
fn draw<T: Float>(known: &[Tensor<T>]) -> Option<Step<T>> {
    let at = known.len() - 1 - pick(&[0, 0, 0, 1, 2]).min(known.len() - 1);
    let shape = known[at].shape().to_vec();
    let (rank, axis, flag) = (shape.len(), below(shape.len()), below(2) == 0);
    let (number, last) = (pick(&[-2.0, -1.0, 0.0, 0.5, 1.0, 2.0]), shape.last().copied().unwrap_or(1));
    let tail = shape[below(rank + 1)..].to_vec();
    let other = operand(known, &tail, &|other| shape.ends_with(other));
    macro_rules! step {
        (|$x:ident $(, $y:ident = $operand:ident)?| $body:expr) => {
            Box::new(move |all: &[Tensor<T>]| {
                let $x = &all[at];
                $(let $y = &$operand(all);)?
                $body
            })
        };
    }
    Some(match below(46) {
        0 => step!(|x, y = other| if flag { x + y } else { y + x }),
        1 => step!(|x, y = other| if flag { x - y } else { y - x }),
        2 => step!(|x, y = other| x * y),
        3 => step!(|x, y = other| x / (y.abs() + 1)),
        4 => step!(|x, y = other| if flag { x.maximum(y) } else { x.minimum(y) }),
        5 => step!(|x| if flag { x * number } else { x + number }),
        6 => step!(|x| if flag { x / 2 } else { -x }),
        7 | 8 => step!(|x| x.relu()),
        9 => step!(|x| if flag { x.clamp(number, number + 1.0) } else { x.leaky_relu(number) }),
        10 => step!(|x| if flag { x.gelu() } else { x.gelu_tanh() }),
        11 => step!(|x| if flag { x.sigmoid() } else { x.silu() }),
        12 => step!(|x| if flag { x.tanh() } else { (x.square() + 1).rsqrt() }),
        // The threshold lies between the values that are common.
        13 => step!(|x, y = other| if flag { x.masked_fill(&y.gt(0.3), number) } else { x * (!y.lt(0.3)).cast::<T>() }),
        14 => step!(|x| if flag { (x + 0.3).int().cast() } else { (x - 0.3).long().byte().char().cast() }),
        15 => step!(|x| x.unsqueeze(if flag { axis } else { rank })),
        16 if rank < 4 => step!(|x| x.expand(&[&[2], &shape[..]].concat()[..])),
        _ if rank == 0 => return None,
        17..=19 => {
            let order = shuffled(rank);
            step!(|x| x.permute(&order[..]))
        }
        20 | 21 if rank > 1 => step!(|x| x.transpose(-1, -2)),
        22 => step!(|x| if flag { x.flatten(axis, -1) } else { x.flatten(0, axis) }),
        23 => {
            let sizes: Vec<_> = shuffled(rank).iter().map(|&axis| shape[axis]).collect();
            step!(|x| x.reshape(&sizes[..]))
        }
        24 => {
            let start = below(shape[axis]);
            let len = 1 + below(shape[axis] - start);
            step!(|x| if flag { x.narrow(axis, start, len) } else { x.select(axis, start) })
        }
        25 => {
            let index = Tensor::from_vec((0..3).map(|_| below(shape[axis]) as i64).collect(), [3]);
            step!(|x| if flag { x.index_select(axis, &index) } else { x.flip(axis) })
        }
        26 => {
            let twin = operand(known, &shape, &|other| other == shape);
            step!(|x, y = twin| if flag { Tensor::cat(&[x, y], axis) } else { Tensor::stack(&[y, x], axis) })
        }
        27 => step!(|x| if flag { x.sum(axis) } else { x.sum(Keep(axis)) }),
        28 => step!(|x| if flag { x.mean(axis) } else { x - x.mean(Keep(axis)) }),
        29 => step!(|x| if flag { x.max(axis) } else { x.min(Keep(axis)) }),
        30 => step!(|x| if flag { x.softmax(axis) } else { x.log_softmax(axis) }),
        31 => step!(|x| if flag { x.cumsum(axis) } else { x.logsumexp(axis) }),
        32..=34 => {
            let sizes = &[last, 3][..1 + below(2)];
            let fits = |other: &[usize]| {
                other == [last]
                    || (other.len() == 2 && other[0] == last)
                    || other == shape && shape.ends_with(&[last, last])
            };
            let right = operand(known, sizes, &fits);
            step!(|x, y = right| x.matmul(y))
        }
        35 | 36 => {
            let inner = shape[rank.saturating_sub(2)];
            let left = operand(known, &[3, inner][below(2)..], &|other| other.len() < 3 && other.ends_with(&[inner]));
            step!(|x, y = left| y.matmul(x))
        }
        37 => {
            let (weight, bias) = (operand(known, &[3, last], &|other| other == [3, last]), values(&[3]));
            step!(|x, y = weight| nn::Linear::from_weights(y.detach(), flag.then(|| bias.clone())).forward(x))
        }
        38 => {
            let (layer, rms) =
                (nn::LayerNorm::<T>::builder(last).eps(0.5).build(), nn::RmsNorm::<T>::builder(last).eps(0.5).build());
            step!(|x| if flag { layer.forward(x) } else { rms.forward(x) })
        }
        39 | 40 if rank > 1 => {
            let [mean, spread, weight, bias] = [(); 4].map(|()| values::<T>(&shape[1..2]));
            let variance = spread.abs() + 0.5;
            step!(|x| nn::batch_norm(x, Some((&mean, &variance)), Some(&weight), flag.then_some(&bias), 1e-5))
        }
        41 => step!(|x| x.pad(&[1, 0, 1, 1][..2 * rank.min(2)], if flag { 0.0 } else { number })),
        42 | 43 if rank == 4 => {
            let kernel = pick(&[1, 3]);
            let conv =
                nn::Conv2d::<T>::builder(shape[1], pick(&[3, 16]), kernel).padding(kernel / 2).bias(flag).build();
            step!(|x| conv.forward(x))
        }
        44 if rank == 4 => step!(|x| nn::MaxPool2d::new(2).stride(1).padding(1).forward(x)),
        45 if rank == 4 => step!(|x| nn::AvgPool2d::new(2).padding(1).count_include_pad(flag).forward(x)),
        _ => return None,
    })
}

fn check<T: Float>(seed: u64) -> Result<(), String> {
    manual_seed(seed);
    let shape: Vec<_> = (0..1 + below(4)).map(|_| pick(&[1, 2, 3, 3, 3, 4])).collect();
    let shapes = [&shape[..], &shape[below(shape.len())..]];
    let (mut known, mut steps) = (shapes.map(values::<T>).to_vec(), Vec::new());
    while steps.len() < STEPS {
        let Some(step) = draw(&known) else { continue };
        let next = no_grad(|| step(&known));
        // Rounding errors stay small beside values of this size, and a step to all zeros would hide the ones before it.
        if next.rank() <= 5 && next.numel() <= 600 && (0.25..6.0).contains(&next.abs().max(..).double().item()) {
            known.push(next);
            steps.push(step);
        }
    }
    // Few outputs, since an optimiser leaves alone what is one.
    let (free, outputs) = (below(3), [2 + below(STEPS - 1), STEPS + 1]);
    let function = |a: &Tensor<T>, b: &Tensor<T>| {
        let mut all = vec![a.clone(), b.clone()];
        steps.iter().for_each(|step| all.push(step(&all)));
        outputs.map(|at| all[at].clone())
    };
    let input = |x: &Tensor<T>| (0..[0, 1, x.rank()][free]).fold(jit::Input::new(x), jit::Input::free);
    let program =
        jit::trace((input(&known[0]), input(&known[1])), function).map_err(|error| format!("{seed}: {error}"))?;
    let wanted = outputs.map(|at| AnyTensor::from(known[at].clone()));
    Saved::new(&format!("random-{seed}"), program)?.check(&any![known[0], known[1]], &wanted)
}

#[test]
fn random_programs_agree_with_eager_code() {
    let setting = |name, default| std::env::var(name).map_or(default, |text| text.parse::<u64>().unwrap());
    let (rounds, first) = (setting("JIT_FUZZ_ROUNDS", 400), setting("JIT_FUZZ_SEED", 0) << 32);
    let outcome = |seed| if seed % 5 == 0 { check::<f64>(seed) } else { check::<f32>(seed) };
    let failures: Vec<_> = (first..first + rounds).filter_map(|seed| outcome(seed).err()).collect();
    assert!(failures.is_empty(), "{failures:#?}");
}
