//! The pseudoinverse and least squares, for matrices of any rank.

use super::matrices::{adjoint, finish, incoming, saved, sizes};
use super::solve::as_columns;
use super::spectral::scaled_singular;
use crate::backend::Device;
use crate::dtype::{DType, Differentiable, Float};
use crate::error::{OrPanic, Result, bail};
use crate::layout::Keep;
use crate::ops::working::Working;
use crate::tensor::{Backward, Tensor};
use num_complex::Complex;

/// A matrix is long if one side is more than this, and more than four times the other.
const LONG: usize = 32;
/// Sums of more terms than this lose too much in single precision.
const SINGLE_TERMS: usize = 4096;
/// How many roundings each element of a long matrix may have been through.
const ROUNDINGS: f64 = 32.0;

/// The Moore-Penrose pseudoinverse. Singular values up to `max(m, n) * epsilon` of the largest count as zero.
///
/// In single precision that bound would swallow real values of a long matrix, with one side over 32 and over four
/// times the other. There a value counts as zero only if rounding the elements can also account for it.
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
    Ok(least_squares::<Working<T>>("pinv", &a.cast(), None, None)?.cast())
}

/// [`pinv`], where singular values up to `rtol` of the largest count as zero.
#[track_caller]
pub fn pinv_with<T: Differentiable>(a: &Tensor<T>, rtol: f64) -> Tensor<T> {
    least_squares::<Working<T>>("pinv_with", &a.cast(), None, Some(rtol)).or_panic().cast()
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
    let x = least_squares::<Working<T>>("lstsq", &a.cast(), Some(&columns.cast()), None)?.cast();
    Ok(if vectors { x.squeeze(-1) } else { x })
}

/// The solution for `b`, or without one the pseudoinverse.
#[track_caller]
fn least_squares<T: Differentiable>(
    op: &'static str,
    a: &Tensor<T>,
    b: Option<&Tensor<T>>,
    rtol: Option<f64>,
) -> Result<Tensor<T>> {
    let (rows, columns) = sizes(op, a)?;
    if let Some(rtol) = rtol.filter(|rtol| rtol.is_nan() || *rtol < 0.0) {
        bail!(Value, "{op}: the tolerance must be at least 0, but it is {rtol}");
    }
    let (long, epsilon): (_, f64) = (rows.max(columns), <T::Part as Float>::EPSILON.into());
    let is_long = T::DTYPE.part() == DType::Float32 && long > LONG.max(rows.min(columns).saturating_mul(4));
    if !is_long || long <= SINGLE_TERMS {
        let svd = Truncated::new(op, a, rtol.unwrap_or(long as f64 * epsilon))?;
        if !is_long || rtol.is_some() || svd.kept.all(..).item() {
            return Ok(svd.solve(op, a, b));
        }
    }
    if T::IS_COMPLEX { in_double::<T, Complex<f64>>(op, a, b, rtol) } else { in_double::<T, f64>(op, a, b, rtol) }
}

/// [`least_squares`] for a long matrix of single precision. It stays on the host, since a device may lack f64.
#[track_caller]
fn in_double<T: Differentiable, D: Differentiable>(
    op: &'static str,
    a: &Tensor<T>,
    b: Option<&Tensor<T>>,
    rtol: Option<f64>,
) -> Result<Tensor<T>> {
    let device = Device::of([a].into_iter().chain(b).map(|x| &x.raw.array)).map_err(|error| error.within(op))?;
    let ((rows, columns), a, b) = (sizes(op, a)?, a.cpu().cast::<D>(), b.map(|b| b.cpu().cast::<D>()));
    let (long, epsilon) = (rows.max(columns) as f64, f64::from(f32::EPSILON));
    let mut svd = Truncated::new(op, &a, rtol.unwrap_or(long * f64::EPSILON))?;
    if rtol.is_none() && a.raw.array.numel() > 0 {
        // Rounding moves each column by a share of its own norm, and a value by as much as its vector takes of that.
        let vectors = if rows > columns { svd.vh.abs() } else { svd.u.abs().transpose(-2, -1) };
        let norms = (&vectors * svd.s.unsqueeze(-1)).norm(-2);
        let noise = (vectors * norms.unsqueeze(-2)).sum(-1) * ROUNDINGS;
        svd.kept = svd.kept & svd.s.gt(noise.minimum(svd.s.narrow(-1, 0, 1) * long) * epsilon);
    }
    svd.solve(op, &a, b.as_ref()).cast::<T>().try_to(device)
}

