//! Modules, layers and losses.
//!
//! Layers are batch-first. Their state-dict keys and default settings are PyTorch's, so its checkpoints load unchanged.

mod cross_entropy;
mod dropout;
mod embedding;
pub(crate) mod fields;
pub(crate) mod init;
mod linear;
mod load;
mod loss;
mod module;
pub(crate) mod visit;

pub use cross_entropy::{CrossEntropyLoss, cross_entropy};
pub use dropout::{Dropout, dropout};
pub use embedding::Embedding;
pub use fields::{Buffer, Training};
pub use linear::Linear;
pub use loss::{BceWithLogitsLoss, MseLoss, Reduction, binary_cross_entropy_with_logits, mse_loss};
pub use module::Module;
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
