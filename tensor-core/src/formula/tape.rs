//! A formula as a list of primitives.

use super::{Flags, Formula, List, Mode, Value};
use crate::dtype::level::Baseline;
use crate::dtype::{DType, Kind, Scalar};
use smallvec::SmallVec;
use std::any::Any;
use std::cell::RefCell;
use std::panic::RefUnwindSafe;

/// An op's compiled kernel, which only the back end can look into.
pub type Handle = &'static (dyn Any + Sync + RefUnwindSafe);

/// One value of a formula.
#[derive(Clone)]
pub struct Instruction {
    pub action: Action,
    /// Indices of earlier instructions. They broadcast.
    pub args: SmallVec<[usize; 3]>,
    /// A compute dtype, except for a cast.
    pub dtype: DType,
}

#[derive(Clone, Copy)]
pub enum Action {
    /// An input, and for a gradient also a result or a result's gradient.
    Input(usize),
    Constant(Scalar),
    Cast,
    /// The primitive of this name.
    Call(&'static str),
    /// One result of an op that is no primitive, at its own dtypes. Only a gradient's formula has these.
    Whole(Handle, usize),
    /// Its second argument, with a gradient only where its first holds.
    Gate,
}

impl Instruction {
    fn repeats(&self, other: &Instruction) -> bool {
        let bits = |value| (Kind::of(self.dtype).encode)(value).0;
        self.dtype == other.dtype
            && self.args == other.args
            && match (self.action, other.action) {
                (Action::Call(a), Action::Call(b)) => a == b,
                (Action::Whole(a, i), Action::Whole(b, j)) => std::ptr::addr_eq(a, b) && i == j,
                (Action::Constant(a), Action::Constant(b)) => bits(a) == bits(b),
                (Action::Cast, Action::Cast) | (Action::Gate, Action::Gate) => true,
                _ => false,
            }
    }
}

/// A whole formula. Its results are in their compute dtypes, and may lack the shape of an input that
/// they don't depend on. Some instructions may lead to no result.
#[derive(Clone, Default)]
pub struct Recorded {
    pub instructions: Vec<Instruction>,
    /// `None` for a gradient that is zero.
    pub results: Vec<Option<usize>>,
}

impl Recorded {
    /// For each instruction, the last that uses it: their count for a result, and `None` if no result needs it.
    pub fn last_uses(&self) -> Vec<Option<usize>> {
        let mut last = vec![None; self.instructions.len()];
        self.results.iter().flatten().for_each(|&result| last[result] = Some(self.instructions.len()));
        for (i, instruction) in self.instructions.iter().enumerate().rev() {
            for &arg in &instruction.args {
                last[arg] = last[arg].or(last[i].and(Some(i)));
            }
        }
        last
    }

    /// The same values, for code that differentiates nothing: no gates, and nothing that leads to no result.
    pub fn plain(&self) -> Recorded {
        let (mut instructions, mut places) = (Vec::new(), Vec::new());
        for (instruction, needed) in self.instructions.iter().zip(self.last_uses()) {
            let is_gate = matches!(instruction.action, Action::Gate);
            places.push(if is_gate { places[instruction.args[1]] } else { instructions.len() });
            if needed.is_some() && !is_gate {
                let args = instruction.args.iter().map(|&arg| places[arg]).collect();
                instructions.push(Instruction { args, ..*instruction });
            }
        }
        Recorded { instructions, results: self.results.iter().map(|result| Some(places[(*result)?])).collect() }
    }
}

/// A formula that is being written down.
pub struct Tape {
    formula: RefCell<Recorded>,
    keeps_ops_whole: bool,
}

impl Tape {
    /// A tape that starts with its arguments.
    pub(crate) fn new<'a>(arguments: impl Iterator<Item = &'a &'static Kind>, keeps_ops_whole: bool) -> Tape {
        let tape = Tape { formula: RefCell::default(), keeps_ops_whole };
        arguments.enumerate().for_each(|(i, kind)| _ = tape.push(Action::Input(i), &[], kind.dtype.compute()));
        tape
    }

