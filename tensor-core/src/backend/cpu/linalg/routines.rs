//! Each routine, for one place of a batch.

use super::elimination::{cholesky, eliminate, substitute};
use super::householder::{narrow, qr, wide};
use super::{Fault, Field, Routine, scratch, zeros};
use faer::dyn_stack::MemStack;
use faer::linalg::evd::{ComputeEigenvectors, SelfAdjointEvdParams, self_adjoint_evd, self_adjoint_evd_scratch};
use faer::linalg::matmul::matmul;
use faer::linalg::svd::{self, ComputeSvdVectors, SvdParams};
use faer::reborrow::ReborrowMut;
use faer::{Accum, Auto, MatMut, MatRef, Par};

/// Up to this order, plain loops are done before faer has set up.
const SMALL: usize = 16;
/// From this order on, divide and conquer beats the QR iteration.
const UNDIVIDED: usize = 64;

pub fn apply<T: Field>(routine: Routine, matrices: &mut [MatMut<T>]) -> Result<(), Fault> {
    match (routine, matrices) {
        (Routine::Solve { checked }, [a, b]) => {
            eliminate(a.rb_mut(), b.rb_mut());
            invertible(a.as_ref(), checked)?;
            substitute(a.as_ref(), b.rb_mut(), true, false);
        }
        (Routine::Triangular { upper, unit, checked }, [a, b]) => {
            invertible(a.as_ref(), checked && !unit)?;
            substitute(a.as_ref(), b.rb_mut(), upper, unit);
        }
        (Routine::Pivots, [a, pivots]) => {
            let swaps = eliminate(a.rb_mut(), pivots.rb_mut().get_mut(.., ..0));
            // What follows a zero pivot is NaN.
            if invertible(a.as_ref(), true).is_ok() {
                pivots.rb_mut().col_mut(0).copy_from(a.as_ref().diagonal().column_vector());
                pivots[(0, 0)] = if swaps % 2 == 1 { narrow(-wide(a[(0, 0)])) } else { a[(0, 0)] };
            }
        }
        (Routine::Cholesky, [a]) if a.nrows() <= SMALL => small_cholesky(a.rb_mut())?,
        (Routine::Cholesky, [a]) => {
            cholesky(a.rb_mut()).map_err(Fault::Indefinite)?;
            keep_lower(a.rb_mut());
        }
        (Routine::Qr, [a, q, r]) => qr(a.rb_mut(), q.rb_mut(), r.rb_mut())?,
        (Routine::Svd, [a, u, s, v]) => {
            let scale = normalize(a.rb_mut())?;
            if a.nrows() >= a.ncols() {
                tall_svd(a.rb_mut(), u.rb_mut(), s.rb_mut(), v.rb_mut())?;
            } else {
                let mut tall = zeros(a.ncols(), a.nrows())?;
                tall.copy_from(a.as_ref().adjoint());
                tall_svd(tall.as_mut(), v.rb_mut(), s.rb_mut(), u.rb_mut())?;
            }
            rescale(s.rb_mut(), scale);
        }
        (Routine::Eigh, [a, values, vectors]) => {
            keep_lower(a.rb_mut());
            let scale = normalize(a.rb_mut())?;
            let settings = SelfAdjointEvdParams { recursion_threshold: UNDIVIDED, ..Auto::<T>::auto() }.into();
            let need = self_adjoint_evd_scratch::<T>(a.nrows(), ComputeEigenvectors::Yes, Par::Seq, settings);
            let (diagonal, mut buffer) = (values.rb_mut().col_mut(0).as_diagonal_mut(), scratch(need)?);
            let stack = MemStack::new(&mut buffer);
            self_adjoint_evd(a.as_ref(), diagonal, Some(vectors.rb_mut()), Par::Seq, stack, settings)
                .map_err(|_| Fault::NoConvergence)?;
            rescale(values.rb_mut(), scale);
        }
        _ => unreachable!("a routine gets the matrices that it lists"),
    }
    Ok(())
}

fn invertible<T: Field>(triangle: MatRef<T>, checked: bool) -> Result<(), Fault> {
    let zero = (0..triangle.nrows()).find(|&i| checked && triangle[(i, i)] == T::default());
    zero.map_or(Ok(()), |pivot| Err(Fault::Singular(pivot)))
}

fn small_cholesky<T: Field>(mut a: MatMut<T>) -> Result<(), Fault> {
    for j in 0..a.ncols() {
        let pivot = wide(a[(j, j)]).re;
        if !(pivot > 0.0 && pivot.is_finite()) {
            return Err(Fault::Indefinite(j + 1));
        }
        let scale = T::cast_from_f64(pivot.sqrt().recip());
        a[(j, j)] = T::cast_from_f64(pivot.sqrt());
        for i in j + 1..a.nrows() {
            let below = a[(i, j)] * scale;
            (a[(i, j)], a[(j, i)]) = (below, T::default());
            (j + 1..=i).for_each(|k| a[(i, k)] = a[(i, k)] - below * T::conj_impl(&a[(k, j)]));
        }
    }
    Ok(())
}

/// Zeroes what a Hermitian matrix does not store: the upper triangle, and the diagonal's imaginary part.
fn keep_lower<T: Field>(a: MatMut<T>) {
    for (index, mut column) in a.col_iter_mut().enumerate() {
        column[index] = T::cast_from_f64(wide(column[index]).re);
        column.get_mut(..index).fill(T::default());
    }
}

/// Divides by a power of two near the largest element, which it returns: the iterations square their numbers.
fn normalize<T: Field>(a: MatMut<T>) -> Result<f64, Fault> {
    if !a.as_ref().is_all_finite() {
        return Err(Fault::NotFinite);
    }
    let largest = wide(T::from_real_impl(&a.as_ref().norm_max())).re;
    let scale = libm::ldexp(1.0, libm::frexp(largest).1.clamp(-1000, 1000));
    rescale(a, scale.recip());
    Ok(scale)
}

fn rescale<T: Field>(a: MatMut<T>, factor: f64) {
    a.col_iter_mut().for_each(|column| column.iter_mut().for_each(|x| *x = narrow(wide(*x) * factor)));
}

fn tall_svd<T: Field>(a: MatMut<T>, u: MatMut<T>, s: MatMut<T>, v: MatMut<T>) -> Result<(), Fault> {
    let (rows, columns) = a.shape();
    if rows >= 2 * columns {
        let (mut q, mut r) = (zeros(rows, columns)?, zeros(columns, columns)?);
        let mut inner = zeros(columns, columns)?;
        qr(a, q.as_mut(), r.as_mut())?;
        tall_svd(r.as_mut(), inner.as_mut(), s, v)?;
        matmul(u, Accum::Replace, q, inner, T::cast_from_f64(1.0), Par::Seq);
        return Ok(());
    }
    // faer must not take that step with its own QR.
    let settings = SvdParams { qr_ratio_threshold: f64::INFINITY, recursion_threshold: UNDIVIDED, ..Auto::<T>::auto() };
    let thin = ComputeSvdVectors::Thin;
    let mut buffer = scratch(svd::svd_scratch::<T>(rows, columns, thin, thin, Par::Seq, settings.into()))?;
    let (s, stack) = (s.col_mut(0).as_diagonal_mut(), MemStack::new(&mut buffer));
    svd::svd(a.as_ref(), s, Some(u), Some(v), Par::Seq, stack, settings.into()).map_err(|_| Fault::NoConvergence)
}
