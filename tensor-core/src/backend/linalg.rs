//! Matrix factorisations: by cuSOLVER where a device has it and the matrices suit it, and else on the host.

use super::{Array, cpu};
use crate::error::Result;

/// What to compute. Each works in place on the matrices in brackets: copies of its inputs, then zeros.
#[derive(Clone, Copy)]
pub enum Routine {
    /// `[a, b]`: `b` becomes the solution. If `a` is singular and not `checked`, that is not finite.
    Solve { checked: bool },
    /// `[a, b]`, likewise.
    Triangular { upper: bool, unit: bool, checked: bool },
    /// `[a, results]`: a column of the determinant, its sign, and the logarithm of its size.
    Determinant,
    /// `[a]`: its lower triangle becomes the factor.
    Cholesky,
    /// `[a, q, r]`
    Qr,
    /// `[a, u, s, v, scale]`: the singular values are the column `s` times the number `scale`, which may overflow.
    Svd,
    /// `[a, values, vectors]`, with `values` as a column.
    Eigh,
}

/// What is wrong with a matrix.
#[derive(Clone, Copy)]
pub enum Fault {
    /// This pivot is zero.
    Singular(usize),
    /// The leading minor of this order is not positive.
    Indefinite(usize),
    NotFinite,
    NoConvergence,
    /// This many bytes of working memory were refused.
    Memory(usize),
}

/// The matrices of `routine` once it has run: those of `inputs`, which have one batch shape and one device, then new ones
/// of these rows and columns. The first is spoilt, unless it is the only one.
///
/// The inner error is the first place of the batch that fails. Only the host finds one, so it is the same everywhere.
pub fn run(routine: Routine, inputs: &[&Array], new: &[(usize, usize)]) -> Result<Result<Vec<Array>, (usize, Fault)>> {
    let first = inputs[0];
    #[cfg(feature = "cuda")]
    if let Some(gpu) = first.gpu()
        && let Some(results) = gpu.factor(routine, inputs)?
    {
        return Ok(Ok(results));
    }
    let (batch, mut arrays) = (&first.shape()[..first.shape().len() - 2], Vec::new());
    for input in inputs {
        let mut array = input.transposed().host()?;
        array.make_writable()?;
        arrays.push(array);
    }
    for &(rows, columns) in new {
        arrays.push(Array::zeros(first.kind(), &[batch, &[columns, rows]].concat())?);
    }
    if first.numel() > 0
        && let Err(fault) = cpu::linalg::run(routine, &mut arrays)
    {
        return Ok(Err(fault));
    }
    let spoilt = usize::from(arrays.len() > 1);
    for array in &mut arrays[spoilt..] {
        *array = array.to(first.device())?;
    }
    Ok(Ok(arrays.iter().map(Array::transposed).collect()))
}

/// The results of [`Routine::Determinant`], from a row of pivots for each matrix and LAPACK's list of its swaps. The host
/// multiplies them, since it keeps the exponent apart.
#[cfg(feature = "cuda")]
pub(super) fn determinants(pivots: &Array, swaps: &Array) -> Result<Array> {
    let (wide, swaps) = (pivots.host()?.cast(crate::dtype::DType::Complex128)?, swaps.host()?);
    let (n, mut results) = (pivots.shape()[1], Vec::new());
    for (own, swaps) in wide.data::<num_complex::Complex<f64>>().chunks(n).zip(swaps.data::<i32>().chunks(n)) {
        let swaps = swaps.iter().zip(1..).filter(|&(&other, row)| other != row).count();
        results.extend(cpu::linalg::determinant(own.iter().copied(), !pivots.dtype().is_complex(), swaps, 0));
    }
    Array::from_vec(results, &[pivots.shape()[0], 3, 1])?.cast(pivots.dtype())?.to(pivots.device())
}
