//! Singular values and eigenvalues, and the least squares that rest on them.

use super::matrices::{adjoint, finish, incoming, on_diagonal, order, run, saved, sizes};
use super::solve::as_columns;
use crate::backend::linalg::Routine;
use crate::dtype::{Differentiable, Float};
use crate::error::{OrPanic, Result, bail};
use crate::ops::working::Working;
use crate::tensor::{Backward, Raw, Tensor};

type Singular<T> = (Tensor<T>, Tensor<<T as crate::dtype::Number>::Part>, Tensor<T>);

/// The reduced singular value decomposition `(u, s, vh)`, of shapes `[.., m, k]`, `[.., k]` and `[.., k, n]` for
/// `k = min(m, n)`. The values descend.
///
/// The sign or phase of each pair of vectors is arbitrary, and may differ from PyTorch's. Gradients through the
/// vectors need distinct values, and those through `s` alone do not.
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
    let size = rows.min(columns);
    let [_, u, s, v] = run(op, Routine::Svd, &[a], &[(rows, size), (size, 1), (columns, size)])?;
    let results = [u.raw, s.squeeze(-1).real().raw, adjoint(&v).raw];
    let [u, s, vh] = finish(op, &[&a.raw], results, move |back: &Backward| {
        back.each(|_| Ok(svd_gradient::<T>(back, rows, columns)?.raw))
    });
    Ok((u.typed(), s.typed(), vh.typed()))
}

fn svd_gradient<T: Differentiable>(back: &Backward, rows: usize, columns: usize) -> Result<Tensor<T>> {
    let (u, s, vh) = (saved::<T>(back, 1)?, saved::<T>(back, 2)?, saved::<T>(back, 3)?);
    let (across, down, of_s) = (s.unsqueeze(-2), s.unsqueeze(-1), incoming::<T>(back, 1)?.unsqueeze(-2));
    if back.grad_of(0).is_none() && back.grad_of(2).is_none() {
        return Ok((u * of_s).matmul(vh));
    }
    let (of_u, of_vh) = (incoming::<T>(back, 0)?, incoming::<T>(back, 2)?);
    let (left, right) = (skew(&adjoint(&u).matmul(&of_u)), skew(&vh.matmul(adjoint(&of_vh))));
    ignores_phases(&left, &-&right)?;
    let diagonal = on_diagonal(&left);
    let gaps = diagonal.if_else(1, (&across - &down) * (&across + &down));
    let own = if T::IS_COMPLEX { of_s + diagonal.if_else(&left, 0) / (&across * 2) } else { of_s };
    let mut inner = u.matmul(diagonal.if_else(own, (left * &across + right * &down) / gaps));
    if rows > columns && back.grad_of(0).is_some() {
        let scaled = of_u / across;
        inner += &scaled - u.matmul(adjoint(&u).matmul(&scaled));
    }
    let mut gradient = inner.matmul(&vh);
    if rows < columns && back.grad_of(2).is_some() {
        let scaled = of_vh / down;
        gradient += u.matmul(&scaled - scaled.matmul(adjoint(&vh)).matmul(&vh));
    }
    Ok(gradient)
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
    let (of_values, transposed) = (incoming::<T>(back, 0)?.unsqueeze(-2), adjoint(&vectors));
    if back.grad_of(1).is_none() {
        return Ok((vectors * of_values).matmul(transposed));
    }
    let (turn, diagonal) = (skew(&transposed.matmul(incoming::<T>(back, 1)?)) * 0.5, on_diagonal(&vectors));
    ignores_phases(&turn, &turn.zeros_like())?;
    let gaps = diagonal.if_else(1, values.unsqueeze(-2) - values.unsqueeze(-1));
    Ok(vectors.matmul(diagonal.if_else(of_values, turn / gaps)).matmul(transposed))
}

