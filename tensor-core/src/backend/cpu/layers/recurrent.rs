//! One direction of one LSTM or GRU layer, over whole sequences.
//!
//! Only the product with the hidden state is done step by step. The threads share out the sequences, so
//! they don't wait for each other between steps.

use super::panels::Panels;
use super::{Lane, Scratch, UninitArray, rows, zeroed};
use crate::backend::cpu::matmul::{Matrix, Product};
use crate::backend::cpu::memory::{LINE, prefetch};
use crate::backend::cpu::threads;
use crate::backend::{Array, Kernel, filled};
use crate::dtype::{Element, Table, kind, table};
use crate::error::Result;
use crate::ir::Cell;
use std::mem::MaybeUninit;
use std::ops::Range;

/// The least sequences, and the least multiplications, that are worth handing to a thread.
const LEAST_ROWS: usize = 4;
const GRAIN: usize = 64 << 10;

/// A layer and its input. The arrays are contiguous, and the hidden size is not zero.
pub struct Pass<'a> {
    pub cell: Cell,
    /// The cell's elementwise op.
    pub op: &'static Kernel,
    pub reverse: bool,
    /// The steps of each sequence.
    pub lengths: &'a [usize],
    /// `[batch, steps, features]`.
    pub input: &'a Array,
    /// For the input, and for the hidden state.
    pub weights: [&'a Array; 2],
    /// The initial hidden and cell state. A GRU passes the second on unchanged.
    pub state: [&'a Array; 2],
}

/// What a backward pass reads, each with a row per step of each sequence.
pub struct Record {
    pub output: Array,
    /// Before their activations.
    pub gates: Array,
    /// The cell state that an LSTM's step starts from, or the state's share of a GRU's candidate.
    pub carried: Array,
}

/// The gradients of what the fields of a [`Pass`] with these names hold.
pub struct Gradients {
    pub input: Option<Array>,
    pub weights: [Option<Array>; 2],
    pub biases: [Array; 2],
    pub state: [Array; 2],
}

type Forward = fn(&Pass, Option<[&Array; 2]>) -> Result<(Record, [Array; 2])>;
type Backward = fn(&Pass, &Record, [Option<&Array>; 3], [bool; 3]) -> Result<Gradients>;

pub struct Kernels {
    /// Takes the biases, and gives the final state too.
    pub forward: Forward,
    /// Takes the contiguous gradients of the output and the final state, and whether those of the input and
    /// of each weight are wanted.
    pub backward: Backward,
}

pub static KERNELS: Table<Kernels> = table!(Float, |T| Kernels {
    forward: forward::<<T as Element>::Compute>,
    backward: backward::<<T as Element>::Compute>
});

impl Pass<'_> {
    /// The batch, the steps, the input's features, the hidden size and the gates' total width.
    fn sizes(&self) -> [usize; 5] {
        let (input, weight) = (self.input.shape(), self.weights[1].shape());
        [input[0], input[1], input[2], weight[1], weight[0]]
    }

    /// The steps that any of `sequences` has, in the order that they are taken.
    fn steps(&self, sequences: &Range<usize>) -> impl DoubleEndedIterator<Item = usize> {
        let longest = self.lengths[sequences.clone()].iter().copied().max().unwrap_or(0);
        (0..longest).map(move |step| if self.reverse { longest - 1 - step } else { step })
    }

    /// Covers the batch with disjoint ranges that are not empty.
    fn for_sequences(&self, work: &(dyn Fn(Range<usize>) -> Result<()> + Sync)) -> Result<()> {
        let [batch, steps, _, hidden, wide] = self.sizes();
        let worth = (batch * steps).saturating_mul(hidden * wide) / GRAIN;
        let parts = threads::num_threads().min(batch / LEAST_ROWS).min(worth).max(1).min(batch);
        threads::try_each(parts, &|part| work(batch * part / parts..batch * (part + 1) / parts))
    }
}

