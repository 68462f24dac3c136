//! Ops whose size depends on which elements are true.

use super::index::take;
use crate::backend::Array;
use crate::dtype::{DType, Element, Mask, kind};
use crate::error::{OrPanic, Result};
use crate::ir::{Movement, Primitive};
use crate::layout::{self, Dims};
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

/// The row-major positions of the elements that are not zero.
fn flat_positions(array: &Array) -> Result<Array> {
    let mask = array.cast(DType::Bool)?.contiguous()?;
    let mask = mask.data::<bool>();
    let mut positions = Array::zeros(kind::<i64>(), &[mask.iter().filter(|&&kept| kept).count()])?;
    let (to, mut found) = (positions.data_mut::<i64>().expect("the array is new"), 0);
    // Every position is written and only the kept ones stay, because a branch on a mask mispredicts.
    for (&kept, position) in mask.iter().zip(0..) {
        let Some(next) = to.get_mut(found) else { break };
        *next = position;
        found += usize::from(kept);
    }
    Ok(positions)
}

fn coordinates(array: &Array) -> Result<Array> {
    let (flat, shape) = (flat_positions(array)?, array.shape());
    if shape.len() == 1 {
        return flat.reshape(&[flat.numel(), 1]);
    }
    let mut result = Array::zeros(kind::<i64>(), &[flat.numel(), shape.len()])?;
    let rows = result.data_mut::<i64>().expect("the array is new").chunks_exact_mut(shape.len().max(1));
    for (row, &(mut rest)) in rows.zip(flat.data::<i64>()) {
        for (to, &size) in row.iter_mut().zip(shape).skip(1).rev() {
            (*to, rest) = (rest % size as i64, rest / size as i64);
        }
        row[0] = rest;
    }
    Ok(result)
}

impl Raw {
    #[track_caller]
    pub(crate) fn masked_select(&self, mask: &Raw) -> Result<Raw> {
        let select = || -> Result<_> {
            let shape = layout::broadcast([self.shape(), mask.shape()].into_iter())?;
            let (all, positions) =
                (self.array.broadcast_to(&shape)?, flat_positions(&mask.array.broadcast_to(&shape)?)?);
            Ok((take(&all.reshape(&[all.numel()])?, 0, &positions)?, positions, shape))
        };
        let (result, positions, shape) = select().map_err(|error| error.within("masked_select"))?;
        let primitive = || Primitive::Movement(Movement::MaskedSelect);
        Ok(Op::new("masked_select", &[self, mask]).traced_as(primitive).finish(result, |save| {
            save.tensor(&positions.into());
            let from = Dims::from_slice(self.shape());
            move |back: &Backward| {
                let zeros = Raw::zeros(back.grad().kind(), &[layout::count(&shape)?])?;
                back.each(|_| {
                    zeros.scatter("scatter", 0, back.saved(0), back.grad(), false)?.reshape(&shape)?.sum_to(&from)
                })
            }
        }))
    }

    #[track_caller]
    pub(crate) fn nonzero(&self) -> Result<Raw> {
        let result = coordinates(&self.array).map_err(|error| error.within("nonzero"))?;
        Ok(Op::new("nonzero", &[self]).traced_as(|| Primitive::Movement(Movement::Nonzero)).finish_untracked(result))
    }
}
