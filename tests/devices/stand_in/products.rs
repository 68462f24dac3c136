//! What products cost, at their real sizes.

use super::is_dry_run;
use crate::support::{gpu, launches};
use tensor_core::{nn, prelude::*};

#[test]
#[ignore = "needs the stand-in driver"]
fn a_layer_is_one_launch_forward_and_two_backward() {
    if !is_dry_run(&[]) {
        return;
    }
    gpu().scope(|| {
        let [x, weight, bias] =
            [&[16384, 768][..], &[3072, 768], &[3072]].map(|shape| Tensor::<bf16>::zeros(shape).with_grad());
        let (layer, grad) = (nn::Linear::from_weights(weight.clone(), Some(bias)), Tensor::zeros([16384, 3072]));
        assert_eq!(launches(|| layer.forward(&x)), 1);
        assert_eq!(launches(|| layer.forward(&x).backward_with(&grad)), 3);
        [&x, &weight].iter().for_each(|leaf| leaf.set_grad(None));
        assert_eq!(launches(|| x.matmul(weight.t()).backward_with(&grad)), 3);
    });
}

#[test]
#[ignore = "needs the stand-in driver"]
fn an_odd_vocabulary_costs_one_copy_of_the_logits() {
    if !is_dry_run(&[]) {
        return;
    }
    let bytes = |words: usize| {
        let [x, weight] = [[49152, 768], [words, 768]].map(|shape| Tensor::<bf16>::zeros(shape).with_grad());
        let (grad, before) = (Tensor::zeros([49152, words]), gpu().stats().bytes);
        x.matmul(weight.t()).backward_with(&grad);
        gpu().stats().bytes - before
    };
    // These logits have more than 2^31 elements.
    let (extra, logits) = (gpu().scope(|| bytes(50_257) - bytes(50_264)), 49152 * 50_264 * 2);
    assert!(extra < 2 * logits + logits / 16, "{extra} more bytes, for logits of {logits}");
}

#[test]
#[ignore = "needs the stand-in driver"]
fn the_library_starts_once_there_is_room() {
    if !is_dry_run(&[]) {
        return;
    }
    let x = Tensor::<f16>::zeros([64, 64]).to(gpu());
    let product = || tensor_core::profile(|| x.matmul(&x)).1.rows()[0].clone();
    let mut hoard = Vec::new();
    for size in (20..37).rev().map(|power| 1usize << power) {
        hoard.extend(std::iter::from_fn(|| gpu().scope(|| Tensor::<u8>::try_zeros([size]).ok())));
    }
    let starved = product();
    assert!(!starved.implementation.contains("cuBLASLt") && starved.advice[0].contains("memory"), "{starved:?}");
    // These blocks are kept, and still fill the card.
    drop(hoard);
    assert_eq!(product().implementation, "cuBLASLt");
}

#[test]
#[ignore = "needs the stand-in driver"]
fn a_quantized_prompt_is_two_launches_each_way() {
    if !is_dry_run(&[]) {
        return;
    }
    gpu().scope(|| {
        let weight = tensor_core::Quantized::zeros([16384, 2048], tensor_core::Quantization::Q4_K);
        let (x, grad) = (Tensor::<bf16>::zeros([1, 512, 2048]).with_grad(), Tensor::zeros([1, 512, 16384]));
        assert_eq!(launches(|| weight.linear(&x)), 2);
        assert_eq!(launches(|| weight.linear(&x).backward_with(&grad)), 4);
    });
}
