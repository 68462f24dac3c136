//! From a WAV file to Whisper's log-mel spectrograms.

use crate::Result;
use std::io::ErrorKind;
use std::path::Path;
use symphonia::core::errors::Error;
use symphonia::core::formats::TrackType;
use symphonia::core::io::MediaSourceStream;
use tensor_core::{fft, prelude::*};

/// The samples in a second, as the model hears them.
const RATE: usize = 16_000;
/// How much it hears at once.
const SECONDS: usize = 30;
const FRAME: usize = 400;
const HOP: usize = 160;
pub const FRAMES: usize = SECONDS * RATE / HOP;

/// The mean of a file's channels, from -1 to 1.
pub struct Recording {
    samples: Vec<f32>,
    rate: usize,
}

impl Recording {
    pub fn read(path: &Path) -> Result<Recording> {
        let stream = MediaSourceStream::new(Box::new(std::fs::File::open(path)?), Default::default());
        let file =
            symphonia::default::get_probe().probe(&Default::default(), stream, Default::default(), Default::default());
        let mut file = file.map_err(|error| format!("it can't be read as a WAV file: {error}"))?;
        let track = file.default_track(TrackType::Audio).and_then(|track| track.codec_params.as_ref()?.audio());
        let track = track.ok_or("it holds no audio")?;
        let rate = match track.sample_rate.unwrap_or(0) {
            rate @ 1_000..=768_000 => rate as usize,
            rate => return Err(format!("it has {rate} samples a second, but 1,000 to 768,000 are supported").into()),
        };
        let mut decoder = symphonia::default::get_codecs().make_audio_decoder(track, &Default::default())?;
        let (mut samples, mut frames) = (Vec::new(), Vec::<f32>::new());
        loop {
            let decoded = match file.next_packet() {
                Ok(Some(packet)) => decoder.decode(&packet)?,
                Ok(None) => break,
                // A recorder that writes to a pipe can't go back to put the length in the header.
                Err(Error::IoError(error)) if error.kind() == ErrorKind::UnexpectedEof => break,
                Err(error) => return Err(error.into()),
            };
            let channels = decoded.spec().channels().count().max(1);
            decoded.copy_to_vec_interleaved(&mut frames);
            samples.extend(frames.chunks(channels).map(|frame| frame.iter().sum::<f32>() / channels as f32));
        }
        match samples.iter().position(|sample| !sample.is_finite()) {
            _ if samples.is_empty() => Err("it holds no samples".into()),
            Some(at) => Err(format!("sample {at} is not a finite number").into()),
            None => Ok(Recording { samples, rate }),
        }
    }

    /// Where a window that starts with `samples` ends: after the quietest tenth of a second of its last five seconds, since a
    /// word that is cut in two is lost.
    fn window_len(&self, samples: &[f32]) -> usize {
        let (most, tenth) = (SECONDS * self.rate, self.rate / 10);
        if samples.len() <= most {
            return samples.len();
        }
        let loudness = |end: usize| samples[end - tenth..end].iter().map(|x| x * x).sum::<f32>();
        let ends = (0..100).map(|back| most - back * tenth / 2);
        ends.min_by(|&a, &b| loudness(a).total_cmp(&loudness(b))).unwrap_or(most)
    }

    /// Windows of 30 seconds at the model's rate, filled up with silence.
    pub fn windows(&self) -> impl Iterator<Item = Tensor<f32>> {
        let (own, wanted) = (SECONDS * self.rate, SECONDS * RATE);
        let mut rest = &self.samples[..];
        let pieces =
            std::iter::from_fn(move || rest.split_off(..self.window_len(rest)).filter(|piece| !piece.is_empty()));
        pieces.map(move |samples| {
            let window = Tensor::new(samples).pad([0, own - samples.len()], 0);
            // The spectrum loses the frequencies that the new rate can't hold, or gains silent ones.
            if own == wanted {
                window
            } else {
                fft::irfft(&fft::rfft(&window, 0), wanted, 0) * (wanted as f64 / own as f64)
            }
        })
    }
}

/// `[bands, FRAMES]`, of one window.
pub fn log_mel(window: &Tensor<f32>, bands: usize) -> Tensor<f32> {
    let power = fft::stft(window, FRAME, HOP, &fft::hann_window(FRAME, true)).slice((.., ..-1)).abs().square();
    let log = mel_filters(bands).matmul(power).clamp_min(1e-10).log10();
    (log.maximum(log.max(..) - 8) + 4) / 4
}

/// `[bands, bins]`: triangles of equal area, evenly spaced on Slaney's mel scale.
fn mel_filters(bands: usize) -> Tensor<f32> {
    // A GPU may lack f64.
    let filters = Device::Cpu.scope(|| {
        // The scale is linear up to 15 mel, which are 1,000 Hz, and then grows by a factor of 6.4 every 27 mel.
        let step = 6.4f64.ln() / 27.0;
        let mels = Tensor::<f64>::linspace(0, 15.0 + (RATE as f64 / 2000.0).ln() / step, bands + 2);
        let edges = mels.lt(15).if_else(&mels * (1000.0 / 15.0), ((&mels - 15) * step).exp() * 1000).unsqueeze(1);
        let [low, middle, high] = [0, 1, 2].map(|start| edges.narrow(0, start, bands));
        let hertz = fft::rfftfreq::<f64>(FRAME, 1.0 / RATE as f64);
        let (rising, falling) = ((&hertz - &low) / (&middle - &low), (&high - hertz) / (&high - middle));
        rising.minimum(falling).relu() * 2 / (high - low)
    });
    filters.float().to(Device::current())
}
