//! Brings the operands of resampling and of distances into the three axes that every back end takes.

use super::Job;
use crate::backend::Array;
use crate::error::Result;
use crate::ir::Layer;
use crate::layout::{self, Dims};

impl Job {
    /// Maps `x` along the job's axis, by its taps or by their transpose. `work` takes `[outer, size, inner]` and the
    /// new size.
    pub(in crate::backend) fn resampled(
        &self,
        x: &Array,
        transposed: bool,
        work: &dyn Fn(&Array, usize) -> Result<Array>,
    ) -> Result<Array> {
        let Layer::Resample { axis } = self.layer else { unreachable!("it resamples") };
        let mut shape = Dims::from_slice(x.shape());
        shape[axis] = if transposed { self.inputs[0].shape()[axis] } else { self.inputs[1].shape()[0] };
        work(&x.around(axis..axis + 1)?, shape[axis])?.reshape(&shape)
    }

    /// The batch axes of distances, and the two sets of points as `[batch, m, d]` and `[batch, n, d]`.
    pub(in crate::backend) fn points(&self) -> Result<(Dims, [Array; 2])> {
        let batch = layout::broadcast(self.inputs.iter().map(|x| &x.shape()[..x.shape().len() - 2]))?;
        let [points, others] = [&self.inputs[0], &self.inputs[1]].map(|x| {
            let matrix = &x.shape()[x.shape().len() - 2..];
            x.broadcast_to(&[&batch, matrix].concat())?.reshape(&[&[batch.iter().product()], matrix].concat())
        });
        Ok((batch, [points?, others?]))
    }

    /// `work` takes the [`points`](Self::points), and gives `[batch, m, n]`.
    pub(in crate::backend) fn distances(&self, work: &dyn Fn([&Array; 2]) -> Result<Array>) -> Result<Array> {
        let (batch, points) = self.points()?;
        let distances = work(points.each_ref())?;
        distances.reshape(&[&batch, &distances.shape()[1..]].concat())
    }
}
