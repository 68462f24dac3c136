//! ONNX's own activations and batch norm, which runtimes fuse into the convolution or product before them.
//!
//! `Sigmoid`, `Elu` and `Softplus` are left out: in ONNX Runtime they lose the digits of small results.

use super::builder::Symbol;
use super::cast::cast;
use super::proto::Attribute;
use crate::DType::{self, Float32, Float64};
use crate::backend::{Array, Kernel};
use crate::ir::{Map, Type};
use crate::jit::text::Text;
use crate::ops::elementwise::built_in;

/// Runtimes turn `(x - mean) * scale` into `x * scale - mean * scale`, whose rounding error grows with the last term.
const MOST_SHIFT: f64 = 32.0;

/// Whether `map` is our op `name`, and not a user's that is called the same.
pub(super) fn is_built_in(map: &Map, name: &str) -> bool {
    map.name == name && built_in(name, &map.inputs).is_some_and(|ours| Kernel::traced(ours).to_text() == map.to_text())
}

/// `None` if the op must be spelled out. `constants` has the value of each input that is one.
pub(super) fn lower<'a>(
    map: &Map,
    inputs: &[Symbol<'a>],
    types: &[&Type],
    constants: &[Option<&Array>],
) -> Option<Symbol<'a>> {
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
        ("standardise", Float32) => batch_norm(inputs, types[0], constants)?,
        _ => return None,
    };
    Some(cast(result, map.results[0]))
}

pub(super) fn finite_values(array: &Array) -> Option<Vec<f64>> {
    let values: Vec<f64> = array.cast(DType::Float64).and_then(|wide| wide.host()?.into_vec()).ok()?;
    values.iter().all(|value| value.is_finite()).then_some(values)
}

/// `(x - mean) * scale + bias`, with constants that hold one value, or one for each channel.
fn batch_norm<'a>(inputs: &[Symbol<'a>], from: &Type, constants: &[Option<&Array>]) -> Option<Symbol<'a>> {
    let channels = from.shape.get(1).copied().flatten().filter(|&channels| channels > 0)?;
    let by_channel = |input: usize| {
        let array = constants.get(input).copied().flatten().filter(|array| array.shape().len() + 1 == from.rank())?;
        let fits = array.numel() == array.shape()[0] && [1, channels].contains(&array.numel());
        finite_values(fits.then_some(array)?)
    };
    let (mean, scale, _) = (by_channel(1)?, by_channel(2)?, by_channel(3)?);
    let shifts = mean.iter().cycle().zip(scale.iter().cycle()).take(channels).map(|(mean, scale)| mean * scale);
    if inputs.len() != 4 || shifts.fold(0.0, |most, shift| shift.abs().max(most)) > MOST_SHIFT {
        return None;
    }
    let (x, builder) = (inputs[0].widen(), inputs[0].builder);
    let vector = |value: Symbol<'a>| value.widen().reshape(builder.ints(&[-1])).expand(builder.axes(&[channels]));
    let operands = [inputs[2], inputs[3], inputs[1], x.like(1)].map(vector);
    Some(x.op("BatchNormalization", &operands, vec![("epsilon", Attribute::Float(0.0))]))
}
