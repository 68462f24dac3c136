//! Formulas over rows, with loops, and in place, as an outside crate writes them.
use tensor_core::{autograd::grad, prelude::*};

define_ops! {
    fn rms_norm<T: Float>(x: [T], weight: [T], eps: T) -> [T] {
        x * (x.square().mean() + eps).rsqrt() * weight
    }

    fn token_loss<T: Float>(logits: [T], label: i64) -> T {
        logits.logsumexp() - logits[label]
    }

    fn quantize<T: Float>(x: [T]) -> ([i8], T) {
        let scale = x.abs().max() / 127;
        ((x / scale).round().cast::<i8>(), scale)
    }

    fn causal_softmax<T: Float>(scores: [T], query: i64) -> [T] {
        let seen = if scores.positions() <= query { scores } else { f64::NEG_INFINITY };
        let e = (seen - seen.max()).exp();
        e / e.sum()
    }

    fn sample_variance<T: Float>(x: [T]) -> T {
        (x - x.mean()).square().sum() / (x.len() - 1)
    }

    /// A row op may call another.
    fn standardize<T: Float>(x: [T]) -> [T] {
        (x - x.mean()) * sample_variance(x).rsqrt()
    }

    fn root<T: Float>(a: T) -> T {
        let mut x = a;
        for _ in 0..8 {
            x = 0.5 * (x + a / x);
        }
        x
    }

    /// `T::Wide` is the dtype that `T` computes in: f32 for the halves, otherwise `T`.
    fn lion<T: Float>(weight: &mut T, momentum: &mut T::Wide, g: T, rate: T::Wide) {
        *weight = (weight.wide() - rate * (0.9 * *momentum + 0.1 * g.wide()).sign()).cast::<T>();
        *momentum = 0.99 * *momentum + 0.01 * g.wide();
    }
}

#[test]
fn rows_broadcast_and_have_gradients_of_any_order() {
    crate::support::on_device(|| {
        let (x, weight) = (Tensor::<f64>::randn([2, 3, 37]).with_grad(), Tensor::<f64>::randn([37]).with_grad());
        let plain = &x * (x.square().mean(Keep(-1)) + 1e-6).rsqrt() * &weight;
        let [fused, plain] = [rms_norm(&x, &weight, 1e-6), plain].map(|y| {
            let first = grad(&y.sin().sum(..), &x);
            [y, grad(&first.square().sum(..), &weight), first]
        });
        for (fused, plain) in fused.iter().zip(&plain) {
            assert_close!(fused, plain);
        }
    });
}

#[test]
fn a_plain_input_or_result_is_one_value_for_each_row() {
    crate::support::on_device(|| {
        let logits = Tensor::<f32>::zeros([2, 4]).with_grad();
        let loss = token_loss(&logits, Tensor::<i64>::new([3, 0]));
        assert_close!(loss, Tensor::<f32>::full([2], 4f32.ln()));
        loss.sum(..).backward();
        assert_close!(
            logits.grad().unwrap(),
            Tensor::<f32>::new([[0.25, 0.25, 0.25, -0.75], [-0.75, 0.25, 0.25, 0.25]])
        );

        let (codes, scales) = quantize(&Tensor::<f32>::new([[254.0, -100.0], [0.0, 127.0]]));
        assert_eq!((codes.to_vec(), scales.to_vec()), (vec![127, -50, 0, 127], vec![2.0, 1.0]));

        let weights = causal_softmax(&Tensor::<bf16>::zeros([2, 2]), Tensor::<i64>::new([0, 1]));
        assert_eq!(weights.float().to_vec(), [1.0, 0.0, 0.5, 0.5]);
        assert_close!(standardize(&Tensor::<f32>::new([1.0, 3.0, 5.0])), Tensor::<f32>::new([-1.0, 0.0, 1.0]));
    });
}

#[test]
fn loops_are_differentiated() {
    crate::support::on_device(|| {
        let a = Tensor::<f64>::new(4.0).with_grad();
        assert_close!(grad(&root(&a), &a), Tensor::<f64>::new(0.25));
    });
}

#[test]
fn a_write_keeps_the_leaf() {
    crate::support::on_device(|| {
        let (mut weight, mut momentum) = (to_tensor::<bf16>([1, 2]).with_grad(), Tensor::<f32>::zeros([2]));
        let before = weight.detach();
        no_grad(|| lion(&mut weight, &mut momentum, to_tensor::<bf16>([3, -3]), 0.5));
        assert!(weight.requires_grad());
        assert_eq!((weight.float().to_vec(), before.float().to_vec()), (vec![0.5, 2.5], vec![1.0, 2.0]));
        assert_close!(momentum, Tensor::<f32>::new([0.03, -0.03]));
    });
}
