//! Scaled dot-product attention.

use super::dropout::dropout;
use super::masks::Masks;
use super::unfused::recorded;
use super::{blocks, composed, fused_gradients, grouped, recorded_gradients};
use crate::backend::layers::{self, Attention};
use crate::backend::{Array, Device};
use crate::dtype::Float;
use crate::error::{OrPanic, Result, bail};
use crate::layout::{self, Dims};
use crate::tensor::{Backward, Op, Raw, Tensor, is_grad_enabled, trace};

pub(super) const OP: &str = "scaled_dot_product_attention";
const FEW_QUERIES: usize = 128;

/// `softmax(query · keyᵀ / sqrt(depth)) · value`, over the keys that `masks` leaves to each query.
///
/// Takes `[.., queries, depth]`, `[.., keys, depth]` and `[.., keys, width]`, and gives `[.., queries, width]`.
/// The leading axes are usually `[batch, heads]`, and broadcast. Strided heads are read in place, and the
/// weights are never held in memory whole.
///
/// With four axes or more, the keys and values may have fewer heads, if that number divides the queries'. Each then
/// serves that many adjacent query heads, and the masks count the queries' heads.
///
/// # Panics
/// If the shapes don't go together.
#[doc(alias = "sdpa", alias = "attention", alias = "enable_gqa")]
#[track_caller]
pub fn scaled_dot_product_attention<T: Float>(
    query: &Tensor<T>,
    key: &Tensor<T>,
    value: &Tensor<T>,
    masks: &Masks,
) -> Tensor<T> {
    scaled_dot_product_attention_with(query, key, value, masks, 0.0, None)
}

/// [`scaled_dot_product_attention`] that drops each weight with probability `dropout`, and takes a `scale` in
/// place of `1 / sqrt(depth)`.
#[track_caller]
pub fn scaled_dot_product_attention_with<T: Float>(
    query: &Tensor<T>,
    key: &Tensor<T>,
    value: &Tensor<T>,
    masks: &Masks,
    dropout: f64,
    scale: Option<f64>,
) -> Tensor<T> {
    attend([&query.raw, &key.raw, &value.raw], masks, Settings { dropout, scale, past: 0 }).or_panic().typed()
}

#[derive(Clone, Copy)]
pub(crate) struct Settings {
    pub dropout: f64,
    pub scale: Option<f64>,
    /// The keys that come before the first query's own.
    pub past: usize,
}

/// What turns scores into weights.
#[derive(Clone)]
pub(super) struct Weighting {
    pub scale: f64,
    pub causal: Option<usize>,
    pub bias: Option<Raw>,
    pub keep: Option<Raw>,
}

/// The shape of the scores.
fn check([query, key, value]: [&[usize]; 3], shared: bool) -> Result<Dims> {
    let fault = match (query.split_last_chunk(), key.split_last_chunk(), value.split_last_chunk()) {
        (Some((q, &[queries, depth])), Some((k, &[keys, key_depth])), Some((v, &[values, _]))) => {
            let [k, v] = [k, v].map(Dims::from_slice).map(|mut leading| {
                leading.iter_mut().rev().take(shared.into()).for_each(|heads| *heads = 1);
                leading
            });
            match layout::broadcast([q, &k, &v].into_iter()) {
                _ if depth != key_depth => "the query and the key differ in their last axis",
                _ if keys != values => "there must be a value for each key",
                Ok(leading) => return Ok(leading.into_iter().chain([queries, keys]).collect()),
                Err(_) if q.len() > 1 && !shared => {
                    "their leading axes don't broadcast, nor do the key's heads divide the query's"
                }
                Err(_) => "their leading axes don't broadcast",
            }
        }
        _ => "each needs two axes or more",
    };
    bail!(Shape, "{OP}: the query is {query:?}, the key {key:?} and the value {value:?}, but {fault}")
}

#[track_caller]
pub(crate) fn attend([query, key, value]: [&Raw; 3], masks: &Masks, settings: Settings) -> Result<Raw> {
    let shapes = [query, key, value].map(Raw::shape);
    let heads = grouped::heads(shapes);
    let scores = check(shapes, heads.is_some())?;
    let last = query.rank() - 1;
    if settings.scale.is_none() {
        trace::read_size(OP, query, Some(last));
    }
    let scale = settings.scale.unwrap_or_else(|| (query.shape()[last].max(1) as f64).sqrt().recip());
    let bias = composed!(query, additive(masks, &scores))?;
    let weighting = Weighting { scale, causal: masks.causal.then_some(settings.past), bias, keep: None };
    match heads {
        Some(heads) => grouped::attend([query, key, value], heads, weighting, scores, settings.dropout),
        None => weigh([query, key, value], weighting, scores, settings.dropout),
    }
}

