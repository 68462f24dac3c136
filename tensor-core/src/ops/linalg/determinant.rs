//! Determinants, from the pivots of an LU factorisation.

use super::matrices::{adjoint, finish, incoming, on_diagonal, order, run, saved};
use super::solve::inverse;
use super::spectral::singular;
use crate::backend::linalg::Routine;
use crate::dtype::Differentiable;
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
    let pivots = pivots("slogdet", &a).or_panic();
    let results = [pivots.sign().prod(-1).raw, pivots.abs().log().sum(-1).raw];
    let [sign, log] =
        finish("slogdet", &[&a.raw], results, |back: &Backward| back.each(|_| Ok(gradient::<Working<T>>(back)?.raw)));
    (sign.cast(T::DTYPE).or_panic().typed(), log.cast(T::DTYPE.part()).or_panic().typed())
}

/// For each matrix, untracked numbers whose product is its determinant.
fn pivots<T: Differentiable>(op: &str, a: &Tensor<T>) -> Result<Tensor<T>> {
    let [_, pivots] = run(op, Routine::Pivots, &[a], &[(order(op, a)?, 1)])?;
    Ok(pivots.squeeze(-1))
}

#[track_caller]
fn determinant<T: Differentiable>(a: &Tensor<T>) -> Result<Tensor<T>> {
    let [det] = finish("det", &[&a.raw], [pivots("det", a)?.prod(-1).raw], |back: &Backward| {
        let (a, det, grad) = (saved::<T>(back, 0)?, saved::<T>(back, 1)?, incoming::<T>(back, 0)?);
        let (vanishes, per_matrix) = (det.eq(0), |x: &Tensor<T>| x.unsqueeze(-1).unsqueeze(-1));
        let regular = |a: &Tensor<T>| Ok(adjoint(&inverse("det", a, false)?) * per_matrix(&(&grad * det.conj())));
        if !vanishes.any(..).item() {
            return back.each(|_| Ok(regular(&a)?.raw));
        }
        // Each form gets a harmless matrix, with distinct singular values, in the places that take the other.
        let harmless = on_diagonal(&a).if_else((a.arange_along(-1) + 1).cast::<T>(), 0);
        let vanishes = vanishes.unsqueeze(-1).unsqueeze(-1);
        let at_zero = cofactors(&vanishes.if_else(&a, &harmless))?.conj() * per_matrix(&grad);
        back.each(|_| Ok(vanishes.if_else(&at_zero, regular(&vanishes.if_else(&harmless, &a))?).raw))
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
