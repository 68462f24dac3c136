//! Recurrent layers. The usual LSTM and GRU run as our own layer, and the others step by step.

use super::super::call::{Call, dims};
use super::elementwise::{activation, parameters_of};
use super::index::reverse_sequences;
use super::math::{Shaped, add, along, cat, full, mul, op, plus, stack, sub};
use super::quantize::dequantized;
use super::{Operator, operators};
use crate::dtype::DType;
use crate::error::{Result, bail};
use crate::ir::{Cell, Layer, Recurrent};
use crate::tensor::Raw;

pub const OPERATORS: &[Operator] = operators! { |c|
    "RNN/6/2 activation_alpha activation_beta activations clip direction=forward|reverse|bidirectional hidden_size \
     layout" => recurrence(c, None),
    "GRU/6/2 activation_alpha activation_beta activations clip direction=forward|reverse|bidirectional hidden_size \
     layout linear_before_reset" => recurrence(c, Some(Cell::Gru)),
    "LSTM/8/3 activation_alpha activation_beta activations clip direction=forward|reverse|bidirectional hidden_size \
     layout input_forget" => recurrence(c, Some(Cell::Lstm)),
    "ms.DynamicQuantizeLSTM/8+4/3 activation_alpha activation_beta activations clip \
     direction=forward|reverse|bidirectional hidden_size input_forget" => recurrence(c, Some(Cell::Lstm)),
};

/// With its `alpha` and `beta`.
type Activation<'a> = (&'a str, [Option<f64>; 2]);

/// One direction of a layer.
struct Direction<'a> {
    cell: Option<Cell>,
    reverse: bool,
    /// Of the input and of the state, and then their biases, with the gates in our order.
    weights: &'a [Raw],
    initial: Vec<Raw>,
    lengths: Option<Raw>,
    peepholes: Option<Raw>,
    activations: &'a [Activation<'a>],
}

/// [`Direction::weights`] of each direction in turn.
fn weights(c: &Call, cell: Option<Cell>, directions: usize) -> Result<Vec<Raw>> {
    let order: &[usize] = match cell {
        Some(Cell::Lstm) => &[0, 2, 3, 1],
        Some(Cell::Gru) => &[1, 0, 2],
        None => &[0],
    };
    let matrices = |at: usize| match c.optional(6 + 2 * at)?.filter(|_| c.has(8)) {
        Some(scale) => {
            let zero = c.input(7 + 2 * at)?.reshape_written(&[directions as i128, 1, -1])?;
            dequantized(&c.input(at)?, &scale.shaped(zero.shape())?, Some(zero))?.transpose(1, 2)
        }
        None => c.input(at),
    };
    let (of_input, of_state, mut all) = (matrices(1)?, matrices(2)?, Vec::new());
    let [_, rows, _] = dims(&of_state)?;
    let biases =
        c.optional(3)?.map_or_else(|| full(of_state.dtype(), &[directions, 2 * rows], 0.0)?.to(c.device), Ok)?;
    let biases = biases.unflatten(1, &[2, rows as i128])?;
    for direction in 0..directions as i128 {
        for weight in [&of_input, &of_state, &biases.select(1, 0)?, &biases.select(1, 1)?] {
            let gates = weight.select(0, direction)?.unflatten(0, &[order.len() as i128, -1])?.unstack(0)?;
            all.push(cat(&Vec::from_iter(order.iter().map(|&gate| gates[gate].clone())), 0)?);
        }
    }
    Ok(all)
}

/// Those of each direction in turn, and whether they are the usual ones.
fn activations<'a>(c: &Call<'a, '_>, cell: Option<Cell>, directions: usize) -> Result<(Vec<Activation<'a>>, bool)> {
    let usual: &[&str] = match cell {
        Some(Cell::Lstm) => &["Sigmoid", "Tanh", "Tanh"],
        Some(Cell::Gru) => &["Sigmoid", "Tanh"],
        None => &["Tanh"],
    };
    let usual = usual.repeat(directions);
    let names = c.texts("activations")?.map_or(usual.clone(), |names| names.iter().map(String::as_str).collect());
    if names.len() < usual.len() {
        bail!(Value, "it needs {} activations, but has {}", usual.len(), names.len());
    }
    let mut given =
        [c.floats("activation_alpha")?, c.floats("activation_beta")?].map(|list| list.unwrap_or_default().iter());
    let mut next =
        |name: &str, at: usize| (at < parameters_of(name)).then(|| given[at].next()).flatten().map(|&n| n.into());
    let all = names[..usual.len()].iter().map(|&name| (name, [next(name, 0), next(name, 1)])).collect();
    Ok((all, names.starts_with(&usual)))
}

