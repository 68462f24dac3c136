//! Attention with recorded ops: for traces, a learned bias and higher derivatives.
//!
//! A hidden key has a weight of zero, which does not stop a NaN or an infinity in a matrix product. So those are taken
//! out of the products, and put back where they are seen.

use super::attention::{OP, Weighting};
use super::{composed, typed};
use crate::backend::Device;
use crate::dtype::Float;
use crate::layout::Keep;
use crate::tensor::{Backward, Op, Raw, Tensor, is_grad_enabled};

#[track_caller]
pub fn recorded<F: Float>(inputs: [&Raw; 3], weighting: &Weighting) -> Raw {
    let ([query, key, value], bias) = (inputs.map(typed::<F>), weighting.bias.as_ref().map(typed::<F>));
    let traced = inputs.into_iter().chain(&weighting.bias).any(|input| input.trace.is_some());
    let keys = key.raw.shape()[key.rank() - 2];
    let mut hidden = bias.as_ref().map(|bias| bias.eq(f64::NEG_INFINITY));
    if let Some(past) = weighting.causal.filter(|past| traced || past + 1 < keys) {
        let later = key.arange_along(-2).gt(query.arange_along(-2).unsqueeze(-1) + past);
        hidden = Some(if let Some(hidden) = hidden { hidden | later } else { later });
    }
    // A device would have to be waited for, and a program meets other values.
    let unknown = traced || query.device() != Device::Cpu;
    let careful = hidden.is_some() && (unknown || !(is_finite(&query) && is_finite(&key) && is_finite(&value)));

    let guarded = careful && !traced && is_grad_enabled();
    let product = if guarded { guarded_scores(&query, &key) } else { query.matmul(key.transpose(-2, -1)) };
    let scaled = product * weighting.scale;
    let mut scores = if let Some(bias) = &bias { scaled + bias } else { scaled };
    if let Some(hidden) = &hidden {
        scores = scores.masked_fill(hidden, f64::NEG_INFINITY);
    }
    let mut weights = if bias.is_some() {
        let blind = scores.eq(f64::NEG_INFINITY).all(Keep(-1));
        scores.masked_fill(&blind, 0).softmax(-1).masked_fill(&blind, 0)
    } else {
        scores.softmax(-1)
    };
    if let Some(keep) = &weighting.keep {
        weights *= typed::<F>(keep);
    }
    match hidden.filter(|_| careful) {
        Some(hidden) => mix_seen(&weights, &value, hidden, traced && weighting.causal.is_some()).raw,
        None => weights.matmul(&value).raw,
    }
}

#[track_caller]
fn is_finite<F: Float>(x: &Tensor<F>) -> bool {
    x.is_finite().all(..).item()
}

#[track_caller]
fn finite_part<F: Float>(x: &Tensor<F>) -> Tensor<F> {
    x.nan_to_num(0, 0, 0)
}

/// `query · keyᵀ`, where each gradient reads only what is finite in the other factor.
#[track_caller]
fn guarded_scores<F: Float>(query: &Tensor<F>, key: &Tensor<F>) -> Tensor<F> {
    fn gradient<F: Float>(back: &Backward, input: usize) -> Raw {
        let grad = typed::<F>(back.grad());
        let grad = if input == 0 { grad } else { grad.transpose(-2, -1) };
        grad.matmul(finite_part(&typed::<F>(back.saved(1 - input)))).raw
    }
    let scores = query.detach().matmul(key.detach().transpose(-2, -1)).raw.array;
    let scores = Op::new(OP, &[&query.raw, &key.raw]).finish(scores, |save| {
        save.tensor(&query.raw);
        save.tensor(&key.raw);
        |back: &Backward| back.each(|i| composed!(back.grad(), gradient(back, i)).sum_to(back.saved(i).shape()))
    });
    scores.typed()
}

/// `weights · value`, without the pairs that are `hidden`. With `more_queries`, another run may have several.
#[track_caller]
fn mix_seen<F: Float>(
    weights: &Tensor<F>,
    value: &Tensor<F>,
    mut hidden: Tensor<bool>,
    more_queries: bool,
) -> Tensor<F> {
    while hidden.rank() < 2 {
        hidden = hidden.unsqueeze(0);
    }
    let value = value.masked_fill(&hidden.all(-2).unsqueeze(-1), 0);
    if hidden.raw.shape()[hidden.rank() - 2] == 1 && !more_queries {
        return weights.matmul(&value);
    }
    // The comparison stretches a mask that has one flag for all keys.
    let (seen, finite) = (!hidden & value.arange_along(-2).ge(0), value.is_finite());
    let spoilt = seen.cast::<F>().matmul((!&finite).cast::<F>()).gt(0);
    let spoilers = value.detach().masked_fill(&finite, 0).sum(Keep(-2));
    weights.matmul(finite_part(&value)) + spoilt.if_else(spoilers, 0)
}
