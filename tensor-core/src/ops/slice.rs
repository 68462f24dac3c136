//! Views of a part of a tensor, and writes to one.

use super::view::distinct_axes;
use crate::backend::Array;
use crate::dtype::{Element, Kind};
use crate::error::{OrPanic, Result, bail};
use crate::ir::{Movement, Primitive, View};
use crate::layout::{Axis, Cut, Dims, Entry, Layout, Slices, axis_index, resolve, stretches_to};
use crate::tensor::{Argument, Backward, Gradients, Op, Operand, Raw, Tensor, argument};
use smallvec::smallvec;
use std::borrow::Cow;

impl<T: Element> Tensor<T> {
    /// A view of a part of the first axes, like Python's `x[-1, 1:, ::2]`.
    ///
    /// An integer picks one position and removes its axis. A range is clamped to the axis, and a
    /// [`Step`](crate::Step) thins one out. [`Ellipsis`](crate::Ellipsis) and [`NewAxis`](crate::NewAxis) are
    /// Python's `...` and `None`. Negative positions count from the end. Clippy takes a literal
    /// `1..-1` for an empty range: allow `clippy::reversed_empty_ranges` there.
    ///
    /// ```
    /// use tensor_core::prelude::*;
    ///
    /// let x = Tensor::<i32>::new([[0, 1, 2], [3, 4, 5]]);
    /// assert_eq!(x.slice((-1, 1..)).to_vec(), [4, 5]);
    /// assert_eq!(x.slice((.., Step(.., 2))).to_vec(), [0, 2, 3, 5]);
    /// ```
    #[doc(alias = "getitem", alias = "strided_slice")]
    #[track_caller]
    pub fn slice(&self, slices: impl Slices) -> Tensor<T> {
        self.try_slice(slices).or_panic()
    }

    /// [`slice`](Self::slice), or an error.
    #[track_caller]
    pub fn try_slice(&self, slices: impl Slices) -> Result<Tensor<T>> {
        Ok(self.raw.sliced("slice", &slices.entries())?.typed())
    }

    /// A view of one position of an axis, without that axis. A negative `index` counts from the end.
    #[track_caller]
    pub fn select(&self, axis: impl Axis, index: impl Axis) -> Tensor<T> {
        self.try_select(axis, index).or_panic()
    }

    /// [`select`](Self::select), or an error.
    #[track_caller]
    pub fn try_select(&self, axis: impl Axis, index: impl Axis) -> Result<Tensor<T>> {
        Ok(self.raw.select(axis.written(), index.written())?.typed())
    }

    /// A view of `len` positions of an axis. A negative `start` counts from the end.
    ///
    /// # Panics
    /// If they are not all there.
    #[track_caller]
    pub fn narrow(&self, axis: impl Axis, start: impl Axis, len: impl Axis) -> Tensor<T> {
        self.try_narrow(axis, start, len).or_panic()
    }

    /// [`narrow`](Self::narrow), or an error.
    #[track_caller]
    pub fn try_narrow(&self, axis: impl Axis, start: impl Axis, len: impl Axis) -> Result<Tensor<T>> {
        Ok(self.raw.narrow("narrow", axis.written(), start.written(), len.written())?.typed())
    }

    /// A view of the diagonal of axes `a` and `b`, which become one last axis.
    ///
    /// A positive `offset` moves it along `b`: above the main diagonal of a matrix.
    #[track_caller]
    pub fn diagonal(&self, offset: impl Axis, a: impl Axis, b: impl Axis) -> Tensor<T> {
        self.raw.diagonal(offset.written(), a.written(), b.written()).or_panic().typed()
    }

    /// Writes a number, or a tensor that broadcasts, to a [`slice`](Self::slice) of this tensor.
    ///
    /// The write is in place if nothing else shares the memory. Otherwise this tensor is copied first, so that
    /// no other changes: drop the views of a cache before writing to it again.
    ///
    /// # Panics
    /// If this is a tracked leaf, outside [`no_grad`](crate::no_grad).
    #[doc(alias = "setitem", alias = "slice_scatter", alias = "copy_", alias = "fill_")]
    #[track_caller]
    pub fn slice_assign(&mut self, slices: impl Slices, source: impl Operand<T>) {
        self.try_slice_assign(slices, source).or_panic();
    }

    /// [`slice_assign`](Self::slice_assign), or an error that leaves this tensor as it was.
    #[track_caller]
    pub fn try_slice_assign(&mut self, slices: impl Slices, source: impl Operand<T>) -> Result<()> {
        self.raw.slice_assign(&slices.entries(), argument(source))
    }
}

