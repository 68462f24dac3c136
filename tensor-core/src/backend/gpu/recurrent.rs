//! One direction of one LSTM or GRU layer. Each way, a step is two launches: the product with the hidden state, and a map
//! that holds the cell's formula. All else is done once for the whole sequence.

use super::splice::Splice;
use super::{Feed, Gpu, Source};
use crate::backend::Array;
use crate::backend::layers::{Gradients, Implementation, Job, Outputs, sum_to};
use crate::dtype::{Bits, DType, Kind};
use crate::error::Result;
use crate::formula::Recorded;
use crate::ir::{Cell, Layer, Recurrent};

pub const STEPS: Implementation = Implementation {
    name: "fused steps",
    widens: true,
    supports: |job| !job.has_empty_input(),
    forward: |job| Pass::new(job)?.forward().map(Some),
    backward: Some(|job, saved, gradients| Pass::new(job)?.backward(saved, gradients)),
};

/// The inputs of either cell's op, which a forward pass saves for each step.
const CELL_INPUTS: usize = 5;

struct Pass<'a> {
    job: &'a Job,
    gpu: &'static Gpu,
    layer: Recurrent,
    dtype: DType,
    batch: usize,
    steps: usize,
    hidden: usize,
    /// As `[batch, 1]`.
    lengths: Option<Array>,
}

/// Step `step` of `[batch, steps, width]`.
fn at_step(x: &Array, step: usize) -> Result<Array> {
    x.view(x.layout().slice(1, step, 1, 1)).reshape(&[x.shape()[0], x.shape()[2]])
}

/// The steps of all sequences as the rows of one matrix.
fn rows(x: &Array) -> Result<Array> {
    x.reshape(&[x.shape()[0] * x.shape()[1], x.shape()[2]])
}

