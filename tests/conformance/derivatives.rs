//! First and second gradients against central differences, in double precision.

use crate::fixture::Case;
use crate::gradients::{differentiable, inner, is_differentiable, recorded, tracked};
use crate::harness::{CASES, Outcome, check_each};
use crate::row::Row;
use crate::table;
use crate::values::{Value, Values};
use tensor_core::prelude::*;

const STEP: f64 = 1e-5;
const TOLERANCE: f64 = 1e-7;

/// The ops whose gradient is zero wherever it exists.
const FLAT: [&str; 5] = ["floor", "ceil", "trunc", "round", "floor_divide"];

#[test]
fn first_and_second_gradients_pass_finite_differences() {
    check_each(|row, case| if case.smooth && !case.gradients.is_empty() { check(row, case) } else { Ok(()) });
}

#[test]
fn finite_differences_are_taken_where_the_gradient_is_not_near_zero() {
    let is_large = |x: &Value| match *x {
        Value::Complex(re, im) => re.hypot(im) > 0.05,
        Value::Float(x) => x.abs() > 0.05,
        Value::Integer(_) => false,
    };
    let is_telling = |case: &Case| case.smooth && case.gradients.iter().any(|g| g.values.elements.iter().any(is_large));
    let is_unchecked = |row: &&Row| {
        let cases = CASES.get(row.name).map_or(&[][..], Vec::as_slice);
        cases.iter().any(|case| !case.gradients.is_empty())
            && !cases.iter().any(is_telling)
            && !FLAT.contains(&row.op())
    };
    let unchecked: Vec<_> = table::rows().filter(is_unchecked).map(|row| row.name).collect();
    assert!(unchecked.is_empty(), "these rows need a smooth case with a gradient: {unchecked:?}");
}

/// The variables are the inputs and then the upstream gradients, so that the second order is a real check for a linear
/// op too. Each moves along a direction with no pattern, in which errors in single elements can't cancel.
fn check(row: &Row, case: &Case) -> Outcome {
    let point: Vec<&Values> = case.inputs.iter().chain(&case.upstream).map(|values| &**values).collect();
    let weights: Vec<_> = case.gradients.iter().map(|g| moved(&g.values, 0.0, 1.0, 0.37).tensor()).collect();
    // The op, and then its gradient, each reduced to one number.
    let functions = |variables: &[AnyTensor]| {
        let (inputs, upstream) = variables.split_at(case.inputs.len());
        let outputs = row.run(case, inputs);
        let gradients = recorded(&outputs, upstream, &differentiable(inputs));
        [inner(&differentiable(&outputs), upstream), inner(&gradients, &weights)]
    };
    let variables = tracked(&point.iter().map(|values| values.tensor()).collect::<Vec<_>>());
    let results = functions(&variables);
    for (k, variable) in variables.iter().enumerate().filter(|(_, x)| is_differentiable(x)) {
        let phase = 1.0 + k as f64;
        let [ahead, behind] = [STEP, -STEP].map(|step| {
            let mut variables = variables.clone();
            variables[k] = tracked(&[moved(point[k], 1.0, step, phase).tensor()]).remove(0);
            functions(&variables).map(|y| y.item())
        });
        for (order, result) in results.iter().enumerate() {
            // The zero term makes every variable reachable, as `grad_with` demands.
            let variable = std::slice::from_ref(variable);
            let y = result + inner(variable, variable) * 0.0;
            let gradient = recorded(&[y.into()], &[Tensor::new(1f64).into()], variable);
            let slope = inner(&gradient, &[moved(point[k], 0.0, 1.0, phase).tensor()]).item();
            let difference = (ahead[order] - behind[order]) / (2.0 * STEP);
            let size = difference.abs().max(result.item().abs()).max(1.0);
            if !slope.is_finite() || !difference.is_finite() || (slope - difference).abs() > TOLERANCE * size {
                return Err(format!("order {}, variable {k}: autograd {slope}, differences {difference}", order + 1));
            }
        }
    }
    Ok(())
}

/// `scale * values + step * direction`, where `phase` picks the direction.
fn moved(values: &Values, scale: f64, step: f64, phase: f64) -> Values {
    let direction = |i: usize| step * (((i * i + 1) as f64 * 12.9898 + phase * 78.233).sin() * 0.5 + 0.75);
    let element = |(i, x): (usize, &Value)| match *x {
        Value::Float(x) => Value::Float(scale * x + direction(i)),
        Value::Complex(re, im) => Value::Complex(scale * re + direction(2 * i), scale * im - direction(2 * i + 1)),
        Value::Integer(_) => unreachable!("integers have no gradient"),
    };
    Values { elements: values.elements.iter().enumerate().map(element).collect(), ..values.clone() }
}
