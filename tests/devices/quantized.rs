//! Quantized weights stay packed on the device, and give the CPU's values.

#[path = "../support/quantized.rs"]
mod weights;

use crate::support::{assert_close_on_both, assert_says, gpu, is_apart, launches, message, whole, with_gradients};
use tensor_core::Quantization::{Q4_0, Q5_K, Q8_0};
use tensor_core::{Quantization, Quantized, prelude::*};
use weights::*;

#[test]
fn every_kind_unpacks_and_multiplies() {
    manual_seed(0);
    for &kind in Quantization::ALL {
        let k = 768 + kind.block_len();
        let here = random_weight(kind, [19, k]);
        let there = here.to(gpu());
        assert!(there.dequantize::<f32>().cpu().equal(&here.dequantize()), "{kind}");
        for rows in [1, 3, 9] {
            let x = exact_inputs(rows, k);
            assert_is_product(&there.linear(&x.to(gpu())), &x, &here);
        }
    }
}

#[test]
fn every_shape_of_a_team_gives_the_product() {
    manual_seed(1);
    // The longest rows take a team more than one turn.
    for (kind, [m, k, n]) in [(Q4_0, [1, 32, 1]), (Q4_0, [1, 16_416, 3]), (Q8_0, [2, 4128, 17]), (Q5_K, [8, 2304, 33])]
    {
        let (weight, x) = (random_weight(kind, [n, k]), exact_inputs(m, k));
        assert_is_product(&weight.to(gpu()).linear(&x.to(gpu())), &x, &weight);
    }
}

#[test]
fn halves_need_no_casts_and_round_as_on_the_cpu() {
    fn check<T: Float>(epsilon: f64) {
        let here = random_weight(Q4_0, [21, 96]);
        let (there, values) = (here.to(gpu()), here.dequantize::<f64>());
        assert!(there.dequantize::<T>().cpu().equal(&here.dequantize()));
        for (rows, expected_launches) in [(1, 1), (5, 1), (9, 2)] {
            // Among these, many lie halfway between two codes.
            let wider = Tensor::<i64>::randint(-16, 17, [rows, 112]).cast::<T>() / 8;
            let (x, moved) = (wider.narrow(1, 8, 96), wider.to(gpu()));
            let (exact, found) = (here.linear(&x.double()), there.linear(&moved.narrow(1, 8, 96)));
            assert_eq!(launches(|| there.linear(&moved.narrow(1, 8, 96))), expected_launches);
            // The result is rounded once, and on the tensor cores each factor too.
            let terms = x.double().abs().matmul(values.abs().t());
            let allowed = exact.abs() * epsilon + terms * if rows > 8 { 2.0 * epsilon } else { 1e-6 };
            assert!((found.cpu().double() - exact).abs().le(&allowed).all(..).item(), "{} rows of {}", rows, T::DTYPE);
            let shifted = Tensor::cat(&[moved.narrow(1, 0, 1), moved.clone()], 1);
            assert!(there.linear(&shifted.narrow(1, 9, 96)).equal(&found));
        }
    }
    manual_seed(2);
    check::<bf16>(0.5f64.powi(8));
    check::<f16>(0.5f64.powi(11));
}

#[test]
fn inputs_of_any_size_get_the_codes_of_the_cpu() {
    manual_seed(3);
    let identity = Quantized::new(&(Tensor::<f32>::eye(64) * 127), Q8_0);
    let sizes = Tensor::new([1.0, 3e-20, 7e-19, 1e18, 5e30, 1e-30, 0.0, f32::NAN, f32::INFINITY]).unsqueeze(1);
    let x = Tensor::<i64>::randint(-254, 255, [9, 64]).float() * sizes;
    for x in [x.narrow(0, 1, 8), x] {
        assert_close!(
            identity.to(gpu()).linear(&x.to(gpu())).cpu(),
            identity.linear(&x),
            rtol = 1e-6,
            atol = 0.0,
            equal_nan = true
        );
    }
}

#[test]
fn a_large_weight_is_unpacked_a_slab_at_a_time() {
    if !is_apart(&[("TENSOR_CORE_DEVICE_MEMORY", "16777216")]) {
        return;
    }
    let (weight, x) = (random_weight(Q8_0, [301, 1024]), exact_inputs(9, 1024));
    let (leaf, grad) = (x.to(gpu()).with_grad(), whole::<f32>(&[9, 301]));
    let y = weight.to(gpu()).linear(&leaf);
    assert_is_product(&y.detach(), &x, &weight);
    y.backward_with(&grad.to(gpu()));
    assert_close!(leaf.grad().unwrap().cpu().double(), grad.double().matmul(weight.dequantize::<f64>()), atol = 1e-4);
}

#[test]
fn inputs_round_and_gradients_flow_as_on_the_cpu() {
    assert_close_on_both(1e-4, || {
        let weight = Quantized::new(&(Tensor::<f32>::rand([5, 64]) - 0.5), Quantization::Q8_0);
        let x = (Tensor::<f32>::rand([2, 3, 64]) - 0.5).with_grad();
        let mut all = with_gradients(weight.linear(&x), &[&x]);
        all.extend([weight.embedding(&Tensor::new([[4, 0]]).cpu()), weight.linear(&Tensor::zeros([0, 64]))]);
        all
    });
}

#[test]
fn a_module_moves_its_blocks_and_loads_them_in_place() {
    let (saved, mut module) =
        (random_weight(Quantization::Q4_0, [3, 32]), Quantized::zeros([3, 32], Quantization::Q4_0));
    module.move_to(gpu());
    module.load_state_dict(&saved.state_dict()).unwrap();
    assert!(module.device() == gpu() && module.dequantize::<f32>().cpu().equal(&saved.dequantize()));
    assert_says(message(|| module.linear(&Tensor::<f32>::ones([32]))), &["Quantized::linear", "cpu", "move_to"]);
}
