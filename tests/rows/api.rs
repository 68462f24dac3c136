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

define_ops! {
    /// `[[T]; 2]` is the last axis in two halves.
    fn swiglu<T: Float>(x: [[T]; 2]) -> [T] {
        let [gate, up] = x;
        gate.silu() * up
    }

    /// `[[T; 2]]` is the last axis in pairs.
    fn rotate_pairs<T: Float>(x: [[T; 2]], angle: [T]) -> [[T; 2]] {
        let [a, b] = x;
        [a * angle.cos() - b * angle.sin(), b * angle.cos() + a * angle.sin()]
    }

    fn returns<T: Float>(reward: [T], done: [bool], discount: T) -> [T] {
        reward.recurrence_reverse(if done { 0 } else { discount })
    }

    fn selective_scan<T: Float>(x: [T], step: [T], rate: T) -> [T] {
        let step = step.softplus();
        (step * x).recurrence((-step * rate).exp())
    }

    fn running_mean<T: Float>(x: [T]) -> [T] {
        x.cumsum() / (x.positions() + 1).cast::<T>()
    }

    fn drop_add<T: Float>(x: T, skip: T, p: T) -> T {
        skip + if x.rand_like() < p { 0 } else { x / (1 - p) }
    }

    fn best<T: Float>(x: [T]) -> (T, i64) {
        let at = x.argmax();
        (x.softmax()[at], at)
    }

    fn exponent(x: f32) -> i32 {
        ((x.bitcast::<i32>() >> 23) & 255) - 127
    }
}

#[test]
fn a_row_has_parts() {
    let x = Tensor::<f64>::randn([3, 10]).with_grad();
    let (fused, plain) = (swiglu(&x), x.narrow(1, 0, 5).silu() * x.narrow(1, 5, 5));
    assert_close!(fused, plain);
    assert_close!(grad(&fused.sum(..), &x), grad(&plain.sum(..), &x));

    let angles = Tensor::<f64>::new([0.0, std::f64::consts::FRAC_PI_2]);
    assert_close!(
        rotate_pairs(&Tensor::<f64>::new([1.0, 2.0, 3.0, 4.0]), &angles),
        Tensor::<f64>::new([1.0, 2.0, -4.0, 3.0])
    );
}

#[test]
fn a_row_is_scanned() {
    let (reward, done) = (Tensor::<f32>::new([1.0, 2.0, 4.0]).with_grad(), Tensor::<bool>::new([false, true, false]));
    let total = returns(&reward, &done, 0.5);
    assert_eq!((total.to_vec(), grad(&total.sum(..), &reward).to_vec()), (vec![2.0, 2.0, 4.0], vec![1.0, 1.5, 1.0]));
    assert_eq!(running_mean(&Tensor::<f32>::new([2.0, 4.0, 9.0])).to_vec(), [2.0, 3.0, 5.0]);

    let (x, step) = (Tensor::<f64>::randn([2, 3, 50]), Tensor::<f64>::randn([2, 3, 50]));
    let plain = (step.softplus() * &x).recurrence(&(-step.softplus() * 0.7).exp(), -1);
    assert_close!(selective_scan(&x, &step, 0.7), plain);
}

#[test]
fn random_numbers_are_drawn_again_in_backward() {
    let x = Tensor::<f32>::ones([4, 100]).with_grad();
    manual_seed(3);
    let kept = Tensor::<f32>::rand([4, 100]).ge(0.5).float() * 2;
    manual_seed(3);
    let y = drop_add(&x, 0, 0.5);
    y.sum(..).backward();
    assert_close!(y, kept);
    assert_close!(x.grad().unwrap(), kept);
}

#[test]
fn places_and_bits() {
    let (share, at) = best(&Tensor::<f32>::new([[0.0, 3f32.ln()]]));
    assert_close!(share, Tensor::<f32>::new([0.75]));
    assert_eq!((at.to_vec(), exponent(&Tensor::<f32>::new([9.0, 0.3])).to_vec()), (vec![1], vec![3, -2]));
}
