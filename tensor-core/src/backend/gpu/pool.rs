//! Max and average pooling. A thread makes one element of the result, so the gradients need no atomics.

use super::call::Written;
use crate::backend::Array;
use crate::backend::cpu::layers::pool::{Geometry, Kernels};
use crate::dtype::kind;
use crate::error::Result;
use crate::ir::Window;

pub static KERNELS: Kernels = Kernels {
    max,
    scatter: |geometry, values, places| slide("to_maxima", geometry, geometry.input, &[values, places], None, None),
    gather: |geometry, x, places| slide("from_maxima", geometry, geometry.output, &[x, places], None, None),
    average: |geometry, x, padding| slide("average_pool", geometry, geometry.output, &[x], None, Some(padding)),
    spread: |geometry, grad, padding| slide("spread", geometry, geometry.input, &[grad], None, Some(padding)),
};

fn max(geometry: &Geometry, x: &Array, _: bool) -> Result<[Array; 2]> {
    let places = Array::on_gpu(x.gpu().expect("it is on a device"), kind::<u32>(), &geometry.output)?;
    Ok([slide("max_pool", geometry, geometry.output, &[x], Some(&places), None)?, places])
}

fn slide(
    name: &'static str,
    &Geometry { window: Window { kernel, stride, padding, dilation, .. }, input, output }: &Geometry,
    shape: [usize; 4],
    inputs: &[&Array],
    places: Option<&Array>,
    count_padding: Option<bool>,
) -> Result<Array> {
    needs_driver!();
    let gpu = inputs[0].gpu().expect("it is on a device");
    let inputs = inputs.iter().map(|input| input.contiguous()).collect::<Result<Vec<_>>>()?;
    let out = Array::on_gpu(gpu, inputs[0].kind(), &shape)?;
    let mut call = gpu.call();
    [&out].into_iter().chain(places).for_each(|result| _ = call.out(result));
    inputs.iter().for_each(|input| _ = call.input(input));
    call.sizes([out.numel(), input[2], input[3], output[2], output[3]]);
    call.sizes([kernel, stride, padding, dilation].into_iter().flatten().chain(count_padding.map(usize::from)));
    call.run(Written::new(name, out.dtype()), out.numel())?;
    drop(call);
    Ok(out)
}
