//! An elementwise op whose results are the parts of one array.

use super::device::common;
use super::gpu::{Feed, Source};
use super::{Array, Kernel};
use crate::error::Result;
use crate::layout::{self, Dims};
use smallvec::SmallVec;

impl Kernel {
    /// The op's results, which have one dtype, at these places along a new `axis`. `None` where a back end can't write
    /// them there at once. The op must check no data.
    pub(crate) fn forward_stacked(
        &'static self,
        inputs: &[&Array],
        axis: usize,
        places: &[usize],
    ) -> Result<Option<Array>> {
        let Some(gpu) = common(inputs.iter().copied())? else { return Ok(None) };
        let (kinds, shape) = (self.info.results, layout::broadcast(inputs.iter().map(|input| input.shape()))?);
        assert!(kinds.iter().all(|kind| kind.dtype == kinds[0].dtype) && !self.info.signature.has_rows());
        assert!(inputs.iter().map(|input| input.dtype()).eq(self.info.inputs.iter().map(|kind| kind.dtype)));
        assert!(places.len() == kinds.len() && (0..kinds.len()).all(|place| places.contains(&place)));
        let mut whole = Dims::from_slice(&shape);
        whole.insert(axis, kinds.len());
        let stacked = Array::on_gpu(gpu, kinds[0], &whole)?;
        let part = |&place: &usize| stacked.view(stacked.layout().slice(axis, place, 1, 1)).reshape(&shape);
        let parts = places.iter().map(part).collect::<Result<SmallVec<[Array; 2]>>>()?;
        assert!(parts.iter().all(|part| part.buffer_id() == stacked.buffer_id()));
        let inputs = inputs.iter().map(|input| Feed::of(input)).collect::<Result<SmallVec<[_; 4]>>>()?;
        gpu.map(Source::Forward(self), &inputs, &SmallVec::<[_; 2]>::from_iter(&parts), None)?;
        Ok(Some(stacked))
    }
}
