//! Draws the next token of a language model.

use crate::dtype::Float;
use crate::error::{OrPanic, Result, bail};
use crate::layout::Keep;
use crate::ops::random::multinomial;
use crate::ops::working::WorkingFloat;
use crate::tensor::Tensor;

/// Draws a position along the last axis of logits. The temperature applies first, then `top_k`, then `top_p`.
///
/// ```
/// use tensor_core::{nn, prelude::*};
///
/// let logits = Tensor::<f64>::new([0.1, 0.6, 0.2, 0.1]).log();
/// let sampler = nn::Sampler::new().top_p(0.7);
/// assert_close!(sampler.probabilities(&logits), Tensor::new([0.0, 0.75, 0.25, 0.0]));
/// assert!([1, 2].contains(&sampler.sample(&logits).item()));
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Sampler {
    temperature: f64,
    top_k: usize,
    top_p: f64,
}

impl Default for Sampler {
    fn default() -> Sampler {
        Sampler { temperature: 1.0, top_k: usize::MAX, top_p: 1.0 }
    }
}

impl Sampler {
    /// Draws from the softmax of the logits.
    pub fn new() -> Sampler {
        Sampler::default()
    }

    /// Divides the logits by this. At 0 the likeliest is always taken.
    ///
    /// # Panics
    /// If it is negative or not finite.
    #[track_caller]
    pub fn temperature(self, temperature: f64) -> Sampler {
        assert!(
            (0.0..f64::INFINITY).contains(&temperature),
            "Sampler: {temperature} is no temperature; it must be finite, and 0 or more"
        );
        Sampler { temperature, ..self }
    }

    /// Keeps only the `k` likeliest. Of equal ones, the first count as likelier.
    ///
    /// # Panics
    /// If it is 0.
    #[track_caller]
    pub fn top_k(self, k: usize) -> Sampler {
        assert!(k > 0, "Sampler: top_k must keep at least one");
        Sampler { top_k: k, ..self }
    }

    /// Keeps the fewest of the likeliest whose probabilities add up to `p`, and at least one.
    ///
    /// # Panics
    /// If it is not in `0..=1`.
    #[doc(alias = "nucleus")]
    #[track_caller]
    pub fn top_p(self, p: f64) -> Sampler {
        assert!((0.0..=1.0).contains(&p), "Sampler: top_p must be from 0 to 1, but it is {p}");
        Sampler { top_p: p, ..self }
    }

    /// The probability with which [`sample`](Self::sample) draws each position.
    #[track_caller]
    pub fn probabilities<T: Float>(&self, logits: &Tensor<T>) -> Tensor<T> {
        match self.weights::<WorkingFloat<T>>(&logits.cast()).or_panic() {
            (weights, None) => weights.cast(),
            (weights, Some(order)) => {
                logits.zeros_like().scatter(-1, &order, (&weights / weights.sum(Keep(-1))).cast::<T>())
            }
        }
    }

    /// One position for each row of `[.., vocabulary]`, without that axis. It does not wait for a device.
    ///
    /// # Panics
    /// If a row is empty, holds a NaN or positive infinity, or has no finite logit. On a GPU, the next read panics
    /// for such values.
    #[track_caller]
    pub fn sample<T: Float>(&self, logits: &Tensor<T>) -> Tensor<i64> {
        self.drawn(logits, false).or_panic()
    }

    /// [`sample`](Self::sample), or an error.
    #[track_caller]
    pub fn try_sample<T: Float>(&self, logits: &Tensor<T>) -> Result<Tensor<i64>> {
        self.drawn(logits, true)
    }

    #[track_caller]
    fn drawn<T: Float>(&self, logits: &Tensor<T>, waits: bool) -> Result<Tensor<i64>> {
        let (weights, order) = self.weights::<WorkingFloat<T>>(&logits.detach().cast())?;
        let drawn = multinomial::sample_softmax("Sampler", &weights.raw, waits)?.typed::<i64>();
        Ok(if let Some(order) = order { order.gather(-1, &drawn) } else { drawn }.select(-1, 0))
    }

    /// The weights of the likeliest with their positions, or else the probabilities of all.
    #[track_caller]
    fn weights<F: Float>(&self, logits: &Tensor<F>) -> Result<(Tensor<F>, Option<Tensor<i64>>)> {
        let Some(&count @ 1..) = logits.raw.shape().last() else {
            bail!(Shape, "Sampler: needs logits along a last axis, but the shape is {:?}", logits.raw.shape());
        };
        let kept = if self.temperature == 0.0 { 1 } else { self.top_k };
        let (logits, order) = match (kept < count, self.top_p < 1.0) {
            (false, false) => (logits.clone(), None),
            (few, _) => {
                let (best, order) = if few { logits.topk(kept, -1) } else { logits.sort_descending(-1) };
                (best, Some(order))
            }
        };
        // With the maximum at 0, no temperature is small enough to overflow.
        let (mut scaled, mut temperature) = (&logits - logits.max(Keep(-1)), self.temperature);
        // One past the range of f32 is applied in parts, or it would turn a logit of negative infinity into NaN.
        let least = f64::from(f32::MIN_POSITIVE);
        while temperature * least > 1.0 {
            (scaled, temperature) = (scaled * least, temperature * least);
        }
        let weights = (scaled / temperature.max(least)).softmax(-1);
        if self.top_p == 1.0 {
            return Ok((weights, order));
        }
        let dropped = weights.cumsum(-1).ge(self.top_p).pad([1, -1], false);
        Ok((weights.masked_fill(&dropped, 0), order))
    }
}
