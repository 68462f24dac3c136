//! The package's ops. To add one, write its formula, name it in `export!`, and register it in `torch_ops.py`.

mod bridge;
mod exchange;

use pyo3::prelude::*;
use tensor_core::prelude::*;

define_ops! {
    fn mish<T: Float>(x: T) -> T {
        x * x.softplus().tanh()
    }

    fn swiglu<T: Float>(gate: T, up: T) -> T {
        gate * gate.sigmoid() * up
    }

    fn rms_norm<T: Float>(x: [T], weight: [T]) -> [T] {
        x * (x.square().mean() + 1e-6).rsqrt() * weight
    }

    fn cross_entropy<T: Float>(logits: [T], label: i64) -> T {
        logits.logsumexp() - logits[label]
    }
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    bridge::export!(module, mish(T));
    bridge::export!(module, swiglu(T, T));
    bridge::export!(module, rms_norm(T, T));
    bridge::export!(module, cross_entropy(T, i64));
    bridge::init(module)
}
