//! The same work at one size and at ten times that size.

use crate::meter::Meter;
use crate::timing::data;
use tensor_core::prelude::*;

/// Enough for one tensor, and for the graph's nodes, not to fit the processor's cache.
const ELEMENTS: usize = 16 << 20;
const OPS: usize = 100_000;

define_ops! {
    fn gated<T: Float>(x: T, y: T) -> T {
        x * x.sigmoid() * y
    }
}

pub fn run(meter: Meter) {
    for factor in [1, 10] {
        let n = ELEMENTS * factor;
        let (x, y) = (Tensor::from_vec(data(n), [n]), Tensor::from_vec(data(n), [n]));
        meter.report(&format!("elements: add x{factor}"), || &x + &y);
        meter.report(&format!("elements: cast to bf16 x{factor}"), || x.bfloat16());
        meter.report(&format!("elements: fused op and gradients x{factor}"), || {
            let (x, y) = (x.with_grad(), y.with_grad());
            gated(&x, &y).sum(..).backward();
            (x.grad(), y.grad())
        });
        // A sum has no memory to speak of.
        if let Meter::Time = meter {
            meter.report(&format!("elements: sum x{factor}"), || x.sum(..));
        }
    }
    for factor in [1, 10] {
        let start = Tensor::from_vec(data(16), [16]);
        meter.report(&format!("graph: build and backward x{factor}"), || {
            let x = start.with_grad();
            (0..OPS * factor / 2).fold(x.clone(), |y, _| y.sin() + &x).sum(..).backward();
            x.grad()
        });
    }
}