/// Attention over leading axes that broadcast. The keys and values may have another float dtype than the queries.
#[track_caller]
pub(super) fn weigh(given: [&Raw; 3], mut weighting: Weighting, scores: Dims, dropout: f64) -> Result<Raw> {
    let ([query, key, value], wide) = (given, given[0].dtype().compute());
    // A few queries read half-precision keys where they are, so that a step of decoding does not copy the cache.
    let is_data = |x: &Raw| x.trace.is_none() && (x.origin.is_none() || !is_grad_enabled()) && x.array.numel() > 0;
    let narrow = key.dtype() != wide
        && query.device() == Device::Cpu
        && scores[scores.len() - 2] <= FEW_QUERIES
        && given.into_iter().chain(&weighting.bias).all(is_data);
    let own = if narrow { key.dtype() } else { wide };
    let mut inputs = [query.widened()?, key.cast(own)?, value.cast(own)?];
    let all = || inputs.iter().chain(&weighting.bias);
    let has_kernel = layers::attention(all().map(|input| &input.array)).map_err(|error| error.within(OP))?.is_some();

    let traced = all().any(|input| input.trace.is_some());
    let learned = is_grad_enabled() && weighting.bias.as_ref().is_some_and(|bias| bias.origin.is_some());
    let plain = traced || learned || inputs.iter().any(|input| input.array.numel() == 0);
    if dropout != 0.0 && (plain || has_kernel) {
        weighting.keep = Some(composed!(inputs[0], kept(query.device(), &scores, dropout))?);
    }
    if plain {
        return composed!(inputs[0], recorded(inputs.each_ref(), &weighting)).cast(query.dtype());
    }
    let leading = &scores[..scores.len() - 2];
    for input in &mut inputs {
        let (own, matrix) = input.shape().split_at(input.rank() - 2);
        if own != leading {
            *input = input.expand(&[leading, matrix].concat())?;
        }
    }
    if !has_kernel {
        return blocks::attend(inputs.each_ref(), weighting, scores, dropout, query.kind().is_narrow)?
            .cast(query.dtype());
    }
    if narrow {
        return Raw::from(
            weighting.lend(inputs.each_ref(), &scores, layers::attend_to_narrow).map_err(|error| error.within(OP))?,
        )
        .cast(query.dtype());
    }
    fused(inputs.each_ref(), weighting, scores)?.cast(query.dtype())
}

#[track_caller]
fn additive<F: Float>(masks: &Masks, scores: &[usize]) -> Result<Option<Raw>> {
    masks.additive::<F>(scores)
}

#[track_caller]
fn kept<F: Float>(device: Device, scores: &[usize], p: f64) -> Result<Raw> {
    Ok(dropout(&Tensor::number(F::cast_from_i32(1)).try_to(device)?.expand(scores), p, true).raw)
}

impl Weighting {
    /// Calls `work` with what the kernel takes.
    fn lend<R>(&self, inputs: [&Raw; 3], scores: &[usize], work: impl FnOnce(&Attention) -> Result<R>) -> Result<R> {
        let in_rows = |term: &Raw| -> Result<Array> {
            let mut shape = Dims::from_slice(term.shape());
            shape.pop();
            shape.push(scores[scores.len() - 1]);
            term.array.broadcast_to(&shape)?.contiguous()?.broadcast_to(scores)
        };
        let [bias, keep] = [&self.bias, &self.keep].map(|term| term.as_ref().map(in_rows).transpose());
        let ([query, key, value], &Weighting { scale, causal, .. }) = (inputs.map(|input| &input.array), self);
        work(&Attention { query, key, value, bias: bias?.as_ref(), keep: keep?.as_ref(), scale, causal })
    }
}

#[track_caller]
fn fused(inputs: [&Raw; 3], weighting: Weighting, scores: Dims) -> Result<Raw> {
    let kernels = layers::attention([&inputs[0].array])?.expect("the device has the kernel");
    let result = weighting.lend(inputs, &scores, kernels.forward).map_err(|error| error.within(OP))?;
    Ok(Op::new(OP, &inputs).finish(result, |save| {
        for input in inputs {
            save.tensor(input);
        }
        let Weighting { scale, causal, bias, keep } = weighting;
        let terms = [bias, keep].map(|term| term.map(|term| save.tensor(&term)));
        move |back: &Backward| {
            let [bias, keep] = terms.map(|term| term.map(|term| back.saved(term).clone()));
            let weighting = Weighting { scale, causal, bias, keep };
            if back.is_recording() {
                let again = |x: &[Raw]| Ok(vec![composed!(x[0], recorded([&x[0], &x[1], &x[2]], &weighting))]);
                return recorded_gradients(back, 3, &again);
            }
            let inputs = [0, 1, 2].map(|i| back.saved(i));
            let gradients = weighting.lend(inputs, &scores, |job| (kernels.backward)(job, &back.grad().array))?;
            fused_gradients("the gradient of attention", gradients)
        }
    }))
}
