//! Modules, layers and losses.
//!
//! Layers are batch-first. Their state-dict keys and default settings are PyTorch's, so its checkpoints load unchanged.

mod adaptive;
mod attention;
mod batch_norm;
mod batches;
mod buffer;
mod conv;
mod describe;
mod dropout;
mod embedding;
pub(crate) mod fields;
mod float8;
mod functional_call;
mod group_norm;
pub mod init;
mod legacy;
mod linear;
mod linear_cross_entropy;
mod load;
mod module;
mod norm;
mod patches;
mod pool;
mod recurrent;
mod sample;
mod transformer;
pub(crate) mod visit;

pub use crate::ir::{BagMode, GridPadding};
pub use crate::ops::layers::attention::{scaled_dot_product_attention, scaled_dot_product_attention_with};
pub use crate::ops::layers::batch_norm::batch_norm;
pub use crate::ops::layers::cross_entropy::{CrossEntropyLoss, cross_entropy};
pub use crate::ops::layers::ctc::{CtcLoss, ctc_loss};
pub use crate::ops::layers::divergences::{
    BceLoss, KlDivLoss, L1Loss, SmoothL1Loss, binary_cross_entropy, kl_div, l1_loss, smooth_l1_loss,
};
pub use crate::ops::layers::dropout::dropout;
pub use crate::ops::layers::embedding_bag::{BagOptions, embedding_bag};
pub use crate::ops::layers::grid_sample::{GridOptions, affine_grid, grid_sample};
pub use crate::ops::layers::group_norm::{group_norm, instance_norm};
pub use crate::ops::layers::interpolate::{Interpolation, Upsample, interpolate};
pub use crate::ops::layers::loss::{BceWithLogitsLoss, MseLoss, Reduction, binary_cross_entropy_with_logits, mse_loss};
pub use crate::ops::layers::masks::Masks;
pub use crate::ops::layers::nll::{NllLoss, nll_loss};
pub use crate::ops::layers::norm::{layer_norm, rms_norm};
pub use crate::ops::layers::pixels::{pixel_shuffle, pixel_unshuffle};
pub use crate::ops::layers::similarity::{cosine_similarity, normalize};
pub use adaptive::*;
pub use attention::{KvCache, MultiheadAttention, MultiheadAttentionBuilder, RotaryEmbedding};
pub use batch_norm::{BatchNorm, BatchNormBuilder};
pub use batches::Batches;
pub use buffer::Buffer;
pub use conv::{
    Conv1d, Conv2d, Conv3d, ConvBuilder, ConvOptions, ConvTranspose1d, ConvTranspose2d, conv_transpose1d,
    conv_transpose2d, conv1d, conv2d, conv3d,
};
pub use dropout::Dropout;
pub use embedding::{Embedding, EmbeddingBag};
pub use fields::Training;
pub use float8::Float8Linear;
pub use functional_call::functional_call;
pub use group_norm::{GroupNorm, GroupNormBuilder, InstanceNorm};
pub use linear::Linear;
pub use linear_cross_entropy::linear_cross_entropy;
pub use load::{LoadOptions, LoadReport};
pub use module::Module;
pub use norm::{LayerNorm, NormBuilder, RmsNorm};
pub use patches::{fold, unfold};
pub use pool::{AvgPool1d, AvgPool2d, MaxPool1d, MaxPool2d, avg_pool1d, avg_pool2d, max_pool1d, max_pool2d};
pub use recurrent::{Gru, Lstm, RecurrentBuilder};
pub use sample::Sampler;
pub use transformer::{
    Activation, Transformer, TransformerBuilder, TransformerDecoder, TransformerDecoderLayer, TransformerEncoder,
    TransformerEncoderLayer,
};
pub use visit::{Visitor, VisitorMut};

/// Implements [`Module`](trait@Module) for a struct or an enum, from its fields.
///
/// | Field | Keys |
/// |---|---|
/// | a [`Tensor`](crate::Tensor) of any dtype, or a [`Buffer`] | `name` |
/// | another module, perhaps in a `Box` or an `Option` | `name.weight` |
/// | a `Vec`, array or tuple of modules | `name.0.weight` |
/// | a `BTreeMap` of modules | `name.key.weight` |
/// | a [`Training`] flag; a number, bool or string, or a container of them | none |
/// | anything, marked `#[module(skip)]` | none |
/// | marked `#[module(rename = "a.b")]` | `a.b.weight`; with `""`, just `weight` |
///
/// The fields of a tuple struct are named by position. A variant that wraps one value adds nothing to its keys.
pub use tensor_core_macros::Module;
