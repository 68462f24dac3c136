//! Quality and speed, measured as llama.cpp's tools measure them.

use crate::Result;
use crate::llama::Llama;
use crate::text::Text;
use std::time::Instant;
use tensor_core::prelude::*;

/// In the prompt of [`speeds`], and in its reply.
pub const TOKENS: usize = 128;

/// As `llama-perplexity`: the text is cut into windows of 512 tokens, and the second half of each is predicted.
pub fn perplexity<T: Float>(model: &Llama<T>, text: &Text, contents: &str) -> Result<f64> {
    let window = model.context.clamp(4, 512);
    let mut tokens: Vec<u32> = text.start.into_iter().chain(text.tokens(contents)?).collect();
    if tokens.len() < window {
        return Err(format!("the text has {} tokens, and a perplexity needs {window}", tokens.len()).into());
    }
    let mut losses = Vec::new();
    for tokens in tokens.chunks_exact_mut(window) {
        tokens[0] = text.start.unwrap_or(tokens[0]);
        let next = &tokens[window / 2 + 1..];
        let logits = model.logits(&tokens[..window - 1], &mut model.cache(), next.len());
        losses.extend(logits.float().log_softmax(-1).gather(-1, &Tensor::new(next).unsqueeze(1)).to_vec());
    }
    Ok((-Tensor::new(losses).double().mean(..).item()).exp())
}

/// As `llama-bench`: tokens a second for a prompt, and for decoding from an empty cache. Each is the best
/// of some `rounds`.
pub fn speeds<T: Float>(model: &Llama<T>, rounds: usize) -> [f64; 2] {
    let tokens = Tensor::<u32>::randint(0, model.vocabulary, [TOKENS]).into_vec();
    let speed = |tokens: &[u32], at_a_time: usize| {
        let (mut cache, start) = (model.cache(), Instant::now());
        // Reading a result waits for a device.
        tokens.chunks(at_a_time).for_each(|tokens| _ = model.logits(tokens, &mut cache, 1).slice((0, 0)).item());
        tokens.len() as f64 / start.elapsed().as_secs_f64()
    };
    [tokens.len(), 1].map(|at_a_time| {
        speed(&tokens[..at_a_time], at_a_time);
        (0..rounds).map(|_| speed(&tokens, at_a_time)).fold(0.0, f64::max)
    })
}
