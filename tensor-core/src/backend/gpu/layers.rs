//! A GPU's implementations of each layer, the best first.

use super::{attention, conv, norm, pool};
use crate::backend::layers::Implementation;
use crate::backend::quantized;
use crate::ir::Layer;

pub fn implementations(layer: &Layer) -> &'static [Implementation] {
    needs_driver!();
    match layer {
        Layer::Conv(_) | Layer::Conv3d { .. } | Layer::ConvTranspose { .. } => conv::IMPLEMENTATIONS,
        Layer::MaxPool(_) | Layer::AvgPool { .. } | Layer::AdaptivePool { .. } => &[pool::FUSED],
        Layer::Attention(_) => &[super::split_keys::SPLIT_KEYS, super::flash::FLASH, attention::BLOCKED],
        Layer::QuantizedLinear(_) => &[super::quantized::LINEAR, quantized::LINEAR],
        Layer::BatchNorm { .. } | Layer::RunningNorm { .. } | Layer::GroupNorm { .. } => &[norm::FUSED],
        Layer::Recurrent(_) => &[super::recurrent::STEPS],
        Layer::Resample { .. } => &[super::points::RESAMPLE],
        Layer::Distances { .. } => &[super::points::DISTANCES],
        Layer::LayerNorm { .. } | Layer::GridSample(_) | Layer::EmbeddingBag(_) => &[],
    }
}
