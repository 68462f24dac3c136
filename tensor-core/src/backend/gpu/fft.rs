//! Fourier transforms by cuFFT, which scales nothing itself.

use super::Gpu;
use super::call::Written;
use super::cuda::cufft::Problem;
use crate::backend::Array;
use crate::backend::fft::{Form, Transform};
use crate::dtype::{DType, Kind};
use crate::error::Result;

impl Gpu {
    /// As [`Transform::run`], or `None` if the host must do it.
    pub fn transform(&'static self, transform: Transform, rows: &Array) -> Result<Option<Array>> {
        let (Transform { form, len, .. }, part) = (transform, rows.dtype().part());
        let (is_double, (&given, batch)) = (part == DType::Float64, rows.shape().split_last().expect("it has an axis"));
        let complex = if is_double { DType::Complex128 } else { DType::Complex64 };
        let (from, to) = match form {
            Form::Forward | Form::Inverse => ((complex, len), (complex, len)),
            Form::FromReal => ((part, len), (complex, len / 2 + 1)),
            Form::ToReal => ((complex, len / 2 + 1), (part, len)),
        };
        assert!((rows.dtype(), given) == from && !part.is_narrow());
        let new = || Array::on_gpu(self, Kind::of(to.0), &[batch, &[to.1]].concat());
        if rows.numel() == 0 {
            return new().map(Some);
        }
        let Some(plan) = self.plan_transform(Problem { form, is_double, len, rows: rows.numel() / given })? else {
            return Ok(None);
        };
        // Even real rows must start where a complex number could.
        let is_aligned = (rows.layout().offset() * rows.dtype().size()).is_multiple_of(complex.size());
        let mut input = if is_aligned { rows.contiguous() } else { rows.copied() }?;
        if form == Form::ToReal {
            // cuFFT writes over this copy.
            let copy = Array::on_gpu(self, input.kind(), input.shape())?;
            self.scale_bins(transform, &input, &copy)?;
            input = copy;
        }
        let (result, workspace) = (new()?, self.allocate(plan.workspace)?);
        let (from, to) = (self.address(&input), self.address(&result));
        // SAFETY: the arrays have the plan's sizes, as asserted, and the input is our own where it is spoilt.
        self.library_call("cuFFT", &[&input], &[&result], || unsafe { plan.run(from, to, workspace.handle) })?;
        if form != Form::ToReal && (transform.scale, transform.paired) != (1.0, 1.0) {
            self.scale_bins(transform, &result, &result)?;
        }
        Ok(Some(result))
    }

    /// Both are contiguous, and `to` is a new array.
    fn scale_bins(&'static self, transform: Transform, from: &Array, to: &Array) -> Result<()> {
        let Transform { form, len, scale, paired } = transform;
        // They travel as the parts of one complex number.
        let factors = match [scale, scale * paired] {
            both if to.dtype() == DType::Complex128 => both.map(f64::to_bits),
            [single, paired] => [u64::from((single as f32).to_bits()) | u64::from((paired as f32).to_bits()) << 32, 0],
        };
        let sizes = [to.numel(), to.shape()[to.shape().len() - 1], len, usize::from(form == Form::ToReal)];
        self.call()
            .out(to)
            .input(from)
            .sizes(sizes)
            .words(factors)
            .run(Written::new("scale_bins", to.dtype()), to.numel())
    }
}
