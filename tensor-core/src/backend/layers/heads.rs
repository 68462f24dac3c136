//! The inputs of attention as views with the same leading axes, for kernels that know nothing of grouped heads.

use super::{Gradients, Job, sum_to};
use crate::backend::Array;
use crate::error::Result;
use crate::ir::Attention;
use crate::layout::Dims;

pub struct Heads {
    /// The queries, the keys and the values.
    pub inputs: [Array; 3],
    /// It broadcasts to the scores.
    pub bias: Option<Array>,
    /// They have the elements of the job's scores, in their order.
    pub scores: Dims,
    pub causal: Option<usize>,
    /// The shapes of the inputs before they were broadcast.
    unbroadcast: [Dims; 3],
    /// The shape of the job's result.
    result: Dims,
}

impl Heads {
    /// Grouped heads are split over two axes: the key's head, and the place among the query heads that share it.
    pub fn new(job: &Job) -> Result<Heads> {
        let (Attention { mut causal, .. }, mut scores) = job.attention();
        let (mut shapes, rank) = ([0, 1, 2].map(|i| Dims::from_slice(job.inputs[i].shape())), scores.len());
        let mut bias_shape = job.inputs.get(3).map(|bias| Dims::from_slice(bias.shape()));
        let result = [&scores[..rank - 1], &shapes[2][shapes[2].len() - 1..]].concat().into();
        if let Some([heads, sharing]) = Attention::grouped_heads(shapes.each_ref().map(|shape| &shape[..])) {
            // In a step of decoding, the queries of a group become the rows of one matrix, so its keys are read once.
            let as_rows = scores[rank - 2] == 1 && causal.is_none_or(|past| past + 1 >= scores[rank - 1]);
            let [query, key, value] = &mut shapes;
            for shape in [query, &mut scores].into_iter().chain(&mut bias_shape).filter(|shape| shape.len() >= 3) {
                let axis = shape.len() - 3;
                let parts = if shape[axis] == 1 { [1, 1] } else { [heads, sharing] };
                shape.drain(axis..=axis + usize::from(as_rows));
                shape.insert_from_slice(axis, &parts);
            }
            match as_rows {
                true => causal = None,
                false => [key, value].into_iter().for_each(|shape| shape.insert(shape.len() - 2, 1)),
            }
        }
        let [query, key, value] = [0, 1, 2].map(|i| {
            let whole = [&scores[..scores.len() - 2], &shapes[i][shapes[i].len() - 2..]].concat();
            job.inputs[i].reshape(&shapes[i])?.broadcast_to(&whole)
        });
        let bias = bias_shape.map(|shape| job.inputs[3].reshape(&shape)).transpose()?;
        Ok(Heads { inputs: [query?, key?, value?], bias, scores, causal, unbroadcast: shapes, result })
    }

    /// A result with a row for each query, in the job's shape.
    pub fn joined(&self, result: &Array) -> Result<Array> {
        result.reshape(&self.result)
    }

    /// The gradient of the job's result, with the leading axes of the inputs.
    pub fn split(&self, gradient: &Array) -> Result<Array> {
        gradient.reshape(&[&self.scores[..self.scores.len() - 1], &self.result[self.result.len() - 1..]].concat())
    }

    /// The gradients of the job's inputs, from those of these views.
    pub fn gradients(&self, job: &Job, of_views: &[Array; 3]) -> Result<Gradients> {
        job.each(&|i| {
            let whole = of_views[i].reshape(self.inputs[i].shape())?;
            sum_to(&whole, &self.unbroadcast[i])?.reshape(job.inputs[i].shape())
        })
    }
}
