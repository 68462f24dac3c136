//! Gradients against finite differences, and at the ties and zeros where those say nothing.

use crate::{complex_noise, noise, slope};
use tensor_core::autograd::GradCheck;
use tensor_core::prelude::*;

type Row<T> = (&'static str, fn(Tensor<T>) -> Tensor<T>);

fn check_all<T: Differentiable>(x: &Tensor<T>, order: usize, rows: &[Row<T>]) {
    let check = GradCheck::new().order(order).tolerance(1e-6, 1e-7);
    let failed = |(name, function): &Row<T>| check.run(x, function).err().map(|error| format!("{name}: {error}"));
    let failures: Vec<String> = rows.iter().filter_map(failed).collect();
    assert!(failures.is_empty(), "{failures:#?}");
}

fn products<T: Differentiable>() -> [Row<T>; 5] {
    [
        ("prod of all", |x| x.prod(..)),
        ("prod down", |x| x.prod(Keep(0))),
        ("prod across", |x| x.prod(-1)),
        ("cumprod down", |x| x.cumprod(0)),
        ("cumprod across", |x| x.cumprod(-1)),
    ]
}

fn others<T: Differentiable>() -> [Row<T>; 9] {
    [
        ("sum", |x| x.sum(0).square()),
        ("mean", |x| x.mean(Keep(1)).square()),
        ("cumsum", |x| x.cumsum(1).square()),
        ("var", |x| x.var(1).cast()),
        ("std", |x| x.std_with(.., 0).cast()),
        ("norm", |x| x.norm(0).cast()),
        ("norms", |x| (x.norm_p(1, 0) + x.norm_p(3, 0) + x.norm_p(0.5, 0) + x.norm_p(-1.5, 0)).cast()),
        ("extreme norms", |x| (x.norm_p(f64::INFINITY, 1) * x.norm_p(f64::NEG_INFINITY, 1)).cast()),
        ("logsumexp", |x| x.logsumexp(-1)),
    ]
}

#[test]
fn real_gradients_to_the_second_order() {
    let x = noise(&[2, 3]);
    check_all(&x, 2, &products());
    check_all(&x, 2, &others());
    let ordered: [Row<f64>; 8] = [
        ("max", |x| x.max(0).square()),
        ("min", |x| x.min(..).square()),
        ("softmax across", |x| x.softmax(1)),
        ("softmax down", |x| x.softmax(0)),
        ("log_softmax across", |x| x.log_softmax(1)),
        ("log_softmax down", |x| x.log_softmax(0)),
        ("sort", |x| x.sort(0).0.square()),
        ("topk", |x| x.topk(2, 1).0.square()),
    ];
    check_all(&x, 2, &ordered);
}

#[test]
fn complex_gradients_to_the_second_order() {
    check_all(&complex_noise(&[2, 2]), 2, &products());
    check_all(&complex_noise(&[2, 2]), 2, &others());
}

#[test]
fn products_have_every_order_at_zeros() {
    check_all(&Tensor::new([[1.5, 0.0, -2.0], [0.0, 0.0, 0.5]]), 2, &products());
    check_all(&Tensor::new([1.5, 0.0, -2.0, 0.0]), 3, &products()[2..]);
    check_all(&(complex_noise(&[2, 2]) * to_tensor::<Complex<f64>>([[1, 0], [1, 1]])), 2, &products());
    assert_close!(slope(&[2.0, 0.0, 3.0], |x| x.prod(..)), [0, 6, 0]);
    assert_close!(slope(&[2.0, 0.0, 3.0], |x| x.cumprod(0)), [1, 8, 0]);
}

#[test]
fn ties_share_the_gradient() {
    assert_close!(slope(&[5.0, 1.0, 5.0], |x| x.max(..)), [0.5, 0.0, 0.5]);
    assert_close!(slope(&[0.0, -0.0, 0.0, 0.0], |x| x.min(0)), [0.25; 4]);
    // More ties than bf16 can count one by one.
    let x = Tensor::<bf16>::ones([1024]).with_grad();
    x.max(..).backward();
    assert_eq!(x.grad().unwrap().float().to_vec(), [1.0 / 1024.0; 1024]);
}

#[test]
fn lengths_and_deviations_of_zero_have_a_zero_gradient() {
    for p in [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, f64::INFINITY] {
        assert_close!(slope(&[0.0, 0.0], |x| x.norm_p(p, ..)), [0, 0]);
    }
    assert_close!(slope(&[0.0, -4.0], |x| x.norm_p(0.5, ..)), [0, -1]);
    assert_close!(slope(&[0.1; 7], |x| x.std(..)), [0; 7]);
}

#[test]
fn the_fused_softmax_keeps_the_graph() {
    assert_close!(slope(&[0.0, 0.0], |x| x.softmax(0).select(0, 0)), [0.25, -0.25]);
    let x = Tensor::<bf16>::zeros([2]).with_grad();
    x.log_softmax(0).select(0, 0).backward();
    assert_close!(x.grad().unwrap(), [0.5, -0.5]);
}

#[test]
fn broadcasts_are_summed_back() {
    let (a, b) = (Tensor::new([[1.0], [2.0]]).with_grad(), Tensor::new([10.0, 20.0, 30.0]).with_grad());
    (&a * &b).sum(..).backward();
    assert_close!(a.grad().unwrap(), [[60], [60]]);
    assert_close!(b.grad().unwrap(), [3, 3, 3]);

    let middle = Tensor::<f32>::ones([3, 1, 1]).with_grad();
    (Tensor::<f32>::ones([2, 3, 4, 5]) * &middle).sum(..).backward();
    assert_close!(middle.grad().unwrap(), [[[40]]; 3]);

    let one = Tensor::<f32>::ones([1, 2]).with_grad();
    (Tensor::<f32>::ones([0, 2]) * &one).sum(..).backward();
    assert_close!(one.grad().unwrap(), [[0, 0]]);
}
