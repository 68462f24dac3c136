//! The backward pass of an elementwise op: its fused loop, or its formula replayed on whole tensors.

use super::apply::run;
use super::{apply_raw, built_in, if_else};
use crate::backend::{Array, Device, Input, Kernel};
use crate::dtype::{Bits, DType, Kind};
use crate::error::Result;
use crate::formula::{Action, Instruction, Recorded};
use crate::layout::{Dims, same_shape};
use crate::tensor::Argument::{Borrowed, Owned};
use crate::tensor::{Argument, Backward, Gradients, Raw};
use smallvec::SmallVec;

/// What an applied op remembers.
pub struct Derivative {
    kernel: &'static Kernel,
    shape: Dims,
    /// The inputs, then the results.
    values: SmallVec<[Kept; 3]>,
    /// For each input of the node, which input of the kernel it is. Numbers are no inputs of the node.
    links: SmallVec<[u8; 8]>,
    /// The shapes of the inputs that were broadcast.
    stretched: Vec<(usize, Dims)>,
}

#[derive(Clone, Copy)]
enum Kept {
    Number(Bits),
    Saved(usize),
    /// No wanted gradient reads it.
    Dropped,
}

impl Derivative {
    #[inline]
    pub fn new(kernel: &'static Kernel, shape: Dims, inputs: &[Input]) -> Derivative {
        let (mut values, mut stretched) = (SmallVec::new(), Vec::new());
        for (i, input) in inputs.iter().enumerate() {
            if let Some(array) = input.array().filter(|array| !same_shape(array.shape(), &shape)) {
                stretched.push((i, Dims::from_slice(array.shape())));
            }
            values.push(if let Input::Number(bits) = input { Kept::Number(*bits) } else { Kept::Dropped });
        }
        Derivative { kernel, shape, values, links: SmallVec::new(), stretched }
    }

    /// Makes kernel input `i` the node's next input.
    pub fn link(&mut self, i: usize, saved: Option<usize>) {
        self.links.push(i as u8);
        if let (Kept::Dropped, Some(saved)) = (self.values[i], saved) {
            self.values[i] = Kept::Saved(saved);
        }
    }

    pub fn add_result(&mut self, saved: Option<usize>) {
        self.values.push(saved.map_or(Kept::Dropped, Kept::Saved));
    }

    pub fn gradients(&self, back: &Backward) -> Result<Gradients> {
        let info = self.kernel.info;
        let needed = self.links.iter().enumerate().filter(|(k, _)| back.needs(*k));
        let wanted = needed.fold(0u128, |mask, (_, i)| mask | 1 << i) & !info.passes;
        // The loop would multiply the zero gradient of an unused result by that result's derivative, which
        // may be infinite. The formula leaves that result out.
        let unused = |j: usize| back.grad_of(j).is_none() && info.results[j].dtype.is_differentiable();
        let mut parts = match wanted {
            0 => Gradients::new(),
            _ if back.is_recording() || (0..info.results.len()).any(unused) => self.replayed(back, wanted)?,
            _ => self.fused(back, wanted)?,
        };
        back.each(|k| {
            let i = usize::from(self.links[k]);
            let shape = self.stretched.iter().find(|(input, _)| *input == i).map(|(_, shape)| &shape[..]);
            let part = if info.passes >> i & 1 == 1 { Some(back.grad().clone()) } else { parts[i].take() };
            match (part, shape) {
                (Some(part), Some(shape)) => part.sum_to(shape),
                (Some(part), None) => Ok(part),
                (None, shape) => Raw::zeros(Device::Cpu, info.inputs[i], shape.unwrap_or(&self.shape)),
            }
        })
    }

