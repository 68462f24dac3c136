//! The ops of a program: how each is written to a file, and run.

use super::graph::Block;
use super::map::{Map, cast};
use super::text::{Parsed, Text, Words, variants};
use crate::dtype::{DType, Scalar};
use crate::error::{Result, bail};
use crate::kernel::{Array, Kind};
use crate::layout::Cut;
use crate::nn::{Cell, Layer, Window};
use crate::ops::{Movement, Primitive, Product, Reducer, Reduction, View};
use crate::tensor::Raw;

#[derive(Clone)]
pub(super) enum Op {
    Map(Map),
    Cast(DType),
    FullLike(Scalar, DType),
    View(View),
    Movement(Movement),
    Reduction(Reduction),
    Product(Product),
    Layer(Layer),
    /// Of a bool with no axes. The branches have no inputs.
    If {
        then: Block,
        otherwise: Block,
    },
    /// Of the first values of what it carries. The body, which runs at least once, takes those values, and
    /// gives whether to run again and then their next values.
    Loop {
        body: Block,
    },
}

variants! {
    Op {
        Map(map), Cast(to), FullLike(value, dtype), View(view), Movement(movement), Reduction(reduction),
        Product(product), Layer(layer), If { then, otherwise }, Loop { body },
    }
    View {
        Reshape(sizes), ReshapeAs, Expand(sizes), ExpandAs, Permute(order), Squeeze(axis), Unsqueeze(axis),
        Flatten { start, end }, Unflatten { axis, sizes }, Contiguous, Slice(cuts), Narrow { axis, start, len },
        Diagonal { offset, a, b }, Split { axis, sizes }, Unstack(axis),
    }
    Cut { At(index), Range { start, end, step } }
    Movement {
        Cat(axis), Stack(axis), Flip(axes), Pad(pads), Take(axis), Gather(axis), Scatter { axis, add }, IndexAdd(axis),
        SliceAssign(cuts), MaskedSelect, Nonzero, Size(axis), Positions(axis),
    }
    Reduction {
        Reduce { reducer, axes, keep }, Softmax { axis, log }, Cumsum { axis, reverse }, Cumprod { axis, reverse },
        Argsort { axis, descending, count },
    }
    Reducer { Sum, Prod, Mean, Max, Min, ArgMax, ArgMin, All, Any, LogSumExp }
    Product { Matmul, Linear }
    Layer {
        LayerNorm { axes, eps }, Conv { stride, padding, dilation, groups }, MaxPool(window),
        AvgPool { window, count_padding }, Recurrent { cell, reverse, bias, initial, lengths },
    }
    Cell { Lstm, Gru }
}

impl Text for Window {
    fn write(&self, out: &mut String) {
        let Window { kernel, stride, padding, dilation, ceil } = *self;
        ((kernel, stride), ((padding, dilation), ceil)).write(out);
    }

    fn read(words: &mut Words) -> Parsed<Self> {
        let ((kernel, stride), ((padding, dilation), ceil)) = words.read()?;
        Ok(Window { kernel, stride, padding, dilation, ceil })
    }
}

impl Op {
    pub fn new(primitive: Primitive, results: &[Raw]) -> Op {
        match primitive {
            Primitive::Elementwise(kernel) => Op::Map(Map::new(kernel)),
            Primitive::Cast => Op::Cast(results[0].dtype()),
            Primitive::FullLike(value) => Op::FullLike(value, results[0].dtype()),
            Primitive::View(view) => Op::View(view),
            Primitive::Movement(movement) => Op::Movement(movement),
            Primitive::Reduction(reduction) => Op::Reduction(reduction),
            Primitive::Product(product) => Op::Product(product),
            Primitive::Layer(layer) => Op::Layer(layer),
        }
    }

    /// Whether the size of its result's first axis depends on values.
    pub fn selects_by_value(&self) -> bool {
        matches!(self, Op::Movement(Movement::MaskedSelect | Movement::Nonzero))
    }

    /// What a listing shows after the inputs.
    pub fn settings(&self) -> Option<String> {
        let all = match self {
            Op::FullLike(value, _) => return Some(value.to_string()),
            Op::Reduction(Reduction::Reduce { axes, .. }) => return Some(format!("axes: {axes:?}")),
            Op::View(View::Slice(cuts)) | Op::Movement(Movement::SliceAssign(cuts)) => {
                return Some(format!("[{}]", cuts.iter().map(written).collect::<Vec<_>>().join(", ")));
            }
            Op::View(view) => format!("{view:?}"),
            Op::Movement(movement) => format!("{movement:?}"),
            Op::Reduction(reduction) => format!("{reduction:?}"),
            Op::Layer(layer) => format!("{layer:?}"),
            Op::Map(_) | Op::Cast(_) | Op::Product(_) | Op::If { .. } | Op::Loop { .. } => return None,
        };
        let (_, fields) = all.split_once(['(', '{'])?;
        Some(fields[..fields.len() - 1].trim().into())
    }

    /// Runs anything but control flow. An input that nothing else holds may be overwritten.
    pub fn run(&self, inputs: Vec<Array>) -> Result<Vec<Array>> {
        if let Op::Map(map) = self {
            return map.run(inputs);
        }
        let mut raws: Vec<Raw> = inputs.into_iter().map(Raw::from).collect();
        if let (Op::Movement(Movement::SliceAssign(cuts)), [target, source]) = (self, &mut raws[..]) {
            target.assign_slice(cuts, source)?;
            return Ok(vec![raws.swap_remove(0).array]);
        }
        let inputs: Vec<&Raw> = raws.iter().collect();
        let alike = inputs.iter().all(|input| input.dtype() == inputs[0].dtype());
        let results = match (self, &inputs[..]) {
            (Op::Cast(to), [x]) => vec![cast(&x.array, *to)?.into()],
            (Op::FullLike(value, dtype), [x]) => vec![x.full_like(Kind::of(*dtype), *value)?],
            (Op::View(view), _) => view.replay(UNNAMED, &inputs)?,
            (Op::Movement(movement), _) => vec![movement.replay(UNNAMED, &inputs)?],
            (Op::Reduction(reduction), [x]) => vec![reduction.apply(x)?],
            (Op::Product(Product::Matmul), [a, b]) if alike => vec![a.matmul(b)?],
            (Op::Product(Product::Linear), [x, weight, bias @ ..]) if alike => {
                vec![x.linear(weight, bias.first().copied())?]
            }
            (Op::Layer(layer), _) => layer.apply(&inputs)?,
            _ => bail!(Format, "its inputs don't suit the op {}", self.to_text()),
        };
        Ok(results.into_iter().map(|result| result.array).collect())
    }
}

/// Stands for the op's name in errors, until its node puts the name and the line there.
pub(super) const UNNAMED: &str = "op";

/// As Python would write it.
fn written(cut: &Cut) -> String {
    match *cut {
        Cut::At(index) => index.to_string(),
        Cut::Range { start, end, step } => {
            let shown = |value: Option<i128>| value.map_or(String::new(), |value| value.to_string());
            let step = if step == 1 { String::new() } else { format!(":{step}") };
            format!("{}:{}{step}", shown(Some(start).filter(|&start| start != 0)), shown(end))
        }
    }
}
