//! Recognises attention that was spelled out as two products and a softmax.

use super::rewriter::Rewriter;
use crate::dtype::{DType, Float};
use crate::ir::{Attention, Id, Layer, Node, Primitive, Product, Reduction, View};

/// A bias this low swallows any score.
const SWALLOWING: f64 = -1e30;

tensor_core_macros::define_builtin_ops! {
    /// Our attention gives zeros to a query that sees no key, where a softmax gives NaN, and it keeps out a NaN behind
    /// negative infinity, which a sum would let through. This bias makes it act as the plain ops do.
    fn plain_bias<T: Float>(bias: [T], hidden: T) -> [T] {
        let peak = bias.peak();
        if peak == f64::NEG_INFINITY { f64::NAN } else if bias - peak < -1e20 { hidden } else { bias.maximum(SWALLOWING) }
    }
}

#[derive(Clone, Copy)]
enum Mask {
    Add(Id),
    /// The scores stay where the mask is `kept`, and are this very low number elsewhere.
    Fill {
        mask: Id,
        kept: bool,
        value: f64,
    },
}

struct Scores {
    query: Id,
    /// With its last two axes swapped.
    key: Id,
    scale: f64,
    /// In the order that they apply.
    masks: Vec<Mask>,
}

fn factors(r: &Rewriter, id: Id) -> Option<[Id; 2]> {
    let node = r.producer(id).filter(|node| matches!(node.op, Primitive::Product(Product::Matmul)))?;
    node.inputs[..].try_into().ok().filter(|_| node.inputs.iter().all(|&input| r.type_of(input).rank() >= 2))
}

/// A value before it was cast between `dtype` and its compute dtype.
fn uncast(r: &Rewriter, id: Id, dtype: DType) -> Id {
    let is_own = |id| [dtype, dtype.compute()].contains(&r.dtype(id));
    match r.producer(id) {
        Some(Node { op: Primitive::Cast(_), inputs, .. }) if is_own(inputs[0]) && r.is_used_once(id) => inputs[0],
        _ => id,
    }
}

/// `depth` bounds the ops between the product and the softmax.
fn scores(r: &Rewriter, id: Id, dtype: DType, depth: usize) -> Option<Scores> {
    let (id, depth) = (uncast(r, id, dtype), depth.checked_sub(1)?);
    r.is_used_once(id).then_some(())?;
    if let Some(both) = factors(r, id).filter(|_| r.dtype(id) == dtype) {
        let [(query, a), (key, b)] = both.map(|factor| r.scaled(factor).unwrap_or((factor, 1.0)));
        return Some(Scores { query, key, scale: a * b, masks: Vec::new() });
    }
    if let Some((inner, factor)) = r.scaled(id) {
        let inner = scores(r, inner, dtype, depth).filter(|inner| inner.masks.is_empty())?;
        return Some(Scores { scale: inner.scale * factor, ..inner });
    }
    let masked = |inner: Id, mask: Mask| {
        let mut found = scores(r, inner, dtype, depth).filter(|_| r.type_of(inner).shape == r.type_of(id).shape)?;
        found.masks.push(mask);
        Some(found)
    };
    if let Some([mask, then, otherwise]) = r.args(id, "if_else") {
        let fill = |inner, value, kept| {
            masked(inner, Mask::Fill { mask, kept, value: r.number(value).filter(|&value| value <= SWALLOWING)? })
        };
        return fill(then, otherwise, true).or_else(|| fill(otherwise, then, false));
    }
    r.either(id, "add", |inner, bias| masked(inner, Mask::Add(bias)))
}

/// The masks as one bias.
fn bias(r: &mut Rewriter, masks: &[Mask], dtype: DType) -> Option<Id> {
    let zero = r.add_number(0.0, dtype)?;
    masks.iter().try_fold(zero, |total, &mask| match mask {
        Mask::Add(term) => {
            let term = r.cast(term, dtype);
            if total == zero { Some(term) } else { r.add_built_in("add", &[total, term]) }
        }
        Mask::Fill { mask, kept, value } => {
            let value = r.add_number(value, dtype)?;
            r.add_built_in("if_else", &if kept { [mask, total, value] } else { [mask, value, total] })
        }
    })
}

pub fn recognize(r: &mut Rewriter, id: Id) -> Option<Id> {
    let dtype = Some(r.dtype(id)).filter(|dtype| dtype.is_float() && !dtype.is_float8())?;
    let [weights, value] = factors(r, id)?;
    let weights = Some(uncast(r, weights, dtype)).filter(|&weights| r.is_used_once(weights))?;
    // PyTorch exports its attention with zeros for a query that sees no key, which is what ours gives.
    let guarded = r.args(weights, "if_else").and_then(|[is_nan, zero, weights]| {
        (r.args(is_nan, "is_nan") == Some([weights]) && r.number(zero) == Some(0.0)).then_some(weights)
    });
    let softmax = r.producer(guarded.unwrap_or(weights))?;
    let Primitive::Reduction(Reduction::Softmax { axis, log: false }) = softmax.op else { return None };
    (axis + 1 == r.type_of(weights).rank()).then_some(())?;
    let Scores { query, key, scale, masks } = scores(r, softmax.inputs[0], dtype, 6)?;
    (scale > 1e-20 && scale < 1e20).then_some(())?;

    let mut keys = r.type_of(key).clone();
    let (rank, mut order) = (keys.rank(), Vec::from_iter(0..keys.rank()));
    order.swap(rank - 2, rank - 1);
    keys.shape.swap(rank - 2, rank - 1);
    let mut inputs = vec![query, r.add("transpose", Primitive::View(View::Permute(order)), vec![key], keys), value];
    if !masks.is_empty() {
        let mut bias = bias(r, &masks, dtype.compute()).filter(|&bias| r.type_of(bias).rank() > 0)?;
        if guarded.is_none() {
            // A fill replaces a NaN among the scores, so its keys must really be hidden.
            let fills = masks.iter().any(|mask| matches!(mask, Mask::Fill { .. }));
            let hidden = r.add_number(if fills { f64::NEG_INFINITY } else { 1e5 * SWALLOWING }, dtype.compute())?;
            bias = r.add_call(plain_bias::kernels().at(dtype.compute()), &[bias, hidden]);
        }
        inputs.push(bias);
    }
    let layer = Layer::Attention(Attention { scale, ..Attention::default() });
    Some(r.add("scaled_dot_product_attention", Primitive::Layer(layer), inputs, r.type_of(id).clone()))
}
