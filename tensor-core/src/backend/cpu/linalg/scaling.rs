//! Scaling by powers of two, which is exact and keeps a factorisation within its dtype's range.

use super::{Fault, Field, narrow, wide};
use crate::dtype::DType;
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{MatMut, MatRef};
use num_complex::Complex;

/// The exponent of the least power of two that overflows.
fn max_exponent<T: Field>() -> i32 {
    if T::DTYPE.part() == DType::Float64 { f64::MAX_EXP } else { f32::MAX_EXP }
}

/// The magnitudes whose products, quotients and sums need no scaling.
fn moderate_range<T: Field>() -> [T::Real; 2] {
    [-1, 1].map(|sign| T::real_part_impl(&T::cast_from_f64(libm::ldexp(1.0, sign * max_exponent::<T>() / 3))))
}

/// Whether all of these are far from both ends of the dtype's range.
pub fn moderate<T: Field>(values: impl IntoIterator<Item = T>) -> bool {
    let [low, high] = moderate_range::<T>();
    values.into_iter().map(|x| T::abs1_impl(&x)).all(|size| low <= size && size <= high)
}

/// Whether the reciprocal of `x` is a normal number. faer multiplies by reciprocals where it should divide.
pub fn has_reciprocal<T: Field>(x: T) -> bool {
    exponent(wide(x)).is_some_and(|exponent| exponent.abs() < max_exponent::<T>() - 4)
}

/// The power of two just above the larger part of `x`, if that is finite and not zero.
pub fn exponent(x: Complex<f64>) -> Option<i32> {
    let size = x.re.abs().max(x.im.abs());
    (size > 0.0 && x.is_finite()).then(|| libm::frexp(size).1)
}

/// `x · 2^exponent`.
pub fn ldexp(x: Complex<f64>, exponent: i32) -> Complex<f64> {
    Complex::new(libm::ldexp(x.re, exponent), libm::ldexp(x.im, exponent))
}

/// `a / b`, where the square of `b` may be out of range.
pub fn divide<T: Field>(a: T, b: T) -> T {
    let (a, b) = (wide(a), wide(b));
    if b.im == 0.0 {
        return narrow(a / b.re);
    }
    let [above, below] = [a, b].map(|x| exponent(x).unwrap_or(0));
    narrow(ldexp(ldexp(a, -above) / ldexp(b, -below), above - below))
}

/// Multiplies each element by two to the power that its row and column give.
pub fn scale<T: Field>(a: MatMut<T>, power: &dyn Fn(usize, usize) -> i32) {
    for (j, column) in a.col_iter_mut().enumerate() {
        column.iter_mut().enumerate().for_each(|(i, x)| *x = narrow(ldexp(wide(*x), power(i, j))));
    }
}

/// Brings the largest element to between 1 and 2, if it is not moderate. Returns the power of two that undoes that.
pub fn normalize_extreme<T: Field>(a: MatMut<T>) -> i32 {
    let largest = T::from_real_impl(&a.rb().norm_max());
    let Some(power) = exponent(wide(largest)).filter(|_| !moderate([largest])) else { return 0 };
    scale(a, &|_, _| 1 - power);
    power - 1
}

/// Divides by a power of two near the largest element, which it returns: the iterations square their numbers. That
/// power and its reciprocal are numbers of the dtype.
pub fn normalize<T: Field>(a: MatMut<T>) -> Result<T, Fault> {
    if !a.rb().is_all_finite() {
        return Err(Fault::NotFinite);
    }
    let limit = max_exponent::<T>() - 2;
    let power = exponent(wide(T::from_real_impl(&a.rb().norm_max()))).unwrap_or(0).clamp(-limit, limit);
    let factor = libm::ldexp(1.0, -power);
    a.col_iter_mut().for_each(|column| column.iter_mut().for_each(|x| *x = narrow(wide(*x) * factor)));
    Ok(T::cast_from_f64(factor.recip()))
}

/// The powers of two by which the rows and the columns of a square matrix were divided.
pub struct Equilibration {
    rows: Vec<i32>,
    columns: Vec<i32>,
}

impl Equilibration {
    /// Brings the largest element of each row and column near 1, unless they are all moderate. Elimination would
    /// overflow on huge elements, and its multipliers would underflow between rows of very different sizes.
    pub fn of<T: Field>(a: MatMut<T>) -> Option<Equilibration> {
        if is_balanced(a.rb()) {
            return None;
        }
        let (n, at) = (a.nrows(), |i: usize, j: usize| exponent(wide(a[(i, j)])));
        let rows: Vec<_> = (0..n).map(|i| (0..n).filter_map(|j| at(i, j)).max().unwrap_or(0)).collect();
        let column = |j| (0..n).filter_map(|i| Some(at(i, j)? - rows[i])).max().unwrap_or(0);
        let columns: Vec<_> = (0..n).map(column).collect();
        scale(a, &|i, j| -rows[i] - columns[j]);
        Some(Equilibration { rows, columns })
    }

    /// The power of two by which the determinant was divided.
    pub fn total(&self) -> i64 {
        self.rows.iter().chain(&self.columns).map(|&power| i64::from(power)).sum()
    }

    /// Runs `solve`, which has the scaled matrix, so that `b` becomes the solution for the original one.
    pub fn solve<T: Field>(
        &self,
        mut b: MatMut<T>,
        solve: impl FnOnce(MatMut<T>) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        // Each right side is centred in the range, with room to grow.
        let centre = |k| {
            let powers = (0..b.nrows()).filter_map(|i| Some(exponent(wide(b[(i, k)]))? - self.rows[i]));
            let (low, high) = (powers.clone().min().unwrap_or(0), powers.max().unwrap_or(0));
            low.midpoint(high).max(high - max_exponent::<T>() * 7 / 8)
        };
        let sides: Vec<_> = (0..b.ncols()).map(centre).collect();
        scale(b.rb_mut(), &|i, k| -self.rows[i] - sides[k]);
        solve(b.rb_mut())?;
        scale(b, &|j, k| sides[k] - self.columns[j]);
        Ok(())
    }
}

/// Whether the largest element of each row and of each column is moderate.
fn is_balanced<T: Field>(a: MatRef<T>) -> bool {
    let [low, high] = moderate_range::<T>();
    // A diagonal that is not tiny answers for every row and column.
    let reaches = |x: &T| T::abs1_impl(x) >= low;
    let is_served = |i: usize| reaches(&a[(i, i)]) || a.row(i).iter().any(reaches) && a.col(i).iter().any(reaches);
    (0..a.nrows()).all(is_served) && a.norm_max() <= high
}
