//! The factorisations into triangles: Cholesky and QR.

use super::matrices::{adjoint, finish, incoming, mirrored, on_diagonal, order, run, saved, sizes};
use super::solve::substituted;
use crate::backend::linalg::Routine;
use crate::dtype::Differentiable;
use crate::error::{OrPanic, Result};
use crate::ops::working::Working;
use crate::tensor::{Backward, Tensor};

/// The lower triangular `l` for which `l lᴴ` is the symmetric or Hermitian `a`.
///
/// It reads only the lower triangle. As in PyTorch, the gradient is symmetric all the same.
///
/// # Panics
/// If a matrix is not positive definite, or not square.
#[track_caller]
pub fn cholesky<T: Differentiable>(a: &Tensor<T>) -> Tensor<T> {
    try_cholesky(a).or_panic()
}

/// [`cholesky`], or an error.
#[doc(alias = "cholesky_ex")]
#[track_caller]
pub fn try_cholesky<T: Differentiable>(a: &Tensor<T>) -> Result<Tensor<T>> {
    const OP: &str = "cholesky";
    order(OP, a)?;
    let a = a.cast::<Working<T>>();
    let [factor] = run(OP, Routine::Cholesky, &[&a], &[])?;
    let [factor] = finish(OP, &[&a.raw], [factor.raw], |back: &Backward| {
        let upper = adjoint(&saved::<Working<T>>(back, 1)?);
        let middle = mirrored(&upper.matmul(incoming::<Working<T>>(back, 0)?)) * 0.5;
        back.each(|_| Ok(substituted(OP, &upper, &adjoint(&substituted(OP, &upper, &middle, true)?), true)?.raw))
    });
    Ok(factor.cast(T::DTYPE)?.typed())
}

/// The reduced QR decomposition: `q` is `[.., m, k]` with orthonormal columns, and `r` is `[.., k, n]` and upper
/// triangular, for `k = min(m, n)`.
///
/// The diagonal of `r` is real, with PyTorch's signs. The gradient needs the first `k` columns to be independent.
#[track_caller]
pub fn qr<T: Differentiable>(a: &Tensor<T>) -> (Tensor<T>, Tensor<T>) {
    let (a, (rows, columns)) = (a.cast::<Working<T>>(), sizes("qr", a).or_panic());
    let size = rows.min(columns);
    let [_, q, r] = run("qr", Routine::Qr, &[&a], &[(rows, size), (size, columns)]).or_panic();
    let results = finish("qr", &[&a.raw], [q.raw, r.raw], move |back: &Backward| {
        back.each(|_| Ok(qr_gradient::<Working<T>>(back, size)?.raw))
    });
    results.map(|result| result.typed::<Working<T>>().cast()).into()
}

fn qr_gradient<T: Differentiable>(back: &Backward, size: usize) -> Result<Tensor<T>> {
    let (q, r, of_q, of_r) = (saved::<T>(back, 1)?, saved::<T>(back, 2)?, incoming::<T>(back, 0)?, incoming(back, 1)?);
    let columns = r.raw.shape()[r.raw.rank() - 1];
    let over_r = |x: &Tensor<T>| Ok(adjoint(&substituted("qr", &r.narrow(-1, 0, size), &adjoint(x), true)?));
    let both = of_r.matmul(adjoint(&r)) - adjoint(&q).matmul(&of_q);
    if columns == size {
        return over_r(&(q.matmul(mirrored(&adjoint(&both))) + of_q));
    }
    // `q` is square, and the first columns alone decide it.
    let skew = adjoint(&both) - &both;
    let lower = on_diagonal(&skew).if_else(&skew * 0.5, skew.tril(-1));
    Ok(over_r(&q.matmul(lower))?.pad([0, columns - size], 0) + q.matmul(of_r))
}
