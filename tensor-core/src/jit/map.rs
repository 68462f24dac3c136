//! Runs a program's ops that come from formulas: by their kernel, or as a routine where there is no kernel at hand.

use super::op::UNNAMED;
use crate::backend::{Array, Input, Kernel, Options, Routine};
use crate::dtype::{Bits, DType};
use crate::error::{Result, bail};
use crate::ir::Map;
use crate::layout;
use crate::ops::elementwise::primitive_kernel;

pub(super) fn run(map: &Map, mut arrays: Vec<Array>) -> Result<Vec<Array>> {
    if arrays.len() != map.inputs.len() {
        bail!(Format, "it got {} inputs in place of {}", arrays.len(), map.inputs.len());
    }
    let mut inputs = Vec::new();
    for (array, &wanted) in arrays.iter_mut().zip(&map.inputs) {
        inputs.push(match array.dtype() {
            dtype if dtype == wanted => Input::Owned(array),
            DType::Float32 if wanted.compute() == DType::Float32 && array.shape().is_empty() => {
                Input::Number(Bits::of(array.host()?.data::<f32>()[0]))
            }
            dtype => bail!(DType, "it got {dtype} in place of {wanted}"),
        });
    }
    let shapes = inputs.iter().map(|input| input.array().map_or(&[][..], Array::shape));
    let results = match map.kernel {
        Some(kernel) => Kernel::behind(kernel).forward(&layout::broadcast(shapes)?, &mut inputs, false, false),
        None => {
            let routine = Routine::of_map(map, primitive_kernel);
            routine.run(&routine.shape(shapes)?, &mut inputs, Options { reports: Some(UNNAMED), ..Options::default() })
        }
    };
    Ok(results?.into_vec())
}
