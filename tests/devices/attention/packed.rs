//! Queries, keys and values that are views of one projection.

use super::attend;
use super::cases::{limit, relative_error};
use crate::support::gpu;
use tensor_core::nn::Masks;
use tensor_core::prelude::*;

/// The ways in which users cut `[2, 9, 384]` into the heads of queries, keys and values.
fn cut<T: Float>(way: usize, qkv: &Tensor<T>) -> Vec<Tensor<T>> {
    let heads = |parts: Vec<Tensor<T>>| Vec::from_iter(parts.iter().map(|part| part.transpose(1, 2)));
    let in_heads = |parts: Vec<Tensor<T>>| heads(parts.iter().map(|part| part.unflatten(-1, [-1, 64])).collect());
    match way {
        0 => in_heads(qkv.chunk(3, -1)),
        1 => in_heads(qkv.split_sizes([256, 64, 64], -1)),
        2 => qkv.reshape([2, 9, 3, 2, 64]).permute([2, 0, 3, 1, 4]).unstack(0),
        3 => heads(qkv.reshape([2, 9, 2, 3, 64]).unstack(3)),
        4 => heads(qkv.reshape([2, 9, 2, 192]).split(64, -1)),
        5 => qkv.unflatten(-1, [6, 64]).transpose(1, 2).split_sizes([1, 1, 4], 1).into_iter().rev().collect(),
        _ => unreachable!("there are six"),
    }
}

#[test]
#[ignore = "needs a CUDA device from sm_80 on"]
fn a_packed_projection_gets_its_gradient_in_one_piece() {
    fn step<T: Float>(way: usize, qkv: Tensor<T>, gradient: &Tensor<T>) -> [Tensor<T>; 2] {
        let qkv = qkv.with_grad();
        let heads = cut(way, &qkv);
        let merged = attend(&heads[0], &heads[1], &heads[2], &Masks::causal()).transpose(1, 2).flatten(2, 3);
        merged.backward_with(&gradient.narrow(-1, 0, merged.size(-1)));
        [merged.detach(), qkv.grad().unwrap()]
    }
    for way in 0..6 {
        manual_seed(2);
        let [qkv, gradient] = [(); 2].map(|()| Tensor::<bf16>::randn([2, 9, 384]));
        let (moved, before) = ([&qkv, &gradient].map(|x| x.to(gpu())), gpu().stats().launches);
        let got = step(way, moved[0].clone(), &moved[1]);
        assert_eq!(gpu().stats().launches - before, 3, "way {way}");
        for (got, wanted) in got.iter().zip(step::<f64>(way, qkv.cast(), &gradient.cast())) {
            assert!(relative_error(&got.cpu().cast(), &wanted) < limit::<bf16>(), "way {way}");
        }
    }
}

#[test]
fn a_part_of_a_packed_projection_may_have_other_uses() {
    fn gradient<T: Float>(qkv: Tensor<T>) -> Tensor<f64> {
        let qkv = qkv.with_grad();
        let heads = cut(0, &qkv);
        let once = attend(&heads[0], &heads[1], &heads[2], &Masks::none());
        (once + attend(&heads[1], &heads[1], &heads[2].detach(), &Masks::causal()) + &heads[0]).sum(..).backward();
        qkv.grad().unwrap().cpu().cast()
    }
    manual_seed(2);
    let qkv = Tensor::<bf16>::randn([2, 9, 384]);
    assert!(relative_error(&gradient(qkv.to(gpu())), &gradient(qkv.cast::<f64>())) < limit::<bf16>());
}
