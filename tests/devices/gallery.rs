//! The launches of the kernels in the gallery of `docs/defining-ops.md`.

use crate::support::{gpu, launches};
use tensor_core::{nn, prelude::*};

define_ops! {
    fn swiglu(x: [[f32]; 2]) -> [f32] { x[0].silu() * x[1] }
    fn rope(x: [[f32; 2]], cos: [f32], sin: [f32]) -> [[f32; 2]] { [x[0] * cos - x[1] * sin, x[1] * cos + x[0] * sin] }
    fn drop_add_norm(x: [f32], residual: [f32], weight: [f32], p: f32) -> [f32] {
        let sum = residual + if x.rand_like() < p { 0 } else { x / (1 - p) };
        sum * (sum.square().mean() + 1e-6).rsqrt() * weight
    }
    fn selective_scan(x: [f32], step: [f32], rate: f32) -> [f32] {
        let step = step.softplus();
        (step * x).recurrence((-step * rate).exp())
    }
    fn returns(reward: [f32], done: [bool], discount: f32) -> [f32] {
        reward.recurrence_reverse(if done { 0 } else { discount })
    }
}

#[test]
fn each_is_one_launch_forward_and_at_most_two_backward() {
    gpu().scope(|| {
        let leaf = |shape: &[usize]| Tensor::<f32>::rand(shape).with_grad();
        let [x, other, weight, rate] = [&[2, 6, 64][..], &[2, 6, 64], &[64], &[6]].map(leaf);
        let (angles, done) = (Tensor::<f32>::rand([6, 32]), other.gt(0.9));
        let kernels: [(&str, &dyn Fn() -> Tensor<f32>); 6] = [
            ("swiglu", &|| swiglu(&x)),
            ("rope", &|| rope(&x, &angles, &angles)),
            ("drop_add_norm", &|| drop_add_norm(&x, &other, &weight, 0.1)),
            ("selective_scan", &|| selective_scan(&x, &other, &rate)),
            ("returns", &|| returns(&x, &done, 0.9)),
            ("dropout", &|| nn::dropout(&x, 0.1, true)),
        ];
        for (name, kernel) in kernels {
            let mut result = None;
            let forward = launches(|| result = Some(kernel()));
            let (result, seed) = result.map(|result| (result.clone(), result.detach().ones_like())).unwrap();
            let backward = launches(|| result.backward_with(&seed));
            assert!(forward == 1 && backward <= 2, "{name}: {forward} forward, {backward} backward");
            [&x, &other, &weight, &rate].iter().for_each(|leaf| leaf.set_grad(None));
        }
    });
}
