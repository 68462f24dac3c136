//! The layers that a back end may have kernels for. Each is one record, with its shape rule.
//!
//! The first input is a float tensor, and gives the first result its dtype.

mod attention;
mod conv;
mod lookup;
mod norm;
mod pool;
mod recurrent;

pub use attention::{Attention, ScoreFormula, Terms};
pub use conv::{ConvGeometry, Convolution};
pub use lookup::{BagMode, Bags, GridFilter, GridPadding, GridSample};
pub use norm::Norm;
pub use pool::{NOWHERE, PoolGeometry, Window, adaptive_shape};
pub use recurrent::{Cell, Recurrent};

use crate::dtype::{DType, Quantization};
use crate::error::{Result, bail};
use crate::layout::{self, Dims};
use smallvec::{SmallVec, smallvec};

#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(clippy::enum_variant_names, reason = "`LayerNorm` is that layer's name")]
pub enum Layer {
    /// Takes the input, the weight and the bias, and normalises this many trailing axes. It runs as a formula.
    LayerNorm {
        axes: usize,
        eps: f64,
    },
    /// Takes a batch of images, the weight and perhaps a bias.
    Conv(Convolution),
    /// Likewise for volumes, with this `[stride, padding, dilation]` along their depth.
    Conv3d {
        convolution: Convolution,
        depth: [usize; 3],
    },
    /// The transpose of the convolution of images of this `size`, plus perhaps a bias.
    ConvTranspose {
        convolution: Convolution,
        size: [usize; 2],
    },
    /// Takes a batch of images.
    MaxPool(Window),
    /// Takes a batch of images.
    AvgPool {
        window: Window,
        count_padding: bool,
    },
    /// Brings the last `axes` to as many of the first numbers of `size`, by the `greatest` of each window or else its mean.
    AdaptivePool {
        axes: usize,
        size: [usize; 3],
        greatest: bool,
    },
    Recurrent(Recurrent),
    Attention(Attention),
    /// If they are `given`, its last inputs are the mean and the variance of each channel. If not, it uses the batch's,
    /// and gives them as two more results: in the compute dtype, biased, and without a gradient.
    BatchNorm {
        norm: Norm,
        given: bool,
    },
    /// A batch norm, or an `instance` norm, by the input's own statistics. Its last inputs are a running mean, a running
    /// variance and the number of batches so far, whose new values are three more results, without a gradient. With no
    /// `momentum` all batches count alike. The new statistics are in the compute dtype, as given ones may be.
    RunningNorm {
        norm: Norm,
        instance: bool,
        momentum: Option<f64>,
    },
    /// Without `groups`, each channel is one.
    GroupNorm {
        norm: Norm,
        groups: Option<usize>,
    },
    /// Takes `[.., inputs]`, and the blocks of a weight of `[outputs, inputs]`.
    QuantizedLinear(Quantization),
    /// Makes each position along an axis a weighted sum of a few others. After the input it takes their positions, as
    /// i64, and their weights, each `[outputs, taps]`. A position whose weight is zero is not read.
    Resample {
        axis: usize,
    },
    /// The `p`-norms of the differences between the points of `[.., m, d]` and of `[.., n, d]`.
    Distances {
        p: f64,
    },
    GridSample(GridSample),
    EmbeddingBag(Bags),
}

/// One for each result.
pub type Shapes = SmallVec<[Dims; 1]>;

