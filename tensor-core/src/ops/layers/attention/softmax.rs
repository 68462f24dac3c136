//! The weights of attention and their gradient, as formulas over rows of scores, for a back end that runs them between
//! its products.

use crate::dtype::Float;

tensor_core_macros::define_ops! {
    fn is_hidden<T: Float>(bias: T, position: i64, last: i64) -> bool { position > last || bias == f64::NEG_INFINITY }

    fn visible_softmax<T: Float>(scores: [T], bias: [T], hidden: [bool], scale: T) -> [T] {
        let scores = if hidden { f64::NEG_INFINITY } else { scores * scale + bias };
        let peak = scores.peak();
        let powers = (scores - peak).exp();
        if peak == f64::NEG_INFINITY { 0 } else { powers * (1 / powers.sum()) }
    }
}

// A hidden pair gets the `mark`, -0, by which the products know it.
tensor_core_macros::define_builtin_ops! {
    fn attention_weights<T: Float>(scores: [T], bias: [T], last: i64, keep: [bool], scale: T, boost: T, mark: T) -> [T] {
        let hidden = is_hidden(bias, scores.positions(), last);
        if hidden { mark } else { visible_softmax(scores, bias, hidden, scale) * if keep { boost } else { 0 } }
    }

    fn attention_backward<T: Float>(
        scores: [T], bias: [T], last: i64, keep: [bool], scale: T, boost: T, mark: T, slope: [T],
    ) -> ([T], [T]) {
        let hidden = is_hidden(bias, scores.positions(), last);
        let (weight, factor) = (visible_softmax(scores, bias, hidden, scale), if keep { boost } else { 0 });
        let mean = (if hidden { 0 } else { weight * (slope * factor) }).sum();
        let of_score = weight * (slope * factor - mean) * scale;
        if hidden { (mark, mark) } else { (weight * factor, if of_score == 0 { 0 } else { of_score }) }
    }
}
