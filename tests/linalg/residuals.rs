//! The residual, orthogonality and order of each result, worked out in f64 on a few random vectors.
//!
//! `LINALG_ROUNDS=10 LINALG_SEED=2` gives a longer run, with every family at every size.

use crate::families::{Exact, FAMILIES, member, random};
use std::marker::PhantomData;
use tensor_core::linalg::{self, Triangle};
use tensor_core::prelude::*;

fn adjoint(a: &Exact) -> Exact {
    a.conj().t()
}

fn size(a: &Exact) -> f64 {
    a.abs().max(..).item()
}

/// The product of `factors` and `x`.
fn apply(factors: &[&Exact], x: &Exact) -> Exact {
    factors.iter().rfold(x.clone(), |x, factor| factor.matmul(x))
}

/// One family at one size, and what went wrong with it.
struct Trial<T> {
    family: &'static str,
    shape: [usize; 2],
    scale: f64,
    faults: Vec<String>,
    dtype: PhantomData<T>,
}

impl<T: Differentiable> Trial<T> {
    /// `a` at the family's scale and rounded, and that matrix at the scale of `a` again.
    fn rounded(&self, a: &Exact) -> (Tensor<T>, Exact) {
        let rounded = (a * self.scale).cast::<T>();
        (rounded.clone(), self.unscaled(&rounded))
    }

    fn unscaled<U: Element>(&self, x: &Tensor<U>) -> Exact {
        x.cast::<Complex<f64>>() / self.scale.sqrt() / self.scale.sqrt()
    }

    fn require(&mut self, what: &str, holds: bool) {
        if !holds {
            self.faults.push(format!("{} {} {:?}: {what}", T::DTYPE, self.family, self.shape));
        }
    }

    /// A backward stable method is off by a few roundings, which grow with the root of the order.
    fn small(&mut self, what: &str, error: &Exact, relative_to: f64) {
        let epsilon: f64 = <T::Part as Float>::EPSILON.into();
        let growth = if size_of::<T::Part>() == 2 { 1.0 } else { (self.shape[0].max(self.shape[1]) as f64).sqrt() };
        let lost_bits = if self.family == "subnormal" { 16.0 } else { 1.0 };
        let (error, bound) = (size(error), 16.0 * growth * lost_bits * epsilon * relative_to);
        self.require(&format!("{what} is off by {error:e}, beyond {bound:e}"), error <= bound);
    }

    fn equal(&mut self, what: &str, factors: &[&Exact], a: &Exact) {
        let x = random::<T>([a.shape()[1], 2]).sign();
        self.small(what, &(apply(factors, &x) - a.matmul(&x)), a.norm(..).item());
    }

    fn orthonormal(&mut self, what: &str, q: &Exact) {
        let x = random::<T>([q.shape()[1], 2]).sign();
        self.small(what, &(apply(&[&adjoint(q), q], &x) - x), 1.0);
    }

    fn rectangular(&mut self, a: &Exact) {
        let (given, a) = self.rounded(a);
        let (q, r) = linalg::qr(&given);
        self.equal("q r", &[&q.cast(), &self.unscaled(&r)], &a);
        self.orthonormal("q", &q.cast());
        self.require("r is not triangular", r.tril(-1).eq(0).all(..).item());

        let Ok((u, s, vh)) = linalg::try_svd(&given) else { return self.require("svd fails", false) };
        self.equal("u s vh", &[&(u.cast() * self.unscaled(&s)), &vh.cast()], &a);
        self.orthonormal("u", &u.cast());
        self.orthonormal("v", &adjoint(&vh.cast()));
        self.require("s does not descend", s.double().to_vec().into_iter().chain([0.0]).is_sorted_by(|a, b| a >= b));
    }

    /// A system that has a solution is solved, but for the values that count as zero, and by no longer a vector.
    fn least_squares(&mut self, a: &Exact) {
        let ((given, a), [m, n]) = (self.rounded(a), self.shape);
        let wanted = random::<T>([n, 1]) / (n as f64).sqrt();
        let (side, b) = self.rounded(&a.matmul(&wanted));
        let x: Exact = linalg::lstsq(&given, &side).cast();
        let norm = a.norm(..).item() * (1.0 + x.norm(..).item());
        self.small("lstsq", &(a.matmul(&x) - b), norm * (m.max(n) as f64).sqrt());
        // Rounding a half type raises its rank.
        if size_of::<T::Part>() > 2 && ["zero", "constant", "rank one", "half rank", "one-hot"].contains(&self.family) {
            self.require("lstsq is not the shortest", x.norm(..).item() <= 1.01 * wanted.norm(..).item());
            let p: Exact = linalg::pinv(&given).cast();
            let condition = a.norm(..).item() * p.norm(..).item();
            self.small("a pinv a", &(apply(&[&a, &p, &a], &wanted) - a.matmul(&wanted)), size(&a) * condition);
            self.small("pinv b", &(apply(&[&p, &a], &wanted) - x), condition);
        }
    }

