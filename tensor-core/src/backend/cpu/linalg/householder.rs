//! QR by recursive Householder reflections, with LAPACK's signs.
//!
//! faer's own QR skips a column whose remainder is below `16 * rows * epsilon` of its norm. In f32 that loses up
//! to 0.2% of a column of 1,000 rows.

use super::elimination::for_panels;
use super::scaling::{ldexp, moderate, normalize_extreme, scale};
use super::{Fault, Field, epsilon, narrow, wide, zeros};
use faer::linalg::matmul::matmul;
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{Accum, ColRef, MatMut, MatRef, Par};
use std::sync::OnceLock;

/// The columns that are reflected together.
const PANEL: usize = 32;

/// Fills `q` and `r`, which are zero, and spoils `a`.
pub fn qr<T: Field>(mut a: MatMut<T>, mut q: MatMut<T>, mut r: MatMut<T>) -> Result<(), Fault> {
    let (rows, size) = q.shape();
    // The scale of a column changes only that column of `r`.
    let powers: Vec<_> = a.rb_mut().col_iter_mut().map(|column| normalize_extreme(column.as_mat_mut())).collect();
    let floors: Vec<_> = a.rb().col_iter().take(size).map(noise_floor).collect();
    let mut panels = Vec::new();
    for start in (0..size).step_by(PANEL) {
        let width = PANEL.min(size - start);
        let (mut v, mut t) = (zeros(rows - start, width)?, zeros(width, width)?);
        let (panel, rest) = a.rb_mut().get_mut(start.., start..).split_at_col_mut(width);
        factor(panel, &floors[start..], v.as_mut(), t.as_mut())?;
        reflect_on_threads(v.as_ref(), t.adjoint().to_owned().as_ref(), rest)?;
        panels.push((start, v, t));
    }
    r.copy_from_triangular_upper(a.rb().get(..size, ..));
    if powers.iter().any(|&power| power != 0) {
        scale(r, &|_, column| powers[column]);
    }
    q.rb_mut().diagonal_mut().fill(T::cast_from_f64(1.0));
    for (start, v, t) in panels.into_iter().rev() {
        reflect_on_threads(v.as_ref(), t.as_ref(), q.rb_mut().get_mut(start.., start..))?;
    }
    Ok(())
}

/// A remainder below this is less than the rounding of any element of its column. Reflecting such noise, as in a constant
/// matrix, only costs `q` its orthogonality.
fn noise_floor<T: Field>(column: ColRef<T>) -> f64 {
    let least = column.iter().map(T::abs1_impl).reduce(|least, size| if size < least { size } else { least });
    least.map_or(0.0, |least| wide(T::from_real_impl(&least)).re * epsilon::<T>() / 4.0)
}

fn reflect_on_threads<T: Field>(v: MatRef<T>, t: MatRef<T>, target: MatMut<T>) -> Result<(), Fault> {
    let failed = OnceLock::new();
    for_panels([target], &|_, columns| _ = reflect(v, t, columns).map_err(|fault| failed.set(fault)));
    failed.into_inner().map_or(Ok(()), Err)
}

/// Multiplies `target` by `I - v t vᴴ`.
fn reflect<T: Field>(v: MatRef<T>, t: MatRef<T>, target: MatMut<T>) -> Result<(), Fault> {
    let (mut overlaps, mut weights) = (zeros(t.nrows(), target.ncols())?, zeros(t.nrows(), target.ncols())?);
    matmul(overlaps.as_mut(), Accum::Replace, v.adjoint(), target.rb(), T::cast_from_f64(1.0), Par::Seq);
    matmul(weights.as_mut(), Accum::Replace, t, overlaps, T::cast_from_f64(1.0), Par::Seq);
    matmul(target, Accum::Add, v, weights, T::cast_from_f64(-1.0), Par::Seq);
    Ok(())
}

/// Finds `v` and `t` for which `a` is `(I - v t vᴴ) r`, and leaves `r` in the upper triangle of `a`.
fn factor<T: Field>(a: MatMut<T>, floors: &[f64], v: MatMut<T>, mut t: MatMut<T>) -> Result<(), Fault> {
    let half = a.ncols() / 2;
    if half == 0 {
        t[(0, 0)] = reflector(a, floors[0], v);
        return Ok(());
    }
    let ((left, mut right), (mut v1, mut v2)) = (a.split_at_col_mut(half), v.split_at_col_mut(half));
    let (mut t1, corner, _, mut t2) = t.split_at_mut(half, half);
    factor(left, floors, v1.rb_mut(), t1.rb_mut())?;
    reflect(v1.rb(), t1.rb().adjoint().to_owned().as_ref(), right.rb_mut())?;
    factor(right.get_mut(half.., ..), &floors[half..], v2.rb_mut().get_mut(half.., ..), t2.rb_mut())?;
    matmul(corner, Accum::Replace, t1.rb() * (v1.rb().adjoint() * v2.rb()), t2.rb(), T::cast_from_f64(-1.0), Par::Seq);
    Ok(())
}

/// [`factor`] for one column. It returns `t`.
fn reflector<T: Field>(mut a: MatMut<T>, floor: f64, mut v: MatMut<T>) -> T {
    let norm_below = |a: MatRef<T>| T::from_real_impl(&a.get(1.., 0).norm_l2());
    let (mut tail, mut power) = (norm_below(a.rb()), 0);
    if wide(tail).re < floor {
        tail = T::default();
        a.rb_mut().get_mut(1.., ..).fill(tail);
    }
    // The norm of subnormal numbers has too few bits to make a reflection.
    if !moderate([tail]) {
        power = normalize_extreme(a.rb_mut());
        tail = norm_below(a.rb());
    }
    let (head, tail) = (wide(a[(0, 0)]), wide(tail).re);
    v[(0, 0)] = T::cast_from_f64(1.0);
    if tail == 0.0 && head.im == 0.0 {
        a[(0, 0)] = narrow(ldexp(head, power));
        return T::default();
    }
    let image = -head.norm().hypot(tail).copysign(head.re);
    let factor = (head - image).inv();
    (1..a.nrows()).for_each(|row| v[(row, 0)] = narrow(wide(a[(row, 0)]) * factor));
    a[(0, 0)] = narrow(ldexp(image.into(), power));
    narrow(1.0 - head / image)
}
