//! These ops are affine, so on small whole numbers their finite differences are exact.

use crate::support::{Random, assert_holds};
use tensor_core::autograd::grad;
use tensor_core::prelude::*;

type X = Tensor<f64>;
type Function = fn(&X) -> X;

fn assigned(mut target: X, source: X) -> X {
    target.slice_assign((Step(.., 2), 1..3), source);
    target
}

fn index() -> Tensor<i32> {
    Tensor::new([[2, 0, 2], [1, 3, 3]])
}

/// Each takes shape `[3, 4]`.
const OPS: &[(&str, Function)] = &[
    ("reshape", |x| x.t().reshape([2, -1])),
    ("reshape_as", |x| x.reshape_as(&x.t())),
    ("permute", |x| x.unflatten(1, [2, 2]).permute([2, 0, 1]).flatten(0, 1)),
    ("expand", |x| x.unsqueeze(1).expand([2, -1, 2, -1]).contiguous()),
    ("expand_as", |x| x.narrow(0, 1, 1).squeeze(0).expand_as(x)),
    ("slice", |x| x.slice((-1, Step(1.., 2)))),
    ("empty slice", |x| x.slice(2..1)),
    ("narrow", |x| x.narrow(1, -3, 2)),
    ("diagonal", |x| x.diagonal(-1, 1, 0)),
    ("split", |x| x.split(3, 1).swap_remove(1)),
    ("chunk and cat", |x| Tensor::cat(&[&x.chunk(2, 1)[1], &x.ones_like(), x], 1)),
    ("unstack and stack", |x| Tensor::stack(&x.unstack(1)[1..], 0)),
    ("flip", |x| x.flip([0, 1])),
    ("roll", |x| x.roll(5, 1)),
    ("repeat", |x| x.repeat([2, 1, 2])),
    ("pad", |x| x.pad([2, -1, -3, 1], 2)),
    ("pad", |x| x.pad([2, -1, 0, 1], 2)),
    ("pad_reflect", |x| x.pad_reflect([2, 3, -1, 1])),
    ("pad_replicate", |x| x.pad_replicate([2, 0, 1, 1])),
    ("tril", |x| x.tril(1)),
    ("index_select", |x| x.index_select(1, &Tensor::new([3, 0, 3]))),
    ("gather", |x| x.gather(1, &index())),
    ("scatter", |x| x.scatter(1, &Tensor::new([[2, 0], [1, 3]]), x.t())),
    ("scatter of one value", |x| x.scatter(1, &Tensor::new([[2, 0]]), x.slice((2, 1)))),
    ("scatter of nothing", |x| x.scatter(1, &Tensor::<u8>::zeros([0]), x.t())),
    ("scatter_add", |x| x.scatter_add(1, &index(), x.slice((1.., 1..)))),
    ("index_add", |x| x.index_add(0, &Tensor::new([2, 2]), x.slice(..2))),
    ("masked_select", |x| x.slice((.., ..1)).masked_select(&Tensor::new([true, false, true]))),
    ("slice_assign", |x| assigned(x * 2, x.slice((1, ..2)))),
    ("slice_assign to a constant", |x| assigned(x.ones_like(), x.slice((..2, ..1)).unsqueeze(0))),
];

#[test]
fn first_and_second_gradients_equal_finite_differences() {
    let mut random = Random(1);
    for (name, op) in OPS {
        let (x, v) = (random.integers(&[3, 4], 9).double() + 1, random.integers(&[3, 4], 9).double() + 1);
        let weights = random.integers(op(&x).shape(), 9).double() + 1;
        let loss = |x: &X| (op(x).square() * &weights).sum(..);
        let slope = |x: &X| {
            let along = |unit: &X| (loss(&(x + unit)) - loss(&(x - unit))) / 2;
            Tensor::stack(&X::eye(12).reshape([12, 3, 4]).unstack(0).iter().map(along).collect::<Vec<_>>(), 0)
        };
        let leaf = random.scrambled(&x).with_grad();
        let first = grad(&loss(&leaf), &leaf);
        assert_eq!(first.to_vec(), slope(&x).to_vec(), "{name}");
        let second = grad(&(first * &v).sum(..), &leaf);
        assert_eq!(second.to_vec(), (slope(&(&x + &v)) - slope(&x)).to_vec(), "{name}");
    }
}

#[test]
fn unused_parts_get_zeros() {
    let x = Tensor::<f32>::ones([3, 2]).with_grad();
    x.unstack(0)[1].sum(..).backward();
    assert_holds(x.grad().unwrap(), &[3, 2], &[0.0, 0.0, 1.0, 1.0, 0.0, 0.0]);
}

#[test]
fn empty_parts_of_a_cat_get_empty_gradients() {
    let parts = [X::zeros([0, 2]), X::new([[4.0, 5.0]]), X::zeros([0])].map(|part| part.with_grad());
    let joined = Tensor::cat(&parts, 0);
    joined.sum(..).backward();
    assert_holds(joined, &[1, 2], &[4.0, 5.0]);
    assert_holds(parts[0].grad().unwrap(), &[0, 2], &[]);
    assert_holds(parts[1].grad().unwrap(), &[1, 2], &[1.0, 1.0]);
    assert_holds(parts[2].grad().unwrap(), &[0], &[]);
}

#[test]
fn empty_tensors_pass_through_every_op_and_back() {
    let ops: &[Function] = &[
        |x| x.reshape([4, 0]).t().flatten(0, 1),
        |x| x.slice((.., Step(1.., 2))).select(1, 0),
        |x| x.diagonal(1, 0, 1),
        |x| Tensor::stack(&x.unstack(1), 0),
        |x| x.chunk(2, 0).swap_remove(1),
        |x| x.flip([0, 1]).roll(1, 0).repeat([2, 2]).triu(0),
        |x| x.pad([1, 1, 1, 1], 1),
        |x| x.pad_reflect([1, 1]),
        |x| x.index_select(1, &Tensor::new([3, 3])),
        |x| x.gather(1, &Tensor::<i64>::zeros([0, 2])),
        |x| x.scatter(1, &Tensor::<i64>::zeros([0, 2]), x),
        |x| x.index_add(1, &Tensor::new([0, 0, 1, 2]), x),
        |x| x.masked_select(&Tensor::new(true)),
        |x| assigned(x * 2, x.narrow(1, 0, 2)),
    ];
    for op in ops {
        let x = X::zeros([0, 4]).with_grad();
        op(&x).sum(..).backward();
        assert_eq!(x.grad().unwrap().shape(), [0, 4]);
    }
}

#[test]
fn every_source_of_a_repeated_scatter_position_gets_the_gradient() {
    let source = X::new([1.0, 2.0]).with_grad();
    X::zeros([2]).scatter(0, &Tensor::new([1, 1]), &source).backward_with(&X::new([5.0, 7.0]));
    assert_eq!(source.grad().unwrap().to_vec(), [7.0, 7.0]);
}
