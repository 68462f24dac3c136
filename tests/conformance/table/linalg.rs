//! Solvers and decompositions.

use crate::compare::{Tolerance, ulps};
use crate::row::rows;
use tensor_core::linalg::{self, Triangle};
use tensor_core::prelude::*;

/// Both sides are backward stable, and no condition number is above 5.
const STABLE: Tolerance = ulps(16, 64).cancels();

/// It doubles a Hermitian matrix, and makes the gradient that of a function of every element.
fn symmetric<T: Differentiable>(a: &Tensor<T>) -> Tensor<T> {
    a + a.conj().transpose(-2, -1)
}

rows! {
    "linalg.solve": Differentiable, STABLE, |a, b| linalg::solve(a, b);
    "linalg.solve_triangular/lower": Differentiable, STABLE, |a, b| linalg::solve_triangular(a, b, Triangle::Lower);
    "linalg.solve_triangular/upper": Differentiable, STABLE, |a, b| linalg::solve_triangular(a, b, Triangle::Upper);
    "linalg.solve_triangular/unit_lower": Differentiable, STABLE, |a, b| linalg::solve_triangular(a, b, Triangle::UnitLower);
    "linalg.solve_triangular/unit_upper": Differentiable, STABLE, |a, b| linalg::solve_triangular(a, b, Triangle::UnitUpper);
    "linalg.cholesky_solve": Differentiable, STABLE, |a, b| linalg::cholesky_solve(b, a);
    "linalg.inv": Differentiable, STABLE, |a| linalg::inv(a);
    "linalg.lstsq": Differentiable, STABLE, |a, b| linalg::lstsq(a, b);
    "linalg.pinv": Differentiable, STABLE, |a| linalg::pinv(a);
    "linalg.pinv_with": Differentiable, STABLE, |a; c| linalg::pinv_with(a, c.get("rtol"));
    "linalg.det": Differentiable, STABLE, |a| linalg::det(a);
    "linalg.slogdet": Differentiable, STABLE, |a| linalg::slogdet(a);
    "linalg.cholesky": Differentiable, STABLE, |a| linalg::cholesky(&symmetric(a));
    "linalg.eigh": Differentiable, STABLE, |a| {
        let (values, vectors) = linalg::eigh(&symmetric(a));
        (values, vectors.abs())
    };
    "linalg.qr": Differentiable, STABLE, |a| linalg::qr(a);
    "linalg.svd": Differentiable, STABLE, |a| {
        let (u, s, vh) = linalg::svd(a);
        vec![AnyTensor::from(u.abs()), s.into(), vh.abs().into(), u.matmul(vh).into()]
    };
    "linalg.matrix_exp": Differentiable, ulps(64, 64).cancels(), |a| linalg::matrix_exp(a);
}
