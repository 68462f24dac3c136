//! An elementwise op on the pairs of an array's elements, whose two results are the pairs of another.

use super::device::common;
use super::gpu::{Feed, Source};
use super::{Array, Kernel};
use crate::error::Result;

impl Kernel {
    /// The pairs lie along the last axis, as neighbours if `interleaved` and else half the axis apart. The op takes a pair
    /// in the order of `sides` and then the `others`, and gives one in that order. It must check no data. `None` where a
    /// back end can't write both results at once.
    pub(crate) fn forward_on_pairs(
        &'static self,
        x: &Array,
        others: [&Array; 2],
        interleaved: bool,
        sides: [usize; 2],
    ) -> Result<Option<Array>> {
        let Some(gpu) = common([x, others[0], others[1]].into_iter())? else { return Ok(None) };
        let (info, axis) = (&self.info, x.shape().len() - 1);
        assert!(info.results.iter().map(|kind| kind.dtype).eq([x.dtype(); 2]) && !info.signature.has_rows());
        assert!(info.inputs.iter().map(|kind| kind.dtype).eq([x, x, others[0], others[1]].map(Array::dtype)));
        assert!(x.shape()[axis].is_multiple_of(2) && matches!(sides, [0, 1] | [1, 0]));
        let (result, pairs) = (Array::on_gpu(gpu, x.kind(), x.shape())?, x.shape()[axis] / 2);
        let (apart, step) = if interleaved { (1, 2) } else { (pairs, 1) };
        let [read, written] =
            [x, &result].map(|all| sides.map(|side| all.view(all.layout().slice(axis, side * apart, pairs, step))));
        let inputs = [Feed::Array(&read[0]), Feed::Array(&read[1]), Feed::of(others[0])?, Feed::of(others[1])?];
        gpu.map(Source::Forward(self), &inputs, &written.each_ref(), None)?;
        Ok(Some(result))
    }
}