impl<F: Lane> UninitArray<F> {
    /// The entries of some sequences in a state, set to `from`'s or else to zero.
    ///
    /// # Safety
    /// No other thread has these sequences.
    #[allow(clippy::mut_from_ref)]
    unsafe fn states(&self, sequences: &Range<usize>, from: Option<&Array>) -> &mut [F] {
        let width = self.array.shape()[1];
        let (start, len) = (sequences.start * width, sequences.len() * width);
        // SAFETY: the caller's.
        let part = unsafe { self.part(start, len) };
        match from {
            Some(from) => part.write_copy_of_slice(&from.data()[start..][..len]),
            None => zeroed(part),
        }
    }

    /// The rows of some sequences in `[batch, steps, width]`. Those past each sequence's end are set to zero, and
    /// the others are left to the steps.
    ///
    /// # Safety
    /// As for [`states`](Self::states).
    #[allow(clippy::mut_from_ref)]
    unsafe fn steps(&self, sequences: &Range<usize>, lengths: &[usize]) -> &mut [MaybeUninit<F>] {
        let (steps, width) = (self.array.shape()[1], self.array.shape()[2]);
        // SAFETY: the caller's.
        let part = unsafe { self.part(sequences.start * steps * width, sequences.len() * steps * width) };
        for (i, length) in lengths[sequences.clone()].iter().enumerate() {
            zeroed(&mut part[(i * steps + length) * width..(i + 1) * steps * width]);
        }
        part
    }
}

/// Asks for a row, which may lie past the end. The rows of one step are a sequence apart, too far for the
/// processor to foresee.
fn fetch_row<T>(rows: &[T], index: usize, width: usize) {
    let start = rows.as_ptr().wrapping_add(index * width).cast::<u8>();
    (0..width * size_of::<T>()).step_by(LINE).for_each(|at| prefetch(start.wrapping_add(at)));
}

fn row<F>(rows: &[F], index: usize, width: usize) -> &[F] {
    &rows[index * width..][..width]
}

fn row_mut<F>(rows: &mut [F], index: usize, width: usize) -> &mut [F] {
    &mut rows[index * width..][..width]
}

fn pieces<F, const N: usize>(row: &[F]) -> [&[F]; N] {
    std::array::from_fn(|i| self::row(row, i, row.len() / N))
}

fn pieces_mut<F, const N: usize>(row: &mut [F]) -> [&mut [F]; N] {
    let mut pieces = row.chunks_exact_mut(row.len() / N);
    std::array::from_fn(|_| pieces.next().expect("the row has N pieces"))
}

fn forward<F: Lane>(pass: &Pass, biases: Option<[&Array; 2]>) -> Result<(Record, [Array; 2])> {
    let [batch, steps, features, hidden, wide] = pass.sizes();
    let (mut input_bias, mut hidden_bias) = (filled(F::ZERO, wide)?, filled(F::ZERO, wide)?);
    if let Some([of_input, of_hidden]) = biases {
        input_bias.copy_from_slice(of_input.data());
        hidden_bias.copy_from_slice(of_hidden.data());
    }
    if pass.cell == Cell::Lstm {
        rows::add(&mut input_bias, &hidden_bias);
    }
    let [input_weight, hidden_weight] =
        [(0, features), (1, hidden)].map(|(i, width)| Matrix::rows(pass.weights[i].data::<F>(), width).transposed());
    let panels = Panels::new(hidden_weight, [hidden, wide], steps)?;
    let (per_step, per_sequence) =
        (|width| UninitArray::<F>::new(&[batch, steps, width]), || UninitArray::<F>::new(&[batch, hidden]));
    let results = [per_step(hidden)?, per_step(wide)?, per_step(hidden)?, per_sequence()?, per_sequence()?];

    pass.for_sequences(&|sequences| {
        let ([output, gates, carried, h, c], first, count) = (&results, sequences.start * steps, sequences.len());
        // SAFETY: the ranges are disjoint.
        let (gates, [output, carried], [h, c]) = unsafe {
            let per_step = [output, carried].map(|to| to.steps(&sequences, pass.lengths));
            let states = [(h, pass.state[0]), (c, pass.state[1])].map(|(to, from)| to.states(&sequences, Some(from)));
            (gates.part(first * wide, count * steps * wide), per_step, states)
        };
        let input = Matrix::rows(&pass.input.data()[first * features..], features);
        let projection = Product::new([count * steps, features, wide], input, input_weight);
        let gates = Product { bias: Some(Matrix::rows(&input_bias, 0)), ..projection }.init(gates)?;

        let (product, share) = (&mut *panels.room(count)?, &mut filled(F::ZERO, wide)?[..]);
        let before = &mut filled(F::ZERO, hidden)?[..];
        for step in pass.steps(&sequences) {
            panels.multiply(h, product)?;
            for i in (0..count).filter(|i| step < pass.lengths[sequences.start + i]) {
                let at = i * steps + step;
                fetch_row(gates, at + steps, wide);
                [&output, &carried].into_iter().for_each(|rows| fetch_row(rows, at + steps, hidden));
                let (gates, carried) = (row_mut(gates, at, wide), row_mut(carried, at, hidden));
                let (h, c) = (row_mut(h, i, hidden), row_mut(c, i, hidden));
                if pass.cell == Cell::Lstm {
                    panels.add_row(product, i, gates);
                    let carried = carried.write_copy_of_slice(c);
                    let [input, forget, candidate, out] = pieces(gates);
                    pass.op.forward_runs([input, forget, candidate, out, carried], [h, c]);
                } else {
                    share.copy_from_slice(&hidden_bias);
                    panels.add_row(product, i, share);
                    rows::add(gates, &share[..2 * hidden]);
                    let carried = carried.write_copy_of_slice(&share[2 * hidden..]);
                    let [reset, update, candidate] = pieces(gates);
                    before.copy_from_slice(h);
                    pass.op.forward_runs([reset, update, candidate, carried, before], [h]);
                }
                row_mut(output, at, hidden).write_copy_of_slice(h);
            }
        }
        Ok(())
    })?;
    // SAFETY: the ranges cover the batch. Each set its padding to zero, and its steps wrote the other rows.
    let [output, gates, carried, h, c] = results.map(|result| unsafe { result.finish() });
    Ok((Record { output, gates, carried }, [h, c]))
}

