//! ResNet-18 and ResNet-34. The fields are named as in the checkpoints of timm and torchvision.

use crate::Result;
use crate::pretrained::{Config, blank_linear, read_weights};
use std::collections::BTreeMap;
use std::path::Path;
use tensor_core::{nn, prelude::*};

#[derive(Module)]
pub struct ResNet<T: Float> {
    conv1: nn::Conv2d<T>,
    bn1: nn::BatchNorm<T>,
    /// `layer1` to `layer4`.
    #[module(rename = "")]
    stages: BTreeMap<String, Vec<Block<T>>>,
    fc: nn::Linear<T>,
}

#[derive(Module)]
struct Block<T: Float> {
    conv1: nn::Conv2d<T>,
    bn1: nn::BatchNorm<T>,
    conv2: nn::Conv2d<T>,
    bn2: nn::BatchNorm<T>,
    downsample: Option<(nn::Conv2d<T>, nn::BatchNorm<T>)>,
}

fn conv<T: Float>(inputs: usize, outputs: usize, kernel: usize, stride: usize) -> nn::Conv2d<T> {
    nn::Conv2d::builder(inputs, outputs, kernel).stride(stride).padding(kernel / 2).bias(false).build()
}

impl<T: Float> ResNet<T> {
    pub fn load(folder: &Path, config: &Config) -> Result<ResNet<T>> {
        let depths = if config.json["architecture"] == "resnet34" {
            [3, 4, 6, 3]
        } else {
            config.require("architecture", "resnet18")?;
            [2; 4]
        };
        let stage = |(at, depth): (usize, usize)| {
            let blocks = (0..depth).map(|block| Block::new(64 << at, at > 0 && block == 0));
            (format!("layer{}", at + 1), blocks.collect())
        };
        let mut model = ResNet {
            conv1: conv(3, 64, 7, 2),
            bn1: nn::BatchNorm::new(64),
            stages: depths.into_iter().enumerate().map(stage).collect(),
            fc: blank_linear(512, config.size("num_classes")?),
        };
        // Only training reads the counts of batches, so the model keeps its own.
        let is_count = |name: &str| name.ends_with("num_batches_tracked");
        let mut weights = read_weights::<T>(&folder.join("model.safetensors"), "", |name| !is_count(name))?;
        for (name, count) in model.state_dict().iter().filter(|(name, _)| is_count(name)) {
            weights.insert(name, count.clone());
        }
        model.load_state_dict(&weights)?;
        model.freeze();
        model.eval();
        Ok(model)
    }

    /// From `[batch, 3, height, width]` to a score for each class.
    pub fn forward(&self, images: &Tensor<T>) -> Tensor<T> {
        let x =
            nn::MaxPool2d::new(3).stride(2).padding(1).forward(&self.bn1.forward(&self.conv1.forward(images)).relu());
        let x = self.stages.values().flatten().fold(x, |x, block| block.forward(&x));
        self.fc.forward(&nn::adaptive_avg_pool2d(&x, 1).flatten(1, -1))
    }
}

impl<T: Float> Block<T> {
    /// One that `halves` the image takes half as many channels as it gives.
    fn new(channels: usize, halves: bool) -> Block<T> {
        let stride = if halves { 2 } else { 1 };
        Block {
            conv1: conv(channels / stride, channels, 3, stride),
            bn1: nn::BatchNorm::new(channels),
            conv2: conv(channels, channels, 3, 1),
            bn2: nn::BatchNorm::new(channels),
            downsample: halves.then(|| (conv(channels / 2, channels, 1, 2), nn::BatchNorm::new(channels))),
        }
    }

    fn forward(&self, x: &Tensor<T>) -> Tensor<T> {
        let y = self.bn2.forward(&self.conv2.forward(&self.bn1.forward(&self.conv1.forward(x)).relu()));
        (y + self.downsample.as_ref().map_or_else(|| x.clone(), |(conv, norm)| norm.forward(&conv.forward(x)))).relu()
    }
}
