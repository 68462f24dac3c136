//! Quantized weights of any kind and shape.

use tensor_core::{Quantization, Quantized, prelude::*};

/// Blocks whose bytes are `bytes(shape)`, but for their f16 scales, which are small and of either sign.
pub fn weight_from(kind: Quantization, shape: [usize; 2], bytes: impl Fn(&[usize]) -> Tensor<u8>) -> Quantized {
    use Quantization::*;
    let (at, scales) = match kind {
        Q4_0 | Q5_0 | Q8_0 => (0, 1),
        Q2_K => (80, 2),
        Q3_K => (108, 1),
        Q6_K => (208, 1),
        _ => (0, 2),
    };
    let mut weight = Quantized::zeros(shape, kind);
    let mut state = weight.state_dict();
    for (_, blocks) in state.iter_mut() {
        let mut all = bytes(blocks.shape()).to_vec();
        for block in all.chunks_mut(kind.block_size()) {
            (0..scales).for_each(|scale| block[at + 2 * scale + 1] = block[at + 2 * scale + 1] & 0x87 | 0x10);
        }
        *blocks = Tensor::from_vec(all, blocks.shape()).into();
    }
    weight.load_state_dict(&state).unwrap();
    weight
}

pub fn random_weight(kind: Quantization, shape: [usize; 2]) -> Quantized {
    weight_from(kind, shape, |shape| Tensor::randint(0, 256, shape))
}

/// Inputs that rounding to 8 bits leaves as they are: in each 32, whole numbers up to 127 times a power of two.
pub fn exact_inputs(rows: usize, len: usize) -> Tensor<f32> {
    let mut codes = Tensor::<i32>::randint(-127, 128, [rows, len / 32, 32]).float();
    codes.slice_assign((.., .., 7), -127);
    let scales = Tensor::new([0.03125, 0.0625, 0.25]).index_select(0, &Tensor::<i64>::randint(0, 3, [rows * len / 32]));
    (codes * scales.reshape([rows, len / 32, 1])).flatten(1, 2)
}

/// Compares with the product of the dequantized weight in f64, which `tests/io/gguf.rs` holds to the reference.
#[track_caller]
pub fn assert_is_product(found: &Tensor<f32>, x: &Tensor<f32>, weight: &Quantized) {
    let (x, values) = (x.cpu().double(), weight.to(Device::Cpu).dequantize::<f64>());
    // A few roundings in f32, of terms as large as a row's greatest weight makes them.
    let allowed = x.abs().sum(Keep(1)) * values.abs().max(1) * 4e-7;
    let error = (found.cpu().double() - x.matmul(values.t())).abs();
    assert!(error.le(&allowed).all(..).item(), "{weight:?} by {:?}: off by {}", x.shape(), (error / allowed).max(..));
}
