//! Any parameter or gradient as f32 or f64 numbers, and back.

use crate::backend::{Array, Device};
use crate::dtype::Kind;
use crate::error::Result;
use crate::layout::Dims;
use crate::ops::elementwise::{apply_raw, eq, if_else};
use crate::tensor::Argument::{self, Borrowed, Owned};
use crate::tensor::Raw;

/// The dtype and shape that [`widen`] gives.
pub fn form(array: &Array) -> (&'static Kind, Dims) {
    let mut shape = Dims::from_slice(array.shape());
    shape.extend(array.dtype().is_complex().then_some(2));
    (Kind::of(array.dtype().part().compute()), shape)
}

/// A half type as f32, and a complex number as a last axis of two parts.
pub fn widen(array: &Array) -> Result<Array> {
    let (kind, shape) = form(array);
    if array.dtype().is_complex() { array.view_parts_as(kind, &shape) } else { array.cast(kind.dtype) }
}

/// Undoes [`widen`].
pub fn narrow(wide: &Array, kind: &'static Kind) -> Result<Array> {
    if kind.dtype.is_complex() {
        wide.view_parts_as(kind, &wide.shape()[..wide.shape().len() - 1])
    } else {
        wide.cast(kind.dtype)
    }
}

/// The f32 master copy of half-precision values, but for the elements that were set from outside since it was rounded.
pub fn with_outside_writes(master: &Array, values: &Array) -> Result<Array> {
    let (master, current) = (master.to(values.device())?, Raw::from(values.clone()));
    let rounded = narrow(&master, values.kind())?;
    let same = apply_raw(eq::kernels().at(values.dtype()), &mut [Owned(rounded.into()), Borrowed(&current)])?;
    let mut choice = [Owned(same), Owned(master.into()), Owned(widen(values)?.into())];
    Ok(apply_raw(if_else::kernel::<f32>(), &mut choice)?.array)
}

/// Copies the array unless an op can write its real numbers where they are, and fast. The op then needs no memory.
pub fn make_reusable(array: &mut Array) -> Result<()> {
    let takes_any_layout = array.device() != Device::Cpu && !array.dtype().is_complex();
    if !((takes_any_layout || array.fills_buffer()) && array.is_writable()) {
        *array = array.copied()?;
    }
    Ok(())
}

/// One number that is a tensor, in each dtype and on each device that has needed it.
pub struct Factor(Vec<Array>);

impl Factor {
    pub fn new(number: Array) -> Factor {
        Factor(vec![number])
    }

    /// In the dtype that an array of real numbers computes in, for an op on it.
    pub fn beside(&mut self, array: &Array) -> Result<Argument<'static>> {
        let (dtype, device) = (array.dtype().compute(), array.device());
        let fits = |own: &&Array| own.dtype() == dtype && [device, Device::Cpu].contains(&own.device());
        let own = match self.0.iter().find(fits) {
            Some(own) => own.clone(),
            None => {
                self.0.push(self.0[0].to(device)?.cast(dtype)?);
                self.0[self.0.len() - 1].clone()
            }
        };
        Ok(Owned(own.into()))
    }
}
