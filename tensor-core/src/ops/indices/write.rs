//! `index_put`, in place.

use super::entries::Pick;
use super::plan::Plan;
use crate::backend::{self, Index};
use crate::dtype::DType;
use crate::error::{Result, bail};
use crate::layout::{Dims, stretches_to};
use crate::tensor::{Argument, Backward, Op, Raw};
use std::ops::Range;

const OP: &str = "index_put";

impl Raw {
    /// If it `waits` for a GPU to check the index, then no error changes anything.
    #[track_caller]
    pub(super) fn index_put(&mut self, picks: &[Pick], source: Argument, waits: bool) -> Result<()> {
        let mut source = source.into_raw(OP, self.kind())?.into_owned();
        self.device().admit(&source.array).map_err(|error| error.within(OP))?;
        if let [Pick::Tensor(mask)] = picks
            && self.fills(mask, &source, waits)?
        {
            return Ok(());
        }
        let plan = Plan::new(OP, self, picks)?;
        let is_traced = |pick: &Pick| matches!(pick, Pick::Tensor(index) if index.trace.is_some());
        let traced = self.trace.is_some() || source.trace.is_some() || picks.iter().any(is_traced);
        let (axes, positions) = if traced { (0..self.rank(), plan.places(self)?) } else { plan.rows(self)? };
        let (whole, positions) = (self.shape(), positions.raw);
        let picked = [&whole[..axes.start], positions.shape(), &whole[axes.end..]].concat();
        // As in PyTorch, the source may have extra axes of size 1 in front.
        while source.rank() > picked.len() && source.shape()[0] == 1 {
            source = source.select(0, 0)?;
        }
        if !stretches_to(source.shape(), &picked) {
            let from = source.shape();
            bail!(Shape, "{OP}: shape {from:?} can't broadcast to {picked:?}, what is picked of shape {whole:?}");
        }
        let (source, kept) = (source.to(self.device())?, self.begin_write(OP)?);
        if waits {
            backend::settle(self.device())?;
        }
        if traced {
            let (source, places) = (source.expand_as(&positions)?.flatten(0, -1)?, positions.flatten(0, -1)?);
            *self = self.flatten(0, -1)?.scatter(OP, 0, &places, &source, false)?.reshape_as(self)?;
        } else {
            self.put_rows(axes, &positions, &source.expand(&picked)?).map_err(|error| error.within(OP))?;
        }
        self.end_write(kept);
        Ok(())
    }

    /// Writes one value under a mask, if nothing records that and the device needs no positions for it.
    #[track_caller]
    fn fills(&mut self, mask: &Raw, value: &Raw, waits: bool) -> Result<bool> {
        let is_plain = [&*self, mask, value].iter().all(|x| x.origin.is_none() && x.trace.is_none());
        if !(is_plain && mask.dtype() == DType::Bool && value.rank() == 0 && self.shape().starts_with(mask.shape())) {
            return Ok(false);
        }
        if waits {
            backend::settle(self.device())?;
        }
        backend::fill_where(&mut self.array, &mask.array, &value.array).map_err(|error| error.within(OP))
    }

    /// Becomes the result of the op, in its own memory if that is unshared. `positions` count through `axes`, and the
    /// source has their shape in place of those.
    #[track_caller]
    fn put_rows(&mut self, axes: Range<usize>, positions: &Raw, source: &Raw) -> Result<()> {
        let whole = Dims::from_slice(self.shape());
        let sizes = [&whole[..axes.start], &whole[axes.clone()], &whole[axes.end..]].map(|run| run.iter().product());
        let before = Raw { origin: self.origin.clone(), ..self.zeros_like()? };
        if source.array.numel() > 0 && self.array.numel() > 0 {
            let rows = source.array.around(axes.start..axes.start + positions.rank())?;
            backend::scatter(&mut self.array, sizes[1], Index::Rows(&positions.array.contiguous()?), &rows, false)?;
        }
        *self = Op::new(OP, &[&before, source]).finish(self.array.clone(), |save| {
            save.tensor(positions);
            let picked = Dims::from_slice(source.shape());
            move |back: &Backward| {
                back.each(|input| {
                    let mut grad = back.grad().clone();
                    if input == 1 {
                        return grad.reshape(&sizes)?.take(OP, 1, back.saved(0))?.reshape(&picked);
                    }
                    let zeros = Raw::zero(grad.kind())?.to(grad.device())?.expand(&picked)?;
                    grad.put_rows(axes.clone(), back.saved(0), &zeros).map(|()| grad)
                })
            }
        });
        Ok(())
    }
}
