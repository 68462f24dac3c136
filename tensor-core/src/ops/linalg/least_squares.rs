//! The pseudoinverse and least squares, for matrices of any rank.

use super::factor::qr;
use super::matrices::{adjoint, finish, incoming, saved, sizes};
use super::solve::as_columns;
use super::spectral::scaled_singular;
use crate::backend::Device;
use crate::dtype::{DType, Differentiable, Float};
use crate::error::{OrPanic, Result, bail};
use crate::layout::Keep;
use crate::ops::working::Working;
use crate::tensor::{Backward, Raw, Tensor, is_grad_enabled};
use num_complex::Complex;

/// The fewest rows that are widened together.
const LEAST_BLOCK: usize = 32;
/// Sums of more terms than this lose too much in single precision.
const SINGLE_TERMS: usize = 4096;
/// How many roundings each element of a long matrix may have been through.
const ROUNDINGS: f64 = 32.0;

/// The Moore-Penrose pseudoinverse. Singular values up to `max(m, n) * epsilon` of the largest count as zero.
///
/// In single precision that bound would swallow real values of a long matrix, with one side over four times the
/// other. There a value counts as zero only if rounding the elements can also account for it.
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
    let is_long = T::DTYPE.part() == DType::Float32 && long > rows.min(columns).saturating_mul(4);
    if !is_long || long <= SINGLE_TERMS {
        let svd = Truncated::new(op, a, rtol.unwrap_or(long as f64 * epsilon))?;
        if !is_long || rtol.is_some() || svd.kept.all(..).item() {
            return recorded(op, a, b, &svd);
        }
    }
    if T::IS_COMPLEX {
        recorded(op, a, b, &InBlocks::<T, Complex<f64>>::new(op, a, rtol)?)
    } else {
        recorded(op, a, b, &InBlocks::<T, f64>::new(op, a, rtol)?)
    }
}

/// A factored matrix. Neither autograd nor a trace sees what it gives.
trait Factored<T> {
    fn pseudoinverse(&self) -> Tensor<T>;
    /// One factor at a time: a product with the pseudoinverse leaves a residual that grows with the condition.
    fn solve(&self, b: &Tensor<T>) -> Tensor<T>;
}

#[track_caller]
fn recorded<T: Differentiable>(
    op: &'static str,
    a: &Tensor<T>,
    b: Option<&Tensor<T>>,
    factored: &impl Factored<T>,
) -> Result<Tensor<T>> {
    let Some(b) = b else { return Ok(as_op(op, a, factored.pseudoinverse())) };
    Device::of([&a.raw.array, &b.raw.array]).map_err(|error| error.within(op))?;
    if a.raw.trace.is_some() || b.raw.trace.is_some() {
        return Ok(as_op(op, a, factored.pseudoinverse()).matmul(b));
    }
    let x = factored.solve(&b.detach());
    if !(is_grad_enabled() && (a.raw.origin.is_some() || b.raw.origin.is_some())) {
        return Ok(x);
    }
    // This adds zero, and the gradients.
    let product = as_op(op, a, factored.pseudoinverse()).matmul(b);
    Ok(product.is_finite().if_else(&product - product.detach(), 0) + x)
}

/// The SVD of a matrix over `scale`, with the values that don't count as zero.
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

    /// The right vectors, each over its value.
    fn inverted(&self) -> Tensor<T> {
        adjoint(&self.vh) * self.kept.if_else(self.s.reciprocal(), 0).cast::<T>().unsqueeze(-2)
    }
}

impl<T: Differentiable> Factored<T> for Truncated<T> {
    fn pseudoinverse(&self) -> Tensor<T> {
        self.inverted().matmul(adjoint(&self.u)) / &self.scale
    }

    fn solve(&self, b: &Tensor<T>) -> Tensor<T> {
        self.inverted().matmul(adjoint(&self.u).matmul(b / &self.scale))
    }
}

/// A long matrix of single precision, factored in the double precision `D`. Only a block of rows is widened at a time,
/// and on the host, since a device may lack f64.
struct InBlocks<T, D: Differentiable> {
    /// The matrix, or the adjoint of a wide one.
    tall: Tensor<T>,
    is_wide: bool,
    /// That of the triangle of its QR, which has the same values and right vectors.
    svd: Truncated<D>,
    device: Device,
}

