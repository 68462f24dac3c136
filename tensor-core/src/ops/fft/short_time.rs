//! The short-time Fourier transform of real signals, and its inverse.

use super::transforms::{Spectrum, default_transform, from_real, to_real};
use crate::backend::fft::{Form, Frames};
use crate::backend::{Device, profile};
use crate::dtype::Float;
use crate::error::{OrPanic, Result, bail};
use crate::ops::working::WorkingFloat;
use crate::tensor::{Raw, Tensor, trace};
use std::panic::Location;

/// PyTorch's bound on the sum of the squared windows over a sample, below which that sample is lost.
const LEAST_OVERLAP: f64 = 1e-11;

/// The spectra of frames of `n_fft` samples that are `hop` apart, from `[.., samples]` to
/// `[.., n_fft / 2 + 1, frames]`.
///
/// Frame `t` is centred on sample `t * hop`, with the signal mirrored at its ends. A window that is shorter than
/// `n_fft` is centred among zeros. For other settings, see [`Stft`].
///
/// ```
/// use tensor_core::{fft, prelude::*};
///
/// let (audio, window) = (Tensor::<f32>::randn([1600]), fft::hann_window(400, true));
/// let spectra = fft::stft(&audio, 400, 160, &window);
/// assert_eq!(spectra.shape(), [201, 11]);
/// assert_close!(fft::istft(&spectra, 400, 160, &window), audio);
/// ```
///
/// # Panics
/// If the signal is too short to mirror, or the window is longer than a frame.
#[doc(alias = "spectrogram")]
#[track_caller]
pub fn stft<T: Float>(x: &Tensor<T>, n_fft: usize, hop: usize, window: &Tensor<T>) -> Tensor<Spectrum<T>> {
    Stft::new(n_fft, hop).forward(x, window)
}

/// The signal whose [`stft`] is closest to `spectra`, up to the centre of the last frame.
///
/// # Panics
/// If the windows leave a sample uncovered.
#[track_caller]
pub fn istft<T: Float>(spectra: &Tensor<Spectrum<T>>, n_fft: usize, hop: usize, window: &Tensor<T>) -> Tensor<T> {
    Stft::new(n_fft, hop).inverse(spectra, window)
}

/// [`stft`] and [`istft`] with settings.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Stft {
    n_fft: usize,
    hop: usize,
    center: bool,
    reflect: bool,
    normalized: bool,
    length: Option<usize>,
}

impl Stft {
    /// The default settings, for frames of `n_fft` samples that are `hop` apart.
    pub fn new(n_fft: usize, hop: usize) -> Stft {
        Stft { n_fft, hop, center: true, reflect: true, normalized: false, length: None }
    }

    /// Whether frame `t` is centred on sample `t * hop`, as by default, or starts there.
    pub fn center(self, center: bool) -> Stft {
        Stft { center, ..self }
    }

    /// Whether centred frames see the signal mirrored past its ends, as by default, or zeros.
    #[doc(alias = "pad_mode")]
    pub fn reflect(self, reflect: bool) -> Stft {
        Stft { reflect, ..self }
    }

    /// Whether the spectra are divided by `sqrt(n_fft)`. By default they are not.
    pub fn normalized(self, normalized: bool) -> Stft {
        Stft { normalized, ..self }
    }

    /// The samples that [`inverse`](Self::inverse) returns. Those past the last frame are zero.
    pub fn length(self, length: usize) -> Stft {
        Stft { length: Some(length), ..self }
    }

    /// [`stft`] with these settings.
    #[track_caller]
    pub fn forward<T: Float>(&self, x: &Tensor<T>, window: &Tensor<T>) -> Tensor<Spectrum<T>> {
        self.analyse::<WorkingFloat<T>>(&x.cast(), &window.cast()).or_panic().typed()
    }

    /// [`istft`] with these settings.
    #[track_caller]
    pub fn inverse<T: Float>(&self, spectra: &Tensor<Spectrum<T>>, window: &Tensor<T>) -> Tensor<T> {
        self.synthesise::<WorkingFloat<T>>(&spectra.raw, &window.cast()).or_panic().cast()
    }

    /// The samples before the signal in the first frame.
    fn margin(&self) -> usize {
        if self.center { self.n_fft / 2 } else { 0 }
    }

