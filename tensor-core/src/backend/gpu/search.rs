//! The positions of extremes, places in a sorted table, histograms, and the places of true elements.

use super::Gpu;
use super::call::Written;
use super::driver::GROUP;
use super::reduce::{FOLDED, lanes_of_fold, three};
use crate::backend::{Array, Fold};
use crate::dtype::{DType, kind};
use crate::error::Result;

/// The fewest elements that a group counts, and the groups that a long vector is cut into.
const COUNTED: usize = 4096;
const GROUPS: usize = 1024;

impl Gpu {
    /// The first position of a NaN or else of the extreme, along the middle axis of an array that is not empty.
    pub fn positions(&'static self, extreme: Fold, x: &Array) -> Result<Array> {
        needs_driver!();
        let ([outer, mut len, inner], mut given) = (three(x), None::<Array>);
        let kernel = Written { variant: extreme.primitive().name(), ..Written::new("position", x.dtype()) };
        loop {
            let lanes = lanes_of_fold([outer, len, inner]);
            let (span, parts) = (lanes * FOLDED, len.div_ceil(lanes * FOLDED));
            let (out, mut call) = (Array::on_gpu(self, kind::<i64>(), &[outer, parts, inner])?, self.call());
            call.out(&out);
            if given.is_none() {
                call.input3(x)
            } else {
                call.input3_sparsely(x)
            };
            call.pointer(given.as_ref()).sizes([outer * inner, len, inner, parts, span, lanes, given.is_some().into()]);
            call.run(kernel, out.numel() * lanes)?;
            drop(call);
            if parts == 1 {
                return Ok(out);
            }
            (given, len) = (Some(out), parts);
        }
    }

    /// For each of `[rows, each, 1]`, its first or `last` place in the same row of `[rows, len, 1]`. Neither is empty.
    pub fn searchsorted(&'static self, table: &Array, values: &Array, last: bool) -> Result<Array> {
        let (out, len) = (Array::on_gpu(self, kind::<i64>(), values.shape())?, table.shape()[1]);
        (self.call().out(&out).input3(table).input3(values))
            .sizes([out.numel(), values.shape()[1], len, 1 << len.ilog2(), last.into()])
            .run(Written::new("searchsorted", table.dtype()), out.numel())?;
        Ok(out)
    }

    /// The coordinates of the true elements, as `[count, rank]`. It waits for the count.
    pub fn nonzero(&'static self, mask: &Array) -> Result<Array> {
        needs_driver!();
        let (len, shape) = (mask.numel(), mask.shape());
        if len == 0 {
            return Array::on_gpu(self, kind::<i64>(), &[0, shape.len()]);
        }
        let (line, span) = (mask.reshape(&[1, len, 1])?, len.div_ceil(GROUPS).next_multiple_of(COUNTED));
        let (parts, kernel) = (len.div_ceil(span), |name| Written::new(name, DType::Bool));
        let counts = Array::on_gpu(self, kind::<i64>(), &[1, parts, 1])?;
        self.call().out(&counts).input3(&line).sizes([len, span]).run(kernel("count_true"), parts * GROUP)?;
        let seen = if parts > 1 { self.running_counts(&counts)? } else { counts };
        let count = seen.view(seen.layout().slice(1, parts - 1, 1, 1)).host()?.data::<i64>()[0] as usize;
        let out = Array::on_gpu(self, kind::<i64>(), &[count, shape.len()])?;
        for (axis, &size) in shape.iter().enumerate().filter(|_| count > 0) {
            (self.call().out(&out).pointer(Some(&seen)).input3(&line))
                .sizes([len, span, shape.len(), axis, size, shape[axis + 1..].iter().product()])
                .run(kernel("coordinates"), parts * GROUP)?;
        }
        Ok(out)
    }

    /// How often each of `0..bins` occurs in a vector of integers.
    pub fn histogram(&'static self, values: &Array, bins: usize) -> Result<Array> {
        let (counts, len) = (Array::zeros_on(self.device, kind::<i64>(), &[bins])?, values.numel());
        let (line, span) = (values.around(0..1)?, len.div_ceil(GROUPS).clamp(COUNTED, 1 << 29));
        (self.call().out(&counts).input3(&line).sizes([len, span, bins]))
            .run(Written::new("histogram", values.dtype()), len.div_ceil(span) * GROUP)?;
        Ok(counts)
    }
}
