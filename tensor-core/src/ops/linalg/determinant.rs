//! Determinants, from the pivots of an LU factorisation.

use super::matrices::{adjoint, finish, incoming, on_diagonal, order, run, saved};
use super::solve::inverse;
use super::spectral::singular;
use crate::backend::linalg::Routine;
use crate::dtype::{DType, Differentiable};
use crate::error::{OrPanic, Result};
use crate::ops::working::Working;
use crate::tensor::{Backward, Tensor};

/// The determinant of each matrix. Its gradient is right at a singular matrix too.
///
/// # Panics
/// If the matrices are not square.
#[track_caller]
pub fn det<T: Differentiable>(a: &Tensor<T>) -> Tensor<T> {
    determinant::<Working<T>>(&a.cast()).or_panic().cast()
}

/// The sign of each determinant and the logarithm of its magnitude, which does not overflow where [`det`] does.
///
/// A complex sign has magnitude 1. A singular matrix gives 0 and negative infinity.
///
/// # Panics
/// If the matrices are not square.
#[doc(alias = "logdet")]
#[track_caller]
pub fn slogdet<T: Differentiable>(a: &Tensor<T>) -> (Tensor<T>, Tensor<T::Part>) {
    fn gradient<T: Differentiable>(back: &Backward) -> Result<Tensor<T>> {
        let mut weight = incoming::<T>(back, 1)?;
        if T::IS_COMPLEX {
            let turn = saved::<T>(back, 1)?.conj() * incoming::<T>(back, 0)?;
            weight += (&turn - turn.conj()) * 0.5;
        }
        Ok(adjoint(&inverse("slogdet", &saved::<T>(back, 0)?, false)?) * weight.unsqueeze(-1).unsqueeze(-1))
    }

    let a = a.cast::<Working<T>>();
    let all = by_elimination("slogdet", &a).or_panic();
    let results = [all.select(-1, 1).contiguous().raw, all.select(-1, 2).real().contiguous().raw];
    let [sign, log] =
        finish("slogdet", &[&a.raw], results, |back: &Backward| back.each(|_| Ok(gradient::<Working<T>>(back)?.raw)));
    (sign.cast(T::DTYPE).or_panic().typed(), log.cast(T::DTYPE.part()).or_panic().typed())
}

/// For each matrix, untracked and along a last axis: its determinant, the sign, and the logarithm of the size.
fn by_elimination<T: Differentiable>(op: &str, a: &Tensor<T>) -> Result<Tensor<T>> {
    let is_empty = order(op, a)? == 0;
    let [_, results] = run(op, Routine::Determinant, &[a], &[(3, 1)])?;
    let results = results.squeeze(-1);
    // The product of no pivots is 1.
    Ok(if is_empty { &results + results.arange_along(-1).lt(2).cast::<T>() } else { results })
}

#[track_caller]
fn determinant<T: Differentiable>(a: &Tensor<T>) -> Result<Tensor<T>> {
    let det = by_elimination("det", a)?.select(-1, 0).contiguous();
    let [det] = finish("det", &[&a.raw], [det.raw], |back: &Backward| {
        let (a, det, grad) = (saved::<T>(back, 0)?, saved::<T>(back, 1)?, incoming::<T>(back, 0)?);
        let per_matrix = |x: &Tensor<T>| x.unsqueeze(-1).unsqueeze(-1);
        let gradient = adjoint(&inverse("det", &a, false)?) * per_matrix(&(&grad * det.conj()));
        // The cofactors may be in range where the inverse or the determinant is not.
        let is_finite = |x: &Tensor<T>| x.detach().is_finite().all([-2, -1]);
        let least_normal = if T::DTYPE.part() == DType::Float64 { f64::MIN_POSITIVE } else { f32::MIN_POSITIVE.into() };
        let irregular = (det.detach().abs().lt(least_normal) | !is_finite(&gradient)) & is_finite(&a);
        if !irregular.any(..).item() {
            return back.each(|_| Ok(gradient.raw.clone()));
        }
        // The root of the determinant has twice its range. The SVD is the last resort: it loses a graded matrix's small values.
        let by_roots = |a: &Tensor<T>| -> Result<Tensor<T>> {
            let (sign, log) = slogdet(a);
            let root = per_matrix(&(log * 0.5).exp().cast::<T>());
            Ok(adjoint(&inverse("det", a, false)?) * &root * root * per_matrix(&(&grad * sign.conj())))
        };
        // Each form gets a harmless matrix, with distinct singular values, in the places that take the other.
        let harmless = on_diagonal(&a).if_else((a.arange_along(-1) + 1).cast::<T>(), 0);
        let irregular = (irregular & !is_finite(&by_roots(&a)?)).unsqueeze(-1).unsqueeze(-1);
        let careful = cofactors(&irregular.if_else(&a, &harmless))?.conj() * per_matrix(&grad);
        back.each(|_| Ok(irregular.if_else(&careful, by_roots(&irregular.if_else(&harmless, &a))?).raw))
    });
    Ok(det.typed())
}

/// The transposed adjugate, with no division: each singular value gives way to the product of the others.
fn cofactors<T: Differentiable>(a: &Tensor<T>) -> Result<Tensor<T>> {
    let (u, s, vh) = singular("det", a)?;
    let others = on_diagonal(a).if_else(1, s.cast::<T>().unsqueeze(-2)).prod(-1);
    let scales = others * (determinant(&u)? * determinant(&vh)?).unsqueeze(-1);
    Ok((u.conj() * scales.unsqueeze(-2)).matmul(vh.conj()))
}
