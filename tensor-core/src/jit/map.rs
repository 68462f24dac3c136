//! Runs a program's elementwise ops: by their kernel, or by their formula where the kernel is not at hand.

use super::op::UNNAMED;
use crate::backend::{Array, Input, Kernel, run_formula};
use crate::dtype::{Bits, DType};
use crate::error::{Result, bail};
use crate::ir::Map;
use crate::layout;
use crate::ops::elementwise::replay;
use crate::tensor::Raw;

pub(super) fn run(map: &Map, inputs: Vec<Array>) -> Result<Vec<Array>> {
    if let Some(kernel) = map.kernel {
        return call(Kernel::behind(kernel), inputs);
    }
    let shape = layout::broadcast(inputs.iter().map(Array::shape))?;
    if let Some(results) = run_formula(UNNAMED, map, &shape, &inputs)? {
        return Ok(results);
    }
    let values = replay(&map.formula, &|index| Raw::from(inputs[index].clone()).widened())?;
    let finish = |(value, &dtype): (Raw, &DType)| value.array.cast(dtype)?.broadcast_to(&shape)?.contiguous();
    values.into_iter().flatten().zip(&map.results).map(finish).collect()
}

fn call(kernel: &'static Kernel, mut arrays: Vec<Array>) -> Result<Vec<Array>> {
    let shape = layout::broadcast(arrays.iter().map(Array::shape))?;
    let mut inputs = Vec::new();
    for (array, kind) in arrays.iter_mut().zip(kernel.info.inputs) {
        inputs.push(match array.dtype() {
            dtype if dtype == kind.dtype => Input::Owned(array),
            DType::Float32 if kind.dtype.compute() == DType::Float32 && array.shape().is_empty() => {
                Input::Number(Bits::of(array.host()?.data::<f32>()[0]))
            }
            dtype => bail!(DType, "it got {dtype} in place of {}", kind.dtype),
        });
    }
    Ok(kernel.forward(&shape, &mut inputs, false, false)?.into_vec())
}