    pub(crate) fn finish(self) -> Recorded {
        self.formula.into_inner()
    }

    /// A derived gradient computes each callee's values again, so a repeated instruction is kept once.
    fn push(&self, action: Action, args: &[usize], dtype: DType) -> usize {
        let (all, new) =
            (&mut self.formula.borrow_mut().instructions, Instruction { action, args: args.into(), dtype });
        all.iter().position(|earlier| earlier.repeats(&new)).unwrap_or_else(|| {
            all.push(new);
            all.len() - 1
        })
    }

    #[inline(never)]
    pub(super) fn add_result(&self, instruction: Option<usize>) {
        self.formula.borrow_mut().results.push(instruction);
    }
}

pub fn record_forward<F: Formula<G>, G>(tape: &Tape) {
    let results = F::apply(Symbols { tape, taken: None }, F::Inputs::symbols(0));
    F::Results::record(results, tape);
}

/// `given` is the mask of the results that have a gradient.
pub fn record_backward<F: Formula<G>, G>(tape: &Tape, given: u32) {
    let (inputs, results) = (F::Inputs::COUNT, F::Results::COUNT);
    // A node runs only once a gradient has reached it.
    let seeds = F::Results::symbolic_seeds(inputs + results, if results == 1 { 1 } else { given });
    let mode = Symbols { tape, taken: None };
    F::Inputs::record_adjoints(F::reverse(mode, F::Inputs::symbols(0), F::Results::symbols(inputs), seeds), tape);
}

#[derive(Clone, Copy)]
struct Symbols<'a> {
    tape: &'a Tape,
    /// The mask of the elements that take the current branch.
    taken: Option<usize>,
}

impl Mode for Symbols<'_> {
    type Isa = Baseline;
    type Slot = usize;
    const SYMBOLIC: bool = true;

    #[inline(never)]
    fn within(self, condition: Value<Self, bool>) -> Self {
        let both = |outer| self.call("bitwise_and", false, &[outer, condition.slot()], DType::Bool);
        Symbols { taken: Some(self.taken.map_or(condition.slot(), both)), ..self }
    }

    fn raise_if(self, _: bool, _: Flags) {}

    fn keeps_ops_whole(self) -> bool {
        self.tape.keeps_ops_whole
    }

    #[inline(never)]
    fn whole(self, op: Handle, args: &[usize], result: usize, dtype: DType) -> usize {
        self.tape.push(Action::Whole(op, result), args, dtype)
    }

    #[inline(never)]
    fn call(self, primitive: &'static str, partial: bool, args: &[usize], dtype: DType) -> usize {
        // Both branches run on whole tensors, so an element that skips this one gets a harmless divisor.
        if let Some(taken) = self.taken.filter(|_| partial && dtype.is_integer()) {
            let divisor = self.call("if_else", false, &[taken, args[1], self.number(Scalar::Integer(1), dtype)], dtype);
            return self.tape.push(Action::Call(primitive), &[args[0], divisor], dtype);
        }
        self.tape.push(Action::Call(primitive), args, dtype)
    }

    #[inline(never)]
    fn number(self, value: Scalar, dtype: DType) -> usize {
        self.tape.push(Action::Constant((Kind::of(dtype).encode)(value).1), &[], dtype)
    }

    #[inline(never)]
    fn cast(self, value: usize, dtype: DType) -> usize {
        let rounded = self.tape.push(Action::Cast, &[value], dtype);
        if dtype.is_narrow() { self.tape.push(Action::Cast, &[rounded], dtype.compute()) } else { rounded }
    }

    #[inline(never)]
    fn gate(self, condition: usize, value: usize) -> usize {
        let dtype = self.tape.formula.borrow().instructions[value].dtype;
        self.tape.push(Action::Gate, &[condition, value], dtype)
    }
}
