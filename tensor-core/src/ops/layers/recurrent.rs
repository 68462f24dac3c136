//! The cells, and the primitive that runs one over whole sequences.

use super::{composed, composed_as, recorded_gradients, typed};
use crate::backend::layers::{self, Pass, Record};
use crate::backend::{Array, Check, Device, filled};
use crate::dtype::{DType, Float};
use crate::error::{Result, bail};
use crate::ir::{Cell, Layer, Primitive};
use crate::ops::index::passes;
use crate::tensor::{Backward, Gradients, Op, Raw, Tensor, trace};

tensor_core_macros::define_builtin_ops! {
    fn lstm_cell<T: Float>(input: T, forget: T, candidate: T, output: T, cell: T) -> (T, T) {
        let cell = forget.sigmoid() * cell + input.sigmoid() * candidate.tanh();
        (output.sigmoid() * cell.tanh(), cell)
    }

    fn gru_cell<T: Float>(reset: T, update: T, from_input: T, from_state: T, state: T) -> T {
        let candidate = (from_input + reset.sigmoid() * from_state).tanh();
        candidate + update.sigmoid() * (state - candidate)
    }
}

/// One direction of one layer.
///
/// It takes `[batch, steps, features]` and the two weights, and then what its flags name, in their order: the
/// two biases, the initial states of `[batch, hidden]`, and the lengths as i64. It gives
/// `[batch, steps, hidden]` and the final states.
#[derive(Clone, Copy)]
pub struct Recurrent {
    pub cell: Cell,
    pub reverse: bool,
    pub bias: bool,
    pub initial: bool,
    pub lengths: bool,
}

pub fn name(cell: Cell) -> &'static str {
    if cell == Cell::Lstm { "lstm" } else { "gru" }
}

pub fn states(cell: Cell) -> usize {
    if cell == Cell::Lstm { 2 } else { 1 }
}

impl Recurrent {
    /// Where the initial states start among the inputs, and where they end.
    fn places(self) -> (usize, usize) {
        let start = if self.bias { 5 } else { 3 };
        (start, start + if self.initial { states(self.cell) } else { 0 })
    }

    #[track_caller]
    fn check(self, inputs: &[&Raw]) -> Result<()> {
        let (op, (start, end)) = (name(self.cell), self.places());
        if inputs.len() != end + usize::from(self.lengths) {
            bail!(Value, "{op}: these settings don't take {} inputs", inputs.len());
        }
        let (&[batch, steps, features], &[_, hidden @ 1..=usize::MAX]) = (inputs[0].shape(), inputs[2].shape()) else {
            bail!(
                Shape,
                "{op}: an input of shape {:?} and a weight of {:?} don't go together",
                inputs[0].shape(),
                inputs[2].shape()
            );
        };
        let wide = hidden.saturating_mul(self.cell.gates());
        for (i, input) in inputs.iter().enumerate().skip(1) {
            let (role, wanted): (&str, &[usize]) = match i {
                1 => ("an input weight", &[wide, features]),
                2 => ("a hidden weight", &[wide, hidden]),
                _ if i < start => ("a bias", &[wide]),
                _ if i < end => ("a state", &[batch, hidden]),
                _ => ("lengths", &[batch]),
            };
            if input.shape() != wanted {
                bail!(
                    Shape,
                    "{op}: an input of shape {:?} needs {role} of shape {wanted:?}, not {:?}",
                    inputs[0].shape(),
                    input.shape()
                );
            }
        }
        let Some(lengths) = inputs.get(end) else { return Ok(()) };
        if lengths.dtype() != DType::Int64 {
            bail!(DType, "{op}: the lengths must be int64, not {}", lengths.dtype());
        }
        if lengths.device() != Device::Cpu && lengths.device() != inputs[0].device() {
            return Err(inputs[0].device().clash(lengths.device()).within(op));
        }
        passes(&lengths.array.contiguous()?, Check::Length { steps }.of(op), inputs)
            .map(drop)
            .map_err(|error| error.within(op))
    }

    /// The steps of each sequence. One with a bad length that was tolerated has none.
    fn steps(self, inputs: &[&Raw]) -> Result<Vec<usize>> {
        let (batch, steps) = (inputs[0].shape()[0], inputs[0].shape()[1]);
        let Some(lengths) = inputs.get(self.places().1) else { return filled(steps, batch) };
        let taken = |length: i64| usize::try_from(length).ok().filter(|&length| length <= steps).unwrap_or(0);
        let mut all = filled(0, batch)?;
        all.iter_mut().zip(lengths.array.host()?.data()).for_each(|(to, &length)| *to = taken(length));
        Ok(all)
    }

    /// Calls `work` with what the kernel takes.
    fn lend<R>(
        self,
        inputs: &[&Raw],
        lengths: &[usize],
        work: impl FnOnce(&Pass, Option<[&Array; 2]>) -> Result<R>,
    ) -> Result<R> {
        let (Recurrent { cell, reverse, .. }, (start, end)) = (self, self.places());
        let mut arrays: Vec<Array> =
            inputs[..end].iter().map(|input| input.array.contiguous()).collect::<Result<_>>()?;
        if arrays.len() < start + 2 {
            arrays.resize(start + 2, Array::zeros(arrays[0].kind(), &[lengths.len(), arrays[2].shape()[1]])?);
        }
        let op = if cell == Cell::Lstm { lstm_cell::kernels() } else { gru_cell::kernels() }.at(arrays[0].dtype());
        let pair = |at: usize| [&arrays[at], &arrays[at + 1]];
        let pass = Pass { cell, op, reverse, lengths, input: &arrays[0], weights: pair(1), state: pair(start) };
        work(&pass, self.bias.then(|| pair(3)))
    }

