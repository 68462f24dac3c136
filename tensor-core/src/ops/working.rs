//! What ops that are composed of others share.

use super::index::passes;
use crate::backend::{Check, iota};
use crate::dtype::Element;
use crate::error::Result;
use crate::tensor::{Raw, Tensor, trace};

/// f32 for a half type, so that it is rounded only once, and else the float or complex dtype itself.
pub type Working<T> = <<T as Element>::Compute as Element>::AsDifferentiable;

/// [`Working`], known to be a float.
pub type WorkingFloat<T> = <<T as Element>::Compute as Element>::AsFloat;

impl Raw {
    /// `0..len`, on this tensor's device.
    pub(crate) fn positions(&self, op: &str, len: usize) -> Result<Tensor<i64>> {
        Ok(Raw::from(iota(self.device(), len, 0, 1).map_err(|error| error.within(op))?).typed())
    }

    /// The size of an axis. Unless it is free in a trace, it is on the CPU and so goes with any device.
    #[track_caller]
    pub(crate) fn extent(&self, axis: usize) -> Result<Tensor<i64>> {
        if trace::is_free(self, axis) {
            return Ok(self.size_tensor(axis as i128)?.typed());
        }
        Ok(Tensor::number(self.shape()[axis] as i64))
    }
}

impl<T: Element> Tensor<T> {
    /// With `count` new last axes.
    #[track_caller]
    pub(crate) fn with_trailing_axes(&self, count: usize) -> Tensor<T> {
        let mut result = self.clone();
        for _ in 0..count {
            result = result.unsqueeze(-1);
        }
        result
    }
}

impl Tensor<bool> {
    /// An error that states the `rule`, unless every element is true. A device raises it with the next read, and a
    /// program does not keep the check.
    #[track_caller]
    pub(crate) fn require(&self, op: &'static str, rule: &'static str) -> Result<()> {
        let is_broken = Raw::from(self.raw.array.clone()).typed::<bool>().all(..).logical_not().long();
        passes(&is_broken.raw.array, Check::Rule(rule).of(op), &[&self.raw]).map(drop).map_err(|error| error.within(op))
    }
}
