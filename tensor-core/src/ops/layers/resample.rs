//! What resizing and adaptive pooling share: each output along an axis is a weighted sum of a few inputs.

use crate::backend::{Device, iota, layers};
use crate::dtype::Float;
use crate::error::{Result, bail};
use crate::layout::Dims;
use crate::tensor::{Backward, Op, Raw, Tensor, trace};

/// How long an axis is to become.
#[derive(Clone, Copy, PartialEq)]
pub enum Length {
    Exactly(usize),
    /// Its length times this, rounded down.
    Times(f64),
}

/// An axis before and after. Its tensors are on the CPU, unless the axis is free in a trace.
pub struct Span {
    op: &'static str,
    x: Raw,
    axis: usize,
    /// The old length.
    pub size: Tensor<i64>,
    /// The new length.
    pub count: Tensor<i64>,
    /// `0..count`, as a column.
    pub outputs: Tensor<i64>,
}

impl Span {
    #[track_caller]
    pub fn new(op: &'static str, x: &Raw, axis: usize, length: Length) -> Result<Span> {
        let (size, old) = (x.extent(axis)?, x.shape()[axis]);
        let (new, factor) = match length {
            Length::Exactly(new) => (new, None),
            Length::Times(factor) => ((old as f64 * factor) as usize, Some(factor)),
        };
        if old == 0 || new == 0 {
            bail!(Shape, "{op}: axis {axis} can't go from {old} positions to {new}");
        }
        let mut span = Span { op, x: x.clone(), axis, count: Tensor::number(new as i64), outputs: size.clone(), size };
        span.outputs = match factor.filter(|_| span.is_free()) {
            None => Raw::from(iota(span.size.device(), new, 0, 1).map_err(|error| error.within(op))?).typed(),
            Some(factor) => {
                span.count = (span.size.double() * factor).long();
                span.below(&span.count, factor.ceil() as usize)?
            }
        }
        .unsqueeze(1);
        Ok(span)
    }

    pub fn is_free(&self) -> bool {
        self.size.raw.trace.is_some()
    }

    /// Whether the length stays, in every run.
    pub fn keeps_length(&self) -> bool {
        !self.is_free() && self.size.item() == self.count.item()
    }

    /// `0..end`, or up to `times` the old length if that is less.
    #[track_caller]
    pub fn below(&self, end: &Tensor<i64>, times: usize) -> Result<Tensor<i64>> {
        if !self.is_free() {
            return Ok(Raw::from(iota(
                Device::Cpu,
                (end.item() as usize).min(self.size.item() as usize * times),
                0,
                1,
            )?)
            .typed());
        }
        let all = self.x.arange_along(self.axis as i128)?.repeat_interleave(times, 0)?.typed::<i64>().arange_along(0);
        Ok(all.masked_select(&all.lt(end)))
    }

    /// The inputs at `positions`, whose axes take the place of this one.
    #[track_caller]
    pub fn take<F: Float>(&self, positions: &Tensor<i64>) -> Result<Tensor<F>> {
        Ok(self.x.take(self.op, self.axis as i128, &positions.clamp(0, &self.size - 1).raw)?.typed())
    }

    /// The positions of the windows of adaptive pooling, as `[count, taps]`, and where each window ends. Positions
    /// run on past that.
    #[track_caller]
    pub fn windows(&self) -> Result<(Tensor<i64>, Tensor<i64>)> {
        let Span { size, count, outputs, .. } = self;
        let (starts, ends) =
            ((outputs * size).floor_divide(count), ((outputs + 1) * size + count - 1).floor_divide(count));
        let taps = self.below(&(&ends - &starts).max(..), 1)?;
        Ok((starts + taps, ends))
    }

    /// The mean of each of the [`windows`](Self::windows).
    #[track_caller]
    pub fn averaged<F: Float>(&self) -> Result<Tensor<F>> {
        let (positions, ends) = self.windows()?;
        let inside = positions.lt(&ends).cast::<F>();
        self.weighted(&positions, &(&inside / inside.sum(crate::layout::Keep(1))))
    }

    /// Both tensors are `[count, taps]`. A position past an end reads the element there, and none is read whose weight
    /// is zero.
    #[track_caller]
    pub fn weighted<F: Float>(&self, positions: &Tensor<i64>, weights: &Tensor<F>) -> Result<Tensor<F>> {
        let Span { op, ref x, axis, .. } = *self;
        if x.trace.is_none() && x.device() == Device::Cpu && x.array.numel() > 0 {
            let taps = [&positions.clamp(0, &self.size - 1).raw, &weights.raw];
            return Ok(mapped(op, x, axis, taps, None).map_err(|error| error.within(op))?.typed());
        }
        let weights = weights.try_to(x.device())?.before(x.rank() - axis - 1);
        Ok((weights.ne(0).if_else(self.take::<F>(positions)?, 0) * weights).sum(axis + 1))
    }
}

/// The map by the CPU's kernel, or its transpose `back` to a length. Each is the other's gradient.
#[track_caller]
fn mapped(op: &'static str, x: &Raw, axis: usize, taps: [&Raw; 2], back: Option<usize>) -> Result<Raw> {
    let (kernel, mut shape) = (layers::resample([&x.array])?.expect("it is on the CPU"), Dims::from_slice(x.shape()));
    let size = std::mem::replace(&mut shape[axis], back.unwrap_or(taps[0].shape()[0]));
    let result =
        kernel([&x.array.around(axis..axis + 1)?, &taps[0].array, &taps[1].array], shape[axis], back.is_some())?;
    Ok(Op::new(op, &[x]).finish(result.reshape(&shape)?, |save| {
        taps.into_iter().for_each(|raw| _ = save.tensor(raw));
        let reverse = back.is_none().then_some(size);
        move |pass: &Backward| pass.each(|_| mapped(op, pass.grad(), axis, [pass.saved(0), pass.saved(1)], reverse))
    }))
}

/// Whether a trace may meet another size along one of the last axes.
pub fn has_free(x: &Raw, axes: usize) -> bool {
    (x.rank() - axes..x.rank()).any(|axis| trace::is_free(x, axis))
}

/// A setting with a number for each of `axes`, where one number stands for all.
pub fn each_axis(op: &str, name: &str, written: &[i128], axes: usize) -> Result<Dims> {
    match written.iter().map(|&size| usize::try_from(size).ok()).collect::<Option<Dims>>() {
        None => bail!(Value, "{op}: the {name} can't be negative, but it is {written:?}"),
        Some(sizes) if sizes.len() == axes => Ok(sizes),
        Some(sizes) if sizes.len() == 1 => Ok(Dims::from_elem(sizes[0], axes)),
        Some(_) => bail!(Value, "{op}: the {name} takes one number, or one for each of {axes} axes, not {written:?}"),
    }
}