impl<'a> Argument<'a> {
    /// The tensor, or the number as one of `kind` with no axes.
    pub(super) fn into_raw(self, op: &str, kind: &'static Kind) -> Result<Cow<'a, Raw>> {
        Ok(match self {
            Argument::Borrowed(raw) => Cow::Borrowed(raw),
            Argument::Owned(raw) => Cow::Owned(raw),
            Argument::Number(number) => Cow::Owned(Raw::number(kind, number).map_err(|error| error.within(op))?),
        })
    }
}

/// A part of a tensor in which no element comes twice, for a backward pass.
#[derive(Clone)]
enum Window {
    Cuts(Vec<Cut>),
    Diagonal { offset: i128, a: usize, b: usize },
}

impl Window {
    fn of(&self, whole: &Layout) -> Result<Layout> {
        match *self {
            Window::Cuts(ref cuts) => whole.cut("slice", cuts),
            Window::Diagonal { offset, a, b } => whole.diagonal(offset, a, b),
        }
    }

    /// The gradient of a view: `part` added in this window to `sum`, in place, or else to zeros of `shape`.
    fn embed(&self, part: Raw, sum: Option<Raw>, shape: &[usize]) -> Result<Raw> {
        let (is_first, mut values) = (sum.is_none(), Raw::from(part.array.clone()));
        let zeros = |shape: &[usize]| Array::zeros_on(part.device(), part.kind(), shape);
        let mut whole = match (sum, part.array.channels_last_order().filter(|order| order.len() == shape.len())) {
            (Some(sum), _) => sum.to(part.device())?,
            (None, None) => zeros(shape)?.into(),
            (None, Some(order)) => {
                zeros(&Dims::from_iter(order.iter().map(|&axis| shape[axis])))?.unpermuted(&order).into()
            }
        };
        whole.array.make_writable()?;
        let region = self.of(whole.array.layout())?;
        if !is_first {
            values = Raw::from(whole.array.view(region.clone())).accumulate(values)?;
        }
        whole.array.write(&region, &values.array)?;
        Ok(Op::new("slice_backward", &[&part, &whole]).finish(whole.array.clone(), |_| {
            let window = self.clone();
            move |back: &Backward| {
                back.each(|input| match window {
                    _ if input == 1 => Ok(back.grad().clone()),
                    Window::Cuts(ref cuts) => back.grad().slice("slice", cuts),
                    Window::Diagonal { offset, a, b } => back.grad().diagonal(offset, a as i128, b as i128),
                })
            }
        }))
    }
}

impl Raw {
    #[track_caller]
    fn windowed(
        &self,
        op: &'static str,
        part: Layout,
        view: impl FnOnce() -> View,
        window: impl FnOnce() -> Window,
    ) -> Raw {
        Op::new(op, &[self]).traced_as(|| Primitive::View(view())).finish(self.array.view(part), |_| {
            let (window, from) = (window(), Dims::from_slice(self.shape()));
            move |back: &Backward| {
                let (own, shape) = (window.clone(), from.clone());
                back.edit_within(&from, |whole| window.of(whole), move |part, sum| own.embed(part, sum, &shape))?;
                Ok(Gradients::new())
            }
        })
    }

    #[track_caller]
    pub(crate) fn slice(&self, op: &'static str, cuts: &[Cut]) -> Result<Raw> {
        let part = self.array.layout().cut(op, cuts)?;
        Ok(self.windowed(op, part, || View::Slice(cuts.to_vec()), || Window::Cuts(cuts.to_vec())))
    }

    #[track_caller]
    pub(crate) fn sliced(&self, op: &'static str, entries: &[Entry]) -> Result<Raw> {
        let (cuts, new) = resolve(op, entries, self.shape())?;
        let mut part = self.slice(op, &cuts)?;
        for &axis in &new {
            part = part.unsqueeze(axis as i128)?;
        }
        Ok(part)
    }

    #[track_caller]
    pub(crate) fn select(&self, axis: i128, index: i128) -> Result<Raw> {
        self.slice("select", &Cut::At(index).along(axis_index("select", axis, self.shape())?))
    }

    #[track_caller]
    pub(crate) fn narrow(&self, op: &'static str, axis: i128, start: i128, len: i128) -> Result<Raw> {
        let shape = self.shape();
        let axis = axis_index(op, axis, shape)?;
        let size = shape[axis] as i128;
        let first = if start < 0 { start + size } else { start };
        if first < 0 || len < 0 || first + len > size {
            bail!(Index, "{op}: start {start} and length {len} are out of range for axis {axis} of shape {shape:?}");
        }
        let part = self.array.layout().slice(axis, first as usize, len as usize, 1);
        let window = || Window::Cuts(Cut::Range { start: first, end: Some(first + len), step: 1 }.along(axis).to_vec());
        Ok(self.windowed(op, part, || View::Narrow { axis, start, len: len as usize }, window))
    }

