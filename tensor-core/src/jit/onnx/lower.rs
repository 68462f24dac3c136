//! From one op of ours to ONNX nodes, for the ops that are neither elementwise nor control flow.

use super::builder::Symbol;
use super::cast::cast;
use super::export::scalar;
use super::proto::Attribute;
use super::{movement, recurrent, reduce, windows};
use crate::DType;
use crate::ir::{Cell, Layer, Primitive, Product, Reducer, Reduction, Type, Window};

/// `from` are the types of the inputs, and `to` those of the results.
pub(super) fn lower<'a>(op: &Primitive, inputs: &[Symbol<'a>], from: &[&Type], to: &[&Type]) -> Vec<Symbol<'a>> {
    let x = inputs[0];
    match op {
        Primitive::Cast(dtype) => vec![cast(x, *dtype)],
        Primitive::FullLike(value, dtype) => vec![scalar(x.builder, *value, *dtype).movable().expand(x.shape())],
        Primitive::View(view) => movement::view(view, inputs, from[0], to),
        Primitive::Movement(op) => vec![movement::movement(op, inputs, from)],
        // ONNX's `TopK` must find at least one.
        Primitive::Reduction(Reduction::Argsort { axis, .. }) if to[0].shape[*axis] == Some(0) => {
            vec![x.builder.index(0).expand(x.shape()).emptied(&to[0].shape)]
        }
        // ONNX leaves the mean of nothing undefined.
        Primitive::Reduction(Reduction::Reduce { reducer: Reducer::Mean, axes, keep })
            if axes.iter().all(|&axis| from[0].shape[axis] > Some(0)) =>
        {
            vec![x.widen().reduce("ReduceMean", axes, *keep).convert(to[0].dtype)]
        }
        Primitive::Reduction(op) => vec![reduce::reduction(op, x, from[0].rank()).convert(to[0].dtype)],
        Primitive::Product(Product::Matmul) => {
            vec![x.widened(|x| matmul(x, inputs[1].widen(), [from[0].rank(), from[1].rank()]))]
        }
        Primitive::Product(Product::Linear) => vec![x.widened(|x| {
            let product = matmul(x, inputs[1].widen().permute(&[1, 0]), [from[0].rank(), 2]);
            inputs.get(2).map_or(product, |bias| product + bias.widen())
        })],
        Primitive::Layer(layer) => of_layer(layer, inputs, to),
        Primitive::Map(_) | Primitive::If { .. } | Primitive::Loop { .. } => {
            unreachable!("the export lowers these itself")
        }
    }
}

/// A vector goes in as a matrix: ONNX Runtime's optimiser gets it wrong beside a transposed operand.
fn matmul<'a>(a: Symbol<'a>, b: Symbol<'a>, ranks: [usize; 2]) -> Symbol<'a> {
    let (rank, [row, column]) = (ranks[0].max(ranks[1]).max(2), ranks.map(|rank| rank == 1));
    let product =
        a.unsqueeze(if row { &[0] } else { &[] }).binary("MatMul", b.unsqueeze(if column { &[1] } else { &[] }));
    product.squeeze(&[row.then_some(rank - 2), column.then_some(rank - 1)].into_iter().flatten().collect::<Vec<_>>())
}

/// Layers get f32 or f64 only.
fn of_layer<'a>(layer: &Layer, inputs: &[Symbol<'a>], to: &[&Type]) -> Vec<Symbol<'a>> {
    match *layer {
        Layer::LayerNorm { axes, eps } => vec![layer_norm(inputs, to[0].rank() - axes..to[0].rank(), eps)],
        Layer::Conv { stride, padding, dilation, groups } => {
            vec![windows::conv(inputs, &Window { kernel: [0; 2], stride, padding, dilation, ceil: false }, groups)]
        }
        Layer::MaxPool(window) => vec![windows::max_pool(inputs[0], &window)],
        Layer::AvgPool { window, count_padding } => vec![windows::average_pool(inputs[0], &window, count_padding)],
        Layer::Recurrent { cell, reverse, bias, initial, .. } => {
            let options = recurrent::Options { lstm: cell == Cell::Lstm, reverse, bias, initial };
            recurrent::lower(&options, inputs, to[0].shape[2])
        }
    }
}

fn layer_norm<'a>(inputs: &[Symbol<'a>], axes: std::ops::Range<usize>, eps: f64) -> Symbol<'a> {
    let x = inputs[0];
    // ONNX's own op keeps `eps` as an f32.
    if x.dtype == DType::Float32 && !axes.is_empty() {
        let attributes = vec![("axis", axes.start.into()), ("epsilon", Attribute::Float(eps as f32))];
        return x.op("LayerNormalization", &inputs[1..], attributes);
    }
    let axes: Vec<_> = axes.collect();
    let count = movement::count(x, axes.iter().copied()).squeeze(&[0]).convert(x.dtype);
    let mean = |x: Symbol<'a>| x.reduce("ReduceSum", &axes, true) / count;
    let centred = x - mean(x);
    centred / (mean(centred * centred) + eps).unary("Sqrt") * inputs[1] + inputs[2]
}