impl<'a> Pass<'a> {
    fn new(job: &'a Job) -> Result<Pass<'a>> {
        let Layer::Recurrent(layer) = job.layer else { unreachable!("it is recurrent") };
        let (x, hidden) = (&job.inputs[0], job.inputs[2].shape()[1]);
        let (batch, steps) = (x.shape()[0], x.shape()[1]);
        let lengths = job.inputs.get(layer.states().end).map(|lengths| lengths.reshape(&[batch, 1])).transpose()?;
        Ok(Pass { job, gpu: job.gpu(), layer, dtype: x.dtype(), batch, steps, hidden, lengths })
    }

    fn order(&self) -> impl DoubleEndedIterator<Item = usize> {
        (0..self.steps).map(|step| if self.layer.reverse { self.steps - 1 - step } else { step })
    }

    /// `[batch, pieces * hidden]`. What a product reads is new at each step, so that it is aligned.
    fn per_sequence(&self, pieces: usize) -> Result<Array> {
        Array::on_gpu(self.gpu, Kind::of(self.dtype), &[self.batch, pieces * self.hidden])
    }

    fn per_step(&self, pieces: usize) -> Result<Array> {
        Array::on_gpu(self.gpu, Kind::of(self.dtype), &[self.batch, self.steps, pieces * self.hidden])
    }

    /// The `[batch, hidden]` that lie side by side in a matrix.
    fn pieces(&self, x: Array) -> impl Iterator<Item = Array> {
        (0..x.shape()[1]).step_by(self.hidden).map(move |start| x.view(x.layout().slice(1, start, self.hidden, 1)))
    }

    /// Whether a sequence has ended, from the map's next two inputs.
    fn has_ended(&self, splice: &mut Splice) -> Option<usize> {
        self.lengths.as_ref().map(|_| {
            let (step, length) = (splice.input(DType::Int64), splice.input(DType::Int64));
            splice.at_least(step, length)
        })
    }

    /// The map of a step. An input that is missing is zero, and those of [`has_ended`](Self::has_ended) come last.
    fn map(&self, source: Source, step: usize, inputs: &[Option<Array>], results: &[Array]) -> Result<()> {
        let zero = Feed::Number(self.dtype, Bits::default());
        let mut feeds = Vec::from_iter(inputs.iter().map(|input| input.as_ref().map_or(zero, Feed::Array)));
        if let Some(lengths) = &self.lengths {
            feeds.extend([
                Feed::Number(DType::Int64, Bits::from_bytes(&(step as i64).to_ne_bytes())),
                Feed::Array(lengths),
            ]);
        }
        self.gpu.map(source, &feeds, &Vec::from_iter(results), None)
    }

    /// From the input's share of the gates, the state's, and the states, to the next states and the output. With a
    /// gradient to come it also gives the cell's inputs and the old hidden state.
    fn step_formula(&self) -> Recorded {
        let (mut splice, cell, dtype) = (Splice::default(), self.layer.cell, self.dtype);
        let (of_input, of_state) = (splice.inputs(cell.gates(), dtype), splice.inputs(cell.gates(), dtype));
        let (states, ended) = (splice.inputs(cell.states(), dtype), self.has_ended(&mut splice));
        let added = if cell == Cell::Lstm { 4 } else { 2 };
        let mut inputs = Vec::from_iter((0..added).map(|gate| splice.add(of_input[gate], of_state[gate])));
        inputs.extend(if cell == Cell::Lstm { vec![states[1]] } else { vec![of_input[2], of_state[2], states[0]] });
        let mut results = splice.apply(&self.job.formulas[0].formula(false), &inputs, dtype);
        results.push(results[0]);
        if let Some(ended) = ended {
            let kept = states.iter().copied().chain([splice.zero(dtype)]);
            results = kept.zip(results).map(|(old, new)| splice.if_else(ended, old, new)).collect();
        }
        splice
            .finish(results.into_iter().chain(inputs.into_iter().chain([states[0]]).filter(|_| self.job.is_tracked())))
    }

    fn forward(&self) -> Result<Outputs> {
        needs_driver!();
        let (Pass { job, gpu, layer, .. }, formula) = (self, self.step_formula());
        let bias = |which: usize| layer.bias.then(|| &job.inputs[3 + which]);
        let projected = gpu.matmul(&rows(&job.inputs[0])?, &job.inputs[1].transposed(), bias(0), &[])?;
        let projected = projected.reshape(&[self.batch, self.steps, job.inputs[1].shape()[0]])?;
        let mut states = job.inputs[layer.states()].to_vec();
        if states.is_empty() {
            states = vec![
                Array::zeros_on(gpu.device, Kind::of(self.dtype), &[self.batch, self.hidden])?;
                layer.cell.states()
            ];
        }
        let (output, weight) = (self.per_step(1)?, job.inputs[2].transposed());
        let saved = if job.is_tracked() { vec![self.per_step(CELL_INPUTS)?, self.per_step(1)?] } else { Vec::new() };
        for step in self.order() {
            let shares = self.pieces(gpu.matmul(&states[0], &weight, bias(1), &[])?);
            let inputs = Vec::from_iter(self.pieces(at_step(&projected, step)?).chain(shares).chain(states).map(Some));
            states = (0..layer.cell.states()).map(|_| self.per_sequence(1)).collect::<Result<_>>()?;
            let mut results = states.clone();
            for all in [&output].into_iter().chain(&saved) {
                results.extend(self.pieces(at_step(all, step)?));
            }
            self.map(Source::Formula(layer.cell.name(), &formula), step, &inputs, &results)?;
        }
        Ok(Outputs { results: [output].into_iter().chain(states).collect(), saved })
    }

    /// From the cell's inputs and the gradients of the output, of the hidden state by way of the next product, and of the
    /// states by any other way. It gives the last of those for the step before, and the gradients of the state's share of
    /// the gates, of the input's, and for a GRU of the state's again.
    fn gradient_formula(&self) -> Recorded {
        let (mut splice, cell, dtype) = (Splice::default(), self.layer.cell, self.dtype);
        let (inputs, of_output, by_product) =
            (splice.inputs(CELL_INPUTS, dtype), splice.input(dtype), splice.input(dtype));
        let (mut passed, ended) = (splice.inputs(cell.states(), dtype), self.has_ended(&mut splice));
        passed[0] = splice.add(passed[0], by_product);
        let mut seeds = passed.clone();
        seeds[0] = splice.add(passed[0], of_output);
        let (op, zero) = (self.job.formulas[0], splice.zero(dtype));
        let values = splice.apply(&op.formula(false), &inputs, dtype);
        let found = splice.apply(&op.gradient_formula(u32::MAX, false), &[inputs, values, seeds].concat(), dtype);
        let mut results = match (cell, &found[..]) {
            (Cell::Lstm, [gates @ .., state]) => [&[zero, *state][..], gates, gates].concat(),
            (Cell::Gru, &[reset, update, of_input, of_state, state]) => {
                vec![state, reset, update, of_state, reset, update, of_input, reset, update, of_state]
            }
            _ => unreachable!("a cell has five inputs"),
        };
        if let Some(ended) = ended {
            let kept = passed.into_iter().chain(std::iter::repeat(zero));
            results = kept.zip(results).map(|(old, new)| splice.if_else(ended, old, new)).collect();
        }
        splice.finish(results)
    }

    fn backward(&self, saved: &[Array], gradients: &[Option<Array>]) -> Result<Gradients> {
        needs_driver!();
        let (Pass { job, gpu, layer, .. }, formula) = (self, self.gradient_formula());
        let (gates, name) = (layer.cell.gates(), format!("{}_backward", layer.cell.name()));
        // The gradients of the two products, which differ only in a GRU.
        let shares = (0..if layer.cell == Cell::Gru { 2 } else { 1 }).map(|_| self.per_step(gates));
        let shares = shares.collect::<Result<Vec<_>>>()?;
        let given = |result: usize| gradients.get(result).cloned().flatten();
        let (mut passed, mut by_product) = (Vec::from_iter((1..=layer.cell.states()).map(given)), None);
        for step in self.order().rev() {
            let mut inputs = Vec::from_iter(self.pieces(at_step(&saved[0], step)?).map(Some));
            inputs.extend([given(0).map(|all| at_step(&all, step)).transpose()?, by_product].into_iter().chain(passed));
            let mut results = (0..layer.cell.states()).map(|_| self.per_sequence(1)).collect::<Result<Vec<_>>>()?;
            passed = results.iter().cloned().map(Some).collect();
            let of_state = self.per_sequence(gates)?;
            results.extend(self.pieces(of_state.clone()));
            for all in &shares {
                results.extend(self.pieces(at_step(all, step)?));
            }
            self.map(Source::Formula(&name, &formula), step, &inputs, &results)?;
            by_product = Some(gpu.matmul(&of_state, &job.inputs[2], None, &[])?);
        }
        let shares = [rows(&shares[0])?, rows(&shares[shares.len() - 1])?];
        job.each(&|input| match input {
            0 => gpu.matmul(&shares[0], &job.inputs[1], None, &[])?.reshape(job.inputs[0].shape()),
            1 => gpu.matmul(&shares[0].transposed(), &rows(&self.input_without_padding()?)?, None, &[]),
            2 => gpu.matmul(&shares[1].transposed(), &rows(&saved[1])?, None, &[]),
            _ if input < layer.states().start => sum_to(&shares[input - 3], job.inputs[input].shape()),
            _ => {
                let state = passed[input - layer.states().start].clone().expect("there is a step");
                if input == layer.states().start {
                    gpu.add_to(&state, by_product.as_ref().expect("there is a step"))?;
                }
                Ok(state)
            }
        })
    }

    /// With zeros past each sequence's end. A NaN there would get through a zero gradient.
    fn input_without_padding(&self) -> Result<Array> {
        let (x, mut splice) = (&self.job.inputs[0], Splice::default());
        let (Some(lengths), Some(ended)) = (&self.lengths, self.has_ended(&mut splice)) else { return Ok(x.clone()) };
        let (zero, value) = (splice.zero(self.dtype), splice.input(self.dtype));
        let (masked, out) = (splice.if_else(ended, zero, value), Array::on_gpu(self.gpu, x.kind(), x.shape())?);
        let steps = self.gpu.iota(self.steps, 0, 1)?.reshape(&[self.steps, 1])?;
        let lengths = lengths.reshape(&[self.batch, 1, 1])?;
        let (formula, inputs) = (splice.finish([masked]), [&steps, &lengths, x].map(Feed::Array));
        self.gpu.map(Source::Formula("masked_fill", &formula), &inputs, &[&out], None).map(|()| out)
    }
}
