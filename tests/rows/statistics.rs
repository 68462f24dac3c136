//! The built-in ops over rows at extreme values, against exact arithmetic.

use crate::support::{assert_fails, on_device};
use tensor_core::{autograd::grad, nn, prelude::*};

/// Each row of `offset + scale * pattern` is exact, and has the pattern's norm.
fn norms<T: Float>(cases: &[(f64, f64)], tolerance: f64) {
    for len in [4, 768, 4100] {
        let pattern = Tensor::<f64>::new([3.0, -1.0, 0.0, 2.0]).repeat([len / 4]).with_grad();
        let seed = Tensor::<f64>::rand([len]).cast::<T>();
        let (offsets, scales): (Vec<f64>, Vec<f64>) = cases.iter().copied().unzip();
        let [offsets, scales] = [offsets, scales].map(|all| Tensor::new(all).unsqueeze(-1));
        for centred in [true, false] {
            let moved = &pattern - if centred { pattern.mean(..) } else { Tensor::new(0.0) };
            let exact = &moved / moved.square().mean(..).sqrt();
            let slope = grad(&(&exact * seed.double()).sum(..), &pattern);
            let x = (pattern.detach() * &scales + &offsets * i32::from(centred)).cast::<T>().with_grad();
            let ours =
                if centred { nn::layer_norm(&x, [len], None, None, 0.0) } else { nn::rms_norm(&x, [len], None, 0.0) };
            ours.backward_with(&seed.expand_as(&x));
            assert_close!(ours.double(), exact.expand_as(&x), rtol = tolerance, atol = tolerance);
            assert_close!(
                x.grad().unwrap().double() * &scales,
                slope.expand_as(&x),
                rtol = tolerance,
                atol = tolerance
            );
        }
    }
}

#[test]
fn norms_of_huge_tiny_and_offset_rows() {
    let two = |power| 2f64.powi(power);
    on_device(|| {
        let single = [
            (0.0, 1.0),
            (1e6, 1.0),
            (0.0, two(70)),
            (0.0, two(-80)),
            (0.0, two(-126)),
            (two(127), two(110)),
            (-two(-100), two(-120)),
            (-two(126), two(120)),
        ];
        norms::<f32>(&single, 2e-6);
        norms::<f64>(&[(0.0, 1.0), (1e15, 1.0), (0.0, two(600)), (0.0, two(-1000)), (two(1023), two(980))], 1e-13);
        norms::<bf16>(&[(64.0, 1.0), (0.0, two(100)), (0.0, two(-100))], 8e-3);
    });
}

#[test]
fn a_constant_row_gives_zeros() {
    on_device(|| {
        for (value, eps) in [(1.1, 1e-12), (1000.1, 1e-5), (3e38, 1e-5), (1e-30, 1e-5), (1e20, 1e-30), (0.0, 1e-30)] {
            for len in [3, 768, 5001] {
                let (x, seed) = (Tensor::<f32>::full([2, len], value).with_grad(), Tensor::<f32>::rand([2, len]));
                let normal = nn::layer_norm(&x, [len], None, None, eps);
                assert!(normal.eq(0).all(..).item(), "{value} gives {normal}");
                normal.backward_with(&seed);
                assert_close!(x.grad().unwrap() * f64::sqrt(eps), &seed - seed.mean(Keep(-1)));
            }
        }
    });
}

#[test]
fn sums_and_means_of_rows_keep_their_digits_and_range() {
    define_ops! { fn totals<T: Float>(x: [T], scale: T) -> (T, T) { ((x * scale).sum(), x.mean()) } }
    on_device(|| {
        let (x, scale) = (Tensor::<f32>::full([1_000_000], 0.1), Tensor::<f32>::new(1.0).with_grad());
        assert!((totals(&x, 1).0.item() - 1e5).abs() < 0.1);
        totals(&x.reshape([-1, 2]), &scale).0.sum(..).backward();
        assert!((scale.grad().unwrap().item() - 1e5).abs() < 0.1);
        assert_eq!(totals(&Tensor::<f32>::new([[3e38, 3e38], [1.0, 2.0]]), 1).1.to_vec(), [3e38, 1.5]);
        assert_eq!(totals(&Tensor::<f64>::full([4096], 2f64.powi(1023)), 1).1.item(), 2f64.powi(1023));
        assert_eq!(totals(&Tensor::<f16>::ones([3000]), 1).0.float().item(), 3000.0);
    });
}

#[test]
fn what_takes_no_part_in_a_cross_entropy_has_no_effect() {
    let (never, nan) = (f64::NEG_INFINITY, f64::NAN);
    on_device(|| {
        let (logits, labels) =
            (Tensor::new([[0.0, 0.0, never], [nan, 1.0, 2.0]]).with_grad(), Tensor::<i64>::new([1, -100]));
        let weighted = nn::CrossEntropyLoss::new().weight(&Tensor::<f64>::new([1.0, 1.0, 0.0]));
        let cases = [
            (nn::CrossEntropyLoss::new(), 1.0, 0.5),
            (weighted.clone(), 1.0, 0.5),
            (weighted.label_smoothing(0.75), 0.75, 0.125),
        ];
        for (loss, share, slope) in cases {
            let loss = loss.forward(&logits, &labels);
            assert_close!(loss, Tensor::new(share * 2f64.ln()));
            assert_close!(grad(&loss, &logits), Tensor::new([[slope, -slope, 0.0], [0.0; 3]]));
        }
        let images = || nn::cross_entropy(&Tensor::<f32>::ones([1, 3, 2]), &Tensor::<i64>::new([[0, 3]]));
        assert_fails(images, &["cross_entropy: index 3 is out of range for axis 1 of shape [1, 3, 2]"]);
    });
}