/// The untracked SVD of a matrix over `scale`, with the values that don't count as zero.
struct Truncated<T: Differentiable> {
    u: Tensor<T>,
    s: Tensor<T::Part>,
    vh: Tensor<T>,
    scale: Tensor<T>,
    kept: Tensor<bool>,
}

impl<T: Differentiable> Truncated<T> {
    fn new(op: &str, a: &Tensor<T>, rtol: f64) -> Result<Self> {
        let ((u, s, vh), scale) = scaled_singular(op, a)?;
        let kept = s.gt(s.narrow(-1, 0, s.raw.shape()[s.raw.rank() - 1].min(1)) * rtol);
        Ok(Truncated { u, s, vh, scale: scale.cast::<T>().unsqueeze(-1), kept })
    }

    #[track_caller]
    fn solve(&self, op: &'static str, a: &Tensor<T>, b: Option<&Tensor<T>>) -> Tensor<T> {
        let inverted = adjoint(&self.vh) * self.kept.if_else(self.s.reciprocal(), 0).cast::<T>().unsqueeze(-2);
        let pseudoinverse = || inverted.matmul(adjoint(&self.u)) / &self.scale;
        let Some(b) = b else { return as_op(op, a, pseudoinverse()) };
        // One factor at a time: a product with the pseudoinverse leaves a residual that grows with the condition.
        let x = inverted.matmul(adjoint(&self.u).matmul(b / &self.scale));
        if a.raw.origin.is_none() && a.raw.trace.is_none() {
            return x;
        }
        // This adds zero, and the gradient for `a`.
        let pseudoinverse = pseudoinverse();
        let change = pseudoinverse.is_finite().if_else(as_op(op, a, pseudoinverse.clone()) - &pseudoinverse, 0);
        x + change.matmul(b)
    }
}

/// The pseudoinverse is an op of its own, since the gradient through the singular vectors fails where values repeat.
#[track_caller]
fn as_op<T: Differentiable>(op: &'static str, a: &Tensor<T>, pseudoinverse: Tensor<T>) -> Tensor<T> {
    let [result] = finish(op, &[&a.raw], [pseudoinverse.raw], move |back: &Backward| {
        let (a, p, grad) = (saved::<T>(back, 0)?, saved::<T>(back, 1)?, incoming::<T>(back, 0)?);
        let gradient = match sizes(op, &a)? {
            (0, _) | (_, 0) => a.zeros_like(),
            (rows, columns) if rows >= columns => pinv_gradient(&a, &p, &grad),
            _ => adjoint(&pinv_gradient(&adjoint(&a), &adjoint(&p), &adjoint(&grad))),
        };
        back.each(|_| Ok(gradient.raw.clone()))
    });
    result.typed()
}

/// For a tall `a`. No product is larger than `a`.
fn pinv_gradient<T: Differentiable>(a: &Tensor<T>, p: &Tensor<T>, grad: &Tensor<T>) -> Tensor<T> {
    let (ph, gh) = (adjoint(p), adjoint(grad));
    let both = p.matmul(&gh);
    // `p pᴴ` may be out of range where the gradient is not.
    let size = p.detach().abs().max(Keep([-2, -1]));
    let size = size.gt(0).if_else(&size, 1).cast::<T>();
    let outside = ((gh - a.matmul(&both)) * &size).matmul((p / size).matmul(&ph));
    outside + ph.matmul(&both - both.matmul(p.matmul(a)) - adjoint(&both))
}