/// The Moore-Penrose pseudoinverse. Singular values up to `max(m, n) * epsilon` of the largest count as zero.
///
/// The gradient is that among matrices of the same rank.
///
/// # Panics
/// If a matrix holds a NaN or an infinity.
#[doc(alias = "pinverse")]
#[track_caller]
pub fn pinv<T: Differentiable>(a: &Tensor<T>) -> Tensor<T> {
    try_pinv(a).or_panic()
}

/// [`pinv`], or an error.
#[track_caller]
pub fn try_pinv<T: Differentiable>(a: &Tensor<T>) -> Result<Tensor<T>> {
    Ok(pseudoinverse::<Working<T>>("pinv", &a.cast(), None)?.cast())
}

/// [`pinv`], where singular values up to `rtol` of the largest count as zero.
#[track_caller]
pub fn pinv_with<T: Differentiable>(a: &Tensor<T>, rtol: f64) -> Tensor<T> {
    pseudoinverse::<Working<T>>("pinv_with", &a.cast(), Some(rtol)).or_panic().cast()
}

/// The `x` that brings `a.matmul(x)` closest to `b`, and of several such the shortest. `a` may have any size and
/// rank, which is judged as in [`pinv`], and `b` is as in [`solve`](super::solve).
///
/// # Panics
/// If `a` holds a NaN or an infinity, or the shapes don't go together.
#[track_caller]
pub fn lstsq<T: Differentiable>(a: &Tensor<T>, b: &Tensor<T>) -> Tensor<T> {
    try_lstsq(a, b).or_panic()
}

/// [`lstsq`], or an error.
#[track_caller]
pub fn try_lstsq<T: Differentiable>(a: &Tensor<T>, b: &Tensor<T>) -> Result<Tensor<T>> {
    let (columns, vectors) = as_columns("lstsq", a, b, true)?;
    let x = pseudoinverse::<Working<T>>("lstsq", &a.cast(), None)?.matmul(columns.cast::<Working<T>>()).cast();
    Ok(if vectors { x.squeeze(-1) } else { x })
}

/// An op of its own, since the gradient through the singular vectors fails where values repeat.
#[track_caller]
fn pseudoinverse<T: Differentiable>(op: &'static str, a: &Tensor<T>, rtol: Option<f64>) -> Result<Tensor<T>> {
    let (rows, columns) = sizes(op, a)?;
    let rtol = rtol.unwrap_or(rows.max(columns) as f64 * <T::Part as Float>::EPSILON.into());
    if rtol.is_nan() || rtol < 0.0 {
        bail!(Value, "{op}: the tolerance must be at least 0, but it is {rtol}");
    }
    let (u, s, vh) = singular::<T>(op, &Raw::from(a.raw.array.clone()).typed())?;
    let scales = s.gt(s.narrow(-1, 0, rows.min(columns).min(1)) * rtol).if_else(s.reciprocal(), 0);
    let result = adjoint(&(u * scales.cast::<T>().unsqueeze(-2)).matmul(vh));
    let [result] = finish(op, &[&a.raw], [result.raw], move |back: &Backward| {
        let (a, p, grad) = (saved::<T>(back, 0)?, saved::<T>(back, 1)?, incoming::<T>(back, 0)?);
        let gradient = if rows >= columns {
            pinv_gradient(&a, &p, &grad)
        } else {
            adjoint(&pinv_gradient(&adjoint(&a), &adjoint(&p), &adjoint(&grad)))
        };
        back.each(|_| Ok(gradient.raw.clone()))
    });
    Ok(result.typed())
}

/// For a tall `a`. No product is larger than `a`.
fn pinv_gradient<T: Differentiable>(a: &Tensor<T>, p: &Tensor<T>, grad: &Tensor<T>) -> Tensor<T> {
    let (ph, gh) = (adjoint(p), adjoint(grad));
    let (outside, both) = (&gh - a.matmul(p.matmul(&gh)), p.matmul(&gh));
    outside.matmul(p.matmul(&ph)) + ph.matmul(&both - both.matmul(p.matmul(a)) - adjoint(&both))
}
