//! ONNX's own activations, which runtimes fuse into the convolution or product before them.
//!
//! `Sigmoid`, `Elu` and `Softplus` are left out: in ONNX Runtime they lose the digits of small results.

use super::builder::Symbol;
use super::cast::cast;
use super::proto::Attribute;
use crate::DType::{self, Float32, Float64};
use crate::backend::{Array, Kernel};
use crate::ir::Map;
use crate::jit::text::Text;
use crate::ops::elementwise::built_in;

/// Whether `map` is our op `name`, and not a user's that is called the same.
pub(super) fn is_built_in(map: &Map, name: &str) -> bool {
    map.name == name && built_in(name, &map.inputs).is_some_and(|ours| Kernel::traced(ours).to_text() == map.to_text())
}

/// `None` if the op must be spelled out. `constants` has the value of each input that is one.
pub(super) fn lower<'a>(map: &Map, inputs: &[Symbol<'a>], constants: &[Option<&Array>]) -> Option<Symbol<'a>> {
    let x = || inputs[0].widen();
    let number = |input: usize| Some(finite_values(constants[input].filter(|array| array.shape().is_empty())?)?[0]);
    let result = match (map.name.as_str(), inputs[0].dtype.compute()) {
        (name, _) if !is_built_in(map, name) => return None,
        ("relu", Float32 | Float64) => x().unary("Relu"),
        ("gelu", Float32) => x().unary("Gelu"),
        ("gelu_tanh", Float32) => x().op("Gelu", &[], vec![("approximate", "tanh".into())]),
        ("leaky_relu", Float32) => {
            let slope = number(1)?;
            x().op("LeakyRelu", &[], vec![("alpha", Attribute::Float(slope as f32))])
        }
        // ONNX Runtime fails to load an f64 `Clip` that follows a `Relu`.
        ("clamp", Float32) if number(1)? <= number(2)? => {
            x().op("Clip", &[inputs[1].widen(), inputs[2].widen()], vec![])
        }
        _ => return None,
    };
    Some(cast(result, map.results[0]))
}

pub(super) fn finite_values(array: &Array) -> Option<Vec<f64>> {
    let values: Vec<f64> = array.cast(DType::Float64).and_then(|wide| wide.host()?.into_vec()).ok()?;
    values.iter().all(|value| value.is_finite()).then_some(values)
}
