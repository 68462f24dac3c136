//! Singular values and eigenvalues by faer, whose every answer is checked.
//!
//! faer 0.24's divide and conquer gives wrong vectors, or values out of order, for many matrices of low rank. Its QR
//! iteration is sound but slower, and fails in turn where a remainder underflows, as for graded and constant matrices.
//! The check takes a few products with one vector, so only a matrix that needs a slower method pays for it.

use super::householder::qr;
use super::{Fault, Field, epsilon, narrow, scratch, wide, zeros};
use faer::dyn_stack::MemStack;
use faer::linalg::evd::{ComputeEigenvectors, SelfAdjointEvdParams, self_adjoint_evd, self_adjoint_evd_scratch};
use faer::linalg::matmul::matmul;
use faer::linalg::svd::{self, ComputeSvdVectors, SvdParams};
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{Accum, Auto, Col, ColRef, MatMut, MatRef, Par};

/// From this order on, divide and conquer beats the QR iteration.
const UNDIVIDED: usize = 64;

/// The thin SVD of a normalized matrix, which it spoils. `s` is a column.
pub fn svd<T: Field>(a: MatMut<T>, mut u: MatMut<T>, mut s: MatMut<T>, mut v: MatMut<T>) -> Result<(), Fault> {
    let (rows, columns) = a.shape();
    if rows < columns {
        let mut tall = zeros(columns, rows)?;
        tall.copy_from(a.rb().adjoint());
        return svd(tall.as_mut(), v, s, u);
    }
    if rows >= 2 * columns {
        let (mut q, mut r) = (zeros(rows, columns)?, zeros(columns, columns)?);
        let mut inner = zeros(columns, columns)?;
        qr(a, q.as_mut(), r.as_mut())?;
        svd(r.as_mut(), inner.as_mut(), s, v)?;
        matmul(u, Accum::Replace, q, inner, T::cast_from_f64(1.0), Par::Seq);
        return Ok(());
    }
    until_sound(a, false, &mut |a, recursion_threshold| {
        // faer must not reduce a tall matrix with its own QR.
        let settings = SvdParams { qr_ratio_threshold: f64::INFINITY, recursion_threshold, ..Auto::<T>::auto() }.into();
        let thin = ComputeSvdVectors::Thin;
        let mut buffer = scratch(svd::svd_scratch::<T>(rows, columns, thin, thin, Par::Seq, settings))?;
        let (values, stack) = (s.rb_mut().col_mut(0).as_diagonal_mut(), MemStack::new(&mut buffer));
        let converged = svd::svd(a, values, Some(u.rb_mut()), Some(v.rb_mut()), Par::Seq, stack, settings).is_ok();
        let ordered = s.rb().col(0).iter().map(|&x| wide(x).re).chain([0.0]).is_sorted_by(|a, b| a >= b);
        Ok((converged && ordered).then(|| error(a, u.rb(), s.rb().col(0), v.rb())))
    })
}

/// The eigenvalues, as a column, and the eigenvectors of a normalized Hermitian matrix, which it spoils.
pub fn eigh<T: Field>(a: MatMut<T>, mut values: MatMut<T>, mut vectors: MatMut<T>) -> Result<(), Fault> {
    until_sound(a, true, &mut |a, recursion_threshold| {
        let settings = SelfAdjointEvdParams { recursion_threshold, ..Auto::<T>::auto() }.into();
        let mut buffer =
            scratch(self_adjoint_evd_scratch::<T>(a.nrows(), ComputeEigenvectors::Yes, Par::Seq, settings))?;
        let (diagonal, stack) = (values.rb_mut().col_mut(0).as_diagonal_mut(), MemStack::new(&mut buffer));
        let converged = self_adjoint_evd(a, diagonal, Some(vectors.rb_mut()), Par::Seq, stack, settings).is_ok();
        let ordered = values.rb().col(0).iter().map(|&x| wide(x).re).is_sorted();
        Ok((converged && ordered).then(|| error(a, vectors.rb(), values.rb().col(0), vectors.rb())))
    })
}

/// Decomposes a matrix, by divide and conquer from the given order on. Gives the [`error`], if there is a result.
type Attempt<'a, T> = &'a mut dyn FnMut(MatRef<T>, usize) -> Result<Option<f64>, Fault>;

/// Tries each method, the fastest first, until the error is that of rounding.
fn until_sound<T: Field>(mut a: MatMut<T>, hermitian: bool, attempt: Attempt<T>) -> Result<(), Fault> {
    let rounding = epsilon::<T>() * (16.0 + 8.0 * (a.nrows() as f64).sqrt());
    let within = |error: Option<f64>, bound: f64| error.is_some_and(|error| error <= bound);
    if a.ncols() >= UNDIVIDED && within(attempt(a.rb(), UNDIVIDED)?, rounding)
        || within(attempt(a.rb(), usize::MAX)?, rounding)
    {
        return Ok(());
    }
    dither(a.rb_mut(), hermitian);
    // Rounding errors that all have one sign add up with the order, not with its root.
    let worst = rounding * a.nrows() as f64;
    if within(attempt(a.rb(), usize::MAX)?, worst) { Ok(()) } else { Err(Fault::NoConvergence) }
}

/// How far `u s vᴴ` is from `a`, relative to the largest value, and `u` and `v` from orthonormal, as one vector sees it.
fn error<T: Field>(a: MatRef<T>, u: MatRef<T>, s: ColRef<T>, v: MatRef<T>) -> f64 {
    let probe = Col::from_fn(s.nrows(), |i| T::cast_from_f64(noise(i)));
    let size = |x: ColRef<T>| if x.is_all_finite() { wide(T::from_real_impl(&x.norm_max())).re } else { f64::INFINITY };
    let (left, right) = (u * &probe, v * &probe);
    let residual = a * &right - u * Col::from_fn(s.nrows(), |i| s[i] * probe[i]);
    let skew = size((u.adjoint() * left - &probe).as_ref()).max(size((v.adjoint() * right - &probe).as_ref()));
    size(residual.as_ref()) / size(s).max(f64::MIN_POSITIVE) + skew
}

/// Moves each element by about a rounding error. No remainder then falls far below that size, so none underflows.
fn dither<T: Field>(mut a: MatMut<T>, hermitian: bool) {
    let rows = a.nrows();
    let floor = wide(T::from_real_impl(&a.rb().norm_max())).re / rows as f64;
    for (j, column) in a.rb_mut().col_iter_mut().enumerate() {
        for (i, x) in column.iter_mut().enumerate() {
            let place = if hermitian { i.min(j) * rows + i.max(j) } else { j * rows + i };
            *x = narrow(wide(*x) + wide(*x).norm().max(floor) * epsilon::<T>() * noise(place));
        }
    }
}

/// A number of either sign and of a size from 0.5 to 1, by SplitMix64. It leaves the user's generator alone.
fn noise(index: usize) -> f64 {
    let mut bits = (index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    let centred = (bits >> 32) as i32;
    f64::from(centred) / 2f64.powi(32) + 0.5f64.copysign(centred.into())
}