impl Layer {
    /// The shapes of the results. It checks every setting and shape, since a saved program may come from a damaged
    /// file, and calls the layer `op` in its errors.
    pub fn shapes(&self, op: &str, inputs: &[&[usize]]) -> Result<Shapes> {
        let one = |shape: &[usize]| Ok(smallvec![Dims::from_slice(shape)]);
        match (*self, inputs) {
            (Layer::LayerNorm { .. }, &[x, _, _]) => one(x),
            (Layer::Conv(convolution), &[x, weight, ref bias @ ..]) if bias.len() < 2 => {
                one(&convolution.geometry(op, x, weight, bias.first().copied())?.output)
            }
            (Layer::Conv3d { convolution, depth }, &[x, weight, ref bias @ ..]) if bias.len() < 2 => {
                one(&convolution.volume_shape(op, depth, x, weight, bias.first().copied())?)
            }
            (Layer::ConvTranspose { convolution, size }, &[x, weight, ref bias @ ..]) if bias.len() < 2 => {
                one(&convolution.transposed_shape(op, size, x, weight, bias.first().copied())?)
            }
            (Layer::MaxPool(window) | Layer::AvgPool { window, .. }, &[x]) => one(&window.geometry(op, x)?.output),
            (Layer::AdaptivePool { axes: axes @ 1..=3, size, .. }, &[x]) => one(&adaptive_shape(op, x, &size[..axes])?),
            (Layer::Recurrent(layer), _) if inputs.len() == layer.inputs() => layer.shapes(op, inputs),
            (Layer::Attention(layer), &[query, key, value, ref terms @ ..])
                if matches!(inputs.len().checked_sub(layer.operands().end), Some(0 | 1)) =>
            {
                one(&layer.shape(op, [query, key, value], terms)?)
            }
            (Layer::BatchNorm { norm, given }, _) if inputs.len() == norm.inputs() + 2 * usize::from(given) => {
                norm.of_batch(op, inputs)
            }
            (Layer::RunningNorm { norm, instance, .. }, &[.., _, _, []]) if inputs.len() == norm.inputs() + 3 => {
                norm.of_running(op, instance, inputs)
            }
            (Layer::GroupNorm { norm, groups }, _) if inputs.len() == norm.inputs() => {
                norm.of_groups(op, groups, inputs)
            }
            (Layer::QuantizedLinear(kind), &[x, &[outputs, blocks, size]]) if size == kind.block_size() => {
                let weight @ [_, k] = [outputs, blocks * kind.block_len()];
                match x.split_last() {
                    Some((&inputs, batch)) if inputs == k => one(&[batch, &[outputs]].concat()),
                    _ => {
                        bail!(Shape, "{op}: a weight of shape {weight:?} needs an input of shape [.., {k}], not {x:?}")
                    }
                }
            }
            (Layer::Resample { axis }, &[x, taps @ &[outputs, _], weights]) if axis < x.len() && taps == weights => {
                one(&[&x[..axis], &[outputs], &x[axis + 1..]].concat())
            }
            (Layer::Distances { .. }, &[left, right]) => match (left, right) {
                ([a @ .., m, d], [b @ .., n, e]) if d == e && layout::broadcast([a, b].into_iter()).is_ok() => {
                    one(&[&layout::broadcast([a, b].into_iter())?[..], &[*m, *n]].concat())
                }
                _ => bail!(
                    Shape,
                    "{op}: needs shapes [.., m, d] and [.., n, d] that broadcast, not {left:?} and {right:?}"
                ),
            },
            (Layer::GridSample(layer), &[x, grid]) => one(&layer.shape(op, x, grid)?),
            (Layer::EmbeddingBag(layer), _) if matches!(inputs.len().checked_sub(layer.weights_at()), Some(0 | 1)) => {
                one(&layer.shape(op, inputs)?)
            }
            _ => bail!(Value, "{op}: {self:?} can't take inputs of shapes {inputs:?}"),
        }
    }

    /// Whether this input may have this dtype, where the first input has `first`.
    pub fn takes(&self, input: usize, dtype: DType, first: DType) -> bool {
        let is_float = dtype.is_float() && !dtype.is_float8();
        match *self {
            Layer::Recurrent(layer) if input == layer.states().end => dtype == DType::Int64,
            Layer::RunningNorm { norm, .. } if input == norm.inputs() + 2 => dtype == DType::Int64,
            Layer::BatchNorm { norm, .. } | Layer::RunningNorm { norm, .. } if input >= norm.inputs() => {
                is_float && (dtype == first || dtype == first.compute())
            }
            Layer::EmbeddingBag(layer) if (1..layer.weights_at()).contains(&input) => dtype == DType::Int64,
            Layer::EmbeddingBag(_) => is_float,
            Layer::Resample { .. } if input == 1 => dtype == DType::Int64,
            Layer::QuantizedLinear(_) if input == 1 => dtype == DType::UInt8,
            Layer::Attention(layer) => layer.takes(input, dtype, first),
            _ => is_float && dtype == first,
        }
    }

    /// Whether an input goes to a formula, which takes it in its own dtype, and a number from the CPU on any device.
    pub fn is_operand(&self, input: usize) -> bool {
        matches!(self, Layer::Attention(layer) if layer.operands().contains(&input))
    }

    /// The dtype of a result, where the first input has `first`.
    pub fn result_dtype(&self, result: usize, first: DType) -> DType {
        match self {
            Layer::RunningNorm { .. } if result == 3 => DType::Int64,
            Layer::BatchNorm { .. } | Layer::RunningNorm { .. } if result > 0 => first.compute(),
            _ => first,
        }
    }

    /// The settings of a batch or group norm.
    pub fn norm(&self) -> Option<Norm> {
        match *self {
            Layer::BatchNorm { norm, .. } | Layer::RunningNorm { norm, .. } | Layer::GroupNorm { norm, .. } => {
                Some(norm)
            }
            _ => None,
        }
    }
}

/// The axes of an image that are the user's. A 1-d layer runs on images of one row, and its errors leave that axis out.
fn user_axes(op: &str) -> usize {
    if op.ends_with("1d") { 1 } else { 2 }
}