fn backward<F: Lane>(pass: &Pass, record: &Record, grads: [Option<&Array>; 3], wanted: [bool; 3]) -> Result<Gradients> {
    let [batch, steps, features, hidden, wide] = pass.sizes();
    let lstm = pass.cell == Cell::Lstm;
    let panels = Panels::new(Matrix::rows(pass.weights[1].data::<F>(), hidden), [wide, hidden], steps)?;
    let (per_step, per_sequence) =
        (|width| UninitArray::<F>::new(&[batch, steps, width]), || UninitArray::<F>::new(&[batch, hidden]));
    // A GRU's two products have different gradients, for its candidate.
    let dshares = per_step(if lstm { 0 } else { wide })?;
    let results = [per_step(wide)?, dshares, per_step(hidden)?, per_sequence()?, per_sequence()?];

    pass.for_sequences(&|sequences| {
        let (first, count) = (sequences.start * steps, sequences.len());
        // SAFETY: the ranges are disjoint.
        let ([dgates, dshares, previous], [dh, dc]) = unsafe {
            let per_step = std::array::from_fn(|i| results[i].steps(&sequences, pass.lengths));
            (per_step, std::array::from_fn(|i| results[3 + i].states(&sequences, grads[1 + i])))
        };
        let [output, gates, carried] = [&record.output, &record.gates, &record.carried].map(Array::data::<F>);
        // The step's gradients are gathered here: rows that lie a sequence apart would compete for cache sets.
        let (dstep, product) = (&mut *Scratch::<F>::new(count * wide)?, &mut *panels.room(count)?);
        let (passed, dcandidate) = (&mut filled(F::ZERO, hidden)?[..], &mut filled(F::ZERO, hidden)?[..]);
        for step in pass.steps(&sequences).rev() {
            let active = || (0..count).filter(|i| step < pass.lengths[sequences.start + i]);
            for i in active() {
                let (sequence, at) = (sequences.start + i, i * steps + step);
                let next = at + steps;
                fetch_row(gates, first + next, wide);
                fetch_row(carried, first + next, hidden);
                grads[0].inspect(|doutput| fetch_row(doutput.data::<F>(), first + next, hidden));
                let (gates, carried) = (row(gates, first + at, wide), row(carried, first + at, hidden));
                let (dh, dc, dstep) = (row_mut(dh, i, hidden), row_mut(dc, i, hidden), row_mut(dstep, i, wide));
                let before = if pass.reverse { Some(step + 1) } else { step.checked_sub(1) };
                let h = match before.filter(|&before| before < pass.lengths[sequence]) {
                    Some(before) => row(output, sequence * steps + before, hidden),
                    None => row(pass.state[0].data(), sequence, hidden),
                };
                row_mut(previous, at, hidden).write_copy_of_slice(h);
                if let Some(doutput) = grads[0] {
                    rows::add(dh, row(doutput.data(), first + at, hidden));
                }
                let dgates = row_mut(dgates, at, wide);
                if lstm {
                    let ([input, forget, candidate, out], [di, df, dg, dout]) = (pieces(gates), pieces_mut(dstep));
                    pass.op.backward_runs(
                        [input, forget, candidate, out, carried],
                        [dh, dc],
                        [di, df, dg, dout, passed],
                    );
                    dgates.write_copy_of_slice(dstep);
                    dc.copy_from_slice(passed);
                    dh.fill(F::ZERO);
                } else {
                    let ([reset, update, candidate], [dr, dz, dshare]) = (pieces(gates), pieces_mut(dstep));
                    let gradients = [dr, dz, dcandidate, dshare, passed];
                    pass.op.backward_runs([reset, update, candidate, carried, h], [dh], gradients);
                    dgates[..2 * hidden].write_copy_of_slice(&dstep[..2 * hidden]);
                    dgates[2 * hidden..].write_copy_of_slice(dcandidate);
                    row_mut(dshares, at, wide).write_copy_of_slice(dstep);
                    dh.copy_from_slice(passed);
                }
            }
            panels.multiply(dstep, product)?;
            active().for_each(|i| panels.add_row(product, i, row_mut(dh, i, hidden)));
        }
        Ok(())
    })?;
    // SAFETY: the ranges cover the batch. Each set its padding to zero, and its steps wrote the other rows.
    let [dgates, dshares, previous, dh, dc] = results.map(|result| unsafe { result.finish() });

    let (all, one) = (batch * steps, [F::of(1.0)]);
    let [dgates, dshares] = [&dgates, if lstm { &dgates } else { &dshares }].map(|d| Matrix::rows(d.data::<F>(), wide));
    let bias =
        |of| multiply(&[wide], Product::new([1, all, wide], Matrix { col_stride: 0, ..Matrix::rows(&one, 0) }, of));
    let weight = |of: Matrix<F>, by: &Array, width| {
        multiply(&[wide, width], Product::new([wide, all, width], of.transposed(), Matrix::rows(by.data(), width)))
    };
    let to_input = Product::new([all, wide, features], dgates, Matrix::rows(pass.weights[0].data(), features));
    let input_bias = bias(dgates)?;
    Ok(Gradients {
        weights: [
            wanted[1].then(|| weight(dgates, &without_padding::<F>(pass)?, features)).transpose()?,
            wanted[2].then(|| weight(dshares, &previous, hidden)).transpose()?,
        ],
        input: wanted[0].then(|| multiply(pass.input.shape(), to_input)).transpose()?,
        biases: [input_bias.clone(), if lstm { input_bias } else { bias(dshares)? }],
        state: [dh, dc],
    })
}

fn multiply<F: Lane>(shape: &[usize], product: Product<F>) -> Result<Array> {
    let out = UninitArray::<F>::new(shape)?;
    // SAFETY: the one part is the whole array, and the product fills it.
    unsafe {
        product.init(out.part(0, out.array.numel()))?;
        Ok(out.finish())
    }
}

/// The input with zeros past each sequence's end. A NaN there would get through a zero gradient.
fn without_padding<F: Lane>(pass: &Pass) -> Result<Array> {
    let [_, steps, features, ..] = pass.sizes();
    if pass.lengths.iter().all(|&length| length == steps) {
        return Ok(pass.input.clone());
    }
    let mut input = Array::zeros(kind::<F>(), pass.input.shape())?;
    let to = input.data_mut::<F>().expect("the array is new");
    for (sequence, length) in pass.lengths.iter().enumerate() {
        let used = sequence * steps * features..(sequence * steps + length) * features;
        to[used.clone()].copy_from_slice(&pass.input.data()[used]);
    }
    Ok(input)
}
