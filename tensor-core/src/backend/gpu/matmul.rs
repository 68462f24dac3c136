//! Matrix products: by the vendor's library where there is one, and else by our own kernels.

use super::Gpu;
use super::call::Written;
use super::driver::GROUP;
use crate::backend::Array;
use crate::dtype::{DType, Kind};
use crate::error::Result;
use crate::layout::{Dims, Space, stretches_to};

/// The rows and columns of a tile of `tiled`.
const TILE: usize = 64;
/// A product that fills less than one part in this of its tiles goes to `thin`.
const LEAST_FILLED: usize = 12;

pub(super) fn matrix(array: &Array) -> [usize; 2] {
    *array.shape().last_chunk().expect("it holds matrices")
}

pub(super) fn matrix_strides(array: &Array) -> [usize; 2] {
    [1, 0].map(|back| array.layout().stride_from_end(back))
}

pub(super) fn is_half(dtype: DType) -> bool {
    matches!(dtype, DType::Float16 | DType::BFloat16)
}

pub(super) fn narrowed(x: &Array, axis: usize, start: usize, len: usize) -> Array {
    x.view(x.layout().slice(axis, start, len, 1))
}

/// `a · b + bias`. The factors are `[.., m, k]` and `[.., k, n]`, and the bias is `[n]`.
#[derive(Clone, Copy)]
pub(super) struct Product<'a> {
    pub factors: [&'a Array; 2],
    pub bias: Option<&'a Array>,
    /// That of the factors, or the one that they are summed in.
    pub result: DType,
    /// Whether factors of f32 may be rounded to the digits of an f16, which lets a card use its tensor cores.
    pub of_halves: bool,
    /// One f32 for each float8 factor.
    pub scales: Option<[&'a Array; 2]>,
    /// Whether the library adds it to what the result holds.
    pub accumulates: bool,
}

impl<'a> Product<'a> {
    pub fn new(factors: [&'a Array; 2]) -> Product<'a> {
        Product { factors, bias: None, result: factors[0].dtype(), of_halves: false, scales: None, accumulates: false }
    }
}

impl Gpu {
    /// `a · b + bias` as `[batch.., m, n]`, perhaps with gaps between its rows.
    pub fn matmul(&'static self, a: &Array, b: &Array, bias: Option<&Array>, batch: &[usize]) -> Result<Array> {
        self.multiply(&Product { bias, ..Product::new([a, b]) }, batch)
    }

    /// `a · b`, contiguous and in the dtype that it is summed in.
    pub fn matmul_widened(&'static self, a: &Array, b: &Array, batch: &[usize]) -> Result<Array> {
        self.multiply(&Product { result: a.dtype().compute(), ..Product::new([a, b]) }, batch)?.contiguous()
    }

    pub(super) fn multiply(&'static self, product: &Product, batch: &[usize]) -> Result<Array> {
        needs_driver!();
        let Product { factors: [a, b], bias, .. } = *product;
        let ([m, k], [_, n]) = (matrix(a), matrix(b));
        let whole = |matrix: [usize; 2]| -> Dims { batch.iter().copied().chain(matrix).collect() };
        assert!(stretches_to(a.shape(), &whole([m, k])) && stretches_to(b.shape(), &whole([k, n])));
        assert!(matrix(b)[0] == k && bias.is_none_or(|bias| bias.shape() == [n]) && a.dtype() == b.dtype());
        let count: usize = batch.iter().product();
        if count > 1 && b.numel() == k * n && a.numel() == count * m * k {
            // Against one matrix, the batch is more rows.
            let factors = [&a.reshape(&[count * m, k])?, &b.reshape(&[k, n])?];
            return self.multiply(&Product { factors, ..*product }, &[])?.reshape(&whole([m, n]));
        }
        let is_matvec = count == 1 && Gpu::suits_matvec(product);
        if !is_matvec && let Some(out) = self.library_matmul(product, batch)? {
            return out.reshape(&whole([m, n]));
        }
        let out = Array::on_gpu(self, Kind::of(product.result), &whole([m, n]))?;
        if is_matvec {
            self.half_matvec(product, &out)?;
        } else if out.numel() > 0 {
            self.portable_matmul(product, batch, &out)?;
        }
        Ok(out)
    }

    /// For any dtype and any strides.
    fn portable_matmul(&'static self, product: &Product, batch: &[usize], out: &Array) -> Result<()> {
        let (mut factors, count) = (product.factors.map(Array::clone), batch.iter().product());
        let ([m, k], [_, n]) = (matrix(&factors[0]), matrix(&factors[1]));
        let space_of =
            |factors: &[Array]| Space::of_layouts(batch, factors.iter().map(|factor| Some(factor.layout())), 2);
        // The kernels walk two batch axes.
        if space_of(&factors).sizes.len() > 2 {
            for factor in &mut factors {
                if space_of(std::slice::from_ref(factor)).sizes.len() > 1 {
                    *factor = factor.broadcast_to(&[batch, &matrix(factor)].concat())?.copied()?;
                }
            }
        }
        let mut space = space_of(&factors);
        assert!(space.sizes.len() <= 2);
        space.pad(2);
        let (bias, mut call) = (product.bias.map(Array::contiguous).transpose()?, self.call());
        call.out(out);
        for (i, factor) in factors.iter().enumerate() {
            call.input(factor).sizes([space.stride(1, i), space.stride(0, i)]).sizes(matrix_strides(factor));
        }
        call.input(bias.as_ref()).sizes([bias.is_some().into(), count, space.sizes[0], m, k, n]);
        let kernel = |name| Written { dtypes: [factors[0].dtype(), out.dtype()], ..Written::new(name, out.dtype()) };
        let tiles = m.div_ceil(TILE) * n.div_ceil(TILE);
        if m * n >= tiles * (TILE * TILE / LEAST_FILLED) {
            return call.run(kernel("tiled"), count * tiles * GROUP);
        }
        let lanes = (k / 16).next_power_of_two().min(if out.numel() < 1024 { GROUP } else { 32 });
        call.sizes([lanes]).run(kernel("thin"), out.numel() * lanes)
    }
}
