//! Square linear systems.

use super::matrices::{adjoint, batch, finish, on_diagonal, order, run, saved, sizes};
use crate::backend::linalg::Routine;
use crate::dtype::Differentiable;
use crate::error::{OrPanic, Result, bail};
use crate::layout::{self, Dims};
use crate::ops::working::Working;
use crate::tensor::{Backward, Tensor};

/// The part of a matrix that [`solve_triangular`] reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Triangle {
    /// The diagonal and what is below it.
    Lower,
    /// The diagonal and what is above it.
    Upper,
    /// What is below the diagonal, with ones on it.
    #[doc(alias = "unitriangular")]
    UnitLower,
    /// What is above the diagonal, with ones on it.
    UnitUpper,
}

/// The `x` for which `a.matmul(x)` is `b`, by LU with partial pivoting. The batch axes broadcast.
///
/// `b` is `[.., n, k]`. As in PyTorch, it is taken for vectors if it is `[n]`, or has the shape of `a` without its
/// last axis.
///
/// # Panics
/// If a matrix is singular, or the shapes don't go together.
#[track_caller]
pub fn solve<T: Differentiable>(a: &Tensor<T>, b: &Tensor<T>) -> Tensor<T> {
    try_solve(a, b).or_panic()
}

/// [`solve`], or an error.
#[track_caller]
pub fn try_solve<T: Differentiable>(a: &Tensor<T>, b: &Tensor<T>) -> Result<Tensor<T>> {
    order("solve", a)?;
    let (columns, vectors) = as_columns("solve", a, b, true)?;
    let x = solved::<Working<T>>("solve", Routine::Solve { checked: true }, &a.cast(), &columns.cast())?.cast();
    Ok(if vectors { x.squeeze(-1) } else { x })
}

/// Like [`solve`], for one triangle of `a`. `b` is always `[.., n, k]`.
///
/// # Panics
/// If a diagonal holds a zero, or the shapes don't go together.
#[doc(alias = "triangular_solve")]
#[track_caller]
pub fn solve_triangular<T: Differentiable>(a: &Tensor<T>, b: &Tensor<T>, triangle: Triangle) -> Tensor<T> {
    try_solve_triangular(a, b, triangle).or_panic()
}

/// [`solve_triangular`], or an error.
#[track_caller]
pub fn try_solve_triangular<T: Differentiable>(a: &Tensor<T>, b: &Tensor<T>, triangle: Triangle) -> Result<Tensor<T>> {
    const OP: &str = "solve_triangular";
    order(OP, a)?;
    _ = as_columns(OP, a, b, false)?;
    let upper = matches!(triangle, Triangle::Upper | Triangle::UnitUpper);
    let unit = matches!(triangle, Triangle::UnitLower | Triangle::UnitUpper);
    Ok(solved::<Working<T>>(OP, Routine::Triangular { upper, unit, checked: true }, &a.cast(), &b.cast())?.cast())
}

/// Like [`solve`], for the matrix whose [`cholesky`](super::cholesky) factor is given. `b` is `[.., n, k]`, and
/// comes first, as in PyTorch.
///
/// # Panics
/// If a diagonal holds a zero, or the shapes don't go together.
#[track_caller]
pub fn cholesky_solve<T: Differentiable>(b: &Tensor<T>, factor: &Tensor<T>) -> Tensor<T> {
    try_cholesky_solve(b, factor).or_panic()
}

/// [`cholesky_solve`], or an error.
#[track_caller]
pub fn try_cholesky_solve<T: Differentiable>(b: &Tensor<T>, factor: &Tensor<T>) -> Result<Tensor<T>> {
    const OP: &str = "cholesky_solve";
    order(OP, factor)?;
    _ = as_columns(OP, factor, b, false)?;
    let factor = factor.cast::<Working<T>>();
    let half = solved(OP, Routine::Triangular { upper: false, unit: false, checked: true }, &factor, &b.cast())?;
    Ok(substituted(OP, &adjoint(&factor), &half, true)?.cast())
}

