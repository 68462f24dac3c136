//! Batches of matrices: their checks, their way to a routine and back, and what the gradients share.

use crate::backend::linalg::{self, Fault, Routine};
use crate::backend::{Device, profile};
use crate::dtype::{Differentiable, Element};
use crate::error::{Result, bail};
use crate::ops::position;
use crate::tensor::{Backward, Gradients, Op, Raw, Tensor};

/// The rows and columns of each matrix.
pub fn sizes<T>(op: &str, a: &Tensor<T>) -> Result<(usize, usize)> {
    match *a.raw.shape() {
        [.., rows, columns] => Ok((rows, columns)),
        ref shape => bail!(Shape, "{op}: needs a matrix or a batch of them, but the shape is {shape:?}"),
    }
}

/// The size of each square matrix.
pub fn order<T>(op: &str, a: &Tensor<T>) -> Result<usize> {
    match sizes(op, a)? {
        (rows, columns) if rows == columns => Ok(rows),
        _ => bail!(Shape, "{op}: needs square matrices, but the shape is {:?}", a.raw.shape()),
    }
}

pub fn batch<T>(a: &Tensor<T>) -> &[usize] {
    &a.raw.shape()[..a.raw.rank() - 2]
}

/// The matrices of `routine` once it has run: those of `inputs`, which have one batch shape, then new ones of
/// these rows and columns. Neither autograd nor a trace sees this.
pub fn run<T: Element, const N: usize>(
    op: &str,
    routine: Routine,
    inputs: &[&Tensor<T>],
    new: &[(usize, usize)],
) -> Result<[Tensor<T>; N]> {
    let (first, batch) = (&inputs[0].raw.array, batch(inputs[0]));
    let arrays: Vec<_> = inputs.iter().map(|input| &input.raw.array).collect();
    Device::of(arrays.iter().copied()).map_err(|error| error.within(op))?;
    let _op = profile::kernel(op, arrays.iter().copied(), || profile::stored_bytes(first));
    let (place, fault) = match linalg::run(routine, &arrays, new).map_err(|error| error.within(op))? {
        Ok(results) => return Ok(std::array::from_fn(|index| Raw::from(results[index].clone()).typed())),
        Err(failure) => failure,
    };
    let cause = match fault {
        Fault::Singular(pivot) => format!("is singular: pivot {pivot} is zero"),
        Fault::Indefinite(order) => format!("is not positive definite: its leading minor of order {order} is not"),
        Fault::NotFinite => "holds a NaN or an infinity".into(),
        Fault::Memory(bytes) => bail!(Memory, "{op}: can't allocate {bytes} bytes of working memory"),
        Fault::NoConvergence => "made the iteration fail to converge".into(),
    };
    let place = if batch.is_empty() { String::new() } else { format!(" at {:?}", position(place, batch)) };
    bail!(Value, "{op}: the matrix{place} of shape {:?} {cause}", first.shape())
}

/// Makes `results` those of an op. Its derivative finds the first input, and then the results, with [`saved`].
#[track_caller]
pub fn finish<const N: usize>(
    op: &'static str,
    inputs: &[&Raw],
    mut results: [Raw; N],
    derivative: impl Fn(&Backward) -> Result<Gradients> + Send + Sync + 'static,
) -> [Raw; N] {
    Op::new(op, inputs).finish_all(&mut results, |save| {
        save.tensor(inputs[0]);
        (0..N).for_each(|result| _ = save.result(result));
        derivative
    });
    results
}

/// A saved tensor. A real one is cast to a complex `T`.
pub fn saved<T: Element>(back: &Backward, index: usize) -> Result<Tensor<T>> {
    Ok(back.saved(index).cast(T::DTYPE)?.typed())
}

/// The gradient of a result, likewise, or zeros if nothing used it.
pub fn incoming<T: Element>(back: &Backward, result: usize) -> Result<Tensor<T>> {
    let grad = back.grad_of(result).cloned().map_or_else(|| back.saved(1 + result).zeros_like(), Ok)?;
    Ok(grad.cast(T::DTYPE)?.typed())
}

/// The conjugate transpose.
#[track_caller]
pub fn adjoint<T: Differentiable>(a: &Tensor<T>) -> Tensor<T> {
    a.conj().transpose(-2, -1)
}

/// One matrix of the size of those of `a`, which is true on its diagonal.
#[track_caller]
pub fn on_diagonal<T: Element>(a: &Tensor<T>) -> Tensor<bool> {
    a.arange_along(-2).unsqueeze(1).eq(a.arange_along(-1))
}

/// The Hermitian matrix that has the lower triangle of `a`.
pub fn mirrored<T: Differentiable>(a: &Tensor<T>) -> Tensor<T> {
    let below = a.tril(-1);
    on_diagonal(a).if_else(a.real().cast::<T>(), adjoint(&below) + below)
}
