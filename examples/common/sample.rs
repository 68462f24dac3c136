//! Picks the next token of a language model.

use crate::Result;
use tensor_core::prelude::*;

/// Draws one of the `top_k` likeliest tokens from `logits`, which are `[vocabulary]`. Temperature 0 takes the likeliest.
pub fn pick<T: Float>(logits: &Tensor<T>, temperature: f64, top_k: usize) -> Result<i64> {
    if temperature == 0.0 {
        return Ok(logits.argmax(0).item());
    }
    let (best, tokens) = logits.topk(top_k.min(logits.numel()), 0);
    let best = best.cpu().double();
    // With the maximum at 0, no temperature is small enough to overflow.
    let weights = ((&best - best.max(0)) / temperature).exp();
    Ok(tokens.index_select(0, &weights.try_multinomial(1, false)?).item())
}