fn recurrence(c: &Call, cell: Option<Cell>) -> Result<Vec<Raw>> {
    let (order, batch_first) = (c.text("direction", "forward")?, c.flag("layout")?);
    let directions = if order == "bidirectional" { 2 } else { 1 };
    let x = if batch_first { c.input(0)? } else { c.input(0)?.transpose(0, 1)? };
    let weights = c.once(&[1, 2, 3, 8, 9, 10, 11], || weights(c, cell, directions))?;
    let ([batch, ..], [_, hidden]) = (dims::<3>(&x)?, dims(&weights[1])?);
    let (activations, is_usual) = activations(c, cell, directions)?;
    let is_usual = is_usual && !c.has(7) && c.optional_float("clip")?.is_none() && !c.flag("input_forget")?;
    let layer = cell.filter(|&cell| is_usual && (cell == Cell::Lstm || c.flag("linear_before_reset").unwrap_or(false)));
    let mut results = vec![Vec::new(); 1 + cell.map_or(1, Cell::states)];
    for (at, activations) in activations.chunks(activations.len() / directions).enumerate() {
        let state = |input| match c.optional(input)? {
            Some(states) => states.select(batch_first.into(), at as i128),
            None => full(x.dtype(), &[batch, hidden], 0.0)?.to(c.device),
        };
        let lengths = c.optional(4)?.map(|lengths| lengths.cast(DType::Int64)).transpose()?;
        // An empty sequence ends in zeros, whatever its initial state.
        let initial = |input| match lengths.clone().filter(|_| c.has(input)) {
            Some(lengths) => op!(if_else, op!(gt, along(lengths, 0, 2), 0), state(input), 0),
            None => state(input),
        };
        let direction = Direction {
            cell,
            reverse: at == 1 || order == "reverse",
            weights: &weights[4 * at..][..4],
            initial: (5..4 + results.len()).map(initial).collect::<Result<_>>()?,
            lengths,
            peepholes: c.optional(7)?.map(|all| all.select(0, at as i128)?.shaped(&[3, hidden])).transpose()?,
            activations,
        };
        let own = if let Some(cell) = layer { direction.as_layer(cell, &x) } else { direction.by_steps(c, &x) };
        results.iter_mut().zip(own?).for_each(|(all, own)| all.push(own));
    }
    let joined = |(at, parts): (usize, &Vec<Raw>)| match (at, batch_first) {
        (0, true) => stack(parts, 2),
        (0, false) => stack(parts, 2)?.permute(&[1, 2, 0, 3]),
        _ => stack(parts, batch_first.into()),
    };
    results.iter().enumerate().map(joined).collect()
}

impl Direction<'_> {
    fn as_layer(&self, cell: Cell, x: &Raw) -> Result<Vec<Raw>> {
        let layer =
            Recurrent { cell, reverse: self.reverse, bias: true, initial: true, lengths: self.lengths.is_some() };
        let inputs = [x].into_iter().chain(self.weights).chain(&self.initial).chain(&self.lengths);
        Ok(Layer::Recurrent(layer).apply(cell.name(), &Vec::from_iter(inputs))?.into_vec())
    }

    fn by_steps(&self, c: &Call, x: &Raw) -> Result<Vec<Raw>> {
        // A trace would hold every step.
        c.untraced()?;
        let [_, len, _] = dims(x)?;
        let lengths = self.lengths.clone().map_or_else(|| full(DType::Int64, &[], len as f64), Ok)?;
        let turned =
            |x: Raw| if self.reverse { reverse_sequences(&x, 1, &along(lengths.clone(), 0, 3)?) } else { Ok(x) };
        let projected = turned(x.clone())?.linear(&self.weights[0], Some(&self.weights[2]))?;
        let (mut states, mut outputs) = (self.initial.clone(), Vec::new());
        for at in 0..len {
            let (next, goes_on) = (self.step(c, projected.select(1, at as i128)?, &states)?, op!(gt, &lengths, at)?);
            let goes_on = along(goes_on, 0, 2)?;
            outputs.push(op!(if_else, &goes_on, &next[0], 0)?);
            for (state, next) in states.iter_mut().zip(next) {
                *state = op!(if_else, &goes_on, next, &*state)?;
            }
        }
        states.insert(0, turned(stack(&outputs, 1)?)?);
        Ok(states)
    }

    fn step(&self, c: &Call, projected: Raw, states: &[Raw]) -> Result<Vec<Raw>> {
        let clip = c.optional_float("clip")?;
        let plain = |which: usize, x: Raw| activation(self.activations[which].0, x, self.activations[which].1);
        let gate = |which: usize, x: Result<Raw>| match clip {
            Some(clip) => plain(which, op!(clamp, x, -clip, clip)?),
            None => plain(which, x?),
        };
        let (state, weight, bias) = (&states[0], &self.weights[1], &self.weights[3]);
        let recurrent = state.linear(weight, Some(bias))?;
        let parts = |x: &Raw, axis, count| x.unflatten(axis, &[count, -1])?.unstack(axis);
        match self.cell {
            None => Ok(vec![gate(0, add(projected, recurrent))?]),
            Some(Cell::Gru) => {
                let (own, carried) = (parts(&projected, 1, 3)?, parts(&recurrent, 1, 3)?);
                let (reset, update) = (gate(0, add(&own[0], &carried[0]))?, gate(0, add(&own[1], &carried[1]))?);
                let share = match c.flag("linear_before_reset")? {
                    true => mul(reset, &carried[2]),
                    false => mul(reset, state)?.linear(&parts(weight, 0, 3)?[2], Some(&parts(bias, 0, 3)?[2])),
                };
                Ok(vec![add(mul(sub(1, &update), gate(1, add(&own[2], share))), mul(update, state))?])
            }
            Some(Cell::Lstm) => {
                let sums = parts(&add(projected, recurrent)?, 1, 4)?;
                let peeping = |at: usize, peephole: i128, cell: &Raw| {
                    let seen = self.peepholes.as_ref().map(|all| mul(all.select(0, peephole), cell));
                    gate(0, plus(sums[at].clone(), seen.transpose()?))
                };
                let input = peeping(0, 0, &states[1])?;
                let forget = if c.flag("input_forget")? { sub(1, &input) } else { peeping(1, 2, &states[1]) };
                let cell = add(mul(forget, &states[1]), mul(input, gate(1, Ok(sums[2].clone()))))?;
                Ok(vec![mul(peeping(3, 1, &cell), plain(2, cell.clone()))?, cell])
            }
        }
    }
}
