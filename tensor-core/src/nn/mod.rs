//! Modules, layers and losses.
//!
//! Layers are batch-first. Their state-dict keys and default settings are PyTorch's, so its checkpoints load unchanged.

mod attention;
mod batch_norm;
mod conv;
mod cross_entropy;
mod dropout;
mod embedding;
pub(crate) mod fields;
mod fused;
pub(crate) mod init;
mod linear;
mod load;
mod loss;
mod module;
mod norm;
mod pool;
mod recurrent;
mod transformer;
pub(crate) mod visit;

pub use attention::{
    KvCache, Masks, MultiheadAttention, MultiheadAttentionBuilder, scaled_dot_product_attention,
    scaled_dot_product_attention_with,
};
pub use batch_norm::{BatchNorm, BatchNormBuilder, batch_norm};
pub use conv::{Conv1d, Conv2d, ConvBuilder, ConvOptions, conv1d, conv2d};
pub use cross_entropy::{CrossEntropyLoss, cross_entropy};
pub use dropout::{Dropout, dropout};
pub use embedding::Embedding;
pub use fields::{Buffer, Training};
pub use linear::Linear;
pub use loss::{BceWithLogitsLoss, MseLoss, Reduction, binary_cross_entropy_with_logits, mse_loss};
pub use module::Module;
pub use norm::{LayerNorm, NormBuilder, RmsNorm, layer_norm, rms_norm};
pub use pool::{AvgPool1d, AvgPool2d, MaxPool1d, MaxPool2d, avg_pool1d, avg_pool2d, max_pool1d, max_pool2d};
pub use recurrent::{Gru, Lstm, RecurrentBuilder};
pub use transformer::{
    Activation, Transformer, TransformerBuilder, TransformerDecoder, TransformerDecoderLayer, TransformerEncoder,
    TransformerEncoderLayer,
};
pub use visit::{Visitor, VisitorMut};

pub(crate) use crate::kernel::layers::{pool::Window, recurrent::Cell};
pub(crate) use fused::Layer;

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
