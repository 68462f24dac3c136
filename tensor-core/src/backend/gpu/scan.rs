//! Running sums, products and extremes, along the middle of three axes.
//!
//! Many lines take one launch. A few long ones are cut into parts and take three: the parts' totals, a scan of those,
//! and the parts again. So no group waits for another, which OpenCL could not promise to end.

use super::Gpu;
use super::call::Written;
use super::driver::GROUP;
use super::reduce::{most_lanes, three};
use crate::backend::{Array, Scan};
use crate::dtype::{DType, Kind, kind};
use crate::error::Result;

/// The groups that fill a card a few times over.
const GROUPS: usize = 2048;
/// A line of up to this many elements is one thread's, and one of up to this many tiles is not cut.
const SHORT: usize = 32;
const FEW_TILES: usize = 4;
/// The factors that one thread multiplies, unless there are so many lines that it takes a whole one.
const FACTORS: usize = 256;
const MANY_LINES: usize = 1 << 14;

/// How freely a scan may regroup its elements.
#[derive(Clone, Copy, PartialEq)]
enum Grouping {
    Any,
    /// Any, but in one launch.
    Uncut,
    /// Products of long runs could leave the range where the running product does not.
    ShortRuns,
}

#[derive(Clone, Copy)]
struct Method {
    variant: &'static str,
    grouping: Grouping,
    /// Whether it is an extreme, whose links are positions.
    has_places: bool,
}

impl Gpu {
    /// Takes a compute dtype, and keeps the running totals with as many digits as the device has.
    pub fn scan(&'static self, scan: Scan, x: &Array, reverse: bool) -> Result<Array> {
        let (variant, grouping) = match scan {
            Scan::Sum => ("add", Grouping::Any),
            Scan::Product => ("mul", Grouping::ShortRuns),
        };
        Ok(self.scanned(Method { variant, grouping, has_places: false }, x, None, reverse)?.0)
    }

    /// The running sums of a few thousand counts, in one launch.
    pub(super) fn running_counts(&'static self, counts: &Array) -> Result<Array> {
        Ok(self
            .scanned(Method { variant: "add", grouping: Grouping::Uncut, has_places: false }, counts, None, false)?
            .0)
    }

    /// The greatest or least element so far of a compute dtype, and its last position. A NaN beats all.
    pub fn running_extremes(&'static self, x: &Array, greatest: bool) -> Result<[Array; 2]> {
        let variant = if greatest { "maximum" } else { "minimum" };
        let (values, places) =
            self.scanned(Method { variant, grouping: Grouping::Any, has_places: true }, x, None, false)?;
        Ok([values, places.expect("an extreme has them")])
    }

    fn scanned(
        &'static self,
        method: Method,
        x: &Array,
        links: Option<&Array>,
        reverse: bool,
    ) -> Result<(Array, Option<Array>)> {
        needs_driver!();
        let ([outer, len, inner], Method { variant, grouping, has_places }) = (three(x), method);
        let out = Array::on_gpu(self, x.kind(), x.shape())?;
        let places = has_places.then(|| Array::on_gpu(self, kind::<i64>(), x.shape())).transpose()?;
        if x.numel() == 0 {
            return Ok((out, places));
        }
        let (lines, run) = (outer * inner, (32 / x.kind().size).min(8));
        let shares = len > SHORT && matches!(grouping, Grouping::Any | Grouping::Uncut);
        let lanes = if shares { len.div_ceil(run).next_power_of_two().min(most_lanes(inner)) } else { 1 };
        let (tile, room) = (lanes * run, GROUPS * GROUP / (lines * lanes));
        let span = match grouping {
            Grouping::Any if shares && len > FEW_TILES * tile && room >= 8 => len.div_ceil(room).next_multiple_of(tile),
            Grouping::ShortRuns if lines < MANY_LINES => FACTORS.min(len),
            _ => len,
        };
        let (parts, wide) = (len.div_ceil(span), if has_places { x.dtype() } else { self.widest(x.dtype()) });
        let pass = |totals: [Option<&Array>; 2], before: [Option<&Array>; 2]| {
            let (mut call, writes) = (self.call(), totals[0].is_none());
            call.out(writes.then_some(&out)).out(places.as_ref().filter(|_| writes)).out(totals[0]).out(totals[1]);
            call.input3(x).input3(links).pointer(before[0]).pointer(before[1]);
            call.sizes([
                lines,
                len,
                inner,
                parts,
                span,
                lanes,
                reverse.into(),
                links.is_some().into(),
                (!writes).into(),
            ]);
            call.run(Written { name: "scan", dtypes: [x.dtype(), wide], variant, join: "" }, lines * parts * lanes)
        };
        if parts == 1 {
            pass([None; 2], [None; 2])?;
        } else {
            let per_part = |dtype| Array::on_gpu(self, Kind::of(dtype), &[outer, parts, inner]);
            let (totals, total_links) = (per_part(wide)?, has_places.then(|| per_part(DType::Int64)).transpose()?);
            pass([Some(&totals), total_links.as_ref()], [None; 2])?;
            let (before, before_places) = self.scanned(method, &totals, total_links.as_ref(), false)?;
            pass([None; 2], [Some(&before), before_places.as_ref()])?;
        }
        Ok((out, places))
    }
}
