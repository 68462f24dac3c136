//! The products of attention, a block of queries at a time. The weights exist only for the block at hand.

use super::Gpu;
use super::call::Written;
use super::reduce::three;
use crate::backend::Array;
use crate::error::Result;

/// The queries of a block.
const QUERIES: usize = 128;

/// Turns a block's scores into weights, given the first query of the block. With the gradient of the weights, it also
/// gives that of the scores. Each is `[heads, queries, keys]`, and a pair that is hidden has -0.
pub type Weigh<'a> = &'a dyn Fn(usize, Array, Option<Array>) -> Result<Vec<Array>>;

/// Queries, keys and values on a GPU, none of them empty.
pub struct Blocks {
    gpu: &'static Gpu,
    /// Each is `[heads, rows, columns]`.
    inputs: [Array; 3],
    /// Query `i` sees the keys up to `i` plus this.
    causal: Option<usize>,
    of_halves: bool,
}

fn as_heads(x: &Array) -> Result<Array> {
    let rank = x.shape().len();
    x.around(rank - 2..rank - 1)
}

fn rows(x: &Array, first: usize, count: usize) -> Array {
    x.view(x.layout().slice(1, first, count, 1))
}

impl Blocks {
    /// The inputs have the same leading axes, and a compute dtype. They may have been widened from half types.
    pub fn new([query, key, value]: [&Array; 3], causal: Option<usize>, of_halves: bool) -> Result<Blocks> {
        let gpu = query.gpu().expect("it is on a device");
        Ok(Blocks { gpu, inputs: [as_heads(query)?, as_heads(key)?, as_heads(value)?], causal, of_halves })
    }

    /// The first query, the queries, and the keys that they see. The block that sees the most comes first.
    fn each(&self) -> impl Iterator<Item = [usize; 3]> {
        let (queries, keys) = (self.inputs[0].shape()[1], self.inputs[1].shape()[1]);
        (0..queries).step_by(QUERIES).rev().map(move |first| {
            let count = QUERIES.min(queries - first);
            [first, count, self.causal.map_or(keys, |past| keys.min(past + first + count))]
        })
    }

    fn product(&self, a: &Array, b: &Array) -> Result<Array> {
        self.gpu.product([a, b], None, &a.shape()[..1], self.of_halves)
    }

    /// Puts or adds `pairs · by` into `to`. A hidden pair counts for nothing, even against a NaN or an infinity.
    fn mix(&self, pairs: &Array, by: &Array, to: &Array, adds: bool) -> Result<()> {
        let (product, [_, m, k]) = (self.product(pairs, by)?, three(pairs));
        assert!(product.shape() == to.shape() && pairs.dtype() == to.dtype() && by.dtype() == to.dtype());
        (self.gpu.call().out(to).sizes([to.layout().offset(), to.layout().stride_from_end(2)]))
            .input(&product)
            .input3(pairs)
            .input3(by)
            .sizes([to.numel(), m, k, to.shape()[2], adds.into()])
            .run(Written::new("mend", to.dtype()), to.numel().div_ceil(4))
    }

    pub fn forward(&self, weigh: Weigh) -> Result<Array> {
        needs_driver!();
        let [query, key, value] = &self.inputs;
        let out = Array::on_gpu(self.gpu, query.kind(), &[query.shape()[0], query.shape()[1], value.shape()[2]])?;
        for [first, count, seen] in self.each() {
            let scores = self.product(&rows(query, first, count), &rows(key, 0, seen).transposed())?;
            self.mix(&weigh(first, scores, None)?[0], &rows(value, 0, seen), &rows(&out, first, count), false)?;
        }
        Ok(out)
    }

    /// The gradients of the queries, the keys and the values.
    pub fn backward(&self, weigh: Weigh, grad: &Array) -> Result<[Array; 3]> {
        needs_driver!();
        let ([query, key, value], grad) = (&self.inputs, as_heads(grad)?);
        let mut adds = self.each().next().is_some_and(|[.., seen]| seen < key.shape()[1]);
        let new = |like: &Array, zeros: bool| match zeros {
            true => Array::zeros_on(self.gpu.device, like.kind(), like.shape()),
            false => Array::on_gpu(self.gpu, like.kind(), like.shape()),
        };
        let results = [new(query, false)?, new(key, adds)?, new(value, adds)?];
        for [first, count, seen] in self.each() {
            let [query, grad, of_query] = [query, &grad, &results[0]].map(|x| rows(x, first, count));
            let [key, value, of_key, of_value] = [key, value, &results[1], &results[2]].map(|x| rows(x, 0, seen));
            let scores = self.product(&query, &key.transposed())?;
            let pairs = weigh(first, scores, Some(self.product(&grad, &value.transposed())?))?;
            self.mix(&pairs[0].transposed(), &grad, &of_value, adds)?;
            self.mix(&pairs[1], &key, &of_query, false)?;
            self.mix(&pairs[1].transposed(), &query, &of_key, adds)?;
            adds = true;
        }
        Ok(results)
    }
}
