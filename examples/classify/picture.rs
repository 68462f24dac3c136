//! From an image file to a model's input, as timm does it with Pillow.

use crate::Result;
use crate::pretrained::Config;
use image::{DynamicImage, ImageDecoder, ImageReader};
use std::path::Path;
use tensor_core::{nn, prelude::*};

/// A longer strip would be enlarged to gigabytes, for a square from its middle.
const MOST_ASPECT: usize = 200;

/// `[3, height, width]`, upright. Grey gives three equal channels, and alpha is dropped.
pub fn read(path: &Path) -> Result<Tensor<u8>> {
    let reader = ImageReader::open(path)?.with_guessed_format()?;
    let mut decoder = reader.into_decoder()?;
    image::Limits::default().reserve(decoder.total_bytes())?;
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    let shape = (image.height(), image.width(), 3);
    Ok(Tensor::try_from_vec(image.into_rgb8().into_raw(), shape)?.movedim(-1, 0))
}

/// Scales an image, cuts a square from its middle, and standardises each channel.
pub struct Preparation {
    /// Of the shorter side, before the cut.
    scaled: usize,
    side: usize,
    mode: nn::Interpolation,
    mean: Tensor<f32>,
    deviation: Tensor<f32>,
}

impl Preparation {
    pub fn new(config: &Config) -> Result<Preparation> {
        let settings = &config.json["pretrained_cfg"];
        let triple = |key: &str| serde_json::from_value::<[f32; 3]>(settings[key].clone()).ok();
        let mode = match settings["interpolation"].as_str() {
            Some("bicubic") => Some(nn::Interpolation::Bicubic),
            Some("bilinear") => Some(nn::Interpolation::Bilinear),
            _ => None,
        };
        match (triple("input_size"), settings["crop_pct"].as_f64(), mode, triple("mean"), triple("std")) {
            (
                Some([3.0, side @ 1.0..=4096.0, same]),
                Some(share @ 0.1..=1.0),
                Some(mode),
                Some(mean),
                Some(deviation),
            ) if side == same => {
                let [mean, deviation] = [mean, deviation].map(|numbers| Tensor::new(numbers).reshape([3, 1, 1]));
                Ok(Preparation {
                    scaled: (f64::from(side) / share) as usize,
                    side: side as usize,
                    mode,
                    mean,
                    deviation,
                })
            }
            _ => {
                Err("config.json: \"pretrained_cfg\" needs a square input_size, crop_pct, interpolation, mean and std"
                    .into())
            }
        }
    }

    /// Gives a batch of one.
    pub fn apply(&self, pixels: &Tensor<u8>) -> Result<Tensor<f32>> {
        let [_, height, width] = pixels.dims();
        let short = height.min(width);
        if short == 0 || height.max(width) > MOST_ASPECT * short {
            return Err(
                format!("it is {width} by {height}, but a side may be at most {MOST_ASPECT} times the other").into()
            );
        }
        let [tall, wide] = [height, width].map(|side| self.scaled * side / short);
        let mut x = pixels.float().unsqueeze(0);
        // Pillow resizes one axis at a time, and rounds to bytes after each.
        for size in [[height, wide], [tall, wide]] {
            x = (nn::Upsample::to_size(size, self.mode).antialias(true).forward(&x) + 0.5).floor().clamp(0, 255);
        }
        let start = |len: usize| ((len - self.side) as f64 / 2.0).round_ties_even() as usize;
        Ok((x.narrow(2, start(tall), self.side).narrow(3, start(wide), self.side) / 255 - &self.mean) / &self.deviation)
    }
}
