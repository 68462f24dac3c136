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
        Some(kernel) => Kernel::from_handle(kernel).forward(&layout::broadcast(shapes)?, &mut inputs, false, false),
        None => {
            let routine = Routine::of_map(map, primitive_kernel);
            routine.run(&routine.shape(shapes)?, &mut inputs, Options { reports: Some(UNNAMED), ..Options::default() })
        }
    };
    Ok(results?.into_vec())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::jit::text::{Text, Words};
    use crate::ops::elementwise::{FORMER_NAMES, built_in};

    #[test]
    fn a_renamed_op_gets_its_loops_back() {
        for &(former, now) in FORMER_NAMES {
            let with_mask = vec![DType::Float32, DType::Bool, DType::Float32];
            let mut signatures = (1..8).map(|inputs| vec![DType::Float32; inputs]).chain([with_mask]);
            let kernel = signatures.find_map(|inputs| built_in(now, &inputs)).expect(now);
            let text = Map { name: former.into(), ..kernel.traced() }.to_text();
            let loaded: Map = Words::new(&text).read().unwrap();
            assert!(std::ptr::eq(Kernel::from_handle(loaded.kernel.expect(former)), kernel));
        }
    }
}
