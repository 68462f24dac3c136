//! Matrix products: by the vendor's library where there is one, and else by our own kernels.

use super::Gpu;
use super::call::Written;
use super::driver::{GROUP, Gemm, Matrices};
use crate::backend::Array;
use crate::error::Result;
use crate::layout::Space;
use crate::layout::{Dims, stretches_to};

/// The rows and columns of a tile of `tiled`.
const TILE: usize = 64;
/// A product that fills less than one part in this of its tiles goes to `thin`.
const LEAST_FILLED: usize = 12;

fn matrix(array: &Array) -> [usize; 2] {
    *array.shape().last_chunk().expect("it holds matrices")
}

fn matrix_strides(array: &Array) -> [usize; 2] {
    [1, 0].map(|back| array.layout().stride_from_end(back))
}

/// Whether a library can read the matrices by columns or by rows, and how far apart those are.
fn leading(array: &Array) -> Option<(bool, usize)> {
    let ([rows, columns], [down, across]) = (matrix(array), matrix_strides(array));
    let dense = |[len, step]: [usize; 2], [lines, apart]: [usize; 2]| {
        let apart = if lines == 1 { len } else { apart };
        ((len == 1 || step == 1) && apart >= len && i32::try_from(apart).is_ok()).then_some(apart)
    };
    let by_rows = dense([columns, across], [rows, down]).map(|apart| (false, apart));
    by_rows.or_else(|| dense([rows, down], [columns, across]).map(|apart| (true, apart)))
}

impl Gpu {
    /// `a · b + bias` as `[batch.., m, n]`. The factors are `[.., m, k]` and `[.., k, n]`, and the bias is `[n]`.
    pub fn matmul(&'static self, a: &Array, b: &Array, bias: Option<&Array>, batch: &[usize]) -> Result<Array> {
        self.product([a, b], bias, batch, false)
    }

    /// [`matmul`](Self::matmul). Factors that are `of_halves` may be rounded to the digits of an f16, which lets a card
    /// use its matrix units.
    pub fn product(
        &'static self,
        [a, b]: [&Array; 2],
        bias: Option<&Array>,
        batch: &[usize],
        of_halves: bool,
    ) -> Result<Array> {
        needs_driver!();
        let ([m, k], [_, n]) = (matrix(a), matrix(b));
        let whole = |matrix: [usize; 2]| -> Dims { batch.iter().copied().chain(matrix).collect() };
        assert!(stretches_to(a.shape(), &whole([m, k])) && stretches_to(b.shape(), &whole([k, n])));
        assert!(matrix(b)[0] == k && bias.is_none_or(|bias| bias.shape() == [n]));
        let count: usize = batch.iter().product();
        if count > 1 && b.numel() == k * n && a.numel() == count * m * k {
            // Against one matrix, the batch is more rows.
            let factors = [&a.reshape(&[count * m, k])?, &b.reshape(&[k, n])?];
            return self.product(factors, bias, &[], of_halves)?.reshape(&whole([m, n]));
        }
        let out = Array::on_gpu(self, a.kind(), &whole([m, n]))?;
        if out.numel() == 0 {
            return Ok(out);
        }
        let fits = [m, k, n, count].iter().all(|&size| size > 0 && i32::try_from(size).is_ok());
        let by_library = fits && self.driver.has_gemm(a.dtype());
        let (mut factors, most) = ([a.clone(), b.clone()], if by_library { 1 } else { 2 });
        for factor in &mut factors {
            if by_library && leading(factor).is_none() {
                *factor = factor.copied()?;
            }
        }
        let walk_of =
            |factors: &[Array]| Space::of_layouts(batch, factors.iter().map(|factor| Some(factor.layout())), 2);
        if walk_of(&factors).sizes.len() > most {
            for factor in &mut factors {
                if walk_of(std::slice::from_ref(factor)).sizes.len() > 1 {
                    *factor = factor.broadcast_to(&whole(matrix(factor)))?.copied()?;
                }
            }
        }
        let mut walk = walk_of(&factors);
        assert!(walk.sizes.len() <= most);
        if by_library {
            self.gemm(&factors, &walk, bias, &out, of_halves)?;
            return Ok(out);
        }
        walk.pad(2);
        let (bias, mut call) = (bias.map(Array::contiguous).transpose()?, self.call());
        call.out(&out);
        for (k, factor) in factors.iter().enumerate() {
            call.input(factor).sizes([walk.stride(1, k), walk.stride(0, k)]).sizes(matrix_strides(factor));
        }
        call.input(bias.as_ref()).sizes([bias.is_some().into(), count, walk.sizes[0], m, k, n]);
        let tiles = m.div_ceil(TILE) * n.div_ceil(TILE);
        if m * n >= tiles * (TILE * TILE / LEAST_FILLED) {
            call.run(Written::new("tiled", a.dtype()), count * tiles * GROUP)?;
        } else {
            let lanes = (k / 16).next_power_of_two().min(if out.numel() < 1024 { GROUP } else { 32 });
            call.sizes([lanes]).run(Written::new("thin", a.dtype()), out.numel() * lanes)?;
        }
        drop(call);
        Ok(out)
    }

    fn gemm(
        &'static self,
        factors: &[Array; 2],
        walk: &Space,
        bias: Option<&Array>,
        out: &Array,
        of_halves: bool,
    ) -> Result<()> {
        if let Some(bias) = bias {
            self.copy(bias, out)?;
        }
        let matrices = |i: usize| {
            let (factor, apart) = (&factors[i], walk.stride(0, i));
            let (by_columns, leading) = leading(factor).expect("any other factor was copied");
            Matrices {
                memory: self.memory_of(factor).handle,
                offset: factor.layout().offset(),
                by_columns,
                leading,
                apart,
            }
        };
        let ([m, k], [_, n], result) = (matrix(&factors[0]), matrix(&factors[1]), self.memory_of(out));
        let gemm = Gemm {
            dtype: out.dtype(),
            batch: walk.sizes[0],
            sizes: [m, k, n],
            factors: [0, 1].map(matrices),
            result: result.handle,
            adds: bias.is_some(),
            of_halves,
        };
        // SAFETY: the matrices are those of live arrays, and the caller has checked the sizes.
        self.library_call("cuBLAS", &[&factors[0], &factors[1]], &[out], || unsafe { self.driver.gemm(&gemm) })
    }
}
