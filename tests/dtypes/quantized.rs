//! Products with quantized weights. `tests/io/gguf.rs` has their values and their stored form.

#[path = "../support/quantized.rs"]
mod weights;

use crate::checks::{assert_panics, at_every_level};
use tensor_core::Quantization::{self, *};
use tensor_core::{Quantized, autograd, jit, nn, optim, prelude::*};
use weights::*;

/// The sizes cross a panel's width and depth, a tile of inputs and a batch of them.
#[test]
fn every_kind_multiplies_at_every_level() {
    manual_seed(0);
    at_every_level(|_| {
        for &kind in Quantization::ALL {
            let block = kind.block_len();
            for [m, k, n] in [[1, block, 1], [1, 768, 48], [7, 768 + block, 19], [3, 1792, 33], [133, block, 17]] {
                let (weight, x) = (random_weight(kind, [n, k]), exact_inputs(m, k));
                let y = weight.linear(&x);
                assert_is_product(&y, &x, &weight);
                assert!(weight.linear(&x.select(0, -1)).equal(&y.select(0, -1)), "a row depends on its batch");
            }
            // The greatest codes of each sign, where sums in 16 bits would overflow.
            for byte in [0xff, 0x80, 0x7f, 0] {
                let weight = weight_from(kind, [3, 256], |shape| Tensor::full(shape, byte));
                let x = Tensor::new([[127.0], [-127.0]]).expand([2, 256]);
                assert_is_product(&weight.linear(&x), &x, &weight);
            }
        }
    });
}

#[test]
fn inputs_are_rounded_to_255_steps_in_each_32() {
    let identity = Quantized::new(&(Tensor::<f32>::eye(64) * 127), Q8_0);
    let mut x = Tensor::<f32>::zeros([64]);
    x.slice_assign(..5, Tensor::new([-254.0, 1.0, 3.0, 5.1, 0.9]));
    x.slice_assign(32..34, Tensor::new([127.0, 0.9]) * 0.5f32.powi(100));
    let y = identity.linear(&x) / 127;
    assert_eq!(y.slice(..5).to_vec(), [-254.0, 0.0, 4.0, 6.0, 0.0]);
    assert_eq!((y.slice(32..34) * 2f32.powi(100)).to_vec(), [127.0, 1.0]);

    let bad = Tensor::new([[f32::NAN], [f32::INFINITY], [0.0], [1e-44]]).pad([40, 23], 0);
    let y = identity.linear(&bad);
    assert_eq!(
        (y.is_nan().all(1).to_vec(), y.slice(2..).abs().lt(1e-40).all(..).item()),
        (vec![true, true, false, false], true)
    );
}

#[test]
fn any_float_layout_and_batch_shape_goes_in() {
    manual_seed(1);
    let (weight, x) = (random_weight(Q4_0, [5, 64]), exact_inputs(6, 64));
    let y = weight.linear(&x);
    let strided = x.t().contiguous().t().reshape([2, 3, 64]).transpose(0, 1);
    assert_close!(weight.linear(&strided), y.reshape([2, 3, 5]).transpose(0, 1));
    assert_close!(weight.linear(&x.double()), y.double(), atol = 1e-5);
    assert_close!(weight.linear(&x.bfloat16()), y.bfloat16());
    assert_close!(weight.linear(&x.half()), y.half());
    for [m, k, n] in [[0, 32, 2], [2, 0, 3], [2, 32, 0]] {
        let (weight, x) = (Quantized::new(&Tensor::<f32>::ones([n, k]), Q8_0), Tensor::<f32>::ones([m, k]).with_grad());
        let y = weight.linear(&x);
        y.sum(..).backward();
        assert!(y.equal(&Tensor::zeros([m, n])) && x.grad().unwrap().equal(&Tensor::zeros([m, k])));
        assert_eq!(weight.dequantize::<f16>().shape(), [n, k]);
    }
}

#[test]
fn gradients_of_any_order_are_those_of_the_dequantized_weight() {
    manual_seed(2);
    // The second is unpacked in two slabs.
    for weight in [random_weight(Q6_K, [9, 256]), random_weight(Q8_0, [4100, 1024])] {
        let (values, &[n, k]) = (weight.dequantize::<f64>(), weight.shape()) else { unreachable!() };
        let (x, upstream) = (Tensor::<f64>::randn([1, 2, k]).with_grad(), Tensor::randn([1, 2, n]).with_grad());
        let gradient = autograd::grad(&(weight.linear(&x) * &upstream).sum(..), &x);
        assert_close!(gradient, upstream.matmul(&values));
        assert_close!(autograd::grad(&gradient.sum(..), &upstream), values.sum(1).expand([1, 2, n]));
    }
    let (weight, x) = (random_weight(Q4_1, [3, 32]), Tensor::<bf16>::randn([32]).with_grad());
    weight.linear(&x).sum(..).backward();
    assert_close!(x.grad().unwrap(), weight.dequantize::<f32>().sum(0).bfloat16());
}

