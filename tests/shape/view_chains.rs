//! Any chain of views holds the elements that it should, and computes as its contiguous copy does.

use crate::support::{Random, counting, flat, for_positions};
use tensor_core::prelude::*;

/// A tensor as a plain list in row-major order.
struct Model {
    shape: Vec<usize>,
    values: Vec<i64>,
}

impl Model {
    /// `source` turns a position of the result into one of this.
    fn moved(&self, shape: Vec<usize>, source: impl Fn(&[usize], &mut [usize])) -> Model {
        let (mut values, mut from) = (Vec::new(), vec![0; self.shape.len()]);
        for_positions(&shape, |position| {
            source(position, &mut from);
            values.push(self.values[flat(&self.shape, &from, usize::MAX, 0)]);
        });
        Model { shape, values }
    }
}

#[derive(Debug)]
enum View {
    Permute(Vec<usize>),
    Thin { axis: usize, start: usize, step: usize },
    Select { axis: usize, at: usize },
    Broadcast { axis: usize, size: usize },
    Reshape(Vec<usize>),
    Diagonal(usize),
}

impl View {
    fn draw(random: &mut Random, shape: &[usize], large: bool) -> View {
        let (rank, axis) = (shape.len(), random.below(shape.len().max(1)));
        match random.below(if large { 6 } else { 8 }) {
            0 | 1 => View::Permute(random.order(rank)),
            2 | 3 if rank > 0 => View::Thin { axis, start: random.below(2), step: 1 + random.below(2) },
            4 if rank > 0 => {
                let mut sizes: Vec<_> = random.order(rank).iter().map(|&axis| shape[axis]).collect();
                sizes = if random.below(2) == 0 { shape.to_vec() } else { sizes };
                if axis + 1 < rank {
                    sizes[axis] *= sizes.remove(axis + 1);
                }
                View::Reshape(sizes)
            }
            6 if rank > 0 && shape[axis] > 0 => View::Select { axis, at: random.below(shape[axis]) },
            7 if rank > 1 => View::Diagonal(random.below(2)),
            _ => View::Broadcast { axis: random.below(rank + 1), size: 1 + random.below(2) },
        }
    }

    fn of<T: Element>(&self, x: &Tensor<T>) -> Tensor<T> {
        match *self {
            View::Permute(ref order) => x.permute(order),
            View::Thin { axis, start, step } => x.transpose(0, axis).slice(Step(start.., step)).transpose(0, axis),
            View::Select { axis, at } => x.select(axis, at),
            View::Broadcast { axis, size } => x
                .unsqueeze(axis)
                .expand((0..=x.rank()).map(|i| if i == axis { size as i64 } else { -1 }).collect::<Vec<_>>()),
            View::Reshape(ref shape) => x.reshape(shape),
            View::Diagonal(offset) => x.diagonal(offset, -2, -1),
        }
    }

    fn modelled(&self, x: Model) -> Model {
        let (mut shape, rank) = (x.shape.clone(), x.shape.len());
        match *self {
            View::Permute(ref order) => x.moved(order.iter().map(|&axis| shape[axis]).collect(), |to, from| {
                order.iter().zip(to).for_each(|(&axis, &at)| from[axis] = at);
            }),
            View::Thin { axis, start, step } => {
                shape[axis] = (start..shape[axis]).step_by(step).count();
                x.moved(shape, |to, from| {
                    from.copy_from_slice(to);
                    from[axis] = start + to[axis] * step;
                })
            }
            View::Select { axis, at } => {
                shape.remove(axis);
                x.moved(shape, |to, from| from.copy_from_slice(&[&to[..axis], &[at], &to[axis..]].concat()))
            }
            View::Broadcast { axis, size } => {
                shape.insert(axis, size);
                x.moved(shape, |to, from| {
                    from[..axis].copy_from_slice(&to[..axis]);
                    from[axis..].copy_from_slice(&to[axis + 1..]);
                })
            }
            View::Reshape(ref shape) => Model { shape: shape.clone(), ..x },
            View::Diagonal(offset) => {
                shape[rank - 2] = shape[rank - 2].min(shape.remove(rank - 1).saturating_sub(offset));
                x.moved(shape, |to, from| {
                    from[..rank - 1].copy_from_slice(to);
                    from[rank - 1] = to[rank - 2] + offset;
                })
            }
        }
    }
}

/// The values are whole and small, so that every dtype holds them and sums are exact in any order.
fn check<T: Real>(random: &mut Random, shape: &[usize], length: usize, large: bool) {
    let start = counting(shape).remainder(101);
    let (mut x, mut model) = (start.cast::<T>(), Model { shape: shape.to_vec(), values: start.to_vec() });
    let mut chain = Vec::new();
    for _ in 0..length {
        let view = View::draw(random, x.shape(), large);
        (x, model) = (view.of(&x), view.modelled(model));
        chain.push(view);
    }
    let copy = Tensor::from_vec(model.values, model.shape).cast::<T>();
    let other = random.integers(x.shape(), 3).cast::<T>();
    let axis = random.below(x.rank().max(1));
    let results = |x: &Tensor<T>| {
        let mut results = vec![x.double(), x.contiguous().double(), (x * &other + x).double(), x.gt(&other).double()];
        results.extend([x.half().double(), x.bfloat16().double(), x.byte().double(), x.float().sqrt().double()]);
        results.push(x.sum(..).double());
        if x.rank() > 0 {
            results.extend([x.sum(axis).double(), x.cumsum(axis).double(), x.flip(axis).double()]);
            results.push(Tensor::cat(&[x, &other], axis).double());
        }
        if x.rank() > 0 && x.numel() > 0 {
            results.extend([x.max(axis).double(), x.argmax(axis).double()]);
        }
        results
    };
    for (i, (actual, expected)) in results(&x).iter().zip(results(&copy)).enumerate() {
        let same = actual.shape() == expected.shape() && actual.to_vec() == expected.to_vec();
        assert!(same, "result {i} along {axis} of {} {shape:?} after {chain:?}", T::DTYPE);
    }
}

type Check = fn(&mut Random, &[usize], usize, bool);

const DTYPES: [Check; 6] = [check::<f32>, check::<f16>, check::<bf16>, check::<f64>, check::<u8>, check::<i64>];

#[test]
fn small_chains() {
    let mut random = Random(3);
    for case in 0..900 {
        let shape: Vec<_> = (0..random.below(5)).map(|_| random.pick(&[1, 2, 2, 3, 3, 4, 4, 5, 6, 0])).collect();
        DTYPES[case % 6](&mut random, &shape, 1 + case % 5, false);
    }
}

#[test]
fn chains_that_cross_tiles_and_threads() {
    let mut random = Random(4);
    let shapes: [&[usize]; 5] = [&[257, 271], &[33, 17, 131], &[3, 16411], &[16411, 3], &[5, 67, 3, 65]];
    for case in 0..12 {
        DTYPES[case % 6](&mut random, shapes[case % 5], 2 + case % 2, true);
    }
}
