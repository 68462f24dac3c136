//! Each routine, for one place of a batch.

use super::elimination::{cholesky, eliminate, substitute};
use super::householder::qr;
use super::scaling::{Equilibration, exponent, ldexp, moderate, normalize, scale};
use super::spectral::{eigh, svd};
use super::{Fault, Field, Routine, narrow, wide};
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{MatMut, MatRef};
use num_complex::Complex;

/// Up to this order, plain loops are done before faer has set up.
const SMALL: usize = 16;

pub fn apply<T: Field>(routine: Routine, matrices: &mut [MatMut<T>]) -> Result<(), Fault> {
    match (routine, matrices) {
        (Routine::Solve { checked }, [a, b]) => match Equilibration::of(a.rb_mut()) {
            Some(scales) => scales.solve(b.rb_mut(), |b| solve(a.rb_mut(), b, checked))?,
            None => solve(a.rb_mut(), b.rb_mut(), checked)?,
        },
        (Routine::Triangular { upper, unit, checked }, [a, b]) => {
            invertible(a.as_ref(), checked && !unit)?;
            substitute(a.as_ref(), b.rb_mut(), upper, unit);
        }
        (Routine::Determinant, [a, results]) => {
            let rows = a.nrows();
            let power = Equilibration::of(a.rb_mut()).map_or(0, |scales| scales.total());
            let swaps = eliminate(a.rb_mut(), MatMut::from_column_major_slice_mut(&mut [], rows, 0));
            let pivots = (0..rows).map(|i| wide(a[(i, i)]));
            for (row, result) in determinant(pivots, T::IS_REAL, swaps, power).into_iter().enumerate() {
                results[(row, 0)] = narrow(result);
            }
        }
        (Routine::Cholesky, [a]) => scaled_cholesky(a.rb_mut())?,
        (Routine::Qr, [a, q, r]) => qr(a.rb_mut(), q.rb_mut(), r.rb_mut())?,
        (Routine::Svd, [a, u, s, v, scale]) => {
            scale[(0, 0)] = normalize(a.rb_mut())?;
            svd(a.rb_mut(), u.rb_mut(), s.rb_mut(), v.rb_mut())?;
        }
        (Routine::Eigh, [a, values, vectors]) => {
            mirror_lower(a.rb_mut());
            let scale = normalize(a.rb_mut())?;
            eigh(a.rb_mut(), values.rb_mut(), vectors.rb_mut())?;
            values.rb_mut().col_mut(0).iter_mut().for_each(|value| *value *= scale);
        }
        _ => unreachable!("a routine gets the matrices that it lists"),
    }
    Ok(())
}

fn solve<T: Field>(mut a: MatMut<T>, mut b: MatMut<T>, checked: bool) -> Result<(), Fault> {
    eliminate(a.rb_mut(), b.rb_mut());
    invertible(a.rb(), checked)?;
    substitute(a.rb(), b, true, false);
    Ok(())
}

/// The determinant, its sign and the logarithm of its size, from the pivots and a factor of `2^power`.
pub fn determinant(
    pivots: impl Iterator<Item = Complex<f64>>,
    is_real: bool,
    swaps: usize,
    mut power: i64,
) -> [Complex<f64>; 3] {
    // The exponent is kept apart, so that no partial product leaves the range.
    let mut split = |x: Complex<f64>| {
        let exponent = exponent(x).unwrap_or(0);
        power += i64::from(exponent);
        ldexp(x, -exponent)
    };
    let mut product = Complex::from(if swaps % 2 == 1 { -1.0 } else { 1.0 });
    for pivot in pivots {
        let pivot = split(pivot);
        product = split(if is_real { (product.re * pivot.re).into() } else { product * pivot });
    }
    let size = product.norm();
    if size == 0.0 {
        return [0.0, 0.0, f64::NEG_INFINITY].map(Complex::from);
    }
    let sign = if is_real { product.re.signum().into() } else { product / size };
    let det = ldexp(product, power.clamp(-4096, 4096) as i32);
    let log = if det.norm().is_normal() { det.norm().ln() } else { size.ln() + power as f64 * std::f64::consts::LN_2 };
    [det, sign, log.into()]
}

fn invertible<T: Field>(triangle: MatRef<T>, checked: bool) -> Result<(), Fault> {
    let zero = (0..triangle.nrows()).find(|&i| checked && triangle[(i, i)] == T::default());
    zero.map_or(Ok(()), |pivot| Err(Fault::Singular(pivot)))
}

/// Where the diagonal is tiny or huge, rows and columns are scaled to bring it near 1.
fn scaled_cholesky<T: Field>(mut a: MatMut<T>) -> Result<(), Fault> {
    let diagonal = (0..a.nrows()).map(|i| T::cast_from_f64(wide(a[(i, i)]).re));
    let powers: Option<Vec<_>> =
        (!moderate(diagonal.clone())).then(|| diagonal.map(|x| exponent(wide(x)).unwrap_or(0) / 2).collect());
    if let Some(powers) = &powers {
        scale(a.rb_mut(), &|i, j| -powers[i] - powers[j]);
    }
    if a.nrows() <= SMALL {
        small_cholesky(a.rb_mut())?;
    } else {
        cholesky(a.rb_mut()).map_err(Fault::Indefinite)?;
        keep_lower(a.rb_mut());
    }
    if let Some(powers) = &powers {
        scale(a, &|i, _| powers[i]);
    }
    Ok(())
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

/// Makes `a` the Hermitian matrix that has its lower triangle.
fn mirror_lower<T: Field>(mut a: MatMut<T>) {
    for j in 0..a.ncols() {
        a[(j, j)] = T::cast_from_f64(wide(a[(j, j)]).re);
        (j + 1..a.nrows()).for_each(|i| a[(j, i)] = T::conj_impl(&a[(i, j)]));
    }
}
