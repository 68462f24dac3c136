//! What users may pass to `slice` and `slice_assign`, and the part of a layout that it picks.

use super::{Axis, Dims, Layout};
use crate::error::{Result, bail};
use smallvec::{SmallVec, smallvec};
use std::ops::{Range, RangeFrom, RangeFull, RangeInclusive, RangeTo, RangeToInclusive};

/// What a slice keeps of one axis, as the user wrote it. Negative positions count from the end.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cut {
    /// One position, which must exist. The axis is removed.
    At(i128),
    /// Python's `start:end:step`, whose bounds are clamped to the axis.
    Range { start: i128, end: Option<i128>, step: i128 },
}

/// One cut for each of the first axes.
pub type Cuts = SmallVec<[Cut; 4]>;

/// Keeps every n-th position of a range in [`slice`](crate::Tensor::slice): `Step(1.., 2)` is Python's `1::2`.
///
/// The step must be positive. To reverse an axis, use [`flip`](crate::Tensor::flip).
#[doc(alias = "stride")]
#[derive(Clone, Copy, Debug)]
pub struct Step<R, S>(pub R, pub S);

/// In a [`slice`](crate::Tensor::slice) or an [`index`](crate::Tensor::index), all the axes that the other entries
/// leave: Python's `...`.
#[derive(Clone, Copy, Debug)]
pub struct Ellipsis;

/// In a [`slice`](crate::Tensor::slice) or an [`index`](crate::Tensor::index), a new axis of size 1: Python's `None`.
#[derive(Clone, Copy, Debug)]
pub struct NewAxis;

/// One entry of a slice, as the user wrote it.
#[derive(Clone, Copy)]
pub enum Entry {
    Cut(Cut),
    Ellipsis,
    NewAxis,
}

pub type Entries = SmallVec<[Entry; 4]>;

/// The cuts of `entries` for a tensor of `shape`, and the axes of the result that are new, in ascending order.
#[inline]
pub fn resolve(op: &str, entries: &[Entry], shape: &[usize]) -> Result<(Cuts, Dims)> {
    let (mut cuts, mut new, mut dropped, mut spread) = (Cuts::new(), Dims::new(), 0, false);
    for entry in entries {
        match *entry {
            Entry::Cut(cut) => {
                dropped += usize::from(matches!(cut, Cut::At(_)));
                cuts.push(cut);
            }
            Entry::NewAxis => new.push(cuts.len() - dropped + new.len()),
            Entry::Ellipsis if std::mem::replace(&mut spread, true) => {
                bail!(Index, "{op}: there may be only one `Ellipsis`")
            }
            Entry::Ellipsis => {
                let named = entries.iter().filter(|entry| matches!(entry, Entry::Cut(_))).count();
                cuts.extend(std::iter::repeat_n(Cut::ALL, shape.len().saturating_sub(named)));
            }
        }
    }
    Ok((cuts, new))
}

pub(super) mod sealed {
    pub trait Span {
        fn bounds(&self) -> (i128, Option<i128>);
    }

    pub trait Item {
        fn entry(&self) -> super::Entry;
    }

    pub trait Slices {
        fn entries(&self) -> super::Entries;
    }
}

/// What to keep of the first axes: an integer, a range, a [`Step`], [`Ellipsis`] or [`NewAxis`], or a tuple, array or
/// `Vec` of those.
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not slice a tensor; pass integers and ranges, as in `(0, 1.., Step(.., 2))`",
    note = "to index with a tensor, use `index` or `index_put`"
)]
pub trait Slices: sealed::Slices {}

#[diagnostic::do_not_recommend]
impl<S: sealed::Slices> Slices for S {}

/// The exclusive form of an inclusive end. An inclusive end of -1 is the end of the axis, and must not become 0.
fn after(last: i128) -> Option<i128> {
    (last != -1).then_some(last + 1)
}

macro_rules! spans {
    ($([$($generics:tt)*] $ty:ty, |$range:ident| $bounds:expr;)*) => {$(
        impl<$($generics)*> sealed::Span for $ty {
            #[inline]
            fn bounds(&self) -> (i128, Option<i128>) {
                let $range = self;
                $bounds
            }
        }

        impl<$($generics)*> sealed::Item for $ty {
            #[inline]
            fn entry(&self) -> Entry {
                let (start, end) = sealed::Span::bounds(self);
                Entry::Cut(Cut::Range { start, end, step: 1 })
            }
        }
    )*};
}
spans! {
    [] RangeFull, |_all| (0, None);
    [A: Axis] Range<A>, |range| (range.start.written(), Some(range.end.written()));
    [A: Axis] RangeFrom<A>, |range| (range.start.written(), None);
    [A: Axis] RangeTo<A>, |range| (0, Some(range.end.written()));
    [A: Axis] RangeInclusive<A>, |range| (range.start().written(), after(range.end().written()));
    [A: Axis] RangeToInclusive<A>, |range| (0, after(range.end.written()));
}

