//! Factorisations by cuSOLVER, against the CPU's. `tests/linalg` has the awkward matrices.

use super::is_dry_run;
use crate::support::{assert_close_on_both, gpu, is_apart, launches};
use tensor_core::linalg::{self, Triangle};
use tensor_core::prelude::*;

/// Random, well conditioned, and in need of row swaps.
fn matrices<T: Differentiable>(shape: &[usize]) -> Tensor<T> {
    let (n, part) = (shape[shape.len() - 1], || Tensor::<f64>::randn(shape));
    ((part() + Tensor::<f64>::eye(n).roll(1, 0) * (4.0 * (n as f64).sqrt())).complex(part()) / (n as f64).sqrt()).cast()
}

/// The result of `work`, which cuSOLVER must give if it runs on the device: the host's way would download the matrices.
fn by_library<R>(is_there: bool, waits: usize, work: impl FnOnce() -> R) -> R {
    let before = gpu().stats().downloads;
    let (result, profile) = tensor_core::profile(work);
    assert!(
        !is_there || profile.to_string().contains("cuSOLVER") && gpu().stats().downloads - before == waits,
        "{profile}"
    );
    result
}

fn factorisations<T: Differentiable>(shape: &[usize]) -> Vec<Tensor<T>> {
    let (a, b) = (matrices::<T>(shape), matrices::<T>(shape).narrow(-1, 1, 3));
    let (is_there, n) = (a.device() == gpu(), shape[shape.len() - 1]);
    // What is above the diagonal must not be read.
    let positive = a.matmul(a.conj().transpose(-2, -1)).tril(0) + a.triu(1);
    let dominant = a.roll(-1, -2);
    let mut results = vec![
        by_library(is_there, 1, || linalg::cholesky(&positive)),
        by_library(is_there, 1, || linalg::solve(&a, &b)),
        by_library(is_there, 1, || linalg::solve_triangular(&dominant, &b, Triangle::Lower)),
        by_library(is_there, 1, || linalg::solve_triangular(&dominant, &b, Triangle::Upper)),
        by_library(is_there, 1, || linalg::solve_triangular(&(&a / 8), &b, Triangle::UnitLower)),
        by_library(is_there, 3, || linalg::slogdet(&a).0),
        by_library(is_there, 3, || linalg::det(&(&a / 4))),
    ];
    for a in [Tensor::cat(&[a.clone(), a.flip(-1)], -2), Tensor::cat(&[a.clone(), b], -1)] {
        results.extend(<[_; 2]>::from(by_library(is_there, 1, || linalg::qr(&a))));
    }
    if n < 64 {
        let (values, vectors) = by_library(is_there, 2, || linalg::eigh(&a));
        results.extend([values.cast(), (&vectors * values.cast::<T>()).matmul(vectors.conj().transpose(-2, -1))]);
    }
    results
}

#[test]
#[ignore = "needs the stand-in driver"]
fn factorisations_match_the_cpu() {
    assert_close_on_both(2e-4, || factorisations::<f32>(&[33, 33]));
    assert_close_on_both(1e-10, || factorisations::<Complex<f64>>(&[34, 34]));
    assert_close_on_both(1e-3, || factorisations::<f32>(&[2, 128, 128]));
    assert_close_on_both(1e-5, || {
        let a = matrices::<f32>(&[2, 3, 4, 4]);
        let positive = a.matmul(a.transpose(-2, -1));
        vec![by_library(a.device() == gpu(), 1, || linalg::cholesky(&positive))]
    });
}

fn decomposes<T: Differentiable>(shape: [usize; 2]) {
    let a = Tensor::<f64>::randn(shape).complex(Tensor::randn(shape)).cast::<T>();
    let there = a.to(gpu());
    let (u, s, vh) = by_library(true, 2, || linalg::svd(&there));
    let (u, s, vh) = (u.cpu(), s.cpu(), vh.cpu());
    assert!(s.flip(0).cast::<f64>().to_vec().is_sorted());
    let x = Tensor::<f64>::randn([shape[1], 2]).cast::<T>();
    assert_close!((&u * s.cast::<T>()).matmul(vh.matmul(&x)), a.matmul(&x), rtol = 0.0, atol = 1e-3);
    let x = x.narrow(0, 0, 256);
    for set in [u, vh.conj().t()] {
        assert_close!(set.conj().t().matmul(set.matmul(&x)), x, rtol = 0.0, atol = 1e-4);
    }
}

#[test]
#[ignore = "needs the stand-in driver"]
fn singular_vectors_are_orthonormal_and_give_the_matrix_back() {
    manual_seed(0);
    decomposes::<f32>([300, 256]);
    decomposes::<Complex<f64>>([256, 270]);
}

#[test]
#[ignore = "needs the stand-in driver"]
fn a_failure_has_the_message_of_the_cpu() {
    let messages = |device: Device| {
        let eye = Tensor::<f32>::eye(40).to(device);
        let [singular, poisoned] = [0.0, f32::NAN].map(|bad| eye.arange_along(0).eq(7).if_else(&eye * bad, &eye));
        let errors = [
            linalg::try_cholesky(&Tensor::stack(&[eye.clone(), singular.clone()], 0)).err(),
            linalg::try_cholesky(&poisoned).err(),
            linalg::try_solve(&singular, &eye).err(),
            linalg::try_solve_triangular(&singular, &eye, Triangle::Lower).err(),
            linalg::try_eigh(&poisoned).err(),
        ];
        errors.map(|error| error.map(|error| (error.kind(), error.to_string())).expect("it fails"))
    };
    assert_eq!(messages(gpu()), messages(Device::Cpu));
}

#[test]
#[ignore = "needs the stand-in driver"]
fn wrong_eigenvectors_are_computed_again() {
    if is_apart(&[("STAND_IN_FAULTY_SYEVD", "1")]) {
        let vectors = linalg::eigh(&matrices::<f32>(&[33, 33]).to(gpu())).1.cpu();
        assert_close!(vectors.t().matmul(&vectors), Tensor::<f32>::eye(33), rtol = 0.0, atol = 1e-5);
    }
}

#[test]
#[ignore = "needs the stand-in driver"]
fn a_large_batch_of_cholesky_takes_few_calls() {
    if is_dry_run(&[]) {
        let a = gpu().scope(|| Tensor::<f32>::ones([100_000, 3, 3]));
        assert_eq!(launches(|| linalg::cholesky(&a)), 4);
    }
}
