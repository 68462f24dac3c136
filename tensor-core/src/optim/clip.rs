//! Gradient clipping.

use super::wide;
use crate::backend::{Array, Kernel, profile, sum_of_squares};
use crate::dtype::{DType, Scalar, Table};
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
    let _op = profile::op("clip_grad_norm");
    assert!(max_norm >= 0.0, "clip_grad_norm: the limit must not be negative, but it is {max_norm}");
    by_norm(&leaves(visit::tensors(module)), max_norm).map_err(|error| error.within("clip_grad_norm")).or_panic()
}

/// Limits each element of each gradient, or each part of a complex one, to `-limit..=limit`.
///
/// # Panics
/// If `limit` is negative or NaN.
#[doc(alias = "clip_grad_value_")]
#[track_caller]
pub fn clip_grad_value(module: &(impl Module + ?Sized), limit: f64) {
    let _op = profile::op("clip_grad_value");
    assert!(limit >= 0.0, "clip_grad_value: the limit must not be negative, but it is {limit}");
    change(&leaves(visit::tensors(module)), clamp::kernels(), &[-limit, limit])
        .map_err(|error| error.within("clip_grad_value"))
        .or_panic();
}

fn leaves(tensors: Vec<(String, Raw)>) -> Vec<Edge> {
    visit::parameters(tensors).into_iter().filter_map(|(_, raw)| raw.origin).collect()
}

fn by_norm(leaves: &[Edge], max_norm: f64) -> Result<f64> {
    let gradients = || leaves.iter().filter_map(|leaf| leaf.gradient()?).map(|gradient| wide::widen(&gradient));
    let mut norm = sum_of_squares(gradients())?.sqrt();
    // The squares of an f64 can leave its range.
    let is_double =
        |leaf: &Edge| leaf.gradient().flatten().is_some_and(|gradient| gradient.dtype().part() == DType::Float64);
    if (norm == f64::INFINITY || norm < 1e-140) && leaves.iter().any(is_double) {
        let scale = 2f64.powi(if norm < 1.0 { 600 } else { -600 });
        let scaled = |gradient: Result<Array>| applied(mul::kernels(), gradient?.cast(DType::Float64)?, &[scale]);
        norm = sum_of_squares(gradients().map(scaled))?.sqrt() / scale;
    }
    let factor = max_norm / (norm + 1e-6);
    if factor < 1.0 || norm.is_nan() {
        change(leaves, mul::kernels(), &[factor])?;
    }
    Ok(norm)
}

/// In place, if nothing else holds the array.
fn applied(kernels: &'static Table<Kernel>, array: Array, numbers: &[f64]) -> Result<Array> {
    let (kernel, numbers) = (kernels.at(array.dtype()), numbers.iter().map(|&number| Number(Scalar::Float(number))));
    Ok(apply_raw(kernel, &mut [Owned(array.into())].into_iter().chain(numbers).collect::<Vec<_>>())?.array)
}

/// Applies an op to each gradient. Those that are shared are copied first, so that a refusal of memory changes none.
fn change(leaves: &[Edge], kernels: &'static Table<Kernel>, numbers: &[f64]) -> Result<()> {
    for leaf in leaves {
        let Some(mut gradient) = leaf.replace_gradient(None) else { continue };
        let outcome = wide::make_reusable(&mut gradient);
        leaf.replace_gradient(Some(gradient));
        outcome?;
    }
    for leaf in leaves {
        let Some(gradient) = leaf.replace_gradient(None) else { continue };
        let kind = gradient.kind();
        leaf.replace_gradient(Some(if kind.dtype.is_complex() {
            let parts = wide::widen(&gradient)?;
            drop(gradient);
            wide::narrow(&applied(kernels, parts, numbers)?, kind)?
        } else {
            applied(kernels, gradient, numbers)?
        }));
    }
    Ok(())
}
