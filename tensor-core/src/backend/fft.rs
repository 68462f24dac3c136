//! Fourier transforms of rows: by cuFFT where a device has it, and else on the host.

use super::{Array, cpu, profile};
use crate::error::Result;

/// A linear map of rows.
#[derive(Clone, Copy)]
pub struct Transform {
    pub form: Form,
    /// The length of the signal, which is not 0.
    pub len: usize,
    pub scale: f64,
    /// A further factor on each bin of a half spectrum that also stands for its mirror image.
    pub paired: f64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Forward,
    Inverse,
    /// From a real signal to the first `len / 2 + 1` bins.
    FromReal,
    /// The way back, which ignores the imaginary parts that a real signal can't have.
    ToReal,
}

/// Parts of a row that start `hop` apart, each multiplied by a window.
#[derive(Clone, Copy)]
pub struct Frames<'a> {
    pub hop: usize,
    pub window: &'a Array,
}

impl Transform {
    /// The map that takes the result's gradient to the input's.
    pub fn adjoint(self) -> Transform {
        match self.form {
            Form::Forward => Transform { form: Form::Inverse, ..self },
            Form::Inverse => Transform { form: Form::Forward, ..self },
            Form::FromReal => Transform { form: Form::ToReal, paired: self.paired / 2.0, ..self },
            Form::ToReal => Transform { form: Form::FromReal, paired: self.paired * 2.0, ..self },
        }
    }

    /// Maps the last axis of `rows`, which have the dtype and the length that the form takes.
    pub fn run(self, rows: &Array) -> Result<Array> {
        #[cfg(feature = "cuda")]
        if let Some(gpu) = rows.gpu()
            && let Some(result) = gpu.transform(self, rows)?
        {
            return Ok(result);
        }
        cpu::fft::run(self, rows.host()?, None)?.to(rows.device())
    }

    /// Maps each frame of each row of a real signal, and a new axis counts the frames. They overlap, so the signal is less
    /// to read and to download than they are. It gives `None` where it is better to make the frames and [`run`](Self::run).
    pub fn of_frames(self, signal: &Array, Frames { hop, window }: Frames) -> Result<Option<Array>> {
        #[cfg(feature = "cuda")]
        if signal.gpu().is_some_and(|gpu| gpu.has_cufft()) {
            return Ok(None);
        }
        let spectra = cpu::fft::run(self, signal.host()?, Some(Frames { hop, window: &window.host()? }))?;
        profile::ran("stft", [signal, &spectra]);
        spectra.to(signal.device()).map(Some)
    }
}