impl<A: Axis> sealed::Item for A {
    #[inline]
    fn entry(&self) -> Entry {
        Entry::Cut(Cut::At(self.written()))
    }
}

impl<R: sealed::Span, S: Axis> sealed::Item for Step<R, S> {
    #[inline]
    fn entry(&self) -> Entry {
        let (start, end) = self.0.bounds();
        Entry::Cut(Cut::Range { start, end, step: self.1.written() })
    }
}

impl sealed::Item for Ellipsis {
    fn entry(&self) -> Entry {
        Entry::Ellipsis
    }
}

impl sealed::Item for NewAxis {
    fn entry(&self) -> Entry {
        Entry::NewAxis
    }
}

macro_rules! lists {
    ($([$($generics:tt)*] $ty:ty, |$list:ident| $entries:expr;)*) => {$(
        impl<$($generics)*> sealed::Slices for $ty {
            #[inline]
            fn entries(&self) -> Entries {
                let $list = self;
                $entries
            }
        }
    )*};
}
lists! {
    [I: sealed::Item] I, |one| smallvec![one.entry()];
    [I: sealed::Item] &[I], |list| list.iter().map(I::entry).collect();
    [I: sealed::Item, const N: usize] [I; N], |list| list.iter().map(I::entry).collect();
    [I: sealed::Item] Vec<I>, |list| list.iter().map(I::entry).collect();
}

macro_rules! tuples {
    ($(($($name:ident $index:tt),*))*) => {
        lists!($([$($name: sealed::Item),*] ($($name,)*), |_tuple| smallvec![$(_tuple.$index.entry()),*];)*);
    };
}
tuples! {
    () (A 0) (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4) (A 0, B 1, C 2, D 3, E 4, F 5)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6) (A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7)
}

impl Cut {
    /// The whole axis.
    pub const ALL: Cut = Cut::Range { start: 0, end: None, step: 1 };

    /// This cut at `axis`, with all of the axes before it.
    pub fn along(self, axis: usize) -> Cuts {
        std::iter::repeat_n(Cut::ALL, axis).chain([self]).collect()
    }
}

impl Layout {
    /// The elements that `cuts` pick.
    pub fn cut(&self, op: &str, cuts: &[Cut]) -> Result<Layout> {
        let from = self.shape();
        if cuts.len() > from.len() {
            bail!(Index, "{op}: {} axes are indexed, but shape {from:?} has {}", cuts.len(), from.len());
        }
        let (mut shape, mut strides, mut offset) = (Dims::new(), Dims::new(), self.offset);
        for (axis, (&size, &stride)) in from.iter().zip(self.strides()).enumerate() {
            let size = size as i128;
            let place = |at: i128| (if at < 0 { at + size } else { at }).clamp(0, size) as usize;
            match cuts.get(axis).copied().unwrap_or(Cut::ALL) {
                Cut::At(at) if (-size..size).contains(&at) => offset += place(at) * stride,
                Cut::At(at) => bail!(Index, "{op}: index {at} is out of range for axis {axis} of shape {from:?}"),
                Cut::Range { step: step @ ..=0, .. } => {
                    bail!(Index, "{op}: the step along axis {axis} of shape {from:?} is {step}, but must be positive")
                }
                Cut::Range { start, end, step } => {
                    let (start, step) = (place(start), usize::try_from(step).unwrap_or(usize::MAX));
                    let len = place(end.unwrap_or(size)).saturating_sub(start).div_ceil(step);
                    offset += if len > 0 { start * stride } else { 0 };
                    shape.push(len);
                    strides.push(if len > 1 { stride * step } else { stride });
                }
            }
        }
        Layout::strided(shape, strides, offset)
    }

    /// The elements whose position along `b` is that along `a` plus `offset`, as a new last axis.
    pub fn diagonal(&self, offset: i128, a: usize, b: usize) -> Result<Layout> {
        let (skip_a, skip_b) = ((-offset).max(0), offset.max(0));
        let len = (self.shape[a] as i128 - skip_a).min(self.shape[b] as i128 - skip_b).max(0) as usize;
        let others = |dims: &Dims, last| {
            (0..dims.len()).filter(|&axis| axis != a && axis != b).map(|axis| dims[axis]).chain([last]).collect()
        };
        let skipped = if len > 0 { skip_a as usize * self.strides[a] + skip_b as usize * self.strides[b] } else { 0 };
        let stride = if len > 1 { self.strides[a] + self.strides[b] } else { 1 };
        Layout::strided(others(&self.shape, len), others(&self.strides, stride), self.offset + skipped)
    }
}
