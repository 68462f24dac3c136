//! Normalisation.

use super::super::call::{Call, axis_of, dims};
use super::index::take;
use super::math::{
    Shaped, Term, add, along, div, elementwise, full, mul, op, pad_along, plus, positions, reduce, sub, widely,
};
use super::shape::distinct;
use super::{Operator, operators};
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Layer, Norm, Reducer};
use crate::layout::stretches_to;
use crate::ops::layers::norm::rms_norm;
use crate::tensor::Raw;

pub const OPERATORS: &[Operator] = operators! { |c|
    "BatchNormalization/3+2/3 epsilon momentum spatial=1 training_mode" => batch_norm(c),
    "InstanceNormalization/3 epsilon" => group_norm(c, c.peek(0)?.shape()[axis_of(c.peek(0)?, 1)?]),
    "GroupNormalization/3 epsilon num_groups stash_type" => group_norm(c, c.positive("num_groups", None)?),
    "LayerNormalization/3/3 axis epsilon stash_type" => {
        let (x, eps) = (c.input(0)?, c.float("epsilon", 1e-5)?);
        let axis = c.axis(&x, -1)?;
        let mut results = vec![layer_norm(&x, axis, c.input(1)?, c.optional(2)?, eps)?];
        if c.node.outputs.len() > 1 {
            let statistic = |reducer| reduce(&x.widened()?, reducer, axis..x.rank(), true);
            let both = [statistic(Reducer::Mean)?, op!(rsqrt, add(statistic(Reducer::Variance(0.0)), eps))?];
            let dtype = c.dtype("stash_type", DType::Float32)?;
            results.extend([both[0].cast(dtype)?, both[1].cast(dtype)?]);
        }
        Ok(results)
    },
    "RMSNormalization/2 axis epsilon stash_type" => plain_rms_norm(c),
    // ONNX Runtime keeps this one in the standard domain.
    "SimplifiedLayerNormalization/2 axis epsilon stash_type" => plain_rms_norm(c),
    "ms.SkipLayerNormalization/5/4 epsilon" => with_skip(c, 4),
    "ms.SkipSimplifiedLayerNormalization/4/4 epsilon" => with_skip(c, 3),
    "ms.EmbedLayerNormalization/9/3 epsilon mask_index_type" => {
        let [batch, len] = dims(c.peek(0)?)?;
        let lookup = |table: usize, ids: Raw| take(&c.input(table)?, axis_of(c.peek(table)?, 0)?, &ids);
        let mut sum = add(lookup(2, c.input(0)?), lookup(3, c.optional(8)?.map_or_else(|| positions(len), Ok)?))?;
        sum = plus(sum, c.optional(1)?.map(|segments| lookup(4, segments)).transpose()?)?;
        let lengths = match c.optional(7)? {
            Some(mask) => reduce(&mask, Reducer::Sum, [1], false)?.cast(DType::Int32)?,
            None => full(DType::Int32, &[batch], 0.0)?,
        };
        let axis = axis_of(&sum, -1)?;
        Ok(vec![layer_norm(&sum, axis, c.input(5)?, c.optional(6)?, c.float("epsilon", 1e-12)?)?, lengths, sum])
    },
    "LpNormalization/1 axis p=1|2" => widely(c.input(0)?, |x| {
        let axes = [c.axis(&x, -1)?];
        let norm = match c.int("p", 2)? {
            1 => reduce(&op!(abs, &x)?, Reducer::Sum, axes, true)?,
            _ => reduce(&x, Reducer::Norm(2.0), axes, true)?,
        };
        div(x, op!(if_else, op!(eq, &norm, 0), 1, norm))
    }),
    "MeanVarianceNormalization/1 axes epsilon" => widely(c.input(0)?, |x| {
        let axes = match c.ints("axes")?.unwrap_or(&[0, 2, 3]) {
            [] => (0..x.rank()).collect(),
            axes => distinct(axes, x.shape())?,
        };
        let statistic = |reducer| reduce(&x, reducer, axes.clone(), true);
        div(sub(&x, statistic(Reducer::Mean)), add(statistic(Reducer::Deviation(0.0)), c.float("epsilon", 1e-9)?))
    }),
    "LRN/1 alpha beta bias size" => widely(c.input(0)?, |x| {
        let size = c.positive("size", None)?;
        let squares = pad_along(&op!(square, &x)?, 1, ((size as i128 - 1) / 2, size as i128 / 2), 0.0)?;
        let means = reduce(&squares.unfold(1, size, 1)?, Reducer::Mean, [x.rank()], false);
        let base = add(mul(means, c.float("alpha", 1e-4)?), c.float("bias", 1.0)?);
        mul(x, op!(pow, base, -c.float("beta", 0.75)?))
    }),
};

/// Runs `layer` on these inputs in one dtype: the first one's, or a wider one if the others differ.
fn in_one_dtype(inputs: &[Raw], layer: impl FnOnce(&[&Raw]) -> Result<Raw>) -> Result<Raw> {
    let dtype = inputs[0].dtype();
    let common = if inputs.iter().all(|input| input.dtype() == dtype) { dtype } else { dtype.compute() };
    let inputs = inputs.iter().map(|input| input.cast(common)).collect::<Result<Vec<_>>>()?;
    layer(&Vec::from_iter(&inputs))?.cast(dtype)
}

