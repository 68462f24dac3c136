//! One row per op, and one more for each other way to call it.

mod arrangements;
mod creation;
mod elementwise;
#[cfg(feature = "fft")]
mod fft;
mod indexing;
mod layers;
#[cfg(feature = "linalg")]
mod linalg;
mod operators;
mod picks;
mod products;
mod reductions;
mod shape;
mod special;
mod statistics;
mod training;

use crate::row::Row;
use tensor_core::prelude::*;

pub fn rows() -> impl Iterator<Item = &'static Row> {
    [
        elementwise::ROWS,
        operators::ROWS,
        reductions::ROWS,
        shape::ROWS,
        indexing::ROWS,
        products::ROWS,
        creation::ROWS,
        special::ROWS,
        picks::ROWS,
        arrangements::ROWS,
        statistics::ROWS,
        layers::ROWS,
        training::ROWS,
        #[cfg(feature = "linalg")]
        linalg::ROWS,
        #[cfg(feature = "fft")]
        fft::ROWS,
    ]
    .into_iter()
    .flatten()
}

pub fn is_elementwise(row: &Row) -> bool {
    [elementwise::ROWS, operators::ROWS, special::ROWS]
        .iter()
        .any(|rows| rows.as_ptr_range().contains(&std::ptr::from_ref(row)))
}

/// A copy in memory of its own, which an op may reuse. Gradients pass through it.
fn unshared<T: Element>(x: &Tensor<T>) -> Tensor<T> {
    Tensor::new(true).if_else(x, T::default())
}

/// An unshared copy of `x`, after `write`.
fn written<T: Element>(x: &Tensor<T>, write: impl FnOnce(&mut Tensor<T>)) -> Tensor<T> {
    let mut x = unshared(x);
    write(&mut x);
    x
}
