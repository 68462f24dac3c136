//! Singular values and eigenvalues.

use super::matrices::{adjoint, finish, incoming, on_diagonal, order, run, saved, sizes};
use crate::backend::linalg::Routine;
use crate::dtype::Differentiable;
use crate::error::{OrPanic, Result, bail};
use crate::ops::working::Working;
use crate::tensor::{Backward, Tensor};

type Singular<T> = (Tensor<T>, Tensor<<T as crate::dtype::Number>::Part>, Tensor<T>);

/// The reduced singular value decomposition `(u, s, vh)`, of shapes `[.., m, k]`, `[.., k]` and `[.., k, n]` for
/// `k = min(m, n)`. The values descend.
///
/// The sign or phase of each pair of vectors is arbitrary, and may differ from PyTorch's. A gradient through a
/// vector needs its value to differ from all others. The values whose vectors are not used may repeat.
///
/// # Panics
/// If a matrix holds a NaN or an infinity.
#[doc(alias = "svdvals")]
#[track_caller]
pub fn svd<T: Differentiable>(a: &Tensor<T>) -> Singular<T> {
    try_svd(a).or_panic()
}

/// [`svd`], or an error.
#[track_caller]
pub fn try_svd<T: Differentiable>(a: &Tensor<T>) -> Result<Singular<T>> {
    let (u, s, vh) = singular::<Working<T>>("svd", &a.cast())?;
    Ok((u.cast(), s.cast(), vh.cast()))
}

#[track_caller]
pub fn singular<T: Differentiable>(op: &'static str, a: &Tensor<T>) -> Result<Singular<T>> {
    let (rows, columns) = sizes(op, a)?;
    let ((u, s, vh), scale) = scaled_singular(op, a)?;
    let results = [u.raw, (s * scale).raw, vh.raw];
    let [u, s, vh] = finish(op, &[&a.raw], results, move |back: &Backward| {
        back.each(|_| Ok(svd_gradient::<T>(back, rows, columns)?.raw))
    });
    Ok((u.typed(), s.typed(), vh.typed()))
}

/// The untracked SVD of each matrix over a scale, and the scales as `[.., 1]`. These values can't overflow.
pub fn scaled_singular<T: Differentiable>(op: &str, a: &Tensor<T>) -> Result<(Singular<T>, Tensor<T::Part>)> {
    let (rows, columns) = sizes(op, a)?;
    let size = rows.min(columns);
    let [_, u, s, v, scale] = run(op, Routine::Svd, &[a], &[(rows, size), (size, 1), (columns, size), (1, 1)])?;
    // An empty matrix leaves its scale at zero.
    let scale = if size == 0 { scale.ones_like() } else { scale };
    Ok(((u, s.squeeze(-1).real(), adjoint(&v)), scale.squeeze(-1).real()))
}

fn svd_gradient<T: Differentiable>(back: &Backward, rows: usize, columns: usize) -> Result<Tensor<T>> {
    let (u, s, vh) = (saved::<T>(back, 1)?, saved::<T>(back, 2)?, saved::<T>(back, 3)?);
    let of_s = incoming::<T>(back, 1)?;
    if back.grad_of(0).is_none() && back.grad_of(2).is_none() {
        return Ok((u * of_s.unsqueeze(-2)).matmul(vh));
    }
    let (of_u, of_vh) = (incoming::<T>(back, 0)?, incoming::<T>(back, 2)?);
    let (left, right) = (skew(&adjoint(&u).matmul(&of_u)), skew(&vh.matmul(adjoint(&of_vh))));
    ignores_phases(&left, &-&right)?;
    let (unused_u, unused_v) = (of_u.eq(0).all(-2), of_vh.eq(0).all(-1));
    let (diagonal, idle) = (on_diagonal(&left), idle_pairs(&(&unused_u & &unused_v), &s, &of_s));
    // In partial fractions, since the squares of the values may be out of range.
    let (across, down, skipped) = (s.unsqueeze(-2), s.unsqueeze(-1), &diagonal | idle);
    let turn = over((&left + &right) * 0.5, &across - &down, &skipped)
        + over((&left - &right) * 0.25, across * 0.5 + down * 0.5, &skipped);
    let own = if T::IS_COMPLEX { of_s + over(left.diagonal(0, -2, -1) * 0.5, s.clone(), &unused_u) } else { of_s };
    let mut inner = u.matmul(diagonal.if_else(own.unsqueeze(-2), turn));
    if rows > columns && back.grad_of(0).is_some() {
        let scaled = over(of_u, s.unsqueeze(-2), &unused_u.unsqueeze(-2));
        inner += &scaled - u.matmul(adjoint(&u).matmul(&scaled));
    }
    let mut gradient = inner.matmul(&vh);
    if rows < columns && back.grad_of(2).is_some() {
        let scaled = over(of_vh, s.unsqueeze(-1), &unused_v.unsqueeze(-1));
        gradient += u.matmul(&scaled - scaled.matmul(adjoint(&vh)).matmul(&vh));
    }
    Ok(gradient)
}

