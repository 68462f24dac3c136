//! Modules, layers and losses.
//!
//! Layers are batch-first. Their state-dict keys and default settings are PyTorch's, so its checkpoints load unchanged.

mod attention;
mod batch_norm;
mod conv;
mod describe;
mod dropout;
mod embedding;
pub(crate) mod fields;
pub(crate) mod init;
mod linear;
mod load;
mod module;
mod norm;
mod pool;
mod recurrent;
mod transformer;
pub(crate) mod visit;

pub use crate::ops::layers::attention::{scaled_dot_product_attention, scaled_dot_product_attention_with};
pub use crate::ops::layers::batch_norm::batch_norm;
pub use crate::ops::layers::cross_entropy::{CrossEntropyLoss, cross_entropy};
pub use crate::ops::layers::dropout::dropout;
pub use crate::ops::layers::loss::{BceWithLogitsLoss, MseLoss, Reduction, binary_cross_entropy_with_logits, mse_loss};
pub use crate::ops::layers::masks::Masks;
pub use crate::ops::layers::norm::{layer_norm, rms_norm};
pub use attention::{KvCache, MultiheadAttention, MultiheadAttentionBuilder};
pub use batch_norm::{BatchNorm, BatchNormBuilder};
pub use conv::{Conv1d, Conv2d, ConvBuilder, ConvOptions, conv1d, conv2d};
pub use dropout::Dropout;
pub use embedding::Embedding;
pub use fields::{Buffer, Training};
pub use linear::Linear;
pub use module::Module;
pub use norm::{LayerNorm, NormBuilder, RmsNorm};
pub use pool::{AvgPool1d, AvgPool2d, MaxPool1d, MaxPool2d, avg_pool1d, avg_pool2d, max_pool1d, max_pool2d};
pub use recurrent::{Gru, Lstm, RecurrentBuilder};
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