impl<T: Differentiable, D: Differentiable> InBlocks<T, D> {
    fn new(op: &str, a: &Tensor<T>, rtol: Option<f64>) -> Result<Self> {
        let ((rows, columns), host) = (sizes(op, a)?, Raw::from(a.raw.array.host()?).typed::<T>());
        let (tall, long) = (if rows < columns { adjoint(&host) } else { host }, rows.max(columns) as f64);
        let triangle = reduced::<T, D>(&tall, None).0;
        // The error for a NaN should name the user's matrix.
        let mut svd = Truncated::new(op, &triangle, rtol.unwrap_or(long * f64::EPSILON))
            .map_err(|error| scaled_singular(op, a).err().unwrap_or(error))?;
        if rtol.is_none() && a.raw.array.numel() > 0 {
            // Rounding moves each column by a share of its own norm, and a value by as much as its vector takes of that.
            let vectors = svd.vh.abs();
            let norms = (&vectors * svd.s.unsqueeze(-1)).norm(-2);
            let noise = (vectors * norms.unsqueeze(-2)).sum(-1) * ROUNDINGS;
            svd.kept &= svd.s.gt(noise.minimum(svd.s.narrow(-1, 0, 1) * long) * f32::EPSILON);
        }
        Ok(InBlocks { tall, is_wide: rows < columns, svd, device: a.device() })
    }

    /// The left vectors of the tall matrix times `factor`.
    fn left_times(&self, factor: &Tensor<D>) -> Tensor<T> {
        let inverted = self.svd.inverted() / &self.svd.scale;
        let of_block = |block: Tensor<T>| block.cast::<D>().matmul(&inverted).matmul(factor).cast();
        let blocks = self.tall.split(block_len(&self.tall), -2);
        Tensor::cat(&blocks.into_iter().map(of_block).collect::<Vec<_>>(), -2).to(self.device)
    }
}

impl<T: Differentiable, D: Differentiable> Factored<T> for InBlocks<T, D> {
    fn pseudoinverse(&self) -> Tensor<T> {
        let of_wide = self.left_times(&(adjoint(&self.svd.inverted()) / &self.svd.scale));
        if self.is_wide { of_wide } else { adjoint(&of_wide) }
    }

    fn solve(&self, b: &Tensor<T>) -> Tensor<T> {
        if self.is_wide {
            return self.left_times(&(adjoint(&self.svd.inverted()).matmul(b.cpu().cast::<D>()) / &self.svd.scale));
        }
        let side = reduced::<T, D>(&self.tall, Some(&b.cpu())).1.expect("there is a right side");
        self.svd.solve(&side).cast::<T>().to(self.device)
    }
}

/// The rows of a tall matrix that are widened together: a small share of it, and few enough for the cache.
fn block_len<T>(tall: &Tensor<T>) -> usize {
    let [.., rows, columns] = *tall.raw.shape() else { unreachable!("it is a matrix") };
    (rows / 16).min((1 << 16) / columns.max(1)).max(4 * columns).max(LEAST_BLOCK)
}

/// `r` and `qᴴ b` of the QR of a tall matrix, by adding one block of rows after another to `r`.
fn reduced<T: Differentiable, D: Differentiable>(
    tall: &Tensor<T>,
    b: Option<&Tensor<T>>,
) -> (Tensor<D>, Option<Tensor<D>>) {
    let (len, mut r) = (block_len(tall), tall.narrow(-2, 0, 0).cast::<D>());
    let mut side = b.map(|b| b.narrow(-2, 0, 0).cast::<D>());
    for (at, block) in tall.split(len, -2).into_iter().enumerate() {
        let (before, rows) = (r.size(-2), block.size(-2));
        let q;
        (q, r) = qr(&Tensor::cat(&[r, block.cast()], -2));
        side = side.zip(b).map(|(side, b)| {
            let (qh, more) = (adjoint(&q), b.narrow(-2, at * len, rows).cast::<D>());
            qh.narrow(-1, 0, before).matmul(side) + qh.narrow(-1, before, rows).matmul(more)
        });
    }
    (r, side)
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
