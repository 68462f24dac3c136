//! Finding values among sorted ones: distinct values, places and membership.

use super::reduce::doublings;
use crate::backend::{Device, search};
use crate::dtype::{Element, Ordered};
use crate::error::OrPanic;
use crate::tensor::{Raw, Tensor, trace};

impl<T: Element> Tensor<T> {
    /// The distinct elements, in ascending order along one axis. Every NaN is distinct, and they come last.
    ///
    /// The gradient goes to the first of equal elements.
    #[track_caller]
    pub fn unique(&self) -> Tensor<T>
    where
        T: Ordered,
    {
        if self.raw.trace.is_none()
            && let Some(firsts) =
                search::first_occurrences(&self.raw.array).map_err(|error| error.within("unique")).or_panic()
        {
            return self.masked_select(&Raw::from(firsts).typed::<bool>()).sort(0).0;
        }
        let (sorted, _, starts) = self.runs();
        sorted.masked_select(&starts)
    }

    /// [`unique`](Self::unique), and how often each value occurs.
    #[doc(alias = "return_counts")]
    #[track_caller]
    pub fn unique_counts(&self) -> (Tensor<T>, Tensor<i64>)
    where
        T: Ordered,
    {
        let (sorted, _, starts) = self.runs();
        (sorted.masked_select(&starts), starts.pad([0, 1], true).nonzero().select(1, 0).diff(0))
    }

    /// [`unique`](Self::unique), and for each element the position of its value there.
    #[doc(alias = "return_inverse")]
    #[track_caller]
    pub fn unique_inverse(&self) -> (Tensor<T>, Tensor<i64>)
    where
        T: Ordered,
    {
        let (sorted, order, starts) = self.runs();
        (sorted.masked_select(&starts), order.scatter(0, &order, starts.cumsum(0) - 1).reshape_as(self))
    }

    /// All elements sorted, where they came from, and where a run of equal ones starts.
    #[track_caller]
    fn runs(&self) -> (Tensor<T>, Tensor<i64>, Tensor<bool>)
    where
        T: Ordered,
    {
        let (sorted, order) = self.flatten(0, -1).sort(0);
        let starts = Tensor::cat(&[order.slice(..1).ge(0), sorted.slice(1..).ne(sorted.slice(..-1))], 0);
        (sorted, order, starts)
    }

    /// For each of `values`, how many elements of this ascending vector are less: the first place where it could
    /// be inserted. A NaN goes to the end.
    ///
    /// With more axes, each row of `values` is looked up in the same row of this tensor.
    ///
    /// # Panics
    /// If this tensor has no axes, or has several and `values` has other leading ones.
    #[doc(alias = "bucketize")]
    #[track_caller]
    pub fn searchsorted(&self, values: &Tensor<T>) -> Tensor<i64>
    where
        T: Ordered,
    {
        self.bisect("searchsorted", values, false)
    }

    /// Like [`searchsorted`](Self::searchsorted), for the last such place.
    #[track_caller]
    pub fn searchsorted_right(&self, values: &Tensor<T>) -> Tensor<i64>
    where
        T: Ordered,
    {
        self.bisect("searchsorted_right", values, true)
    }

    /// Where an element equals one of `others`, which may have any shape.
    #[doc(alias = "in1d", alias = "is_in")]
    #[track_caller]
    pub fn isin(&self, others: &Tensor<T>) -> Tensor<bool>
    where
        T: Ordered,
    {
        let sorted = others.raw.detached().typed::<T>().flatten(0, -1).sort(0).0;
        let place = sorted.searchsorted(self).flatten(0, -1);
        let found = sorted.pad([0, 1], 0).index_select(0, &place).eq(self.flatten(0, -1));
        (found & place.lt(sorted.size_tensor(0))).reshape_as(self)
    }

    /// Where the device has no way of its own, all searches go in step, and each settles one bit of its answer at a time.
    #[track_caller]
    fn bisect(&self, op: &str, values: &Tensor<T>, right: bool) -> Tensor<i64>
    where
        T: Ordered,
    {
        let (shape, given) = (self.raw.shape(), values.raw.shape());
        let rows = match (shape, given) {
            ([_], _) => values.flatten(0, -1),
            ([outer @ .., _], [same @ .., _]) if outer == same => values.clone(),
            _ => panic!("{op}: shape {shape:?} must be one row, or have the leading axes of the values, {given:?}"),
        };
        Device::of([&self.raw.array, &values.raw.array]).map_err(|error| error.within(op)).or_panic();
        let rows = rows.to(self.device());
        if self.raw.trace.is_none()
            && values.raw.trace.is_none()
            && let Some(places) = search::searchsorted(&self.raw.array, &rows.raw.array, right)
                .map_err(|error| error.within(op))
                .or_panic()
        {
            return Raw::from(places).typed::<i64>().reshape_as(values);
        }
        let (axis, mut place) = (shape.len() - 1, rows.full_like_as::<i64>(0));
        let (len, table) = (self.raw.extent(axis).or_panic(), self.raw.detached().typed::<T>());
        // A program may meet an empty row, in which no position can be read.
        let table = if trace::is_free(&self.raw, axis) { table.pad([0, 1], 0) } else { table };
        for step in doublings(&self.raw, axis).rev() {
            let further = &place + step;
            let before = table.gather(-1, &(further.minimum(&len) - 1).clamp_min(0));
            place =
                (further.le(&len) & if right { before.le(&rows) } else { before.lt(&rows) }).if_else(further, place);
        }
        rows.is_nan().if_else(len, place).reshape_as(values)
    }
}