#[test]
fn an_embedding_gives_dequantized_rows() {
    for &kind in Quantization::ALL {
        let (table, ids) = (random_weight(kind, [5, 512]), Tensor::<u8>::new([[4, 0, 4], [2, 1, 3]]));
        let expected = table.dequantize::<bf16>().index_select(0, &ids.flatten(0, 1)).reshape([2, 3, 512]);
        assert!(table.embedding::<bf16>(&ids).equal(&expected));
        assert_eq!(table.embedding::<f32>(&Tensor::new(1)).shape(), [512]);
        assert_eq!(table.embedding::<f32>(&Tensor::<i64>::zeros([0])).shape(), [0, 512]);
    }
}

#[test]
fn adapters_train_through_a_quantized_base() {
    #[derive(Module)]
    struct Adapted {
        base: Quantized,
        down: nn::Linear<f32>,
        up: nn::Linear<f32>,
    }

    impl Adapted {
        fn forward(&self, x: &Tensor<f32>) -> Tensor<f32> {
            self.base.linear(x) + self.up.forward(&self.down.forward(x))
        }
    }

    manual_seed(3);
    let base = || Quantized::new(&(Tensor::<f32>::randn([32, 32]) * 0.2), Q4_0);
    let first = Adapted { base: base(), down: nn::Linear::without_bias(32, 2), up: nn::Linear::without_bias(2, 32) };
    let (mut model, x) = ((first, base()), Tensor::<f32>::randn([8, 32]));
    let shift = x.narrow(1, 0, 1) * Tensor::randn([32]);
    let (target, before) = (model.1.linear(&(model.0.base.linear(&x) + shift)), model.0.base.dequantize::<f32>());
    assert_eq!(model.parameter_count(), 128);
    let (mut optimizer, mut losses) = (optim::Adam::new(0.05), Vec::new());
    for _ in 0..100 {
        let loss = (model.1.linear(&model.0.forward(&x)) - &target).pow(2).mean(..);
        model.zero_grad();
        loss.backward();
        optimizer.step(&mut model);
        losses.push(loss.item());
    }
    assert!(losses[99] < losses[0] / 100.0, "{losses:?}");
    assert!(model.0.base.dequantize::<f32>().equal(&before));
}

#[test]
fn mistakes_are_named() {
    let ones = |shape: &[usize]| Tensor::<f64>::ones(shape);
    assert_panics(&["Q8_0", "multiple of 32", "[2, 33]"], || Quantized::new(&ones(&[2, 33]), Q8_0));
    assert_panics(&["multiple of 32", "[]"], || Quantized::new(&ones(&[]), Q4_0));
    assert_panics(&["Q8_0 and Q4_0", "Q4_K"], || Quantized::new(&ones(&[1, 256]), Q4_K));
    assert_panics(&["Quantized::zeros", "multiple of 256"], || Quantized::zeros([1, 32], Q4_K));
    for (bad, kind, name) in [(f64::NAN, Q4_0, "NaN"), (-1e300, Q8_0, "-1e300"), (6e5, Q4_0, "600000")] {
        let mut values = ones(&[3, 64]);
        values.slice_assign((2, 40), bad);
        assert_panics(&[name, "row 2", "float16"], || Quantized::new(&values, kind));
    }
    let (matrix, stack) = (Quantized::new(&ones(&[2, 32]), Q8_0), Quantized::new(&ones(&[2, 2, 32]), Q8_0));
    assert_panics(&["Quantized::linear", "[2, 32]", "[32, 2]"], || matrix.linear(&ones(&[32, 2])));
    assert_panics(&["Quantized::linear", "[2, 2, 32]"], || stack.linear(&ones(&[32])));
    assert_panics(&["Quantized::embedding", "[2, 2, 32]"], || stack.embedding::<f32>(&Tensor::new([0])));
    assert_panics(&["Quantized::embedding", "index 2"], || matrix.embedding::<f32>(&Tensor::new([2])));
    assert!("q4_k".parse::<Quantization>().unwrap() == Q4_K && "Q4_K_M".parse::<Quantization>().is_err());

    let error = jit::trace(jit::Input::new(&ones(&[32])), |x| matrix.linear(x)).unwrap_err().to_string();
    assert!(error.contains("Quantized::linear") && error.contains("quantized.rs"), "{error}");
    let error = jit::trace(jit::Input::new(&Tensor::new([1])), |ids| matrix.embedding::<f32>(ids)).unwrap_err();
    assert!(error.to_string().contains("Quantized::embedding"), "{error}");
}
