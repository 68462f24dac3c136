//! Quantized weights, which stay packed on the device. Their blocks are contiguous.

use super::Gpu;
use super::call::Written;
use crate::backend::Array;
use crate::backend::quantized::slabs;
use crate::dtype::{DType, Kind, Quantization};
use crate::error::Result;

/// More rows of inputs than this share the work of unpacking the weights, and go to the matrix product.
const MOST_THIN: usize = 8;
/// The threads that share a result of `quantized_thin`.
const LANES: usize = 32;

fn kernel(name: &'static str, kind: Quantization) -> Written {
    Written { variant: kind.name(), ..Written::new(name, DType::Float32) }
}

impl Gpu {
    pub fn dequantize(&'static self, kind: Quantization, blocks: &Array, shape: &[usize]) -> Result<Array> {
        let out = Array::on_gpu(self, Kind::of(DType::Float32), shape)?;
        let sizes = [kind.block_len(), kind.block_size(), out.numel()];
        self.call().out(&out).input(blocks).sizes(sizes).run(kernel("dequantize", kind), out.numel())?;
        Ok(out)
    }

    /// `x` is contiguous too, and no size is 0.
    pub fn quantized_linear(
        &'static self,
        kind: Quantization,
        x: &Array,
        blocks: &Array,
        lens: [usize; 3],
    ) -> Result<Array> {
        needs_driver!();
        let ([m, k, n], rounded) = (lens, Array::on_gpu(self, x.kind(), x.shape())?);
        let spans = x.numel() / 32;
        self.call().out(&rounded).input(x).sizes([spans]).run(Written::new("round_inputs", DType::Float32), spans)?;
        let out = Array::on_gpu(self, x.kind(), &[m, n])?;
        if m <= MOST_THIN {
            let (sizes, thin) = ([kind.block_len(), kind.block_size(), m, k, n], kernel("quantized_thin", kind));
            self.call().out(&out).input(&rounded).input(blocks).sizes(sizes).run(thin, m * n * LANES)?;
            return Ok(out);
        }
        for (first, count) in slabs(n, k) {
            let weight = self.dequantize(kind, &blocks.view(blocks.layout().slice(0, first, count, 1)), &[count, k])?;
            let product = self.matmul(&rounded, &weight.transposed(), None, &[])?;
            if count == n {
                return Ok(product);
            }
            self.copy(&product, &out.view(out.layout().slice(1, first, count, 1)))?;
        }
        Ok(out)
    }
}