    fn fused(&self, back: &Backward, wanted: u128) -> Result<Gradients> {
        let mut values = SmallVec::<[Input; 6]>::new();
        for kept in &self.values {
            values.push(match *kept {
                Kept::Number(bits) => Input::Number(bits),
                Kept::Saved(index) => Input::Borrowed(&back.saved(index).array),
                Kept::Dropped => Input::Absent,
            });
        }
        for j in 0..self.kernel.info.results.len() {
            values.push(back.grad_of(j).map_or(Input::Absent, |raw| Input::Borrowed(&raw.array)));
        }
        let mut gradients = Gradients::new();
        for array in &mut self.kernel.backward(&self.shape, &values, wanted)? {
            gradients.push(array.take().map(Raw::from));
        }
        Ok(gradients)
    }

    fn replayed(&self, back: &Backward, wanted: u128) -> Result<Gradients> {
        let info = self.kernel.info;
        let given = (0..info.results.len()).fold(0, |mask, j| mask | u32::from(back.grad_of(j).is_some()) << j);
        let formula = self.kernel.gradient_formula(wanted, given, true);
        let argument = |index: usize| {
            let raw = match self.values.get(index) {
                Some(Kept::Number(bits)) => return Ok(Array::full(info.inputs[index].compute(), &[], *bits)?.into()),
                Some(Kept::Saved(saved)) => back.saved(*saved),
                Some(Kept::Dropped) => unreachable!("what a wanted gradient reads is saved"),
                None => back.grad_of(index - self.values.len()).expect("the formula reads only given gradients"),
            };
            raw.widened()
        };
        let finish = |(part, kind): (Option<Raw>, &&Kind)| {
            let stretch = |part: Raw| if *part.shape() == *self.shape { Ok(part) } else { part.expand(&self.shape) };
            part.map(|part| stretch(part.cast(kind.dtype)?)).transpose()
        };
        replay(&formula, &argument)?.into_iter().zip(info.inputs).map(finish).collect()
    }
}

/// Runs a formula with recorded ops, freeing each value after its last use.
pub fn replay(formula: &Recorded, argument: &dyn Fn(usize) -> Result<Raw>) -> Result<Gradients> {
    let last_uses = formula.last_uses();
    let mut values: Vec<Option<Raw>> = vec![None; last_uses.len()];
    for (i, instruction) in formula.instructions.iter().enumerate().filter(|(i, _)| last_uses[*i].is_some()) {
        let &Instruction { action, ref args, dtype } = instruction;
        let value = |arg: usize| values[args[arg]].as_ref().expect("a value lives until its last use");
        let all = || (0..args.len()).map(value);
        let result = match action {
            Action::Input(index) => argument(index)?,
            Action::Constant(number) => Array::full(Kind::of(dtype), &[], (Kind::of(dtype).encode)(number).0)?.into(),
            Action::Cast => value(0).cast(dtype)?,
            Action::Call(name) => {
                let kernel = built_in(name, &all().map(Raw::dtype).collect::<SmallVec<[DType; 3]>>());
                let kernel = kernel.expect("a tape names primitives at their own dtypes");
                apply_raw(kernel, &mut all().map(Borrowed).collect::<SmallVec<[Argument; 3]>>())?
            }
            Action::Whole(kernel, result) => {
                let (kernel, mut results) = (Kernel::behind(kernel), SmallVec::new());
                let args = all().zip(kernel.info.inputs).map(|(arg, kind)| arg.cast(kind.dtype).map(Owned));
                run(kernel, &mut args.collect::<Result<Vec<_>>>()?, false, &mut results)?;
                results[result].widened()?
            }
            Action::Gate if value(1).origin.is_none() => value(1).clone(),
            Action::Gate => {
                let mut args = [Borrowed(value(0)), Borrowed(value(1)), Owned(value(1).detached())];
                apply_raw(if_else::kernels().at(dtype), &mut args)?
            }
        };
        values[i] = Some(result);
        args.iter().filter(|&&arg| last_uses[arg] == Some(i)).for_each(|&arg| values[arg] = None);
    }
    Ok(formula.results.iter().map(|result| values[(*result)?].clone()).collect())
}