    #[track_caller]
    pub fn apply(self, inputs: &[&Raw]) -> Result<Vec<Raw>> {
        self.check(inputs)?;
        let (Recurrent { cell, reverse, bias, initial, lengths }, end) = (self, self.places().1);
        let layer = Layer::Recurrent { cell, reverse, bias, initial, lengths };
        let kernels = layers::recurrent(inputs[..end].iter().map(|input| &input.array));
        let Some(kernels) = kernels.map_err(|error| error.within(name(cell)))? else {
            return composed_as(name(cell), layer, inputs, &|inputs| {
                let lengths = inputs.get(end).map(|lengths| lengths.clone().to(inputs[0].device())).transpose()?;
                Ok(composed!(inputs[0], recorded(self, &inputs[..end], lengths.as_ref())))
            });
        };
        let steps = self.steps(inputs).map_err(|error| error.within(name(cell)))?;
        let (Record { output, gates, carried }, state) =
            self.lend(inputs, &steps, kernels.forward).map_err(|error| error.within(name(cell)))?;
        let mut results: Vec<Raw> =
            [output].into_iter().chain(state).take(1 + states(self.cell)).map(Raw::from).collect();
        Op::new(name(cell), inputs).traced_as(|| Primitive::Layer(layer)).finish_all(&mut results, |save| {
            for input in inputs {
                save.tensor(input);
            }
            let record = [save.result(0), save.tensor(&gates.into()), save.tensor(&carried.into())];
            move |back: &Backward| self.gradients(back, &steps, record)
        });
        Ok(results)
    }

    fn gradients(self, back: &Backward, lengths: &[usize], record: [usize; 3]) -> Result<Gradients> {
        let end = self.places().1;
        if back.is_recording() {
            let lengths = self.lengths.then(|| back.saved(end));
            return recorded_gradients(back, end, &|inputs| Ok(composed!(inputs[0], recorded(self, inputs, lengths))));
        }
        // A trace would take the kernel's results for constants.
        trace::refuse("the gradient of a recurrent layer");
        let inputs: Vec<&Raw> = (0..end).map(|i| back.saved(i)).collect();
        let [output, gates, carried] = record.map(|index| back.saved(index).array.clone());
        let mut grads = [None, None, None];
        for (result, grad) in grads.iter_mut().enumerate().take(1 + states(self.cell)) {
            *grad = back.grad_of(result).map(|grad| grad.array.contiguous()).transpose()?;
        }
        let (record, wanted) = (Record { output, gates, carried }, [0, 1, 2].map(|input| back.needs(input)));
        let backward = layers::recurrent([&inputs[0].array])?.expect("the device has the kernel").backward;
        let found = self
            .lend(&inputs, lengths, |pass, _| backward(pass, &record, grads.each_ref().map(Option::as_ref), wanted))?;
        let others = found.biases.into_iter().filter(|_| self.bias).chain(found.state).map(Some);
        Ok([found.input]
            .into_iter()
            .chain(found.weights)
            .chain(others)
            .take(end)
            .map(|array| array.map(Raw::from))
            .collect())
    }
}

/// The same, with an op for each step.
fn recorded<F: Float>(layer: Recurrent, inputs: &[Raw], lengths: Option<&Raw>) -> Vec<Raw> {
    let inputs: Vec<Tensor<F>> = inputs.iter().map(typed).collect();
    let bias = |which: usize| layer.bias.then(|| &inputs[3 + which]);
    let mut x = inputs[0].clone();
    let padded = lengths.map(|lengths| x.arange_along(1).ge(lengths.clone().typed::<i64>().unsqueeze(1)).unsqueeze(2));
    if let Some(padded) = &padded {
        // A NaN there would get through a zero gradient.
        x = x.masked_fill(padded, 0);
    }
    let projected = x.linear(&inputs[1], bias(0));
    let nothing = projected.narrow(1, 0, 0).narrow(2, 0, inputs[2].size(1));
    let mut state = inputs[layer.places().0..].to_vec();
    state.resize(states(layer.cell), nothing.detach().sum(1));

    let mut steps: Vec<(usize, Tensor<F>)> = projected.unstack(1).into_iter().enumerate().collect();
    let mut outputs = vec![nothing; steps.len().max(1)];
    if layer.reverse {
        steps.reverse();
    }
    for (step, from_input) in steps {
        let from_state = state[0].linear(&inputs[2], bias(1));
        let next = if layer.cell == Cell::Lstm {
            let gates = (from_input + from_state).chunk(4, 1);
            let (hidden, cell) = lstm_cell::run(&gates[0], &gates[1], &gates[2], &gates[3], &state[1]);
            vec![hidden, cell]
        } else {
            let (x, h) = (from_input.chunk(3, 1), from_state.chunk(3, 1));
            vec![gru_cell::run(&x[0] + &h[0], &x[1] + &h[1], &x[2], &h[2], &state[0])]
        };
        (outputs[step], state) = match padded.as_ref().map(|padded| padded.select(1, step)) {
            None => (next[0].unsqueeze(1), next),
            Some(ended) => (
                next[0].masked_fill(&ended, 0).unsqueeze(1),
                state.iter().zip(&next).map(|(old, next)| ended.if_else(old, next)).collect(),
            ),
        };
    }
    [Tensor::cat(&outputs, 1)].into_iter().chain(state).map(|tensor| tensor.raw).collect()
}
