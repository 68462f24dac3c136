//! Ops over rows, and ops that write their inputs, in programs.

use crate::any;
use crate::harness::agree;
use tensor_core::{jit, nn, prelude::*};

const TURNS: usize = 3;

define_ops! {
    fn norm<T: Float>(x: [T], weight: [T], eps: T) -> ([T], T) {
        let size = (x.square().mean() + eps).sqrt();
        (x / size * weight, size)
    }

    fn loss<T: Float>(logits: [T], label: i64) -> T {
        if label < 0 { 0 } else { logits.logsumexp() - logits[label] }
    }

    fn quantize<T: Float>(x: [T]) -> ([i8], T) {
        let scale = x.abs().max() / 127;
        ((x / scale).round().cast::<i8>(), scale)
    }

    fn counts(x: [i32], limit: i32) -> (i64, i32, bool, bool, [i64], i64, [i32]) {
        (x.sum(), x.min(), (x > limit).any(), x.all(), x.positions() * x.len(), limit.long(), limit)
    }

    fn gated_pairs<T: Float>(x: [[T]; 2], scale: T) -> ([[T; 2]], T) {
        let [gate, up] = x;
        ([gate.silu() * up, up * scale], gate.sum())
    }

    fn scanned<T: Float>(x: [T], decay: T) -> ([T], [T], [T], [T], i64, i64) {
        (x.cumsum(), x.tanh().cumprod(), x.recurrence(x.cos()), x.recurrence_reverse(decay), x.argmax(), x.argmin())
    }

    fn wrapped(x: i32) -> i64 {
        let mut total = x.bitcast::<u32>().long();
        for i in 0..TURNS {
            total += i;
        }
        total
    }

    fn noisy(x: f32) -> f32 { x + x.rand_like() }

    fn centre<T: Float>(x: &mut [T], mean: &mut T) {
        *mean += x.mean();
        *x -= *mean;
    }
}

fn cases<T: Element>() -> Vec<Tensor<T>> {
    manual_seed(4);
    [[2, 5], [1, 300], [4, 2]].map(|shape| (Tensor::<f32>::randn(shape) * 3).cast()).into()
}

#[test]
fn rows_of_any_length_in_any_number() {
    agree("rows", &[0, 1], &cases::<f32>(), &|x| {
        let ((normal, size), (codes, scale)) = (norm(x, x.sum(0), x.abs().max(-1)), quantize(x));
        let (stretched, _) = norm(&x.sum(Keep(-1)), x.select(0, 0), 0.5);
        let labels = x.select(1, 0).gt(0).if_else(x.argmin(-1), -100);
        any![normal, size, codes, scale, stretched, loss(x, labels), loss(&x.select(0, 0), 1)]
    });
    agree("half_rows", &[0, 1], &cases::<bf16>(), &|x| any![quantize(x).0, norm(&x.round(), 2, 1).1]);
    agree("integer_rows", &[0, 1], &cases::<i32>(), &|x| {
        let (sum, least, any, all, places, limit, spread) = counts(x, x.select(1, 1));
        any![sum, least, any, all, places, limit, spread, counts(x, 2).5]
    });
}

#[test]
fn writes_and_built_in_rows() {
    agree("written_rows", &[0, 1], &cases::<f64>(), &|x| {
        let (mut y, mut mean) = (x.sin(), x.select(1, 0));
        centre(&mut y, &mut mean);
        let smoothed = nn::CrossEntropyLoss::new().label_smoothing(0.1).forward(x, &x.argmax(-1));
        any![
            y,
            mean,
            x.softmax(0),
            x.logsumexp(..),
            x.logsumexp(Keep(0)),
            nn::cross_entropy(x, &x.argmin(-1)),
            smoothed
        ]
    });
    let (weight, blocks) = (Tensor::<f32>::rand([3, 2]), [1, 4].map(|batch| Tensor::<f32>::randn([batch, 3, 2])));
    agree("norms_of_blocks", &[0], &blocks, &|x| {
        any![nn::rms_norm(x, [3, 2], Some(&weight), 1e-5), nn::layer_norm(x, [3, 2], Some(&weight), None, 1e-5)]
    });
}

#[test]
fn parts_scans_and_bits() {
    let even = cases::<f64>().into_iter().map(|x| Tensor::cat(&[x.sin(), x], 1));
    agree("parts", &[0, 1], &Vec::from_iter(even), &|x| {
        let (pairs, total) = gated_pairs(x, x.select(1, 0));
        any![pairs, total, gated_pairs(x, 2).0]
    });
    agree("scans", &[0, 1], &cases::<f64>(), &|x| {
        let (sums, products, forward, backward, most, least) = scanned(x, 0.5);
        any![sums, products, forward, backward, most, least, x.recurrence(-0.5, 0)]
    });
    agree("bits", &[0, 1], &cases::<i32>(), &|x| any![wrapped(x)]);
}

#[test]
fn a_trace_refuses_a_formula_that_draws() {
    let error = jit::trace(jit::Input::new(&Tensor::<f32>::ones([2])), noisy).unwrap_err().to_string();
    assert!(error.contains("`noisy` can't be kept") && error.contains("random"), "{error}");
}

#[test]
fn a_program_checks_its_indices() {
    let x = Tensor::<f32>::ones([2, 4]);
    let program = jit::trace(jit::Input::new(&x).free(1), |x| loss(x, 3)).unwrap();
    let error = program.run(&any![x.narrow(1, 0, 3)]).unwrap_err().to_string();
    assert!(error.contains("loss") && error.contains("index 3 is out of range for axis 1 of shape [2, 3]"), "{error}");
}