    fn hermitian(&mut self, a: &Exact) {
        let (given, a) = self.rounded(&((a + adjoint(a)) / 2));
        let Ok((values, vectors)) = linalg::try_eigh(&given.tril(0)) else { return self.require("eigh fails", false) };
        self.equal("eigh", &[&(vectors.cast() * self.unscaled(&values)), &adjoint(&vectors.cast())], &a);
        self.orthonormal("the eigenvectors", &vectors.cast());
        self.require("the eigenvalues don't ascend", values.double().to_vec().is_sorted());
    }

    fn solved(&mut self, what: &str, a: &Exact, solve: impl Fn(&Tensor<T>) -> tensor_core::Result<Tensor<T>>) {
        let (side, b) = self.rounded(&a.matmul(random::<T>([self.shape[0], 2]) / self.shape[0] as f64));
        let Ok(x) = solve(&side) else { return self.require(&format!("{what} fails"), false) };
        let (x, floor): (Exact, _) = (x.cast(), f64::from(self.family == "subnormal"));
        self.small(what, &(a.matmul(&x) - b), a.norm(..).item() * (size(&x) + floor));
    }

    /// With a diagonal that outweighs the rest of its row and column, the matrix is regular and keeps its grading.
    fn square(&mut self, a: &Exact) {
        let (n, both) = (self.shape[0], (a + adjoint(a)) / 2);
        let weights = a.abs().sum(0) + a.abs().sum(1);
        let diagonal: Exact =
            (Tensor::<f64>::eye(n) * (weights.gt(1e-3f64.powi(4)).if_else(&weights, 1) + 1e-3)).cast();
        let shrink = 1.0 / (n as f64).sqrt();

        let (given, regular) = self.rounded(&((a + &diagonal * 2).flip(0) * shrink));
        self.solved("solve", &regular, |b| linalg::try_solve(&given, b));
        let (given, upper) = self.rounded(&((a + &diagonal * 2).triu(0) * shrink));
        self.solved("solve_triangular", &upper, |b| linalg::try_solve_triangular(&given, b, Triangle::Upper));

        let (given, positive) = self.rounded(&((both + diagonal) * shrink));
        let Ok(factor) = linalg::try_cholesky(&given) else { return self.require("cholesky fails", false) };
        let lower = factor.cast::<Complex<f64>>() / self.scale.sqrt();
        self.equal("cholesky", &[&lower, &adjoint(&lower)], &positive);
        self.solved("cholesky_solve", &positive, |b| linalg::try_cholesky_solve(b, &factor));
        let (sign, log) = linalg::slogdet(&given);
        let logs = factor.cast::<Complex<f64>>().diag(0).log() * 2;
        let relative_to = n as f64 * (1.0 + size(&logs));
        self.small("slogdet", &(log.cast() - logs.sum(..)), relative_to);
        self.small("the sign", &(sign.cast() - 1), n as f64);

        // Whatever its rank, a determinant is a number.
        let (given, _) = self.rounded(a);
        self.require("det is NaN", !(linalg::det(&given).is_nan() | linalg::slogdet(&given).1.is_nan()).item());
    }
}

fn trial<T: Differentiable>(family: &'static str, shape: [usize; 2]) -> Vec<String> {
    let (a, scale) = member::<T>(family, shape);
    let mut trial = Trial::<T> { family, shape, scale, faults: Vec::new(), dtype: PhantomData };
    trial.rectangular(&a);
    trial.least_squares(&a);
    if shape[0] == shape[1] {
        trial.hermitian(&a);
        trial.square(&a);
    }
    trial.faults
}

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().expect("it is a number"))
}

/// Every family at small sizes, and `large` ones where the routines work in blocks or divide and conquer.
fn sweep<T: Differentiable>(large: &[(&'static str, [usize; 2])]) {
    const SMALL: [[usize; 2]; 8] = [[1, 1], [2, 2], [3, 3], [1, 5], [9, 9], [7, 12], [18, 18], [40, 6]];
    const LARGE: [[usize; 2]; 6] = [[64, 64], [90, 70], [66, 200], [129, 129], [300, 9], [300, 300]];
    tensor_core::manual_seed(setting("LINALG_SEED").unwrap_or(1));
    let (mut faults, rounds) = (Vec::new(), setting("LINALG_ROUNDS"));
    for _ in 0..rounds.unwrap_or(1) {
        for &shape in SMALL.iter().chain(LARGE.iter().filter(|_| rounds.is_some())) {
            faults.extend(FAMILIES.into_iter().flat_map(|family| trial::<T>(family, shape)));
        }
        faults.extend(large.iter().flat_map(|&(family, shape)| trial::<T>(family, shape)));
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn in_f32() {
    sweep::<f32>(&[
        ("constant", [118, 118]),
        ("graded band", [70, 70]),
        ("subnormal", [66, 66]),
        ("one-hot", [300, 9]),
        ("constant", [66, 200]),
    ]);
}

#[test]
fn in_f64() {
    sweep::<f64>(&[("half rank", [64, 64]), ("zero columns", [200, 66]), ("one-hot", [90, 70]), ("huge", [9, 300])]);
}

#[test]
fn in_complex64() {
    sweep::<Complex<f32>>(&[("constant", [65, 65])]);
}

#[test]
fn in_complex128() {
    sweep::<Complex<f64>>(&[("repeated rows", [64, 64])]);
}

#[test]
fn in_half_types() {
    sweep::<f16>(&[]);
    sweep::<bf16>(&[]);
}