/// The pairs of values that may be equal, since the loss does not tell them apart and uses none of their vectors.
///
/// The vectors of a zero get no gradient from a product such as `u s vh`, though it uses them. So a zero is idle only
/// if it has no gradient itself.
fn idle_pairs<T: Differentiable>(unused: &Tensor<bool>, values: &Tensor<T>, of_values: &Tensor<T>) -> Tensor<bool> {
    let idle = unused & (values.ne(0) | of_values.eq(0));
    idle.unsqueeze(-1) & idle.unsqueeze(-2) & of_values.unsqueeze(-1).eq(of_values.unsqueeze(-2))
}

/// A quotient, in which the `idle` places don't divide by zero.
fn over<T: Differentiable>(above: Tensor<T>, below: Tensor<T>, idle: &Tensor<bool>) -> Tensor<T> {
    above / (idle & below.eq(0)).if_else(1, below)
}

fn skew<T: Differentiable>(a: &Tensor<T>) -> Tensor<T> {
    a - adjoint(a)
}

/// The diagonals of the two are the slopes along the vectors' arbitrary phases, and must agree.
fn ignores_phases<T: Differentiable>(left: &Tensor<T>, right: &Tensor<T>) -> Result<()> {
    if T::IS_COMPLEX {
        let [slopes, others] = [left, right].map(|side| side.detach().diagonal(0, -2, -1));
        let size = left.detach().norm(-1) + right.detach().norm(-1);
        if (slopes - others).abs().gt((size + 1) * 1e-2).any(..).item() {
            bail!(Autograd, "the loss depends on the phase of a complex vector, which is arbitrary");
        }
    }
    Ok(())
}

/// The eigenvalues of a symmetric or Hermitian matrix in ascending order, and its eigenvectors as columns.
///
/// It reads only the lower triangle. As in PyTorch, the gradient is symmetric all the same. What [`svd`] says of
/// signs and of gradients holds here too.
///
/// # Panics
/// If a matrix holds a NaN or an infinity, or is not square.
#[doc(alias = "eigvalsh", alias = "symeig")]
#[track_caller]
pub fn eigh<T: Differentiable>(a: &Tensor<T>) -> (Tensor<T::Part>, Tensor<T>) {
    try_eigh(a).or_panic()
}

/// [`eigh`], or an error.
#[track_caller]
pub fn try_eigh<T: Differentiable>(a: &Tensor<T>) -> Result<(Tensor<T::Part>, Tensor<T>)> {
    let (n, a) = (order("eigh", a)?, a.cast::<Working<T>>());
    let [_, values, vectors] = run("eigh", Routine::Eigh, &[&a], &[(n, 1), (n, n)])?;
    let [values, vectors] = finish("eigh", &[&a.raw], [values.squeeze(-1).real().raw, vectors.raw], |back| {
        back.each(|_| Ok(eigh_gradient::<Working<T>>(back)?.raw))
    });
    Ok((values.cast(T::DTYPE.part())?.typed(), vectors.cast(T::DTYPE)?.typed()))
}

fn eigh_gradient<T: Differentiable>(back: &Backward) -> Result<Tensor<T>> {
    let (values, vectors) = (saved::<T>(back, 1)?, saved::<T>(back, 2)?);
    let (of_values, transposed) = (incoming::<T>(back, 0)?, adjoint(&vectors));
    if back.grad_of(1).is_none() {
        return Ok((vectors * of_values.unsqueeze(-2)).matmul(transposed));
    }
    let of_vectors = incoming::<T>(back, 1)?;
    let (turn, diagonal) = (skew(&transposed.matmul(&of_vectors)) * 0.5, on_diagonal(&vectors));
    ignores_phases(&turn, &turn.zeros_like())?;
    let skipped = &diagonal | idle_pairs(&of_vectors.eq(0).all(-2), &values, &of_values);
    // Halved, since the distance of two values may overflow.
    let turn = over(turn * 0.5, values.unsqueeze(-2) * 0.5 - values.unsqueeze(-1) * 0.5, &skipped);
    Ok(vectors.matmul(diagonal.if_else(of_values.unsqueeze(-2), turn)).matmul(transposed))
}
