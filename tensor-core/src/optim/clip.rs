//! Gradient clipping.

use super::wide;
use crate::backend::{Array, Kernel, sum_of_squares};
use crate::dtype::{Scalar, Table};
use crate::error::{OrPanic, Result};
use crate::nn::{Module, visit};
use crate::ops::elementwise::{apply_raw, clamp, mul};
use crate::tensor::Argument::{Number, Owned};
use crate::tensor::{Edge, Raw};

/// Scales all gradients by one factor, so that their joint Euclidean norm is at most `max_norm`. Returns
/// the norm that they had, so on a GPU it waits, once.
///
/// As in PyTorch, a norm that is not finite spoils the gradients: check the result, and skip the step.
///
/// # Panics
/// If `max_norm` is negative or NaN.
#[doc(alias = "clip_grad_norm_", alias = "ClipGradByGlobalNorm")]
#[track_caller]
pub fn clip_grad_norm(module: &(impl Module + ?Sized), max_norm: f64) -> f64 {
    assert!(max_norm >= 0.0, "clip_grad_norm: the limit must not be negative, but it is {max_norm}");
    by_norm(&leaves(visit::tensors(module)), max_norm).or_panic()
}

/// Limits each element of each gradient, or each part of a complex one, to `-limit..=limit`.
///
/// # Panics
/// If `limit` is negative or NaN.
#[doc(alias = "clip_grad_value_")]
#[track_caller]
pub fn clip_grad_value(module: &(impl Module + ?Sized), limit: f64) {
    assert!(limit >= 0.0, "clip_grad_value: the limit must not be negative, but it is {limit}");
    change(&leaves(visit::tensors(module)), clamp::kernels(), &[-limit, limit]).or_panic();
}

fn leaves(tensors: Vec<(String, Raw)>) -> Vec<Edge> {
    visit::parameters(tensors).into_iter().filter_map(|(_, raw)| raw.origin).collect()
}

fn by_norm(leaves: &[Edge], max_norm: f64) -> Result<f64> {
    let gradients = leaves.iter().filter_map(|leaf| leaf.gradient()?);
    let norm = sum_of_squares(gradients.map(|gradient| wide::widen(&gradient)))?.sqrt();
    let factor = max_norm / (norm + 1e-6);
    if factor < 1.0 || norm.is_nan() {
        change(leaves, mul::kernels(), &[factor])?;
    }
    Ok(norm)
}

/// Applies an op to each gradient, in place where its memory is unshared.
fn change(leaves: &[Edge], kernels: &'static Table<Kernel>, numbers: &[f64]) -> Result<()> {
    let run = |array: Array| {
        let kernel = kernels.at(array.dtype());
        let numbers = numbers.iter().map(|&number| Number(Scalar::Float(number)));
        apply_raw(kernel, &mut [Owned(array.into())].into_iter().chain(numbers).collect::<Vec<_>>())
            .map(|raw| raw.array)
    };
    for leaf in leaves {
        let changed = match leaf.replace_gradient(None) {
            Some(complex) if complex.dtype().is_complex() => {
                wide::narrow(&run(wide::widen(&complex)?)?, complex.kind())?
            }
            Some(real) => run(real)?,
            None => continue,
        };
        leaf.replace_gradient(Some(changed));
    }
    Ok(())
}
