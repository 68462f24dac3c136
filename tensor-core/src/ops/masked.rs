//! Ops whose size depends on which elements are true.

use super::pick::take;
use crate::backend::{Device, nonzero, profile};
use crate::dtype::{Element, Mask};
use crate::error::{OrPanic, Result};
use crate::ir::{Movement, Primitive};
use crate::layout::{self, Dims, Layout};
use crate::tensor::{Backward, Op, Raw, Tensor};

impl<T: Element> Tensor<T> {
    /// The elements where `mask` is true, in row-major order along one axis. The two broadcast together.
    #[doc(alias = "boolean_mask", alias = "extract")]
    #[track_caller]
    pub fn masked_select<M: Mask>(&self, mask: &Tensor<M>) -> Tensor<T> {
        self.try_masked_select(mask).or_panic()
    }

    /// [`masked_select`](Self::masked_select), or an error.
    #[track_caller]
    pub fn try_masked_select<M: Mask>(&self, mask: &Tensor<M>) -> Result<Tensor<T>> {
        Ok(self.raw.masked_select(&mask.raw)?.typed())
    }

    /// The positions of the elements that are not zero, in row-major order, with shape `[count, rank]`.
    /// NaN is not zero.
    #[doc(alias = "argwhere")]
    #[track_caller]
    pub fn nonzero(&self) -> Tensor<i64> {
        self.raw.nonzero().or_panic().typed()
    }
}

impl Raw {
    #[track_caller]
    pub(crate) fn masked_select(&self, mask: &Raw) -> Result<Raw> {
        let _op = profile::op("masked_select");
        let select = || -> Result<_> {
            let shape = layout::broadcast([self.shape(), mask.shape()].into_iter())?;
            // A mask that repeats along the last axes picks whole rows.
            let whole = mask.array.broadcast_to(&shape)?;
            let repeats = whole.unbroadcast()?.shape().iter().rev().take_while(|&&size| size == 1).count();
            let (axes, layout) = (0..shape.len() - repeats, whole.layout());
            let rows =
                Layout::strided(shape[axes.clone()].into(), layout.strides()[axes.clone()].into(), layout.offset())?;
            // A mask on the CPU is an index, and goes with any device.
            let device = if mask.array.is_readable() { self.device() } else { Device::of([&self.array, &mask.array])? };
            let positions = nonzero(&whole.view(rows.clone()).reshape(&[rows.numel()])?)?;
            let positions = positions.reshape(&[positions.numel()])?.to(device)?;
            let from = self.array.to(device)?.broadcast_to(&shape)?;
            let picked = take(&from, axes.clone(), positions.shape(), Some(&positions))?;
            Ok((picked.reshape(&[picked.numel()])?, positions, shape, axes))
        };
        let (result, positions, shape, axes) = select().map_err(|error| error.within("masked_select"))?;
        let primitive = || Primitive::Movement(Movement::MaskedSelect);
        Ok(Op::new("masked_select", &[self, mask]).traced_as(primitive).finish(result, |save| {
            save.tensor(&positions.into());
            let from = Dims::from_slice(self.shape());
            move |back: &Backward| {
                back.each(|_| back.grad().added_among(&shape, axes.clone(), back.saved(0))?.sum_to(&from))
            }
        }))
    }

    #[track_caller]
    pub(crate) fn nonzero(&self) -> Result<Raw> {
        let _op = profile::op("nonzero");
        let result = nonzero(&self.array).map_err(|error| error.within("nonzero"))?;
        Ok(Op::new("nonzero", &[self]).traced_as(|| Primitive::Movement(Movement::Nonzero)).finish_untracked(result))
    }
}
