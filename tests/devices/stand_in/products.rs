//! What products cost, at their real sizes.

use super::is_dry_run;
use crate::support::{gpu, launches, peak};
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

#[test]
#[ignore = "needs the stand-in driver"]
fn the_loss_of_a_projection_takes_a_quarter_of_the_memory() {
    if !is_dry_run(&[]) {
        return;
    }
    gpu().scope(|| {
        let (rows, words, width) = (32768, 128_256, 2048);
        let [x, weight] = [rows, words].map(|rows| Tensor::<bf16>::zeros([rows, width]).with_grad());
        let labels = Tensor::<i64>::zeros([rows]);
        let cost = |loss: &dyn Fn() -> Tensor<bf16>| {
            [&x, &weight].iter().for_each(|leaf| leaf.set_grad(None));
            peak(|| loss().backward())
        };
        let downloads = gpu().stats().downloads;
        let fused = cost(&|| nn::linear_cross_entropy(&x, &weight, &labels));
        let apart = cost(&|| nn::cross_entropy(&x.matmul(weight.t()), &labels));
        assert!(4 * fused < apart, "{fused} bytes against {apart}");
        assert_eq!(gpu().stats().downloads, downloads);
        // Three for each of 16 chunks.
        let (_, profile) = tensor_core::profile(|| nn::linear_cross_entropy(&x, &weight, &labels).backward());
        let kernels = profile.rows().iter().flat_map(|row| &row.kernels);
        assert_eq!(kernels.filter(|kernel| kernel.name == "cuBLASLt").map(|kernel| kernel.launches).sum::<usize>(), 48);
    });
}

#[test]
#[ignore = "needs the stand-in driver"]
fn a_scaled_product_is_one_launch_and_no_op_of_training_waits() {
    if !is_dry_run(&[]) {
        return;
    }
    gpu().scope(|| {
        let (a, b, scale) =
            (Tensor::<f8e5m2>::zeros([333, 768]), Tensor::<f8e4m3>::zeros([504, 768]), Tensor::ones(()));
        assert_eq!(launches(|| a.scaled_matmul::<_, bf16>(&b.t(), &scale, &scale)), 1);
        let of_rows = Tensor::ones([333, 1]);
        assert_eq!(launches(|| a.scaled_matmul::<_, bf16>(&b.t(), &of_rows, &scale)), 2);

        let (x, experts) = (Tensor::<bf16>::zeros([4096, 768]).with_grad(), Tensor::zeros([8, 768, 768]).with_grad());
        let (sizes, layer) = (Tensor::<i64>::full([8], 512), nn::Float8Linear::new(768, 768));
        let downloads = gpu().stats().downloads;
        layer.forward(&x.grouped_matmul(&experts, &sizes)).standard_gamma().sum(..).backward();
        assert_eq!(gpu().stats().downloads, downloads);
    });
}
