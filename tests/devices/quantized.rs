//! Quantized weights stay packed on the device, and give the CPU's values.

#[path = "../support/quantized.rs"]
mod weights;

use crate::support::{assert_close_on_both, assert_says, gpu, message, with_gradients};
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
fn a_large_weight_is_unpacked_a_slab_at_a_time() {
    let (weight, x) = (random_weight(Quantization::Q8_0, [4100, 1024]), exact_inputs(9, 1024));
    assert_is_product(&weight.to(gpu()).linear(&x.to(gpu())), &x, &weight);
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