/// The inverse. To apply it to something, [`solve`] is faster and more accurate.
///
/// # Panics
/// If a matrix is singular or not square.
#[doc(alias = "inverse")]
#[track_caller]
pub fn inv<T: Differentiable>(a: &Tensor<T>) -> Tensor<T> {
    try_inv(a).or_panic()
}

/// [`inv`], or an error.
#[track_caller]
pub fn try_inv<T: Differentiable>(a: &Tensor<T>) -> Result<Tensor<T>> {
    order("inv", a)?;
    Ok(inverse::<Working<T>>("inv", &a.cast(), true)?.cast())
}

#[track_caller]
pub fn inverse<T: Differentiable>(op: &'static str, a: &Tensor<T>, checked: bool) -> Result<Tensor<T>> {
    solved(op, Routine::Solve { checked }, a, &on_diagonal(a).cast())
}

/// Solves with the upper or lower triangle of `a`. A zero on its diagonal gives infinities, as a gradient may have.
#[track_caller]
pub fn substituted<T: Differentiable>(
    op: &'static str,
    a: &Tensor<T>,
    b: &Tensor<T>,
    upper: bool,
) -> Result<Tensor<T>> {
    solved(op, Routine::Triangular { upper, unit: false, checked: false }, a, b)
}

/// `b` as matrices that go with those of `a`, and whether it was vectors.
#[track_caller]
pub fn as_columns<T: Differentiable>(
    op: &str,
    a: &Tensor<T>,
    b: &Tensor<T>,
    takes_vectors: bool,
) -> Result<(Tensor<T>, bool)> {
    let ((rows, _), left, right) = (sizes(op, a)?, a.raw.shape(), b.raw.shape());
    let vectors = takes_vectors && (right.len() == 1 || right == &left[..left.len() - 1]);
    let columns = if vectors { b.unsqueeze(-1) } else { b.clone() };
    if !matches!(*columns.raw.shape(), [.., found, _] if found == rows) {
        bail!(Shape, "{op}: matrices of shape {left:?} need a right side of shape [.., {rows}, k], not {right:?}");
    }
    if layout::broadcast([batch(a), batch(&columns)].into_iter()).is_err() {
        bail!(Shape, "{op}: the batch axes of shapes {left:?} and {right:?} don't broadcast");
    }
    Ok((columns, vectors))
}

/// The solution by a routine, for shapes that go together.
#[track_caller]
fn solved<T: Differentiable>(op: &'static str, routine: Routine, a: &Tensor<T>, b: &Tensor<T>) -> Result<Tensor<T>> {
    let (rows, columns) = sizes(op, b)?;
    if a.raw.rank() == 2 && b.raw.rank() > 2 {
        // One factorisation serves the whole batch, side by side.
        let mut shape = Dims::from_slice(b.raw.shape());
        shape.swap(0, b.raw.rank() - 2);
        let x = solved(op, routine, a, &b.transpose(0, -2).flatten(1, -1))?;
        return Ok(x.reshape(&shape[..]).transpose(0, -2));
    }
    let whole = layout::broadcast([batch(a), batch(b)].into_iter())?;
    let a = a.raw.expand(&[&whole[..], &[rows, rows]].concat())?.typed::<T>();
    let b = b.raw.expand(&[&whole[..], &[rows, columns]].concat())?.typed::<T>();
    let [_, x] = run(op, routine, &[&a, &b], &[])?;
    let [x] = finish(op, &[&a.raw, &b.raw], [x.raw], move |back: &Backward| {
        let transposed = match routine {
            Routine::Triangular { upper, unit, .. } => Routine::Triangular { upper: !upper, unit, checked: false },
            _ => Routine::Solve { checked: false },
        };
        let of_b = solved(op, transposed, &adjoint(&saved::<T>(back, 0)?), &back.grad().clone().typed())?;
        back.each(|input| {
            if input == 1 {
                return Ok(of_b.raw.clone());
            }
            let of_a = (-&of_b).matmul(adjoint(&saved::<T>(back, 1)?));
            Ok(match routine {
                Routine::Triangular { upper: true, unit, .. } => of_a.triu(i8::from(unit)).raw,
                Routine::Triangular { unit, .. } => of_a.tril(-i8::from(unit)).raw,
                _ => of_a.raw,
            })
        })
    });
    Ok(x.typed())
}