    fn gain(&self) -> f64 {
        if self.normalized { (self.n_fft as f64).sqrt().recip() } else { 1.0 }
    }

    /// The window, as long as a frame.
    #[track_caller]
    fn framed<T: Float>(&self, op: &str, window: &Tensor<T>) -> Result<Tensor<T>> {
        let Stft { n_fft, hop, .. } = *self;
        match *window.raw.shape() {
            _ if n_fft == 0 || hop == 0 => bail!(Value, "{op}: n_fft and hop must be positive, not {n_fft} and {hop}"),
            [len] if (1..=n_fft).contains(&len) => Ok(window.pad([(n_fft - len) / 2, (n_fft - len).div_ceil(2)], 0)),
            ref shape => bail!(Shape, "{op}: the window must have one axis of 1 to {n_fft} samples, not {shape:?}"),
        }
    }

    #[track_caller]
    fn analyse<T: Float>(&self, x: &Tensor<T>, window: &Tensor<T>) -> Result<Raw> {
        let _op = profile::op("stft");
        let (window, margin, shape) = (self.framed("stft", window)?, self.margin(), x.raw.shape());
        let least = if self.center && self.reflect { margin + 1 } else { self.n_fft - 2 * margin };
        if shape.last().is_none_or(|&samples| samples < least) {
            bail!(Shape, "stft: frames of {} need at least {least} samples, but the shape is {shape:?}", self.n_fft);
        }
        let padded = if self.reflect { x.pad_reflect([margin; 2]) } else { x.pad([margin; 2], 0) };
        let window = window * self.gain();
        Device::of([&padded.raw.array, &window.raw.array]).map_err(|error| error.within("stft"))?;
        if [&padded.raw, &window.raw].iter().all(|x| x.origin.is_none() && x.trace.is_none()) {
            let frames = Frames { hop: self.hop, window: &window.raw.array };
            let spectra = default_transform(Form::FromReal, self.n_fft).of_frames(&padded.raw.array, frames);
            if let Some(spectra) = spectra.map_err(|error| error.within("stft"))? {
                return Raw::from(spectra).transpose(-2, -1);
            }
        }
        let frames = padded.unfold(-1, self.n_fft, self.hop) * window;
        from_real("stft", &frames.raw, &[-1])?.transpose(-2, -1)
    }

    #[track_caller]
    fn synthesise<T: Float>(&self, spectra: &Raw, window: &Tensor<T>) -> Result<Tensor<T>> {
        for input in [spectra, &window.raw] {
            trace::refuse_traced(input, Location::caller(), "`istft` can't be part of a program");
        }
        let (window, margin, bins) = (self.framed("istft", window)?, self.margin(), self.n_fft / 2 + 1);
        let count = match *spectra.shape() {
            [.., found, count] if found == bins && count > 0 => count,
            ref shape => bail!(Shape, "istft: the spectra must be [.., {bins}, frames], with a frame, not {shape:?}"),
        };
        let Some(covered) = self.hop.checked_mul(count - 1).and_then(|start| start.checked_add(self.n_fft)) else {
            bail!(Shape, "istft: {count} frames that are {} apart are too many samples", self.hop)
        };
        let length = self.length.unwrap_or(covered - 2 * margin);
        let kept = length.min(covered - margin);
        let overlap = |frames: Tensor<T>| -> Result<Tensor<T>> {
            let sum = frames.raw.overlap_add(frames.raw.rank() - 2, covered, self.hop)?;
            Ok(sum.typed::<T>().narrow(-1, margin, kept))
        };
        let envelope = overlap(window.square().expand([count, self.n_fft]))?;
        if envelope.lt(LEAST_OVERLAP).any(..).item() {
            let sample = envelope.argmin(..).item();
            let cure = if margin == 0 && sample == 0 { "centre the frames" } else { "use a smaller hop" };
            bail!(Value, "istft: no window covers sample {sample} with a value that is not zero; {cure}");
        }
        let frames = to_real("istft", &spectra.transpose(-2, -1)?, self.n_fft, &[-1])?.typed::<T>();
        Ok((overlap(frames * (window / self.gain()))? / envelope).pad([0, length - kept], 0))
    }
}