    #[track_caller]
    pub(crate) fn diagonal(&self, offset: i128, a: i128, b: i128) -> Result<Raw> {
        let axes = distinct_axes("diagonal", &[a, b], self.shape())?;
        let (a, b) = (axes[0], axes[1]);
        let part = self.array.layout().diagonal(offset, a, b)?;
        Ok(self.windowed("diagonal", part, || View::Diagonal { offset, a, b }, || Window::Diagonal { offset, a, b }))
    }

    #[track_caller]
    fn slice_assign(&mut self, entries: &[Entry], source: Argument) -> Result<()> {
        let mut source = source.into_raw("slice_assign", self.kind())?;
        let (cuts, new) = &resolve("slice_assign", entries, self.shape())?;
        let part = self.array.layout().cut("slice_assign", cuts)?;
        // The source gives up the axes that meet new ones.
        for back in new.iter().map(|axis| part.shape().len() + new.len() - axis) {
            match source.rank().checked_sub(back) {
                Some(axis) if source.shape()[axis] == 1 => source = Cow::Owned(source.squeeze(axis as i128)?),
                Some(_) => bail!(Shape, "slice_assign: shape {:?} can't broadcast to a `NewAxis`", source.shape()),
                None => {}
            }
        }
        // As in PyTorch, the source may have extra axes of size 1 in front.
        let (extra, rest) = source.shape().split_at(source.rank().saturating_sub(part.shape().len()));
        if extra.iter().all(|&size| size == 1) && stretches_to(rest, part.shape()) {
            for _ in 0..extra.len() {
                source = Cow::Owned(source.squeeze(0)?);
            }
        }
        let kept = self.begin_write("slice_assign")?;
        self.assign_slice(cuts, &source)?;
        self.end_write(kept);
        Ok(())
    }

    /// Becomes the result of the op, in its own memory if that is unshared. An error changes nothing.
    #[track_caller]
    pub(crate) fn assign_slice(&mut self, cuts: &[Cut], source: &Raw) -> Result<()> {
        const OP: &str = "slice_assign";
        let mut part = self.array.layout().cut(OP, cuts)?;
        if !stretches_to(source.shape(), part.shape()) {
            let (from, to, whole) = (source.shape(), part.shape(), self.shape());
            bail!(Shape, "{OP}: shape {from:?} can't broadcast to {to:?}, the slice of shape {whole:?}");
        }
        self.device().admit(&source.array).map_err(|error| error.within(OP))?;
        // A trace may keep the old elements as a constant. A graph needs only their place in it.
        let before = match (&self.origin, &source.origin) {
            _ if self.trace.is_some() || source.trace.is_some() => Some(self.clone()),
            (None, None) => None,
            (origin, _) => Some(Raw { origin: origin.clone(), ..self.zeros_like()? }),
        };
        if part.numel() > 0 {
            if !self.array.is_writable() {
                self.array = self.array.copied().map_err(|error| error.within(OP))?;
                part = self.array.layout().cut(OP, cuts)?;
            }
            self.array.write(&part, &source.array).map_err(|error| error.within(OP))?;
        }
        let Some(before) = before else { return Ok(()) };
        let primitive = || Primitive::Movement(Movement::SliceAssign(cuts.to_vec()));
        *self = Op::new(OP, &[&before, source]).traced_as(primitive).finish(self.array.clone(), |_| {
            let (cuts, from) = (cuts.to_vec(), Dims::from_slice(source.shape()));
            move |back: &Backward| {
                let mut of_source = back.needs(1).then(|| back.grad().slice(OP, &cuts)?.sum_to(&from)).transpose()?;
                // As a view it would keep the whole from being written in place.
                if let Some(part) =
                    of_source.as_mut().filter(|part| part.array.buffer_id() == back.grad().array.buffer_id())
                {
                    part.array = part.array.copied()?;
                }
                let cuts = cuts.clone();
                back.edit(move |mut grad, sum| {
                    grad.assign_slice(&cuts, &Raw::zero(grad.kind())?)?;
                    if let Some(sum) = sum { sum.accumulate(grad) } else { Ok(grad) }
                });
                Ok(smallvec![None, of_source])
            }
        });
        Ok(())
    }
}
