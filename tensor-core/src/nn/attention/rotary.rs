//! Rotary position embeddings.

use crate::backend::Device;
use crate::dtype::{Float, Integer};
use crate::layout::Ellipsis;
use crate::nn::Module;
use crate::ops::working::WorkingFloat;
use crate::tensor::Tensor;

const OP: &str = "RotaryEmbedding";

tensor_core_macros::define_ops! {
    fn turned<T: Float>(a: T, b: T, cos: T, sin: T) -> (T, T) { (a * cos - b * sin, b * cos + a * sin) }
}

/// Turns pairs of features of each query and key by an angle that grows with its position. It has no weights.
///
/// Feature `i` is paired with feature `i + depth / 2`, as in the Llama of Hugging Face's Transformers. Features past
/// `depth` stay as they are. Angles are computed in f32, or in f64 for that dtype.
///
/// ```
/// use tensor_core::{nn, prelude::*};
///
/// let (rotary, mut cache) = (nn::RotaryEmbedding::new(8, 10_000.0), nn::KvCache::new());
/// let [query, key, value] = [6, 2, 2].map(|heads| Tensor::<f32>::randn([1, heads, 5, 8]));
/// let (query, key) = (rotary.forward(&query, cache.len()), rotary.forward(&key, cache.len()));
/// assert_eq!(cache.attend(&query, &key, &value, &nn::Masks::causal()).shape(), [1, 6, 5, 8]);
/// ```
#[doc(alias = "rope", alias = "apply_rotary_pos_emb")]
#[derive(Clone, Debug, Module)]
#[must_use]
pub struct RotaryEmbedding {
    frequencies: Vec<f64>,
    interleaved: bool,
}

impl RotaryEmbedding {
    /// For the first `depth` features of a head. Pair `i` turns by `base^(-2i / depth)` with each position.
    ///
    /// # Panics
    /// Unless `depth` is even and `base` is positive.
    #[track_caller]
    pub fn new(depth: usize, base: f64) -> RotaryEmbedding {
        assert!(
            depth.is_multiple_of(2) && base > 0.0,
            "{OP}: needs an even depth and a positive base, not {depth} and {base}"
        );
        RotaryEmbedding::from_frequencies((0..depth / 2).map(|pair| libm::pow(base, -2.0 * pair as f64 / depth as f64)))
    }

    /// With the angle that each pair turns by, for a model that scales them to reach further.
    #[doc(alias = "inv_freq", alias = "rope_scaling")]
    pub fn from_frequencies(frequencies: impl IntoIterator<Item = f64>) -> RotaryEmbedding {
        RotaryEmbedding { frequencies: frequencies.into_iter().collect(), interleaved: false }
    }

    /// Whether the pairs are neighbours instead, as in GPT-J and in GGUF files of Llama.
    pub fn interleaved(self, interleaved: bool) -> RotaryEmbedding {
        RotaryEmbedding { interleaved, ..self }
    }

    /// Takes `[.., length, features]`, whose first row is at position `start`, and keeps the shape.
    #[track_caller]
    pub fn forward<T: Float>(&self, x: &Tensor<T>, start: usize) -> Tensor<T> {
        assert!(x.rank() >= 2, "{OP}: the input must be [.., length, features], not {:?}", x.raw.shape());
        self.forward_at(x, &(x.arange_along(-2) + start))
    }

    /// Like [`forward`](Self::forward), with the position of each row: `[length]`, or `[batch, length]` for an input
    /// whose first axis is the batch.
    #[track_caller]
    pub fn forward_at<T: Float, I: Integer>(&self, x: &Tensor<T>, positions: &Tensor<I>) -> Tensor<T> {
        let (shape, given, half) = (x.raw.shape(), positions.raw.shape(), self.frequencies.len());
        let fits = match (shape, given) {
            ([.., length, features], [same]) => length == same && *features >= 2 * half,
            ([batch, .., length, features], [rows, same]) => {
                [1, *batch].contains(rows) && length == same && *features >= 2 * half
            }
            _ => false,
        };
        assert!(
            fits,
            "{OP}: needs [.., length, {} or more] and positions of [length] or [batch, length], not {shape:?} and {given:?}",
            2 * half
        );
        let frequencies = Device::Cpu.scope(|| Tensor::<f64>::new(&self.frequencies)).cast::<WorkingFloat<T>>();
        let mut angles = positions.to(x.device()).cast::<WorkingFloat<T>>().unsqueeze(-1) * frequencies.to(x.device());
        while given.len() == 2 && angles.rank() < x.rank() {
            angles = angles.unsqueeze(1);
        }
        let pairs = x.cast::<WorkingFloat<T>>();
        let pairs = if shape[shape.len() - 1] == 2 * half { pairs } else { pairs.narrow(-1, 0, 2 * half) };
        let (sizes, axis) = if self.interleaved { ([half, 2], -1) } else { ([2, half], -2) };
        let sides = pairs.unflatten(-1, sizes).unstack(axis);
        let (a, b) = turned(&sides[0], &sides[1], angles.cos(), angles.sin());
        let result = Tensor::stack(&[a, b], axis).flatten(-2, -1).cast::<T>();
        if shape[shape.len() - 1] == 2 * half {
            result
        } else {
            Tensor::cat(&[result, x.slice((Ellipsis, 2 * half..))], -1)
        }
    }
}