fn affine(c: &Call) -> Result<Norm> {
    Ok(Norm { eps: c.float("epsilon", 1e-5)?, weight: true, bias: true })
}

fn batch_norm(c: &Call) -> Result<Vec<Raw>> {
    let (mut inputs, mut results) = ((0..5).map(|at| c.input(at)).collect::<Result<Vec<_>>>()?, Vec::new());
    if c.flag("training_mode")? || c.node.outputs.len() > 1 {
        let (x, momentum) = (inputs[0].widened()?, c.float("momentum", 0.9)?);
        for (running, reducer) in inputs[3..].iter_mut().zip([Reducer::Mean, Reducer::Variance(0.0)]) {
            let own = reduce(&x, reducer, (0..x.rank()).filter(|&axis| axis != 1), false)?;
            let updated = add(mul(running.cast(x.dtype()), momentum), mul(own.detached(), 1.0 - momentum))?;
            results.push(updated.cast(running.dtype())?);
            *running = own;
        }
        // The layer gives its statistics no gradient.
        let [weight, bias, mean, variance] = [1, 2, 3, 4].map(|at| along(inputs[at].cast(x.dtype())?, 1, x.rank()));
        let standard = mul(sub(&x, mean), op!(rsqrt, add(variance, affine(c)?.eps)));
        results.insert(0, add(mul(standard, weight), bias)?.cast(inputs[0].dtype())?);
        return Ok(results);
    }
    let layer = Layer::BatchNorm { norm: affine(c)?, given: true };
    Ok(vec![in_one_dtype(&inputs, |inputs| layer.apply_one("batch_norm", inputs))?])
}

fn group_norm(c: &Call, groups: usize) -> Result<Raw> {
    let x = c.input(0)?;
    let channels = x.shape()[axis_of(&x, 1)?];
    // Opset 18 has one weight for each group.
    let per_channel = |at| match c.input(at)? {
        each if each.shape() == [groups] && groups < channels => each.repeat_interleave(channels / groups, 0),
        each => Ok(each),
    };
    let layer = Layer::GroupNorm { norm: affine(c)?, groups: Some(groups) };
    in_one_dtype(&[x, per_channel(1)?, per_channel(2)?], |inputs| layer.apply_one("group_norm", inputs))
}

fn layer_norm(x: &Raw, axis: usize, weight: Raw, bias: Option<Raw>, eps: f64) -> Result<Raw> {
    let (shape, layer) = (&x.shape()[axis..], Layer::LayerNorm { axes: x.rank() - axis, eps });
    let neutral = |value| full(x.dtype(), &[], value);
    let apply = |weight: &Raw, bias: &Raw| {
        let fitted =
            |each: &Raw| if each.shape() == shape { Ok(each.clone()) } else { each.expand(shape) }?.to(x.device());
        in_one_dtype(&[x.clone(), fitted(weight)?, fitted(bias)?], |inputs| layer.apply_one("layer_norm", inputs))
    };
    let bias = bias.map_or_else(|| neutral(0.0), Ok)?;
    if stretches_to(weight.shape(), shape) && stretches_to(bias.shape(), shape) {
        return apply(&weight, &bias);
    }
    add(mul(apply(&neutral(1.0)?, &neutral(0.0)?), weight), bias)
}

fn plain_rms_norm(c: &Call) -> Result<Raw> {
    root_mean_square(c.input(0)?, c.axis(c.peek(0)?, -1)?, c.input(1)?, c.float("epsilon", 1e-5)?)
}

fn root_mean_square(x: Raw, axis: usize, weight: Raw, eps: f64) -> Result<Raw> {
    let normalise =
        |x: &Raw, weight| elementwise("rms_norm", rms_norm::kernels(), &mut [x.term()?, weight, eps.term()?]);
    if axis + 1 == x.rank() && weight.shape() == &x.shape()[axis..] && weight.dtype() == x.dtype() {
        return normalise(&x, weight.term()?);
    }
    let rows = normalise(&x.widened()?.flatten(axis as i128, -1)?, 1.term()?)?;
    mul(rows.shaped(x.shape())?.cast(weight.dtype().compute()), weight.widened())?.cast(weight.dtype())
}

/// A norm of the sum of the first two inputs and a `bias`. That is input 4 of a layer norm, and 3 of an RMS norm.
fn with_skip(c: &Call, bias: usize) -> Result<Vec<Raw>> {
    let (sum, eps) = (plus(add(c.input(0), c.input(1))?, c.optional(bias)?)?, c.float("epsilon", 1e-12)?);
    let axis = axis_of(&sum, -1)?;
    let y = match bias {
        4 => layer_norm(&sum, axis, c.input(2)?, c.optional(3)?, eps)?,
        _ => root_mean_square(sum.clone(), axis, c.input(2)?, eps)?,
    };
    if c.wants(1) || c.wants(2) {
        crate::error::bail!(Format, "its statistics, which are for training, are not computed");
    }
    Ok(vec![y, sum.clone(), sum.clone(), sum])
}
