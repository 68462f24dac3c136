//! A line search for the strong Wolfe conditions: algorithms 3.5 and 3.6 of Nocedal and Wright's "Numerical
//! Optimization", with PyTorch's constants and safeguards.

use crate::error::Result;

/// The share of the first slope's promise that a step must keep, and the share of that slope that may be left.
const DECREASE: f64 = 1e-4;
const CURVATURE: f64 = 0.9;
/// A bracket in which no parameter changes by this much is narrow enough.
const NARROW: f64 = 1e-9;

/// The function at a distance along the line.
#[derive(Clone)]
pub struct Point<G> {
    pub at: f64,
    pub loss: f64,
    pub slope: f64,
    pub gradient: G,
}

/// The least of the cubic through two points, within a range. The range's middle if it has none.
fn cubic_minimum<G>(a: &Point<G>, b: &Point<G>, [least, most]: [f64; 2]) -> f64 {
    let (left, right) = if a.at <= b.at { (a, b) } else { (b, a) };
    let d1 = left.slope + right.slope - 3.0 * (left.loss - right.loss) / (left.at - right.at);
    let d2 = (d1 * d1 - left.slope * right.slope).sqrt();
    let at = right.at - (right.at - left.at) * ((right.slope + d2 - d1) / (right.slope - left.slope + 2.0 * d2));
    if at.is_nan() { (least + most) / 2.0 } else { at.max(least).min(most) }
}

/// The best point that it finds in `tries` evaluations after the one at `first`. `reach` is the most that a parameter
/// changes over a distance of 1. A loss that is not a number counts as too high.
pub fn strong_wolfe<G: Clone>(
    evaluate: &mut dyn FnMut(f64) -> Result<Point<G>>,
    start: &Point<G>,
    first: f64,
    reach: f64,
    tries: usize,
) -> Result<Point<G>> {
    let is_too_high =
        |point: &Point<G>| point.loss.is_nan() || point.loss > start.loss + DECREASE * point.at * start.slope;
    let is_flat = |point: &Point<G>| point.slope.abs() <= -CURVATURE * start.slope;
    let by_loss = |a: Point<G>, b: Point<G>| if a.loss <= b.loss || b.loss.is_nan() { (a, b) } else { (b, a) };

    // Goes further and further, until two points enclose a good one.
    let (mut previous, mut point, mut tried) = (start.clone(), evaluate(first)?, 0);
    loop {
        if tried == tries {
            return Ok(by_loss(start.clone(), point).0);
        } else if is_too_high(&point) || tried > 1 && point.loss >= previous.loss {
            break;
        } else if is_flat(&point) {
            return Ok(point);
        } else if point.slope >= 0.0 {
            break;
        }
        let next = cubic_minimum(&previous, &point, [point.at + 0.01 * (point.at - previous.at), 10.0 * point.at]);
        (previous, point, tried) = (point, evaluate(next)?, tried + 1);
    }

    let ((mut low, mut high), mut was_near_an_end) = (by_loss(previous, point), false);
    while tried < tries && (high.at - low.at).abs() * reach >= NARROW {
        let ends @ [least, most] = [low.at.min(high.at), low.at.max(high.at)];
        let (mut next, margin) = (cubic_minimum(&low, &high, ends), 0.1 * (most - least));
        // A point close to an end shrinks the bracket too little, so two such don't follow each other.
        let is_near_an_end = (most - next).min(next - least) < margin;
        let is_moved = is_near_an_end && (was_near_an_end || next >= most || next <= least);
        if is_moved {
            next = if most - next < next - least { most - margin } else { least + margin };
        }
        was_near_an_end = is_near_an_end && !is_moved;
        let point = evaluate(next)?;
        tried += 1;
        if is_too_high(&point) || point.loss >= low.loss {
            (low, high) = by_loss(low, point);
        } else if is_flat(&point) {
            return Ok(point);
        } else if point.slope * (high.at - low.at) >= 0.0 {
            (low, high) = (point, low);
        } else {
            low = point;
        }
    }
    Ok(low)
}
