//! What the two benchmarks of rows share. `torch_rows.py` has the same cases.

use crate::{meter::Meter, timing};
use tensor_core::prelude::*;

/// About two million elements each.
pub const SHAPES: [[usize; 2]; 3] = [[262_144, 8], [2730, 768], [42, 50_257]];

pub fn leaf<T: Float>(shape: &[usize]) -> Tensor<T> {
    Tensor::from_vec(timing::data(shape.iter().product()), shape).cast().with_grad()
}

/// Measures a case unless `BENCH_ONLY` is set to something that its name lacks.
pub fn report<R>(name: &str, work: impl FnMut() -> R) {
    let meter = if std::env::args().any(|argument| argument == "memory") { Meter::Memory } else { Meter::Time };
    if std::env::var("BENCH_ONLY").unwrap_or_default().split(',').any(|part| name.contains(part)) {
        meter.report(name, work);
    }
}

/// An op alone, and with the gradients of its leaves.
pub fn both_ways<T: Float>(op: &str, leaves: &[&Tensor<T>], work: impl Fn() -> Tensor<T>) {
    let name = format!("{op} {} {}", T::DTYPE, leaves[0].shape().last().expect("a row"));
    report(&format!("{name} forward"), || no_grad(&work));
    let seed = leaf::<T>(no_grad(&work).shape()).detach();
    report(&format!("{name} backward"), || {
        work().backward_with(&seed);
        leaves.iter().for_each(|leaf| leaf.set_grad(None));
    });
}
