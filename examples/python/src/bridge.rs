//! Makes a Python function of an op, which also gives its derivatives of any order.

use crate::exchange::Shared;
use pyo3::exceptions::{PyRuntimeError, PyTypeError};
use pyo3::prelude::*;
use std::panic::{AssertUnwindSafe, catch_unwind};
use tensor_core::autograd::{grad_or_zeros, grad_with};
use tensor_core::prelude::*;

/// An op for one float dtype.
pub type Typed<T> = fn(&[AnyTensor]) -> tensor_core::Result<Tensor<T>>;

/// Adds an op with one result to a module. It is given the dtype of each input, with `T` for that of the result.
macro_rules! export {
    ($module:expr, $op:ident($($input:ty),+)) => {{
        fn typed<T: Float>(inputs: &[AnyTensor]) -> tensor_core::Result<Tensor<T>> {
            let mut inputs = inputs.iter();
            Ok($op::<T>($(&inputs.next().expect("they are counted").downcast::<$input>()?),+))
        }
        let (name, inputs) = (stringify!($op), [$(stringify!($input)),+].len());
        $module.add(name, $crate::bridge::Op { name, inputs, typed: (typed, typed, typed, typed) })?
    }};
}
pub(crate) use export;

/// Adds the classes to the module.
pub fn init(module: &Bound<PyModule>) -> PyResult<()> {
    // A panic's message becomes an exception's, so it is not printed too. The hook is this extension's alone.
    std::panic::set_hook(Box::new(|_| ()));
    module.add_class::<Op>()?;
    module.add_class::<Shared>()
}

/// A fused op. Call it with a list of `Tensor`s.
#[pyclass(frozen, module = "fused_ops._native")]
pub struct Op {
    #[pyo3(get)]
    pub name: &'static str,
    pub inputs: usize,
    pub typed: (Typed<f16>, Typed<bf16>, Typed<f32>, Typed<f64>),
}

#[pymethods]
impl Op {
    /// The op's result, or with `splits` a derivative: see [`derivative`].
    #[pyo3(signature = (tensors, splits = Vec::new()))]
    fn __call__(&self, py: Python, tensors: Vec<PyRef<Shared>>, splits: Vec<usize>) -> PyResult<Vec<Shared>> {
        let tensors = tensors.iter().map(|shared| shared.tensor().cloned()).collect::<PyResult<Vec<_>>>()?;
        let given = splits.first().copied().unwrap_or(tensors.len());
        if given != self.inputs {
            return Err(PyTypeError::new_err(format!("{} takes {} tensors, not {given}", self.name, self.inputs)));
        }
        // A wrong shape or label is a panic, which Python would not let `except Exception` catch.
        let results =
            py.detach(|| catch_unwind(AssertUnwindSafe(|| self.run(tensors, &splits)))).map_err(|panic| {
                PyRuntimeError::new_err(
                    panic.downcast::<String>().map_or_else(|_| format!("{} failed", self.name), |text| *text),
                )
            })??;
        Ok(results.into_iter().map(Shared::result).collect())
    }
}

impl Op {
    fn run(&self, tensors: Vec<AnyTensor>, splits: &[usize]) -> PyResult<Vec<AnyTensor>> {
        match tensors.iter().map(AnyTensor::dtype).find(|dtype| dtype.is_float()) {
            Some(DType::Float16) => run(self.typed.0, tensors, splits).map_err(|error| error.to_string()),
            Some(DType::BFloat16) => run(self.typed.1, tensors, splits).map_err(|error| error.to_string()),
            Some(DType::Float32) => run(self.typed.2, tensors, splits).map_err(|error| error.to_string()),
            Some(DType::Float64) => run(self.typed.3, tensors, splits).map_err(|error| error.to_string()),
            _ => Err("it takes float16, bfloat16, float32 or float64".into()),
        }
        .map_err(|message| PyTypeError::new_err(format!("{}: {message}", self.name)))
    }
}

/// The results are contiguous, which is what PyTorch's compiler is told.
fn run<T: Float>(op: Typed<T>, mut tensors: Vec<AnyTensor>, splits: &[usize]) -> tensor_core::Result<Vec<AnyTensor>> {
    for tensor in &mut tensors[..splits.last().copied().unwrap_or(0)] {
        if let Ok(float) = tensor.downcast::<T>() {
            *tensor = float.with_grad().into();
        }
    }
    Ok(derivative(op, &tensors, splits, false)?.iter().map(|result| result.detach().contiguous().into()).collect())
}

/// With no `splits`, the op itself. Otherwise the last split cuts the tensors into the arguments of the derivative one
/// order below, and a gradient for each of its results. This then gives the gradient of each float among those arguments.
fn derivative<T: Float>(
    op: Typed<T>,
    tensors: &[AnyTensor],
    splits: &[usize],
    is_differentiated: bool,
) -> tensor_core::Result<Vec<Tensor<T>>> {
    let Some((&split, lower)) = splits.split_last() else { return Ok(vec![op(tensors)?]) };
    let (arguments, upstream) = tensors.split_at(split);
    let results = derivative(op, arguments, lower, true)?;
    let floats: Vec<Tensor<T>> = arguments.iter().filter_map(|tensor| tensor.downcast().ok()).collect();
    let upstream = upstream.iter().map(AnyTensor::downcast).collect::<tensor_core::Result<Vec<Tensor<T>>>>()?;
    if lower.is_empty() {
        let backward = || grad_with(&results[0], &upstream[0], &floats);
        // Only a pass that is not recorded runs as the one fused loop.
        return Ok(if is_differentiated { backward() } else { no_grad(backward) });
    }
    let terms = results.iter().zip(&upstream).map(|(result, gradient)| (result * gradient).sum(..));
    Ok(grad_or_zeros(&terms.reduce(|a, b| a + b).expect("there is a result"), &floats))
}
